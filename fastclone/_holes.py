"""Holes: the places in a snapshot that hold None for something that was dropped."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn

from . import _graph
from ._adapters import stock
from ._graph import Holes, is_a


def find(source: Any, template: Any) -> Holes:
    """The places in `template` that hold None where `source` has something."""
    found: dict[int, set[str]] = {}
    seen = {id(template): template}
    stack = [(source, template)]
    while stack:
        old, new = stack.pop()
        originals = _graph.named_parts(old)
        for name, value, _ in _graph.parts(new):
            if (original := originals.get(name)) is None or original is value:
                continue
            if value is None:
                found.setdefault(id(new), set()).add(name)
            elif id(value) not in seen:
                seen[id(value)] = value
                stack.append((original, value))
    return found


class Filler:
    """Fills holes with what the target has there, so that a restore leaves them as they are."""

    def __init__(self, holes: Holes) -> None:
        self._holes = holes
        self._filled: dict[int, Any] = {}
        # By `id`, what has been taken from the target. It must go back as it is, uncopied.
        self.borrowed: dict[int, Any] = {}

    def filled(self, saved: Any, live: Any) -> Any:
        """A stand-in for `saved`, or itself if it has no hole to fill. Neither is changed."""
        if not self._holes or live is None or live is saved or type(saved) in _graph.SCALARS:
            return saved
        if id(saved) in self._filled:
            return self._filled[id(saved)]
        self._filled[id(saved)] = saved
        theirs, changes = _graph.named_parts(live), {}
        for name, value, is_public in _graph.parts(saved):
            if not is_public or (held := theirs.get(name)) is None:
                continue
            if name in self._holes.get(id(saved), ()):
                changes[name] = self.borrowed[id(held)] = held
            elif (inner := self.filled(value, held)) is not value:
                changes[name] = inner
        if changes:
            self._filled[id(saved)] = _with_parts(saved, changes)
        return self._filled[id(saved)]


def _with_parts(obj: Any, changes: dict[str, Any]) -> Any:
    if is_a(obj, tuple):
        return _graph.tuple_with(obj, changes)
    if is_a(obj, _graph.CONTAINERS):
        twin = copy.copy(obj)
    else:
        twin = object.__new__(type(obj))
        own = _graph.attributes(twin)
        own.update(_graph.attributes(obj))
        if is_a(obj, nn.Module):
            own.update((name, copy.copy(own[name])) for name in stock.REGISTRIES)
        for slot, value in _graph.slots(obj):
            slot.__set__(twin, value)
    _graph.replace(twin, changes)
    return twin
