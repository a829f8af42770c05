"""Loads the native module at first use, building it if no binary fits this torch."""

from __future__ import annotations

import os
import threading
import warnings
from types import ModuleType

from .._internals import forks
from . import cache
from .error import BuildError

# Reentrant, because loading may itself reach a patched `copy.deepcopy`.
_lock = threading.RLock()
_loading = False
_settled = False
_module: ModuleType | None = None
_failure: BuildError | None = None


def load() -> ModuleType | None:
    """The native module, or None where copies must go through torch's own operators."""
    if _settled:
        return _module
    return _load_once()


def usable_core() -> ModuleType | None:
    """The native module, unless a mode, a transform or the tracer expects to see each operator."""
    core = load()
    return None if core is None or core.are_operators_observed() else core


def why_unavailable() -> str | None:
    """Why `load` gives no module, once it has been called."""
    if _module is not None:
        return None
    return "FASTCLONE_DISABLE_NATIVE is set" if _failure is None else _failure.reason


def find_or_build() -> ModuleType:
    """Opens the binary for this torch, building it if need be. Raises only `BuildError`."""
    if os.name != "posix":
        raise BuildError("it builds on POSIX systems only", fix="use Linux or WSL")
    try:
        key = cache.key()
        if module := cache.find(key):
            return module

        with forks.importing:
            from .build import build

        return build(key)
    except OSError as error:
        raise BuildError(str(error)) from error


def _load_once() -> ModuleType | None:
    global _loading, _settled, _module, _failure
    with _lock:
        if _settled or _loading:
            return _module
        _loading = True
        try:
            if _failure is None and not _is_set("FASTCLONE_DISABLE_NATIVE"):
                _module = find_or_build()
        except BuildError as error:
            _failure = error
        finally:
            _loading = False
        if _failure is not None and _is_set("FASTCLONE_REQUIRE_NATIVE"):
            # A new exception each time, so that tracebacks do not pile up on the stored one.
            raise BuildError(*_failure.args) from _failure.__cause__
        _settled = True
    if _failure is not None:
        message = f"{_failure.summary} Until then copies are correct, but slower."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _module


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def _reset_after_fork() -> None:
    """Resets the lock, as a thread that was loading does not exist in the child to release it."""
    global _lock, _loading
    _lock, _loading = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
