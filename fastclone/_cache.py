"""Which binary fits this process, where it is kept, and whether it can be trusted.

A binary is `<root>/<key>/_C-<checksum>.so`. Opening one that was built for another torch, or one
that was cut short, can kill the process, so both are ruled out before it is opened.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType

import torch

from . import _forks

PACKAGE = Path(__file__).absolute().parent
PREBUILT = PACKAGE / "_prebuilt"
# A wheel carries the sources inside the package; a checkout keeps them beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).resolve().parent


def extra_flags() -> str:
    return os.environ.get("FASTCLONE_CXXFLAGS", "").strip()


def source_files(pattern: str) -> list[Path]:
    """The core's files, then the bindings', less the hidden ones that editors leave."""
    found = [*sorted(SOURCES.glob(pattern)), *sorted(SOURCES.glob(f"python/{pattern}"))]
    return [path for path in found if not path.name.startswith(".")]


def key() -> str:
    """A folder name that changes with everything that a binary depends on."""
    inputs = [*source_files("*.cpp"), *source_files("*.h"), PACKAGE / "_recipe.py"]
    facts = (
        str(torch.__version__),
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        # Two builds of one commit (conda's and pip's, or a patched tree) differ in these.
        [path.stat().st_size for path in sorted(TORCH.glob("lib/libtorch_python.*"))],
        EXTENSION_SUFFIXES[0],
        extra_flags(),
        [(path.name, _checksum(path.read_bytes())) for path in inputs],
    )
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"torch{torch.__version__}-py{python}-{_checksum(repr(facts).encode())}"


def roots() -> Iterator[Path]:
    """The folders that a build may go to, best first."""
    xdg = os.environ.get("XDG_CACHE_HOME", "")
    base = xdg if os.path.isabs(xdg) else os.path.expanduser("~/.cache")
    if override := os.environ.get("FASTCLONE_CACHE_DIR"):
        yield Path(os.path.expanduser(override)).absolute()
    elif os.path.isabs(base):  # "~" stays as it is for a user with no home
        yield Path(base, "fastclone")
    yield Path(tempfile.gettempdir(), f"fastclone-{os.geteuid()}")


def file_name(content: bytes) -> str:
    return f"_C-{_checksum(content)}.so"


def open_any(folder: Path) -> ModuleType | None:
    for path in _binaries(folder):
        try:
            return open_binary(path)
        except ImportError:
            continue  # built against another machine's system libraries, say
    return None


def open_binary(path: Path) -> ModuleType:
    """Imports the file as `fastclone._C`."""
    spec = importlib.util.spec_from_file_location("fastclone._C", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    vars(sys.modules["fastclone"])["_C"] = module
    return module


def _binaries(folder: Path) -> list[Path]:
    """The binaries in `folder` that are whole and that no other user could have written."""
    try:
        found = [path.resolve(strict=True) for path in sorted(folder.glob("_C-*.so"))]
        return [p for p in found if is_private(p) and p.name == file_name(p.read_bytes())]
    except OSError:
        return []


def is_private(path: Path) -> bool:
    """Whether other users can neither change `path` nor swap a folder on the way to it."""
    # Whoever owns the package's own code already decides what this process runs.
    owners = {0, os.geteuid(), PACKAGE.stat().st_uid}
    path = path.resolve()
    for depth, part in enumerate((path, *path.parents)):
        status = part.stat()
        # A sticky folder such as /tmp lets others add entries but not replace ours. That is
        # enough further up, but not where the binaries themselves lie.
        sticky = status.st_mode & stat.S_ISVTX and depth > (0 if path.is_dir() else 1)
        if status.st_uid not in owners or (_others_can_write(status) and not sticky):
            return False
    return True


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    # Many systems give each user a group of their own, and a umask of 002.
    with _forks.importing:
        import grp
        import pwd

    try:
        user, group = pwd.getpwuid(status.st_uid).pw_name, grp.getgrgid(status.st_gid)
    except KeyError:
        return True
    return group.gr_name != user or not set(group.gr_mem) <= {user}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
