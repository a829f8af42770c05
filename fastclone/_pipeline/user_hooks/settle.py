"""All that follows a copy hook, in order."""

from __future__ import annotations

from typing import Any

from ... import _graph
from ..._graph import closures, is_a
from ..cloner import Context, Replica
from .callables import revisit_callables
from .ownership import Rebuilt
from .results import apply_options
from .selected import check_applied


def settle(context: Context, replica: Replica) -> None:
    cloner, selection, options = replica.cloner, context.selection, context.options
    hooked, memo = (cloner.hooked(), cloner.memo) if cloner else ([], {})
    if cloner and cloner.ran_deepcopy_hook:
        revisit_callables(cloner, replica.result)
    if cloner and hooked and (selection.shares_memory or selection.drops):
        check_applied(context, replica, hooked, cloner.ran_deepcopy_hook)
    has_options = options.converts or options.allocate or options.requires_grad is not None
    # The walker alone makes no tensor.
    if replica.has_history or (cloner and has_options):
        copies, known = set(map(id, memo.values())), _known(context, replica)
        rebuilt = Rebuilt(context.source, replica.result, hooked, copies, known)
        # These references would pass for those of a holder outside the copy.
        memo.clear()
        replica.result = None
        replica.out_of_reach = apply_options(context, rebuilt)
        replica.result = rebuilt.result


def _known(context: Context, replica: Replica) -> dict[int, Any]:
    index, cloner = context.index, replica.cloner
    callables = (*index.others, *(y for _, y in (cloner.callables if cloner else ())))
    capturing = (obj for obj in callables if is_a(obj, closures.CAPTURING))
    known = _graph.by_id((*replica.tensors.values(), *index.tensors, *capturing))
    return known | context.selection.memo_entries()
