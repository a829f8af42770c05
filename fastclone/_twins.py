"""Pairs the tensors of two modules by position, in the usual case that they are twins.

Twins have the same names in the same order, and all their state in parameters and buffers. Pairing
them needs no name and no Python loop over modules, which would take longer than the writes.
"""

from __future__ import annotations

import operator
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from ._adapters import loading, sharding, stock

_Sides = tuple[list[Any], list[Any]]

_GETTERS = [operator.itemgetter(name) for name in stock.REGISTRIES]


class Twins(NamedTuple):
    """Each holds the target's, then the source's."""

    parameters: _Sides
    buffers: _Sides
    fsdp_modules: _Sides


def pair(target: Any, source: Any) -> Twins | None:
    """None if they are not twins."""
    fsdp_modules: _Sides = (sharding.enclosing(target), sharding.enclosing(source))
    fsdp_classes: set[type] = set()
    parameters: _Sides = ([], [])
    buffers: _Sides = ([], [])
    level: _Sides | None = ([target], [source])
    seen: set[Any] = set()
    classes: set[type] = set()
    while level is not None and level[0]:
        new_classes = {*map(type, level[0]), *map(type, level[1])} - classes
        if not all(map(loading.is_plain, new_classes)):
            return None
        classes |= new_classes
        fsdp_classes.update(filter(sharding.is_fsdp2, new_classes))
        for found, modules in zip(fsdp_modules, level, strict=True) if fsdp_classes else ():
            found += (module for module in modules if type(module) in fsdp_classes)
        children: _Sides = ([], [])
        ours, theirs = (list(map(vars, modules)) for modules in _unseen(level, seen))
        for get, (targets, sources) in zip(_GETTERS, (parameters, buffers, children), strict=True):
            old, new = list(map(get, ours)), list(map(get, theirs))
            if list(map(len, old)) != list(map(len, new)):
                return None
            old, new = list(filter(None, old)), list(filter(None, new))
            if list(chain.from_iterable(old)) != list(chain.from_iterable(new)):
                return None
            targets += chain.from_iterable([registry.values() for registry in old])
            sources += chain.from_iterable([registry.values() for registry in new])
        level = _without_holes(children)
    whole_parameters, whole_buffers = _without_holes(parameters), _without_holes(buffers)
    if level is None or whole_parameters is None or whole_buffers is None:
        return None
    return Twins(whole_parameters, whole_buffers, fsdp_modules)


def _unseen(level: _Sides, seen: set[Any]) -> _Sides:
    """Drops repeated pairs, so that a cycle ends. Only a repeated target makes it look for them."""
    expected = len(seen) + len(level[0])
    seen.update(map(id, level[0]))
    if len(seen) == expected:
        return level
    pairs = {(id(t), id(s)): (t, s) for t, s in zip(*level, strict=True)}
    new = [pair for key, pair in pairs.items() if key not in seen]
    seen.update(pairs)
    return [t for t, _ in new], [s for _, s in new]


def _without_holes(sides: _Sides) -> _Sides | None:
    """Drops entries such as `bias=None`, which must be None on both sides."""
    ours, theirs = (list(map(operator.is_not, side, repeat(None))) for side in sides)
    if ours != theirs:
        return None
    return sides if all(ours) else (list(compress(sides[0], ours)), list(compress(sides[1], ours)))
