"""`clone`'s warnings: of callables that still reach the source, and of tensors out of reach."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .. import _graph
from .._errors import show, warn_caller
from .._graph import backrefs, bytecode, closures, is_a
from .._internals import classes
from .cloner import Context, Replica
from .index import Index

_MOST_LINES = 5


class Backref(NamedTuple):
    # The part of the source that gives the callable a path.
    part: Any
    routes: list[backrefs.Route]
    # Whether its code stores anything, which the copy may count on.
    writes: bool
    # Whether something shared runs it, so that it was not rebuilt.
    is_in_shared: bool


def warn(context: Context, replica: Replica) -> None:
    if found := _find(context, replica):
        _warn_of_ties(context.source, found)
    if paths := replica.out_of_reach:
        more = f" and {len(paths) - _MOST_LINES} more" if len(paths) > _MOST_LINES else ""
        warn_caller(
            f"clone has left {', '.join(map(show, paths[:_MOST_LINES]))}{more} unchanged, with no "
            "option applied and no history cut: a copy hook attached an object that something "
            "outside the copy holds too. Let the hook copy that object, or change it yourself."
        )


def _find(context: Context, replica: Replica) -> list[Backref]:
    index, selection, cloner = context.index, context.selection, replica.cloner
    shared, callables = selection.shared, cloner.callables if cloner else []
    in_shared = [
        (obj if is_a(obj, Tensor) and not path else hook, hook)
        for obj, path, hook in backrefs.run_by_shared(shared)
    ]
    if not (callables or in_shared):
        return []
    made = set(map(id, cloner.memo.values())) if cloner else set()
    # A hook may hand on a part of the source as it is.
    in_result = functools.cache(lambda: Index(replica.result, shared).members)

    def owns(obj: Any) -> bool:
        return id(obj) in index.members

    def is_known(obj: Any) -> bool:
        return id(obj) in made or id(obj) in shared

    def source_beside(copy_owns: Callable[[Any], bool]) -> backrefs.Source:
        blocks = (b for b in (*index.tensors, *index.arrays) if id(b) not in selection.aliased)
        return backrefs.Source(
            owns, copy_owns, lambda: ((b, b) for b in blocks if not copy_owns(b))
        )

    starts = [(*found, False) for found in callables] + [(*found, True) for found in in_shared]
    # The more the copy owns, the fewer routes there are. So with none, the result needs no index.
    sieve = source_beside(is_known)
    if not any(sieve.routes_from(f) for _, f, _ in starts):
        return []
    source = source_beside(lambda obj: is_known(obj) or id(obj) in in_result())
    reaching = ((part, f, source.routes_from(f), is_shared) for part, f, is_shared in starts)
    found = [Backref(part, routes, _writes(f), s) for part, f, routes, s in reaching if routes]
    return list({id(backref.part): backref for backref in found}.values())


def _writes(start: Any) -> bool:
    held = [start, backrefs.call_of(type(start)), *closures.reachable([start])]
    return any(bytecode.names_in(f.__code__).writes for f in held if classes.is_users(f))


def _warn_of_ties(source: Any, found: list[Backref]) -> None:
    paths = {id(obj): path for path, obj in _graph.walk(source)}
    lines: list[str] = []
    for part, (route, *_), *_ in found[:_MOST_LINES]:
        name = show(paths.get(id(part), ""))
        if is_a(part, Tensor):
            name = f"a post-accumulate hook of {name}"
        lines.append(
            f"{name} reaches the source's {type(route.target).__qualname__} "
            f"through {route.through or 'what it holds'}"
        )
    more = f", and {len(found) - _MOST_LINES} more" if len(found) > _MOST_LINES else ""
    warn_caller(
        f"the copy is still tied to its source: {'; '.join(lines)}{more}. {_ways_out(found, paths)}"
    )


def _ways_out(found: list[Backref], paths: dict[int, str]) -> str:
    """Only those that leave a copy which works."""
    ways = []
    in_shared = [backref for backref in found if backref.is_in_shared]
    routes = (route for backref in in_shared for route in backref.routes)
    if len(in_shared) < len(found) or any("global" in route.through for route in routes):
        ways.append(
            "let the callable hold the object itself (in a closure, a default, a partial or a "
            "bound method)"
        )
    if in_shared:
        ways.append("share only the tensors of the module that runs it")
    advice = " and ".join(ways).capitalize()
    # A post-accumulate hook has no path of its own.
    if any(is_a(backref.part, Tensor) or not paths.get(id(backref.part)) for backref in found):
        return f"{advice}, or remove the hook before copying."

    shares, may_drop = [], not in_shared
    for part, routes_found, writes, _ in found:
        own, targets = paths[id(part)], [paths.get(id(target), "") for target, _ in routes_found]
        # To share the callable's own holder would leave nothing to copy.
        holds_it = any(not target or own.startswith(f"{target}.") for target in targets)
        if holds_it and writes:
            return f"{advice}."
        shares += [own] if holds_it else targets
        may_drop &= "_hooks." in own and not writes
    drops = _selector(paths[id(backref.part)] for backref in found)
    return (
        f"{advice}. Or add to share= or drop=: share={_selector(shares)} lets both models use the "
        f"source's{f', and drop={drops} leaves the hook out' if may_drop else ''}."
    )


def _selector(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    return repr(distinct[0] if len(distinct) == 1 else distinct)
