"""Chooses how an optimizer or a scheduler is restored: part by part, or through its loader."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._graph import interface
from ..._restore.dropped import Filler
from ..._restore.plan import Plan, can_load, is_same_kind
from .fit import group_mismatches, misfit
from .rollback import Rollback, is_restored_by_parts
from .state import (
    has_step,
    has_torchs_loader,
    holds_an_optimizer,
    is_optimizer_class,
    is_state_dict,
    steps_an_optimizer,
)


@interface.follows_module.register(has_step)
def is_training_state(obj: Any) -> bool:
    return is_restored_by_parts(obj) or (
        holds_an_optimizer(obj) and hasattr(obj, "load_state_dict")
    )


interface.misfit.register(has_step)(misfit)
interface.referred_to.append(Optimizer)


@interface.restore.register(has_step)
def restore_stepping(plan: Plan, path: str, live: Any, saved: Any) -> bool:
    if is_same_kind(live, saved) and is_restored_by_parts(live):
        rollback = plan.helper(Rollback)
        has_own_loader = (
            getattr(type(live), "load_state_dict", None) is not Optimizer.load_state_dict
        )
        if has_own_loader and not steps_an_optimizer(live):
            # A wrapper may yet turn out to hold it, and its loader would part the two.
            rollback.unless_added(saved, lambda: _load(plan, path, live, saved))
        else:
            if hasattr(live, "load_state_dict") and not is_optimizer_class(type(live)):
                # It may do more than fill attributes. The refills come after it.
                _load(plan, path, live, saved)
            rollback.add(path, live, saved)
    elif can_load(live, saved):
        _load(plan, path, live, saved)
    else:
        return False
    return True


def _load(plan: Plan, path: str, live: Any, saved: Any) -> None:
    load = plan.load_of(path, live, saved)
    state = load.state
    if isinstance(saved, dict) and has_torchs_loader(live) and "param_groups" in state:
        plan.problems += group_mismatches(path, live.param_groups, state["param_groups"])
    if plan.contents.dropped_places and is_state_dict(state):
        state = {**state, "state": _whole_states(state["state"], live, load.filler)}
    plan.loads.append(load._replace(state=state, keeps_tensors=isinstance(live, LRScheduler)))


def _whole_states(saved: dict[Any, Any], optimizer: Any, filler: Filler) -> dict[Any, Any]:
    """A parameter whose entries are not all to be had keeps the state that it has, if any."""
    lacking = {
        key for key, entries in saved.items() if entries is None or filler.lacks_a_part(entries)
    }
    live = optimizer.state_dict()["state"] if lacking else {}
    states = {key: saved[key] for key in saved if key not in lacking}
    return states | {key: live[key] for key in lacking if key in live}
