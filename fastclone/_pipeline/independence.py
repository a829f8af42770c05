"""Refuses a copy whose stored callables would go on using the source."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import _graph
from .._errors import CloneError, show
from .._graph import backrefs
from .._graph.routes import Route
from .cloner import Context, Replica
from .index import Index

# An error message lists at most this many paths.
_MOST_PATHS = 6


class _Tie(NamedTuple):
    # The source's callable, or the callable object.
    part: Any
    routes: list[Route]
    # Whether a shared object runs the callable, so that it could be neither rebuilt nor dropped.
    is_in_shared: bool


def refuse_if_tied(context: Context, replica: Replica) -> None:
    if ties := _find(context, replica):
        raise _error(context.source, replica.result, ties, context.selection.can_drop)


def _find(context: Context, replica: Replica) -> list[_Tie]:
    index, selection, cloner = context.index, context.selection, replica.cloner
    shared = selection.shared
    own = (
        [pair for pair in cloner.callables if id(pair[0]) not in cloner.left_out] if cloner else []
    )
    own = [(part, run) for part, run in own if run is not None and id(part) not in shared]
    stored = own + [(hook, hook) for _, _, hook in backrefs.run_by_shared(shared)]
    if not stored:
        return []
    made = set(map(id, cloner.memo.values())) if cloner else set()
    # A hook may hand on a part of the source as it is.
    in_result = functools.cache(lambda: Index(replica.result, shared).members)

    def is_in_copy(obj: Any) -> bool:
        if id(obj) in made or id(obj) in shared:
            return True
        return id(obj) in index.members and id(obj) in in_result()

    blocks = (b for b in (*index.tensors, *index.arrays) if id(b) not in selection.aliased)
    source = backrefs.Source(
        lambda obj: id(obj) in index.members,
        is_in_copy,
        lambda: ((b, b) for b in blocks if not is_in_copy(b)),
        shared,
    )
    found = source.ties([run for _, run in stored])
    ties = (_Tie(stored[at][0], routes, at >= len(own)) for at, routes in found)
    return list({id(tie.part): tie for tie in ties}.values())


def _error(source: Any, result: Any, ties: list[_Tie], can_drop: bool) -> CloneError:
    # A callable that a copy hook has made is only in the result.
    paths = {id(obj): path for root in (result, source) for path, obj in _graph.walk(root)}
    own = [paths.get(id(tie.part), "") for tie in ties]
    route = ties[0].routes[0]
    target = paths.get(id(route.target))
    what = (
        f"the source's {target!r}" if target else f"the source ({type(route.target).__qualname__})"
    )
    message = (
        f"cannot copy {show(own[0])}: it would go on using {what}, through "
        f"{route.through or 'what it holds'}."
    )
    if len(ties) > 1:
        message += f" So would {len(ties) - 1} more."
    ways = [
        "Let it use its arguments, or hold the object itself (in a closure, a default, a partial "
        "or a bound method)."
    ]
    if any(tie.is_in_shared for tie in ties):
        ways = ["Something that is shared runs it, so share only that part's tensors."]
    elif all(own) and can_drop:
        ways.append(f"Or pass drop={_selector(own)} to leave it out.")
    targets = [paths.get(id(route.target), "") for tie in ties for route in tie.routes]
    # Sharing the callable's own holder would leave nothing to copy, so that is not suggested.
    are_apart = (t and not any(path.startswith(f"{t}.") for path in own) for t in set(targets))
    if len(set(targets)) <= _MOST_PATHS and all(are_apart):
        ways.append(f"With share={_selector(targets)} both models use that part.")
    elif all(own):
        ways.append(f"With share={_selector(own)} it stays as it is.")
    return CloneError(" ".join([message, *ways]), *own)


def _selector(paths: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(paths))
    if len(distinct) > _MOST_PATHS:
        return "error.paths"
    return repr(distinct[0] if len(distinct) == 1 else distinct)
