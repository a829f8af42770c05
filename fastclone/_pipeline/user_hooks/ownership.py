"""Tells what a copy hook has made for the copy from what it has only attached to it."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ... import _graph
from ..._graph import backrefs, closures, is_a, is_like
from ..._internals import classes, refcounts
from ..index import Index, everything_in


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
    held = closures.reachable(index.others, lambda holder: id(holder) not in stops)
    captured = Index(held, stops).tensors if held else []
    return index, list(_graph.by_id((*index.tensors, *captured)).values())


def scope_of(rebuilt: Rebuilt, originals: dict[int, Any]) -> Scope:
    """`originals` has all of the source, by `id`."""
    stops = {**rebuilt.known, **originals}
    own = _own(rebuilt, stops)

    # Made anew each time: a list kept here would pass for an outside holder of the unlike.
    def roots() -> list[Any]:
        return [*own, *_unlike_results(rebuilt).values()]

    # Neither the copy's rebuilt callables nor `rebuilt` itself is a holder outside the copy.
    callables = {
        key: obj
        for key, obj in rebuilt.known.items()
        if key in rebuilt.copies and key not in originals and is_a(obj, closures.CAPTURING)
    }
    holders, ends = [*own, *callables.values(), rebuilt, rebuilt.hooked], stops.keys() - callables
    outside = refcounts.held_from_outside(holders, lambda obj: id(obj) in ends)
    doubtful = outside.intersection(map(id, tensors_under(roots(), stops)[1]))
    if doubtful and not doubtful <= _named_by_hooks(rebuilt):
        # The holder may be garbage, and a copy must not depend on when the collector last ran.
        gc.collect()
        outside = refcounts.held_from_outside(holders, lambda obj: id(obj) in ends)
    return Scope(roots(), stops, outside)


def _named_by_hooks(rebuilt: Rebuilt) -> set[int]:
    """The `id` of all that the hooked classes and their code can reach, such as a global."""
    bases = {base for old, _ in rebuilt.hooked for base in classes.bases_of(type(old))}
    own = (base for base in bases if not classes.is_library(base.__module__))
    members = [member for base in own for member in classes.namespace_of(base).values()]
    functions = filter(classes.is_users, members)
    named = (route.target for f in functions for route in backrefs.routes(f, lambda _: False))
    return set(everything_in([*members, *named]))


def _unlike_results(rebuilt: Rebuilt) -> dict[int, Any]:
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
    unlike = _unlike_results(rebuilt)
    roots = {id(new): new for _, new in hooked if id(new) not in unlike}
    # Whatever these hold is found when their own turn comes.
    ends = {**stops, **roots}
    seen: set[tuple[int, bool]] = set()

    def enters(new: Any, old: Any) -> bool:
        key, is_paired = id(new), is_like(old, new)
        if old is new:
            stops[key] = new
        if key in stops or (key, is_paired) in seen:
            return False
        seen.add((key, is_paired))
        is_copy = (key in rebuilt.copies or new is rebuilt.result) and key not in unlike
        if is_copy and key not in roots:
            # Asked natively, which spares a walk through all that no hook has touched.
            if _graph.is_empty(new) or not tensors_under(new, ends)[1]:
                stops[key] = ends[key] = new
                return False
            roots[key] = ends[key] = new
        elif is_paired and not is_a(new, Tensor):
            roots[key] = new
        return True

    for old, new in (*hooked, (rebuilt.source, rebuilt.result)):
        deque(_graph.walk_pairs(new, old, enters, _parts_and_captures, is_like), maxlen=0)
    return list(roots.values())


def _parts_and_captures(obj: Any) -> list[_graph.Part]:
    captured = closures.captures(obj) if is_a(obj, closures.CAPTURING) else ()
    return [(f"<{at}>", value, True) for at, (_, value) in enumerate(captured)] + _graph.parts(obj)


def own_parts(scope: Scope) -> Iterator[tuple[Any, _graph.Part]]:
    """Each part of each object that is the copy's own, after that object."""

    def is_own(obj: Any) -> bool:
        return id(obj) not in scope.stops and id(obj) not in scope.outside

    _, *reached = (obj for _, obj in _graph.walk(scope.roots, is_own))
    return ((holder, part) for holder in filter(is_own, reached) for part in _graph.parts(holder))
