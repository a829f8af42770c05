"""Tells, by reference counts, which parts of a graph something outside it holds too."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from . import classes as stock
from . import handles

_CHILDLESS = frozenset({type(None), bool, int, float, str, bytes, types.CodeType})


def past_garbage(find_held: Callable[[], set[int]], watched: Iterable[int]) -> set[int]:
    """The `id`s that `find_held` gives, but no watched one that only garbage holds.

    A copy must not depend on when the collector last ran. A collection is slow, so it is kept for
    when it could change the answer.
    """
    held = find_held()
    if held.isdisjoint(watched):
        return held
    gc.collect()
    return find_held()


def held_from_outside(roots: list[Any], stops: Container[int]) -> set[int]:
    """The `id` of each object under `roots` that can also be reached without passing through one.

    `stops` are not looked at. The caller must hold none of the objects but the roots.
    """
    objects, holders = _explore(roots, stops)
    # The first has no holder, and so shows how many references the counting itself makes.
    unheld, *counts = map(sys.getrefcount, objects.values())
    pending = [
        key
        for key, count in zip(list(objects)[1:], counts, strict=True)
        if count > unheld + holders[key] + _holds_itself(objects[key])
    ]
    outside = set(pending)
    while pending:
        inner = (objects.keys() & map(id, _referents(objects[pending.pop()]))) - outside
        outside |= inner
        pending += inner
    return outside


def _explore(roots: list[Any], stops: Container[int]) -> tuple[dict[int, Any], Counter[int]]:
    """What lies under the roots, by `id`, and how many references to each the graph has."""
    objects: dict[int, Any] = {0: object()}
    holders: Counter[int] = Counter()
    distinct = {id(root): root for root in roots if id(root) not in stops}
    stack = list(distinct.values())
    while stack:
        for obj in _referents(stack.pop()):
            if type(obj) not in _CHILDLESS and id(obj) not in stops and id(obj) not in distinct:
                holders[id(obj)] += 1
                if id(obj) not in objects:
                    objects[id(obj)] = obj
                    stack.append(obj)
    return objects, holders


def _referents(obj: Any) -> Iterable[Any]:
    # A parametrized module's class leads back to that module.
    if handles.is_opaque(type(obj)) and not _is_parametrized_class(obj):
        return ()
    found = gc.get_referents(obj)
    if handles.derives_from(type(obj), "torch.fx.graph_module", "GraphModule"):
        # Its graph, which is not entered, holds it too.
        owner = getattr(vars(obj).get("_graph"), "owning_module", None)
        return [*found, obj] if owner is obj else found
    if type(obj) is types.FunctionType:
        scopes = {id(getattr(obj, name)) for name in ("__globals__", "__builtins__")}
        return [part for part in found if id(part) not in scopes]
    return found


def _is_parametrized_class(obj: Any) -> bool:
    return issubclass(type(obj), type) and stock.is_parametrized(obj)


def _holds_itself(obj: Any) -> int:
    """In some versions of torch a tensor that C++ holds, as a view's base is, counts one more."""
    return _self_references() if issubclass(type(obj), torch.Tensor) and _is_held(obj) else 0


def _is_held(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(tensor._use_count() > 1)


@functools.cache
def _self_references() -> int:
    holder, grad = torch.empty(0, device="cpu"), torch.empty(0, device="cpu")
    before = sys.getrefcount(grad)
    holder.grad = grad
    return sys.getrefcount(grad) - before
