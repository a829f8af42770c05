"""`clone`'s one warning: of the callables in a copy that still reach the source."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

from torch import Tensor

from . import _graph, _leaks, _overlap
from ._errors import show, warn_caller
from ._policy import Policy

_MOST_LINES = 5

# By the `id` of the part of the source that gives it a path: that part, and the way back.
Leaks = dict[int, tuple[Any, _leaks.Route]]


def find(policy: Policy, left_behind: Container[int]) -> Leaks:
    """`left_behind` has the `id` of each part of the source that a hook copied without the memo."""
    memo = policy.memo

    def in_source(obj: Any) -> bool:
        return memo.get(id(obj), obj) is not obj or id(obj) in left_behind

    @functools.cache
    def copies() -> set[int]:
        return set(map(id, memo.values()))

    @functools.cache
    def copied_memory() -> _overlap.Atlas[bool]:
        copied = filter(in_source, policy.index.tensors)
        return _overlap.Atlas((t, True) for t in copied if id(t) not in policy.selection.aliased)

    leaks: Leaks = {}
    clean: _leaks.Visited = {}
    for part, stored in policy.callables:
        route = _leaks.route_to_source(
            stored,
            in_source,
            in_copy=lambda obj: id(obj) in copies(),
            is_tied=lambda tensor: copied_memory().find(tensor) is not None,
            clean=clean,
        )
        if route is not None:
            leaks[id(part)] = part, route
    return leaks


def warn(source: Any, leaks: Leaks) -> None:
    paths = {id(obj): path for path, obj in _graph.walk(source)}
    lines: list[str] = []
    ways_out: set[str] = set()
    for key, (part, route) in leaks.items():
        name, way_out = show(paths.get(key, "")), "select the callable with share= or drop="
        if _graph.is_a(part, Tensor):
            # It has no path of its own, and this one would select the parameter.
            name, way_out = f"a post-accumulate hook of {name}", "remove the hook before copying"
        ways_out.add(way_out)
        lines.append(
            f"{name} reaches the source's {type(route.target).__qualname__} "
            f"through {route.through or 'an outside object'}"
        )
    more = f", and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
    warn_caller(
        f"the copy is still tied to its source: {'; '.join(lines[:_MOST_LINES])}{more}. Let the "
        "callable hold the object itself (in a closure, a default, a partial or a bound method), "
        f"or {', or '.join(sorted(ways_out))}."
    )
