"""Holes: the places in a snapshot that hold None for something that was dropped."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Container
from typing import Any

from torch import nn

from .._adapters import script_parts as script
from .._graph import objects as _graph
from .._graph.objects import Holes, is_a
from .._internals import classes as stock

_COPYABLE = (*_graph.CONTAINERS, types.SimpleNamespace, functools.partial)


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
        # The `id`s of the saved objects that lack something which the target has.
        self._wanting: set[int] = set()
        # The `id`s of the stand-ins for which the target lacked something.
        self._partly_filled: set[int] = set()
        # By `id`, what has been taken from the target. It must go back as it is, uncopied.
        self.borrowed: dict[int, Any] = {}

    def filled(self, saved: Any, live: Any) -> Any:
        """A stand-in for `saved`, or itself if it has no hole to fill. Neither is changed."""
        if not self._holes or live is None or live is saved or type(saved) in _graph.SCALARS:
            return saved
        if id(saved) in self._filled:
            return self._filled[id(saved)]
        self._filled[id(saved)] = saved
        holes, theirs, changes = self._holes.get(id(saved), set()), _graph.named_parts(live), {}
        for name, value, is_public in _graph.parts(saved):
            if not is_public or (held := theirs.get(name)) is None:
                continue
            if name in holes:
                changes[name] = self.borrowed[id(held)] = held
            elif (inner := self.filled(value, held)) is not value:
                changes[name] = inner
        if changes:
            self._wanting.add(id(saved))
            if (stand_in := _with_parts(saved, changes)) is not None:
                self._filled[id(saved)] = stand_in
                if not holes <= changes.keys():
                    self._partly_filled.add(id(stand_in))
        return self._filled[id(saved)]

    def with_stand_ins(self, links: dict[int, Any]) -> dict[int, Any]:
        """`links` maps saved objects by `id`. Their stand-ins are mapped to the same."""
        return links | {id(self._filled[key]): links[key] for key in self._wanting & links.keys()}

    def unfilled(self, state: Any, replaced: Container[int]) -> list[str]:
        """The paths in `state` that would still lose a live value: no stand-in was put there."""
        reached = _graph.walk(state, lambda obj: id(obj) not in replaced) if self._wanting else ()
        return [path for path, o in reached if id(o) in self._wanting and id(o) not in replaced]

    def has_hole(self, obj: Any) -> bool:
        """Whether a part of a result of `filled` is left with one of its own."""
        return id(obj) in self._holes or id(obj) in self._partly_filled


def _can_stand_in_for(obj: Any) -> bool:
    """Not for a tensor or any other object whose state is partly in C."""
    if script.is_scripted(obj):
        return False
    return stock.native_new(type(obj)) is object.__new__ or is_a(obj, _COPYABLE)


def _with_parts(obj: Any, changes: dict[str, Any]) -> Any:
    """Like `obj` but for these parts, or None if no such object can be made."""
    if type(obj) is types.MethodType:
        parts = _graph.named_parts(obj) | changes
        return types.MethodType(parts["__func__"], parts["__self__"])
    if not _can_stand_in_for(obj):
        return None
    if is_a(obj, tuple):
        return _graph.tuple_with(obj, changes)
    if is_a(obj, _COPYABLE):
        twin = copy.copy(obj)
    else:
        twin = object.__new__(type(obj))
        own = _graph.attributes(twin)
        own.update(_graph.attributes(obj))
        if is_a(obj, nn.Module):
            own.update((name, copy.copy(own[name])) for name in stock.REGISTRIES)
        for slot, value in _graph.slots(obj):
            slot.__set__(twin, value)
    if is_a(obj, functools.partial):
        parts = _graph.named_parts(obj) | changes
        own = dict(_graph.attributes(obj))
        twin.__setstate__((parts["func"], parts["args"], parts["keywords"], own))
        changes = {name: value for name, value in changes.items() if name in own}
    return None if _graph.replace(twin, changes) else twin
