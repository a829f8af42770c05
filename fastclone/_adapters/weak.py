"""Weak containers, which hold the copies of those members that are part of the source."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy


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
