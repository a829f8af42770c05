"""pip builds ahead against the user's torch, wherever that is and however the build is isolated."""

import importlib.util
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from sandbox import QUICK_PIP, REPOSITORY, Sandbox, run

pytestmark = pytest.mark.packaging

IN_A_VENV = "--use-feature=venv-isolation"


@pytest.fixture(scope="module")
def new_pip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pip")
    command = [sys.executable, "-m", "pip", "install", "--target", folder, "pip>=26.2"]
    run(*command, cwd=folder, **QUICK_PIP)
    return folder / "pip"


def make_project(box):
    """The real packaging around the sandbox's package."""
    project = box.root / "project"
    project.mkdir()
    for part in (box.sources, box.package):
        shutil.move(part, project)
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(REPOSITORY / name, project)
    return project


@pytest.mark.parametrize(
    ("flags", "python", "pythonpath"),
    [
        pytest.param([], "{root}/env/bin/python", "site", id="on a relative PYTHONPATH"),
        pytest.param([IN_A_VENV], "python", None, id="venv isolation"),
        pytest.param([IN_A_VENV], "env/bin/python", "{root}/site", id="both"),
    ],
)
def test_pip_builds_ahead(tmp_path, new_pip, flags, python, pythonpath):
    box, prefix = Sandbox(tmp_path), tmp_path / "env"
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": prefix}))
    (site / "pip").symlink_to(
        new_pip if flags else Path(importlib.util.find_spec("pip").origin).parent
    )
    if pythonpath is None:
        shutil.move(box.torch, site)
    python = python.format(root=tmp_path)
    activated = [str(prefix / "bin")] if python == "python" else []
    user = {
        "cwd": tmp_path,
        "PATH": os.pathsep.join([*activated, os.environ["PATH"]]),
        "PYTHONPATH": pythonpath and pythonpath.format(root=tmp_path),
    }

    install = [python, "-m", "pip", "install", "--no-deps", *flags, make_project(box)]
    run(*install, FASTCLONE_CACHE_DIR=box.cache, **QUICK_PIP, **user)
    shutil.rmtree(box.cache, ignore_errors=True)
    binary = run(python, "-m", "fastclone", "build", CXX="absent++", **user).stdout.strip()
    assert Path(binary).is_relative_to(site / "fastclone/_prebuilt")
