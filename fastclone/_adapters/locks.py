"""The standard library's locks, which come out unlocked."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from .._internals import forks as _forks

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy


def copy_lock(policy: Policy, x: Any) -> Any:
    return threading.Lock()


def copy_by_constructor(policy: Policy, x: Any) -> Any:
    return type(x)()


def copy_condition(policy: Policy, x: Any) -> Any:
    return type(x)(policy.copy(x._lock))


def _context_of(lock: Any) -> Any:
    # Only a lock made for forking is unnamed.
    method = "fork" if lock._semlock.name is None else "spawn"
    return _forks.import_module("multiprocessing").get_context(method)


def copy_process_lock(policy: Policy, x: Any) -> Any:
    return type(x)(ctx=_context_of(x))


def copy_process_condition(policy: Policy, x: Any) -> Any:
    return type(x)(policy.copy(x._lock), ctx=_context_of(x._lock))
