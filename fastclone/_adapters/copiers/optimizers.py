"""Optimizers, and the hooks that step them during a backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _leaks
from ..._graph import is_a

if TYPE_CHECKING:
    from ..._policy import Policy


def copy_optimizer(policy: Policy, x: Any) -> Any:
    """Keeps hooks, a subclass's attributes and a scheduler's wrapper of `step`."""
    y = policy.memo[id(x)] = object.__new__(type(x))
    policy.resume_survey(vars(x))
    y.__setstate__({name: policy.copy(value) for name, value in vars(x).items()})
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
