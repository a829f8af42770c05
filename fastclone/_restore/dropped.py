"""The places in a snapshot that hold None for something that was dropped."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Container
from typing import Any

from torch import nn

from .. import _graph
from .._graph import ABSENT, DroppedPlaces, interface, is_a
from .._graph.paths import Place
from .._internals import classes, torch_nn
from .._pipeline.index import Inventory

_COPYABLE = (*_graph.CONTAINERS, types.SimpleNamespace, functools.partial)


def find_dropped(source: Any, template: Any, drops: list[Place]) -> DroppedPlaces:
    """The places in `template` that hold None where `source` has something."""
    found: dict[int, set[str]] = {}
    dropped = (m.holder.value if m.holder and m.is_constant else m.value for m in drops)
    may_lack = Inventory(source, {}, list_all=False, notes_holders=True).leads_to(map(id, dropped))
    pairs = _graph.walk_pairs(template, source, lambda kept, old: kept is not old and may_lack(old))
    for kept, original, name, _, holders in pairs:
        if kept is None and original is not None and original is not ABSENT and holders:
            found.setdefault(id(holders.old), set()).add(name)
    return found


class Filler:
    """Fills dropped places with what the target has there, so that a restore leaves them alone."""

    def __init__(self, dropped_places: DroppedPlaces) -> None:
        self._dropped_places = dropped_places
        self._filled: dict[int, Any] = {}
        # The `id`s of the saved objects that lack something which the target has.
        self._wanting: set[int] = set()
        # The `id`s of the stand-ins for which the target lacked something.
        self._partly_filled: set[int] = set()
        # By `id`, what has been taken from the target. It must go back as it is, uncopied.
        self.borrowed: dict[int, Any] = {}

    def filled(self, saved: Any, live: Any) -> Any:
        """A stand-in for `saved`, or itself if it has no place to fill. Neither is changed."""
        if (
            not self._dropped_places
            or live is None
            or live is saved
            or type(saved) in _graph.SCALARS
        ):
            return saved
        if id(saved) in self._filled:
            return self._filled[id(saved)]
        self._filled[id(saved)] = saved
        dropped_places, theirs, changes = (
            self._dropped_places.get(id(saved), set()),
            _graph.named_parts(live),
            {},
        )
        for name, value, is_public in _graph.parts(saved):
            if not is_public or (held := theirs.get(name)) is None:
                continue
            if name in dropped_places:
                changes[name] = self.borrowed[id(held)] = held
            elif (inner := self.filled(value, held)) is not value:
                changes[name] = inner
        if changes:
            self._wanting.add(id(saved))
            if (stand_in := _with_parts(saved, changes)) is not None:
                self._filled[id(saved)] = stand_in
                if not dropped_places <= changes.keys():
                    self._partly_filled.add(id(stand_in))
        return self._filled[id(saved)]

    def with_stand_ins(self, links: dict[int, Any]) -> dict[int, Any]:
        """`links` maps saved objects by `id`. Their stand-ins are mapped to the same."""
        return links | {id(self._filled[key]): links[key] for key in self._wanting & links.keys()}

    def unfilled(self, state: Any, replaced: Container[int]) -> list[str]:
        """The paths in `state` that would still lose a live value: no stand-in was put there."""
        reached = _graph.walk(state, lambda obj: id(obj) not in replaced) if self._wanting else ()
        return [path for path, o in reached if id(o) in self._wanting and id(o) not in replaced]

    def lacks_a_part(self, obj: Any) -> bool:
        """Whether a part of a result of `filled` is left with one of its own."""
        return id(obj) in self._dropped_places or id(obj) in self._partly_filled


def _can_stand_in_for(obj: Any) -> bool:
    """Not for a tensor or any other object whose state is partly in C."""
    if interface.hidden_parts.find(type(obj)):
        return False
    return classes.native_new(type(obj)) is object.__new__ or is_a(obj, _COPYABLE)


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
        stand_in = copy.copy(obj)
    else:
        stand_in = object.__new__(type(obj))
        own = _graph.attributes(stand_in)
        own.update(_graph.attributes(obj))
        if is_a(obj, nn.Module):
            own.update((name, copy.copy(own[name])) for name in torch_nn.REGISTRIES)
        for slot, value in _graph.slots(obj):
            slot.__set__(stand_in, value)
    if is_a(obj, functools.partial):
        parts = _graph.named_parts(obj) | changes
        own = dict(_graph.attributes(obj))
        stand_in.__setstate__((parts["func"], parts["args"], parts["keywords"], own))
        changes = {name: value for name, value in changes.items() if name in own}
    return None if _graph.replace(stand_in, changes) else stand_in
