"""`clone`'s one warning: of the callables in a copy that still reach the source."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _graph, _leaks, _overlap
from ._adapters import hooks
from ._errors import show, warn_caller
from ._index import Index
from ._policy import Policy

_MOST_LINES = 5

_REBIND = (
    "let the callable hold the object itself (in a closure, a default, a partial or a bound "
    "method), or "
)
_SELECT = "select the callable with share= or drop="
_UNSHARE = (
    "share only the tensors of the module that runs it, or select the callable with share= too "
    "if this is meant"
)


class Leak(NamedTuple):
    # The part of the source that gives it a path.
    part: Any
    route: _leaks.Route
    way_out: str


# By the `id` of each one's part.
Leaks = dict[int, Leak]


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
            # A post-accumulate hook has no path of its own, and this one selects the parameter.
            is_on_tensor = _graph.is_a(part, Tensor)
            way_out = "remove the hook before copying" if is_on_tensor else _SELECT
            leaks[id(part)] = Leak(part, route, _REBIND + way_out)
    return leaks


def find_in_shared(index: Index, shared: dict[int, Any]) -> Leaks:
    """A shared module's hooks are not rebuilt, so the copy runs them on the source's parts."""
    leaks: Leaks = {}
    clean: _leaks.Visited = {}
    for module in (obj for obj in shared.values() if _graph.is_a(obj, nn.Module)):
        for hook in (hook for _, hook in hooks.run_by(module) if id(hook) not in shared):
            route = _leaks.route_to_source(
                hook,
                in_source=lambda obj: id(obj) in index.members,
                in_copy=lambda obj: id(obj) in shared,
                is_tied=lambda _: False,
                clean=clean,
            )
            if route is not None:
                leaks[id(hook)] = Leak(hook, route, _UNSHARE)
    return leaks


def warn(source: Any, leaks: Leaks) -> None:
    paths = {id(obj): path for path, obj in _graph.walk(source)}
    lines: list[str] = []
    for key, (part, route, _) in leaks.items():
        name = show(paths.get(key, ""))
        if _graph.is_a(part, Tensor):
            name = f"a post-accumulate hook of {name}"
        lines.append(
            f"{name} reaches the source's {type(route.target).__qualname__} "
            f"through {route.through or 'what it holds'}"
        )
    more = f", and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
    ways_out = sorted({leak.way_out for leak in leaks.values()})
    warn_caller(
        f"the copy is still tied to its source: {'; '.join(lines[:_MOST_LINES])}{more}. "
        + " ".join(f"{way_out.capitalize()}." for way_out in ways_out)
    )
