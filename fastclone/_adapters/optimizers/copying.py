"""Optimizers, and the hooks that step them during a backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._graph import backrefs as _leaks
from ..._graph import objects as _graph
from ..._graph.objects import is_a
from ..._internals import classes as stock
from ..._pipeline import advice as _advice
from ..._protocol.copier import fill_attributes
from . import state as optimizers

if TYPE_CHECKING:
    from ..._pipeline.cloner import Policy


def copy_optimizer(policy: Policy, x: Any) -> Any:
    """Keeps hooks, a subclass's attributes and a scheduler's wrapper of `step`."""
    cls, own, is_wrapper = type(x), _graph.attributes(x), optimizers.is_wrapper(x)
    chooses_state = stock.has_foreign_hook(cls, "__getstate__")
    if not is_wrapper and (chooses_state or not is_a(x, Optimizer)):
        return policy.copy_reduced(x)
    y = object.__new__(cls)
    if not is_wrapper and optimizers.was_constructed(own):
        policy.memo[id(x)] = y
        policy.resume_survey(own)
        y.__setstate__({name: policy.copy(value) for name, value in own.items()})
        return y
    # Published wrappers leave out of their state much that they need, such as `defaults`.
    policy.note_state_hook(x)
    state = x.__getstate__() if chooses_state else dict(own)
    left_out = own.keys() - state.keys() if is_a(state, dict) else own.keys()
    # One that the state replaces may be uncopyable too.
    replaced = {n for n in own.keys() - left_out if state[n] is not own[n]}
    unwanted = {n for n in left_out | replaced if not _advice.can_copy(own[n])}
    policy.copy_structure(x, y, without=unwanted)
    policy.resume_survey(state)
    if stock.has_foreign_hook(cls, "__setstate__"):
        policy.set_state(x, y, policy.copy(state))
    elif chooses_state:
        fill_attributes(y, policy.copy(state))
    return y


def copy_post_accumulate_hooks(policy: Policy, owner: Tensor, hooks: Any) -> Any:
    """Keeps each hook unless it would step an optimizer that was not copied."""
    kept = policy.memo.get(id(hooks))
    if kept is None:
        policy.remember(hooks, kept := type(hooks)())

    def is_end(obj: Any) -> bool:
        return is_a(obj, Optimizer) or (is_a(obj, nn.Module) and policy.is_copied(obj))

    for key, hook in hooks.items():
        reached = (route.target for route in _leaks.routes(hook, is_end))
        driven = [obj for obj in reached if is_a(obj, Optimizer)]
        if all(policy.is_copied(obj) and not policy.is_dropped(obj) for obj in driven):
            kept[key] = policy.rebind(hook)
            policy.callables.append((owner, kept[key]))
        else:
            kept.pop(key, None)
    return kept
