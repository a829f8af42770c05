"""`clone`'s one warning: of the callables in a copy that still reach the source."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import show, warn_caller
from .._graph import backrefs as _leaks
from .._graph import objects as _graph
from .._graph.objects import is_a
from .index import Index
from .share import Selection

_MOST_LINES = 5


class Leak(NamedTuple):
    # The part of the source that gives the callable a path.
    part: Any
    routes: list[_leaks.Route]
    # Whether something shared runs it, so that it was not rebuilt.
    is_in_shared: bool


def find(
    index: Index,
    selection: Selection,
    result: Any,
    callables: list[tuple[Any, Any]],
    copies: Iterable[Any],
) -> list[Leak]:
    """`callables` has each one that was met in the rebuild, after its part of the source."""
    shared = selection.shared
    in_shared = [
        (obj if is_a(obj, Tensor) and not path else hook, hook)
        for obj in shared.values()
        for path, hook in _leaks.run_by(obj)
        if id(hook) not in shared
    ]
    if not (callables or in_shared):
        return []
    made = set(map(id, copies))
    # A hook may hand on a part of the source as it is.
    in_result = functools.cache(lambda: Index(result, shared).members)

    def owns(obj: Any) -> bool:
        return id(obj) in index.members

    def copy_owns(obj: Any) -> bool:
        return id(obj) in made or id(obj) in shared or (owns(obj) and id(obj) in in_result())

    def memory() -> Iterable[tuple[Any, Any]]:
        blocks = (*index.tensors, *index.arrays)
        return ((b, b) for b in blocks if id(b) not in selection.aliased and not copy_owns(b))

    source = _leaks.Source(owns, copy_owns, memory)
    leaks = [Leak(part, source.routes_from(stored), False) for part, stored in callables]
    leaks += (Leak(part, source.routes_from(hook), True) for part, hook in in_shared)
    return list({id(leak.part): leak for leak in leaks if leak.routes}.values())


def warn(source: Any, leaks: list[Leak]) -> None:
    paths = {id(obj): path for path, obj in _graph.walk(source)}
    lines: list[str] = []
    for part, (route, *_), _ in leaks[:_MOST_LINES]:
        name = show(paths.get(id(part), ""))
        if is_a(part, Tensor):
            name = f"a post-accumulate hook of {name}"
        lines.append(
            f"{name} reaches the source's {type(route.target).__qualname__} "
            f"through {route.through or 'what it holds'}"
        )
    more = f", and {len(leaks) - _MOST_LINES} more" if len(leaks) > _MOST_LINES else ""
    warn_caller(
        f"the copy is still tied to its source: {'; '.join(lines)}{more}. {_ways_out(leaks, paths)}"
    )


def _ways_out(leaks: list[Leak], paths: dict[int, str]) -> str:
    """Only those that leave a copy which works."""
    ways = []
    in_shared = [leak for leak in leaks if leak.is_in_shared]
    routes = (route for leak in in_shared for route in leak.routes)
    if len(in_shared) < len(leaks) or any("global" in route.through for route in routes):
        ways.append(
            "let the callable hold the object itself (in a closure, a default, a partial or a "
            "bound method)"
        )
    if in_shared:
        ways.append("share only the tensors of the module that runs it")
    advice = " and ".join(ways).capitalize()
    # A post-accumulate hook has no path of its own.
    if any(is_a(leak.part, Tensor) or not paths.get(id(leak.part)) for leak in leaks):
        return f"{advice}, or remove the hook before copying."

    def to_share(leak: Leak) -> list[str]:
        """What it reaches, unless that would share the callable's own holder."""
        own, targets = paths[id(leak.part)], [paths.get(id(t), "") for t, _ in leak.routes]
        holds_it = any(not target or own.startswith(f"{target}.") for target in targets)
        return [own] if holds_it else targets

    shares = _selector(path for leak in leaks for path in to_share(leak))
    choices = f"share={shares} lets both models use the source's"
    # The copy would miss a callable that fills a container for it, and a shared one stays.
    targets = (route.target for leak in leaks for route in leak.routes)
    if not in_shared and all(is_a(target, (nn.Module, Tensor)) for target in targets):
        drops = _selector(paths[id(leak.part)] for leak in leaks)
        choices += f", and drop={drops} leaves the callable out"
    return f"{advice}. Or add to share= or drop=: {choices}."


def _selector(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    return repr(distinct[0] if len(distinct) == 1 else distinct)
