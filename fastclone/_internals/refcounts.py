"""Tells, by reference counts, which parts of a graph something outside it holds too."""

from __future__ import annotations

import functools
import gc
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import classes, handles, torch_nn

_CHILDLESS = frozenset({type(None), bool, int, float, str, bytes, types.CodeType})


def held_by_garbage(cells: list[Any], is_end: Callable[[Any], bool]) -> Counter[int]:
    """By `id`, how many closures that only their own cycle keeps alive hold each of these cells.

    A copy must not depend on when the collector last ran, and a collection takes far longer.
    """
    closures = [holder for holder in gc.get_referrers(*cells) if type(holder) is tuple]
    alive = held_from_outside([closures], is_end)
    dead = (closure for closure in closures if id(closure) not in alive and not is_end(closure))
    return Counter(id(cell) for closure in dead for cell in closure)


def held_from_outside(roots: list[Any], is_end: Callable[[Any], bool]) -> set[int]:
    """The `id` of each object under `roots` that can also be reached without passing through one.

    An end is not looked at. The caller must hold none of the objects but the roots.
    """
    objects, holders = _explore(roots, is_end)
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


def _explore(
    roots: list[Any], is_end: Callable[[Any], bool]
) -> tuple[dict[int, Any], Counter[int]]:
    """What lies under the roots, by `id`, and how many references to each the graph has."""
    objects: dict[int, Any] = {0: object()}
    holders: Counter[int] = Counter()
    distinct = {id(root): root for root in roots if not is_end(root)}
    stack = list(distinct.values())
    while stack:
        for obj in _referents(stack.pop()):
            if type(obj) not in _CHILDLESS and id(obj) not in distinct and not is_end(obj):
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
    if classes.derives_from(type(obj), "torch.fx.graph_module.GraphModule"):
        # Its graph, which is not entered, holds it too.
        owner = getattr(vars(obj).get("_graph"), "owning_module", None)
        return [*found, obj] if owner is obj else found
    if type(obj) is types.FunctionType:
        scopes = {id(getattr(obj, name)) for name in ("__globals__", "__builtins__")}
        return [part for part in found if id(part) not in scopes]
    return found


def _is_parametrized_class(obj: Any) -> bool:
    return issubclass(type(obj), type) and torch_nn.is_parametrized(obj)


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
