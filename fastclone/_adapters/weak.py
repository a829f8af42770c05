"""Weak containers, which hold the copies of those members that are part of the source."""

from __future__ import annotations

from typing import Any

from .._graph import interface
from .._pipeline.cloner import Cloner


@interface.copy.register("weakref.WeakValueDictionary", yields_to=())
def copy_weak_values(cloner: Cloner, x: Any) -> Any:
    y = cloner.memo[id(x)] = type(x)()
    for key, value in list(x.items()):
        y[cloner.copy(key)] = cloner.rebind(value)
    return y


@interface.copy.register(
    "weakref.WeakKeyDictionary", "torch.utils.weak.WeakIdKeyDictionary", yields_to=()
)
def copy_weak_keys(cloner: Cloner, x: Any) -> Any:
    y = cloner.memo[id(x)] = type(x)()
    for key, value in list(x.items()):
        y[cloner.rebind(key)] = cloner.copy(value)
    return y


@interface.copy.register("weakref.WeakSet")
def copy_weak_set(cloner: Cloner, x: Any) -> Any:
    y = cloner.memo[id(x)] = type(x)()
    y.update([cloner.rebind(member) for member in list(x)])
    return y
