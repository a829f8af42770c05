"""Builds into the cache, atomically, and only once for processes that start together."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

import torch

from . import cache
from .compiler import Recipe
from .error import BuildError

# A builder that holds the lock for this many seconds is taken to be stopped, not slow.
MAX_WAIT = 300.0


def build(key: str) -> ModuleType:
    """Builds and opens the binary for `key`, unless another process builds it meanwhile."""
    recipe = Recipe()
    refusals = []
    for root in cache.roots():
        with contextlib.ExitStack() as stack:
            try:
                _make_folder(root.path)
                folder = _make_folder(stack.enter_context(root.entered()) / key)
                fault = _why_unusable(folder)
            except OSError as error:
                fault = error.strerror or str(error)
            if fault is None:
                return _build_in(folder, recipe)
        refusals.append(f"{root.path}: {fault}")
    raise BuildError(
        f"there is no folder to build in ({'; '.join(refusals)})",
        fix="set FASTCLONE_CACHE_DIR to a folder that you can write and run programs from",
    )


def _build_in(folder: Path, recipe: Recipe) -> ModuleType:
    record = folder / "failure.json"
    earlier_failure = _modified(record)
    with open(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), "wb") as lock:
        alone = _acquire(lock.fileno())
        if module := cache.open_any(folder):
            return module
        if _modified(record) not in (earlier_failure, None):
            # The build that this process waited for has failed, so repeating it would fail too.
            with contextlib.suppress(ValueError):
                raise BuildError(*json.loads(record.read_text()))
        if alone:
            _remove_leftovers(folder)
        if sys.stderr is not None:
            notice = f"fastclone: compiling once for torch {torch.__version__} (under a minute)"
            print(f"{notice} into {folder.resolve().parent}", file=sys.stderr, flush=True)
        try:
            module = _compile_and_open(recipe, folder)
        except BuildError as error:
            record.write_text(json.dumps(error.args))
            raise
        record.unlink(missing_ok=True)
        return module


def _compile_and_open(recipe: Recipe, folder: Path) -> ModuleType:
    # Not a TemporaryDirectory: a child forked meanwhile would remove it as it exits.
    scratch = Path(tempfile.mkdtemp(prefix="scratch-", dir=folder))
    try:
        binary = recipe.run(scratch)
        binary.chmod(0o755)
        binary = binary.replace(folder / cache.file_name(binary.read_bytes()))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    try:
        return cache.open_binary(binary)
    except ImportError as error:
        raise BuildError(
            f"the new binary does not load ({error})",
            fix="set CXX to a compiler whose C++ library is no newer than this environment's",
        ) from error


def _remove_leftovers(folder: Path) -> None:
    """Removes binaries that did not load, and what killed builds left."""
    for scratch in folder.glob("scratch-*"):
        shutil.rmtree(scratch, ignore_errors=True)
    for binary in folder.glob("_C-*.so"):
        binary.unlink(missing_ok=True)


def _make_folder(folder: Path) -> Path:
    # `parents=True` would leave the folders above to the umask.
    for part in reversed((folder, *folder.parents)):
        if not part.is_dir():
            part.mkdir(0o755, exist_ok=True)
    return cache.without_links(folder)


def _why_unusable(folder: Path) -> str | None:
    if not cache.is_private(folder):
        return "other users can write there"
    if not os.access(folder, os.W_OK):
        return "read-only"
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        return "mounted noexec"
    return None


def _acquire(descriptor: int) -> bool:
    """Waits for other builders, and returns whether this process got the lock.

    The kernel drops a POSIX lock when its process dies, and no child inherits it. Building without
    the lock only wastes work, because a binary appears by an atomic rename.
    """
    deadline = time.monotonic() + MAX_WAIT
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                break  # a file system without locks
            time.sleep(0.1)
        else:
            return True
    return False


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None
