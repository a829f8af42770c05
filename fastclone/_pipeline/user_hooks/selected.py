"""Finds out whether a copy hook has defeated `share` or `drop`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ... import _graph
from ..._errors import CloneError, where
from ..._graph import ABSENT, Pair, is_a
from ..._internals import memory, torch_nn
from ..cloner import Context, Replica
from ..share import weights_in


def check_applied(
    context: Context, replica: Replica, hooked: list[tuple[Any, Any]], may_ignore_memo: bool
) -> None:
    """Raises if a copy hook has made its own version of what was to be shared or dropped.

    `may_ignore_memo` is true if a `__deepcopy__` has run. A state hook is free to refill or to
    renumber a container that has lost an item, as long as it does not rebuild dropped weights.
    """
    selection, table = context.selection, replica.tensors
    expected = selection.memo_entries()
    # The other aliases are views that nobody selected, which a hook is free to make anew.
    expected.update(
        (k, table[k]) for k, t in selection.aliased.items() if isinstance(t, nn.Parameter)
    )
    copies = set(map(id, table.values()))

    def enters(old: Any, _: Any) -> bool:
        # A set's members have other positions in its copy.
        return id(old) not in expected and not is_a(old, (set, frozenset))

    def is_defeated(pair: Pair) -> bool:
        old, found = pair.old, pair.new
        if id(old) not in expected or found is ABSENT or type(found) in _graph.SCALARS:
            return False
        wanted = expected[id(old)]
        if wanted is None and not (may_ignore_memo or _are_rebuilt(old, found, copies)):
            return False
        # The gradients of a shared parameter add up only if it is one object.
        needs_identity = wanted is old and torch_nn.is_parameter(old)
        return found is not wanted and (needs_identity or not _is_alias(found, wanted))

    def defeats(source: Any, copy: Any) -> Iterator[Pair]:
        return filter(is_defeated, _graph.walk_pairs(source, copy, enters))

    # The walk from the root, which is often far longer, is needed only for the path.
    if any(defeats(*map(list, zip(*hooked, strict=True)))):
        for pair in defeats(context.source, replica.result):
            option = "drop" if expected[id(pair.old)] is None else "share"
            raise CloneError(
                f"cannot {option} {where(pair.path, pair.old)}: a copy hook of an object that "
                "holds it ignores the memo, or builds it anew. Make that hook hand it over as it "
                f"is, or let {option}= select that whole object.",
                pair.path,
            )


def _are_rebuilt(dropped: Any, found: Any, copies: set[int]) -> bool:
    """Whether weights that are none of the `copies` stand where some were dropped."""
    return bool(weights_in(dropped)) and not copies.issuperset(map(id, weights_in(found)))


def _is_alias(a: Any, b: Any) -> bool:
    are_views = all(is_a(t, Tensor) and memory.is_strided(t) for t in (a, b))
    with memory.no_torch_function():
        return are_views and memory.is_same_view(a, b)
