"""The standard library's locks, which come out unlocked, and its weak containers."""

from __future__ import annotations

import importlib
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._policy import Policy


def copy_lock(policy: Policy, x: Any) -> Any:
    return threading.Lock()


def copy_reentrant_lock(policy: Policy, x: Any) -> Any:
    return type(x)()


copy_async_lock = copy_reentrant_lock


def copy_condition(policy: Policy, x: Any) -> Any:
    return type(x)(policy.copy(x._lock))


def _context_of(lock: Any) -> Any:
    # Only a lock made for forking is unnamed.
    method = "fork" if lock._semlock.name is None else "spawn"
    return importlib.import_module("multiprocessing").get_context(method)


def copy_process_lock(policy: Policy, x: Any) -> Any:
    return type(x)(ctx=_context_of(x))


def copy_process_condition(policy: Policy, x: Any) -> Any:
    return type(x)(policy.copy(x._lock), ctx=_context_of(x._lock))


def copy_weak_values(policy: Policy, x: Any) -> Any:
    y = policy.memo[id(x)] = type(x)()
    for key, value in list(x.items()):
        y[policy.copy(key)] = policy.rebind(value)
    return y


def copy_weak_keys(policy: Policy, x: Any) -> Any:
    y = policy.memo[id(x)] = type(x)()
    for key, value in list(x.items()):
        y[policy.rebind(key)] = policy.copy(value)
    return y


def copy_weak_set(policy: Policy, x: Any) -> Any:
    y = policy.memo[id(x)] = type(x)()
    y.update([policy.rebind(member) for member in list(x)])
    return y
