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

from . import classes, handles, memory, torch_nn

_CHILDLESS = frozenset({type(None), bool, int, float, str, bytes, types.CodeType})
# Without the GIL, references to a class and its `__mro__` are not counted, and they report more.
_UNCOUNTED = 1 << 29
_CODE_FIELDS = {
    id(types.GeneratorType): "gi_code",
    id(types.CoroutineType): "cr_code",
    id(types.AsyncGeneratorType): "ag_code",
    # Before Python 3.11, it is their frame that holds the cells.
    **({id(types.FrameType): "f_code"} if sys.version_info < (3, 11) else {}),
}


def variables_of_running_functions() -> set[tuple[str, int]]:
    """Those that closures can see, on any thread: the name, and the `id` of a closure's code."""
    pending: list[tuple[str, types.CodeType]] = []
    frame: types.FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            pending += [(name, frame.f_code) for name in frame.f_code.co_cellvars]
            frame = frame.f_back
    found = set()
    for name, code in pending:
        for inner in code.co_consts:
            if type(inner) is types.CodeType and name in inner.co_freevars:
                found.add((name, id(inner)))
                pending.append((name, inner))
    return found


def cells_in_use(cells: list[Any], names: set[str], is_end: Callable[[Any], bool]) -> set[int]:
    """The `id` of each cell, of variables so named, that a generator or a live closure can see.

    A closure that only its own cycle keeps alive does not count: a copy must not depend on when the
    collector last ran, and a collection takes far longer. Nor does one that `is_end`.
    """
    # The first argument keeps another thread that asks this from seeming to hold a closure.
    holders = gc.get_referrers(object(), *cells)
    paused = [gc.get_referents(h) for h in holders if not names.isdisjoint(_closed_over(h))]
    closures = [h for h in holders if type(h) is tuple and set(map(type, h)) == {types.CellType}]
    del holders
    alive = held_from_outside([closures], is_end)
    return {
        id(cell) for seen in (*paused, *(c for c in closures if id(c) in alive)) for cell in seen
    }


def _closed_over(obj: Any) -> tuple[str, ...]:
    """The variables that a generator or a coroutine shares with closures."""
    field = _CODE_FIELDS.get(id(type(obj)))
    return () if field is None else (code := getattr(obj, field)).co_cellvars + code.co_freevars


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
        and not (count >= _UNCOUNTED and _goes_with_its_module(objects[key]))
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
    cls = type(obj)
    # A parametrized module's class leads back to that module.
    if handles.is_opaque(cls) and not _is_parametrized_class(obj):
        return ()
    found = gc.get_referents(obj)
    if classes.derives_from(cls, "torch.fx.graph_module.GraphModule"):
        # Its graph, which is not entered, holds it too.
        owner = getattr(vars(obj).get("_graph"), "owning_module", None)
        return [*found, obj] if owner is obj else found
    if cls is types.FunctionType:
        scopes = {id(getattr(obj, name)) for name in ("__globals__", "__builtins__")}
        return [part for part in found if id(part) not in scopes]
    return found


def _is_parametrized_class(obj: Any) -> bool:
    return issubclass(type(obj), type) and torch_nn.is_parametrized(obj)


def _goes_with_its_module(obj: Any) -> bool:
    """Whether it is a parametrized module's own class, or that class's `__mro__`."""
    cls = obj[0] if type(obj) is tuple and obj else obj
    return _is_parametrized_class(cls) and (obj is cls or obj is classes.bases_of(cls))


def _holds_itself(obj: Any) -> int:
    """In some versions of torch a tensor that C++ holds, as a view's base is, counts one more."""
    if not issubclass(type(obj), torch.Tensor):
        return 0
    with memory.unobserved():
        return _self_references() if obj._use_count() > 1 else 0


@functools.cache
def _self_references() -> int:
    holder, grad = torch.empty(0, device="cpu"), torch.empty(0, device="cpu")
    before = sys.getrefcount(grad)
    holder.grad = grad
    return sys.getrefcount(grad) - before
