"""The steps that follow the copy hooks, in order.

An object that a hook returns may be new or may come from a registry, and there is no telling which.
So no such object is changed in place: whatever leads to a part that must change is copied once
more.
"""

from __future__ import annotations

from typing import Any

from ..cloner import Context, Replica
from ..drop import drop_by_place
from .counterparts import Counterparts
from .own_casts import run_own_casts
from .passed_on import replace_passed_on
from .recopy import Replacements, recopy
from .selected import check_applied


def mend(context: Context, replica: Replica) -> None:
    _mend_copies(context, replica)
    run_own_casts(context, replica)


def _mend_copies(context: Context, replica: Replica) -> None:
    cloner, selection, options = replica.cloner, context.selection, context.options
    if cloner is None:
        return drop_by_place(context, replica)
    replacements = Replacements()
    counterparts, done = Counterparts(context, replica, cloner, replacements), 0
    # Mending copies parts of the source, which may run further hooks.
    while latest := cloner.hooked()[done:]:
        done += len(latest)
        made = [(old, new) for old, new in latest if new is not old]
        counterparts.pair(made)
        if results := [new for old, new in made if cloner.find_hook(old) is not None]:
            replace_passed_on(cloner, results, replacements)
    has_options = options.converts or options.allocate or options.requires_grad is not None
    if replacements or has_options or cloner.ran_deepcopy_hook or (done and replica.has_history):
        recopy(context, replica, cloner, replacements)
    drop_by_place(context, replica)
    hooked: list[tuple[Any, Any]] = cloner.hooked()
    if hooked and (selection.shares_memory or selection.drops):
        check_applied(context, replica, hooked, cloner.ran_deepcopy_hook)
