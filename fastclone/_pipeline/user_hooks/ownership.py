"""Tells what a copy hook has made for the copy from what it has only attached to it."""

from __future__ import annotations

import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..._graph import closures as _callables
from ..._graph import objects as _graph
from ..._graph.objects import is_a
from ..._internals import refcounts as references
from ..index import Index

_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})


class Rebuilt(NamedTuple):
    """What a rebuild leaves behind."""

    source: Any
    result: Any
    # Each object whose class's own hook has run, and what came of it.
    hooked: list[tuple[Any, Any]]
    # The `id` of each object that the memo has as a copy.
    copies: set[int]
    # By `id`: what is shared, and both sides of each tensor and callable that the rules reached.
    known: dict[int, Any]


class Scope(NamedTuple):
    """The part of a copy that leads to tensors which are not known."""

    # Where it starts.
    roots: list[Any]
    # By `id`, where it ends.
    stops: dict[int, Any]
    # The `id` of each object in it that something outside the copy holds too.
    outside: set[int]


def tensors_under(root: Any, stops: dict[int, Any]) -> tuple[Index, list[Tensor]]:
    """An index of `root`, and all of its tensors, with those that its callables hold."""
    index = Index(root, stops)
    held = list(_callables.reachable(index.others, lambda carrier: id(carrier) not in stops))
    captured = Index(held, stops).tensors if held else []
    return index, list({id(t): t for t in (*index.tensors, *captured)}.values())


def scope_of(rebuilt: Rebuilt, originals: dict[int, Any]) -> Scope:
    """`originals` has all of the source, by `id`."""
    stops = {**rebuilt.known, **originals}
    own = _own(rebuilt, stops)

    # Made anew each time: a list kept here would pass for an outside holder of the strangers.
    def roots() -> list[Any]:
        return [*own, *_strangers(rebuilt).values()]

    # Neither the copy's rebuilt callables nor `rebuilt` itself is a holder outside the copy.
    callables = {
        key: obj
        for key, obj in rebuilt.known.items()
        if key in rebuilt.copies and key not in originals and is_a(obj, _callables.CAPTURING)
    }
    holders, ends = [*own, *callables.values(), rebuilt, rebuilt.hooked], stops.keys() - callables
    outside = references.past_garbage(
        lambda: references.held_from_outside(holders, ends),
        set(map(id, tensors_under(roots(), stops)[1])),
    )
    return Scope(roots(), stops, outside)


def _strangers(rebuilt: Rebuilt) -> dict[int, Any]:
    """By `id`, each hook's result of a class that its source is not of. It may be a global."""
    unlike = ((old, new) for old, new in rebuilt.hooked if not is_like(old, new))
    return {id(new): new for old, new in unlike if not is_a(old, type(new))}


def _own(rebuilt: Rebuilt, stops: dict[int, Any]) -> list[Any]:
    """The objects that are sure to be the copy's own. Adds to `stops` as it goes.

    It walks on from each hook's result, in step with the source. What stands where its like does
    in the source is a copy, whoever else lists it. A tensor is left to its reference count, as the
    copy can be given another if it proves to be a global.
    """
    hooked = [(old, new) for old, new in rebuilt.hooked if id(new) not in stops]
    strangers = _strangers(rebuilt)
    roots = {id(new): new for _, new in hooked if id(new) not in strangers}
    # Whatever these hold is found when their own turn comes.
    ends = {**stops, **roots}
    queue = deque([*hooked, (rebuilt.source, rebuilt.result)])
    seen: dict[tuple[int, bool], Any] = {}
    while queue:
        old, new = queue.popleft()
        key = id(new)
        if old is new:
            stops[key] = new
        is_paired = is_like(old, new)
        if key in stops or (key, is_paired) in seen:
            continue
        seen[key, is_paired] = new
        is_copy = (key in rebuilt.copies or new is rebuilt.result) and key not in strangers
        if is_copy and key not in roots:
            # Asked natively, which spares a walk through all that no hook has touched.
            if _is_empty(new) or not tensors_under(new, ends)[1]:
                stops[key] = ends[key] = new
                continue
            roots[key] = ends[key] = new
        elif is_paired and not is_a(new, Tensor):
            roots[key] = new
        partners = dict(_named(old)) if is_paired else {}
        queue += ((partners.get(name), value) for name, value in _named(new))
    return list(roots.values())


def _is_empty(obj: Any) -> bool:
    return type(obj) in _PLAIN_CONTAINERS and not obj and not _graph.attributes(obj)


def _named(obj: Any) -> Iterator[tuple[str | int, Any]]:
    """Its parts by name, and what it captures by position."""
    captured = _callables.captures(obj) if is_a(obj, _callables.CAPTURING) else ()
    yield from ((position, value) for position, (_, value) in enumerate(captured))
    yield from ((p.name, p.value) for p in _graph.parts(obj) if type(p.value) not in _graph.SCALARS)


def is_like(old: Any, new: Any) -> bool:
    if type(old) is type(new) is types.FunctionType:
        return bool(old.__code__ is new.__code__)
    # By name, since parametrize and FX make a class for each instance.
    old_name, new_name = ((cls.__module__, cls.__qualname__) for cls in (type(old), type(new)))
    return old_name == new_name


def own_parts(scope: Scope) -> Iterator[tuple[Any, _graph.Part]]:
    """Each part of each object that is the copy's own, after that object."""

    def is_own(obj: Any) -> bool:
        return id(obj) not in scope.stops and id(obj) not in scope.outside

    _, *reached = (obj for _, obj in _graph.walk(scope.roots, is_own))
    return ((holder, part) for holder in filter(is_own, reached) for part in _graph.parts(holder))
