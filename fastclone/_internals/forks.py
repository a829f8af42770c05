"""Keeps a fork from leaving the child with a lock that another thread was holding."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

_T = TypeVar("_T")

# Held during each import that is put off until first use. A fork waits for it, since Python never
# releases a half-imported module's lock in the child.
importing = threading.RLock()

# Held while a snapshot moves to its file, so that a child never finds it half moved.
sealing = threading.RLock()

if hasattr(os, "register_at_fork"):
    for _lock in (importing, sealing):
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


def import_module(name: str) -> ModuleType:
    with importing:
        return importlib.import_module(name)


class cached_property(functools.cached_property[_T]):
    """`functools.cached_property` without the lock that all instances share before Python 3.12."""

    def __init__(self, func: Callable[[Any], _T]) -> None:
        super().__init__(func)
        self.lock = contextlib.nullcontext()
