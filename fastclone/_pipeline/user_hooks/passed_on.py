"""The source's own parts that a `__deepcopy__` has put in its result, past the memo."""

from __future__ import annotations

import functools
import types
from typing import Any

from torch import Tensor, nn

from ... import _graph
from ..._graph import closures, is_a
from ..._internals import torch_nn
from ..cloner import Cloner
from ..index import Inventory
from .recopy import Replacements, held_by


def replace_passed_on(cloner: Cloner, results: list[Any], replacements: Replacements) -> None:
    """Replaces each such part by its copy, unless it is plain data that only the hook passes on.

    A hook that returns the object itself, or enters it in the memo as its own copy, is obeyed.
    """
    index, memo = cloner.index, cloner.memo
    members, shared = index.members, cloner.selection.shared
    its_own_copy = {id(old) for old, new in cloner.hooked() if new is old}
    selected = cloner.selection.memo_entries()
    # There are many members, so they are merged with the others only if there are any.
    ends = members | shared | selected if shared or selected else members
    found = Inventory(results, ends, held_by)
    held = found.objects()

    @functools.cache
    def module_fields() -> set[int]:
        holders = (vars(obj) for obj in members.values() if is_a(obj, nn.Module))
        return {id(t) for own in holders for t in (own, *map(own.get, torch_nn.MODULE_FIELDS))}

    def is_copied(part: Any) -> bool:
        if id(part) in memo:
            return memo[id(part)] is not part
        if id(part) in its_own_copy or _graph.is_value(part):
            return False
        inside = Inventory(part, shared)
        is_plain = not (inside.arrays or any(map(leads_to_weights, inside.everything)))
        return not is_plain or id(part) in module_fields()

    def leads_to_weights(obj: Any) -> bool:
        if id(obj) in memo or id(obj) in its_own_copy:
            return memo.get(id(obj), obj) is not obj
        return is_a(obj, (nn.Module, Tensor, types.MethodType, *closures.CAPTURING))

    passed = {key for key in held if key in members or key in selected}
    passed -= set(map(id, index.inert_functions))
    parts = (
        [part for key, part in held.items() if key in passed and is_copied(part)] if passed else []
    )
    cloner.resume_survey(parts)
    for part in parts:
        replacements.add(part, cloner.copy(part))
    # The hook's own callables may hold the source too.
    rebuilt = {id(copy) for _, copy in cloner.callables}
    for obj in found.others:
        if is_a(obj, closures.CAPTURING) and id(obj) not in rebuilt:
            replacements.add(obj, cloner.copy_callable(obj))
