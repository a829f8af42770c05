"""Which binary fits this process, where it is kept, and whether it can be trusted.

A binary is `<root>/<key>/_C-<checksum>.so`. Opening one that was built for another torch, or one
that was cut short, can kill the process, so both are ruled out before it is opened.
"""

from __future__ import annotations

import contextlib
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
from typing import NamedTuple

import torch

from .._internals import forks

PACKAGE = Path(__file__).absolute().parents[1]
PREBUILT = PACKAGE / "_prebuilt"
# A wheel carries the sources inside the package; a checkout keeps them beside it.
SOURCES = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"
TORCH = Path(torch.__file__).resolve().parent
_DESCRIPTORS = Path("/proc/self/fd")


class Root(NamedTuple):
    """A folder with a subfolder for each key."""

    path: Path
    # Whether it is this user's own folder in a place that others may share.
    is_personal: bool = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[Path]:
        """Its path, which goes through a descriptor if others could swap it for another folder."""
        if not self.is_personal or is_private(self.path):
            yield self.path
            return
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield _DESCRIPTORS / str(descriptor)
        finally:
            os.close(descriptor)


def source_files(pattern: str) -> list[Path]:
    """The core's files, then the bindings', less the hidden ones that editors leave."""
    found = [*sorted(SOURCES.glob(pattern)), *sorted(SOURCES.glob(f"python/{pattern}"))]
    return [path for path in found if not path.name.startswith(".")]


def key() -> str:
    """A folder name that changes with everything that a binary depends on."""
    inputs = [*source_files("*.cpp"), *source_files("*.h"), PACKAGE / "_native" / "compiler.py"]
    facts = (
        str(torch.__version__),
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        # Two builds of one commit (conda's and pip's, or a patched tree) differ in these.
        [path.stat().st_size for path in sorted(TORCH.glob("lib/libtorch_python.*"))],
        EXTENSION_SUFFIXES[0],
        os.environ.get("FASTCLONE_CXXFLAGS", "").strip(),
        [(path.name, _checksum(path.read_bytes())) for path in inputs],
    )
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"torch{torch.__version__}-py{python}-{_checksum(repr(facts).encode())}"


def roots() -> Iterator[Root]:
    """The folders that a build may go to, best first."""
    xdg = os.environ.get("XDG_CACHE_HOME", "")
    base = xdg if os.path.isabs(xdg) else os.path.expanduser("~/.cache")
    places = []
    if override := os.environ.get("FASTCLONE_CACHE_DIR"):
        places.append(Path(os.path.expanduser(override)).absolute())
    elif os.path.isabs(base):  # "~" stays as it is for a user with no home
        places.append(Path(base, "fastclone"))
    yield from map(Root, places)
    with contextlib.suppress(FileNotFoundError):  # a read-only container may have none
        places.insert(0, Path(tempfile.gettempdir()))
    # The spare is for when `chmod -R` or `chown -R` has swept over the first.
    for name in (f"fastclone-{os.geteuid()}", f"fastclone-{os.geteuid()}-spare"):
        yield from (Root(place / name, is_personal=True) for place in places)


def file_name(content: bytes) -> str:
    return f"_C-{_checksum(content)}.so"


def find(key: str) -> ModuleType | None:
    """Opens a binary that the package holds or that an earlier build has left."""
    # Those who can change the package's code gain nothing by changing its binary.
    if module := open_any(PREBUILT / key, is_trusted=not is_private(PACKAGE)):
        return module
    for root in roots():
        with contextlib.suppress(OSError), root.entered() as path:
            if module := open_any(path / key):
                return module
    return None


def open_any(folder: Path, is_trusted: bool = False) -> ModuleType | None:
    for path in _binaries(folder, is_trusted):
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
    module.__file__ = str(path.resolve())
    sys.modules[spec.name] = module
    vars(sys.modules["fastclone"])["_C"] = module
    return module


def _binaries(folder: Path, is_trusted: bool) -> list[Path]:
    """The binaries in `folder` that are whole and that no other user could have written."""
    try:
        found = [without_links(path) for path in sorted(folder.glob("_C-*.so"))]
        safe = [path for path in found if is_trusted or is_private(path)]
        return [path for path in safe if path.name == file_name(path.read_bytes())]
    except OSError:
        return []


def without_links(path: Path) -> Path:
    """Resolves every link but a descriptor, which nobody else can redirect."""
    if not path.is_relative_to(_DESCRIPTORS):
        return path.resolve(strict=True)
    has_link = any(part.is_symlink() for part in _way_to(path)[:-1])
    return path.resolve(strict=True) if has_link else path


def _way_to(path: Path) -> list[Path]:
    """`path` and the folders above it, as far as the top or a descriptor."""
    parts = [path, *path.parents]
    return parts[: parts.index(_DESCRIPTORS)] if _DESCRIPTORS in parts else parts


def is_private(path: Path) -> bool:
    """Whether other users can neither change `path` nor swap a folder on the way to it."""
    # Whoever owns the package's own code already decides what this process runs.
    owners = {0, os.geteuid(), PACKAGE.stat().st_uid}
    for depth, part in enumerate(_way_to(without_links(path))):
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
    with forks.importing:
        import grp
        import pwd

    try:
        user, group = pwd.getpwuid(status.st_uid).pw_name, grp.getgrgid(status.st_gid)
    except KeyError:
        return True
    return group.gr_name != user or not set(group.gr_mem) <= {user}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
