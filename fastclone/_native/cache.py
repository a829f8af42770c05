"""Which binary fits this process, where it is kept, and whether it can be trusted.

A binary is `<root>/<key>/_C-<checksum>.so`. Opening one that was built for another torch, or one
that was cut short, can kill the process, so both are ruled out before it is opened.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import re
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
# The lines of a wheel's RECORD that hold the checksums of the headers that a binary can include.
# The headers left out say which back ends torch has, which the sources ask only at run time.
_HEADERS = re.compile(rb"\ntorch/include/(?:ATen|c10|pybind11|torch)/(?!cuda/|Config\.h)\S+")


class Root(NamedTuple):
    """A folder with a subfolder for each key."""

    path: Path
    # Whether the folder is this user's own, inside a place that other users may share.
    is_personal: bool = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[Path]:
        """Yields the folder's path, through a descriptor if other users could swap the folder."""
        if not self.is_personal or is_private(self.path):
            yield self.path
            return
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield _DESCRIPTORS / str(descriptor)
        finally:
            os.close(descriptor)


def source_files(pattern: str) -> list[Path]:
    """The matching source files, less the hidden ones that editors leave."""
    return [path for path in sorted(SOURCES.rglob(pattern)) if not path.name.startswith(".")]


def key() -> str:
    """A folder name that changes with everything that a binary depends on."""
    # Two builds of one commit (conda's and pip's, or a patched tree) differ in size.
    return _key(str(torch.__version__), _library_sizes())


def release_key() -> str | None:
    """The key that the CPU and CUDA wheels of a torch release share. None if torch is no wheel.

    They have one commit and the same headers, so compiling on any of them gives the same code.
    """
    for path in TORCH.parent.glob("torch-*.dist-info/RECORD"):
        with contextlib.suppress(OSError):
            record = path.read_bytes()
            # conda's record, a stale one and that of a patched install describe other files.
            sizes = re.findall(rb"\ntorch/lib/libtorch_python\.\S+,(\d+)", record)
            if list(map(int, sizes)) == _library_sizes() and (headers := _HEADERS.findall(record)):
                release = torch.__version__.partition("+")[0]
                return _key(release, _checksum(b"".join(sorted(headers))))
    return None


def _library_sizes() -> list[int]:
    return [path.stat().st_size for path in sorted(TORCH.glob("lib/libtorch_python.*"))]


def _key(version: str, build: object) -> str:
    inputs = [*source_files("*.cpp"), *source_files("*.h"), PACKAGE / "_native" / "compiler.py"]
    facts = (
        build,
        torch.version.git_version,
        torch.compiled_with_cxx11_abi(),
        EXTENSION_SUFFIXES[0],
        os.environ.get("FASTCLONE_CXXFLAGS", "").strip(),
        [(path.name, _checksum(path.read_bytes())) for path in inputs],
    )
    python = f"{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    return f"torch{version}-py{python}-{_checksum(repr(facts).encode())}"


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
    yield from (Root(place / f"fastclone-{os.geteuid()}", is_personal=True) for place in places)


def file_name(content: bytes) -> str:
    return f"_C-{_checksum(content)}.so"


def find(key: str) -> ModuleType | None:
    """Opens a binary that the package holds or that an earlier build has left."""
    if os.path.isdir(PREBUILT):
        # An install files its binary under `key`, and a release under the slower `release_key`.
        name = key if os.path.isdir(PREBUILT / key) else release_key()
        # Whoever can change the package's code gains nothing by changing its binary, so that is
        # trusted.
        if name and (
            module := open_any(PREBUILT / name, is_trusted=not is_private(Path(__file__)))
        ):
            return module
    for root in roots():
        with contextlib.suppress(OSError), root.entered() as path:
            if module := open_any(path / key):
                return module
    return None


def open_any(folder: Path, is_trusted: bool = False) -> ModuleType | None:
    """Opens a binary in `folder` that is whole and that no other user could have written."""
    with contextlib.suppress(OSError):
        for path in map(without_links, sorted(folder.glob("_C-*.so"))):
            if (is_trusted or is_private(path)) and path.name == file_name(path.read_bytes()):
                with contextlib.suppress(ImportError):  # built on other system libraries, say
                    return open_binary(path)
    return None


def open_binary(path: Path) -> ModuleType:
    """Imports the file as `fastclone._C`."""
    spec = importlib.util.spec_from_file_location("fastclone._C", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.__file__ = str(path.resolve())
    sys.modules[spec.name] = module
    vars(sys.modules["fastclone"])["_C"] = module
    return module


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
        if status.st_uid not in owners or (_others_can_write(part, status) and not sticky):
            return False
    return True


def _others_can_write(path: Path, status: os.stat_result) -> bool:
    """An ACL that lets anyone else write shows as the group's write bit."""
    if not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    if status.st_mode & stat.S_IWOTH or not stat.S_ISDIR(status.st_mode):
        return True
    # Many systems give each user a group of their own, and folders such as ~/.cache a mode of 775.
    if not hasattr(os, "listxattr") or "system.posix_acl_access" in os.listxattr(path):
        return True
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
