"""The standard library's locks, which come out unlocked."""

from __future__ import annotations

import threading
from typing import Any

from .._graph import interface
from .._internals import forks
from .._pipeline.cloner import Cloner

interface.stays.add(
    "_thread.LockType",
    "_thread.RLock",
    "threading.Condition",
    "asyncio.locks.Lock",
    "asyncio.locks.Condition",
    "multiprocessing.synchronize.SemLock",
    "multiprocessing.synchronize.Condition",
)


@interface.copy.register("_thread.LockType")
def copy_lock(cloner: Cloner, x: Any) -> Any:
    return threading.Lock()


@interface.copy.register("_thread.RLock", "asyncio.locks.Lock")
def copy_by_constructor(cloner: Cloner, x: Any) -> Any:
    return type(x)()


@interface.copy.register("threading.Condition", "asyncio.locks.Condition")
def copy_condition(cloner: Cloner, x: Any) -> Any:
    return type(x)(cloner.copy(x._lock))


def _context_of(lock: Any) -> Any:
    # Only a lock made for forking is unnamed.
    method = "fork" if lock._semlock.name is None else "spawn"
    return forks.import_module("multiprocessing").get_context(method)


@interface.copy.register("multiprocessing.synchronize.Lock", "multiprocessing.synchronize.RLock")
def copy_process_lock(cloner: Cloner, x: Any) -> Any:
    return type(x)(ctx=_context_of(x))


@interface.copy.register("multiprocessing.synchronize.Condition")
def copy_process_condition(cloner: Cloner, x: Any) -> Any:
    return type(x)(cloner.copy(x._lock), ctx=_context_of(x._lock))
