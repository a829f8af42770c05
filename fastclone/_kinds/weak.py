"""Weak containers, which hold the copies of those members that are part of the source."""

from __future__ import annotations

from typing import Any

from .._graph.kind import Kind
from .._pipeline.cloner import Cloner


class WeakValues(Kind, of=["weakref.WeakValueDictionary"]):
    yields_to = ()

    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.memo[id(x)] = type(x)()
        for key, value in list(x.items()):
            y[cloner.copy(key)] = cloner.rebind(value)
        return y


class WeakKeys(Kind, of=["weakref.WeakKeyDictionary", "torch.utils.weak.WeakIdKeyDictionary"]):
    yields_to = ()

    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.memo[id(x)] = type(x)()
        for key, value in list(x.items()):
            y[cloner.rebind(key)] = cloner.copy(value)
        return y


class WeakSet(Kind, of=["weakref.WeakSet"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.memo[id(x)] = type(x)()
        y.update([cloner.rebind(member) for member in list(x)])
        return y
