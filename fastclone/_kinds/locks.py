"""The standard library's locks, which come out unlocked."""

from __future__ import annotations

import threading
from typing import Any

from .._graph.kind import Kind
from .._internals import forks
from .._pipeline.cloner import Cloner


class Lock(Kind, of=["_thread.LockType"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        return threading.Lock()


class ConstructedLock(Kind, of=["_thread.RLock", "asyncio.locks.Lock"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        return type(x)()


class Condition(Kind, of=["threading.Condition", "asyncio.locks.Condition"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        return type(x)(cloner.copy(x._lock))


def _context_of(lock: Any) -> Any:
    # Only a lock made for forking is unnamed.
    method = "fork" if lock._semlock.name is None else "spawn"
    return forks.import_module("multiprocessing").get_context(method)


class ProcessLock(
    Kind, of=["multiprocessing.synchronize.Lock", "multiprocessing.synchronize.RLock"]
):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        return type(x)(ctx=_context_of(x))


class ProcessCondition(Kind, of=["multiprocessing.synchronize.Condition"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        return type(x)(cloner.copy(x._lock), ctx=_context_of(x._lock))


class ProcessSemaphore(Kind, of=["multiprocessing.synchronize.SemLock"]):
    stays = True
