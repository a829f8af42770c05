"""Each way to install, into a new environment that holds torch alone, used outside the checkout.

The first wheel is compiled for real. The rest share its cache, so the file costs one build.
"""

import importlib.metadata
import importlib.util
import json
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from sandbox import QUICK_PIP, REPOSITORY, run

pytestmark = pytest.mark.packaging

NO_COMPILER = {"CXX": "absent++"}
COPY_A_MODEL = """
import dataclasses, json, sys, time, warnings
warnings.filterwarnings("ignore", "Failed to initialize NumPy")
import torch

start = time.thread_time()
import fastclone
lazy = "fastclone._C" not in sys.modules
fastclone._native.load()
seconds = time.thread_time() - start

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
for copy in (fastclone.deepcopy(model), fastclone.deepcopy(model)):
    for ours, theirs in zip(copy.state_dict().values(), model.state_dict().values(), strict=True):
        assert torch.equal(ours, theirs) and ours.data_ptr() != theirs.data_ptr()
facts = dict(package=fastclone.__file__, torch=torch.__file__, lazy=lazy, seconds=seconds)
print(json.dumps(dataclasses.asdict(fastclone.info()) | facts))
"""


def top_level_entries(name):
    """What a distribution, and all that it requires, keep in site-packages."""
    entries, pending, seen = set(), [name], set()
    while pending:
        try:
            distribution = importlib.metadata.distribution(pending.pop())
        except importlib.metadata.PackageNotFoundError:
            continue  # conda does not install all that a wheel would
        if distribution.name in seen:
            continue
        seen.add(distribution.name)
        names = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
        entries |= {Path(distribution.locate_file(name)) for name in names}
        for requirement in map(Requirement, distribution.requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    return entries


class Environment:
    """A virtual environment with links to this one's torch, which is too large to install again."""

    def __init__(self, root, cache):
        self.root, self.cache = root, cache
        venv.create(root, symlinks=True)
        self.python = root / "bin/python"
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": root}))
        for entry in top_level_entries("torch") | top_level_entries("pip"):
            (self.site / entry.name).symlink_to(entry)

    def run(self, *command, **variables):
        return run(*command, cwd=self.root, **{"FASTCLONE_CACHE_DIR": self.cache, **variables})

    def pip(self, *arguments, **variables):
        return self.run(self.python, "-m", "pip", *arguments, **QUICK_PIP | variables)

    def copy_a_model(self, **variables):
        result = self.run(self.python, "-c", COPY_A_MODEL, **variables)
        report = json.loads(result.stdout)
        assert Path(report["torch"]).samefile(torch.__file__)
        assert report["lazy"]
        return report | {"stderr": result.stderr}

    def assert_needs_no_build(self):
        report = self.copy_a_model(FASTCLONE_CACHE_DIR=self.root / "empty", **NO_COMPILER)
        assert report["stderr"] == ""
        assert Path(report["binary"]).is_relative_to(self.site / "fastclone")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the working tree, because installers write into the one that they build."""
    root = tmp_path_factory.mktemp("checkout")
    for name in ("csrc", "fastclone"):
        shutil.copytree(REPOSITORY / name, root / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(REPOSITORY / name, root)
    run("git", "init", cwd=root)
    run("git", "add", ".", cwd=root)
    run("git", "-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m.", cwd=root)
    return root


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, checkout, cache):
    builder = Environment(tmp_path_factory.mktemp("builder"), cache)
    builder.pip("wheel", "--no-deps", checkout)
    (path,) = builder.root.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def dist(tmp_path_factory, checkout):
    """What a release holds: an sdist, and a wheel built from it where there is no torch."""
    pytest.importorskip("build.__main__")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, checkout, cwd=folder, **QUICK_PIP)
    return folder


@pytest.fixture
def environment(tmp_path, cache, wheel):
    return Environment(tmp_path, cache)


def test_a_wheel_with_a_binary_is_tagged_typed_and_ready(environment, wheel):
    assert wheel.name.endswith(sysconfig.get_platform().replace("-", "_") + ".whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {"fastclone/py.typed", "fastclone/_C.pyi", "fastclone/csrc/ops/batch.h"} <= names
    assert all(name.startswith(("fastclone/", "torch_fastclone-")) for name in names)

    environment.pip("install", wheel, PIP_COMPILE=None)
    environment.assert_needs_no_build()
    # Processor time, and the best of three, so that a busy machine cannot fail this.
    assert any(environment.copy_a_model()["seconds"] < 0.030 for _ in range(3))


def test_both_callbacks_run_from_an_installed_wheel(environment, wheel):
    extras = ("accelerate", "lightning", "transformers")
    if not all(map(importlib.util.find_spec, extras)):
        pytest.skip("needs Lightning and transformers")
    for entry in set().union(*map(top_level_entries, extras)):
        if not (environment.site / entry.name).exists():
            (environment.site / entry.name).symlink_to(entry)
    environment.pip("install", "--no-deps", wheel)
    program = shutil.copy(Path(__file__).with_name("train_with_callbacks.py"), environment.root)
    printed = environment.run(environment.python, program).stdout.splitlines()
    assert Path(printed[-1]).is_relative_to(environment.site)
    (installed,) = importlib.metadata.distributions(name="torch-fastclone", path=[environment.site])
    assert {"lightning", "transformers"} <= set(installed.metadata.get_all("Provides-Extra"))


def test_a_pure_wheel_warns_without_a_compiler_and_is_native_after_a_build(environment, dist):
    (pure,) = dist.glob("*-py3-none-any.whl")
    environment.pip("install", pure)
    report = environment.copy_a_model(FASTCLONE_CACHE_DIR=environment.root / "empty", **NO_COMPILER)
    assert not report["native"]
    assert report["stderr"].count("-m fastclone build") == 1

    built = environment.run(environment.python, "-m", "fastclone", "build").stdout.strip()
    assert environment.copy_a_model(**NO_COMPILER)["binary"] == built


@pytest.mark.parametrize("source", ["folder", "sdist", "git"])
def test_pip_builds_ahead(environment, checkout, dist, source):
    (sdist,) = dist.glob("*.tar.gz")
    target = {"folder": checkout, "sdist": sdist, "git": f"git+{checkout.as_uri()}"}[source]
    environment.pip("install", target, PIP_CACHE_DIR=environment.root / "pip-cache")
    environment.assert_needs_no_build()


def test_a_failing_compiler_does_not_fail_the_install(environment, checkout):
    environment.pip(
        "install", checkout, CXX="false", FASTCLONE_CACHE_DIR=environment.root / "empty"
    )
    assert not list((environment.site / "fastclone").rglob("*.so"))
    assert environment.copy_a_model()["native"]


def test_an_editable_install_runs_the_checkout(environment, checkout):
    environment.pip("install", "--editable", checkout)
    report = environment.copy_a_model()
    assert report["native"]
    assert Path(report["package"]).is_relative_to(checkout)


def test_uv(environment, checkout):
    uv = pytest.importorskip("uv").find_uv_bin()
    environment.run(uv, "pip", "install", "--python", environment.python, checkout)
    report = environment.copy_a_model()
    assert report["native"]
    assert Path(report["package"]).is_relative_to(environment.site)
