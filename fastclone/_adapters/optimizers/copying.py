"""Optimizers, and the hooks that step them during a backward pass."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _graph
from ..._graph import backrefs, interface, is_a
from ..._internals import classes
from ..._pipeline import advice
from ..._pipeline.cloner import Cloner
from ..._protocol.copier import fill_attributes
from .state import is_optimizer_class, is_wrapper, rekeyed, was_constructed

interface.copied_whole.append(Optimizer)


@interface.copy.register(
    is_optimizer_class, yields_to=("__deepcopy__", "__reduce_ex__", "__reduce__")
)
def copy_optimizer(cloner: Cloner, x: Any) -> Any:
    """Keeps hooks, a subclass's attributes and a scheduler's wrapper of `step`."""
    y = _copy_attributes(cloner, x)

    def new_ids(key: int) -> int:
        return id(cloner.memo[key]) if is_a(cloner.memo.get(key), Tensor) else key

    for table in _graph.attributes(y).values():
        if (new := rekeyed(table, new_ids)) is not table and id(
            table
        ) not in cloner.selection.shared:
            table.clear()
            table.update(new)
    return y


def _copy_attributes(cloner: Cloner, x: Any) -> Any:
    cls, own, wraps = type(x), _graph.attributes(x), is_wrapper(x)
    chooses_state = classes.has_foreign_hook(cls, "__getstate__")
    if not wraps and (chooses_state or not is_a(x, Optimizer)):
        return cloner.copy_reduced(x)
    y = object.__new__(cls)
    if not wraps and was_constructed(own):
        cloner.memo[id(x)] = y
        cloner.resume_survey(own)
        y.__setstate__({name: cloner.copy(value) for name, value in own.items()})
        return y
    # Published wrappers leave out of their state much that they need, such as `defaults`.
    cloner.note_state_hook(x)
    state = x.__getstate__() if chooses_state else dict(own)
    left_out = own.keys() - state.keys() if is_a(state, dict) else own.keys()
    # One that the state replaces may be uncopyable too.
    replaced = {n for n in own.keys() - left_out if state[n] is not own[n]}
    unwanted = {n for n in left_out | replaced if not advice.can_copy(own[n])}
    cloner.copy_structure(x, y, without=unwanted)
    cloner.resume_survey(state)
    if classes.has_foreign_hook(cls, "__setstate__"):
        cloner.set_state(x, y, cloner.copy(state))
    elif chooses_state:
        fill_attributes(y, cloner.copy(state))
    return y


@interface.copy_step_hooks.register("torch.Tensor")
def copy_post_accumulate_hooks(cloner: Cloner, owner: Tensor, hooks: Any) -> Any:
    """Keeps each hook unless it would step an optimizer that was not copied."""
    kept = cloner.memo.get(id(hooks))
    if kept is None:
        cloner.remember(hooks, kept := type(hooks)())

    def is_end(obj: Any) -> bool:
        return is_a(obj, Optimizer) or (is_a(obj, nn.Module) and cloner.is_copied(obj))

    for key, hook in hooks.items():
        reached = (route.target for route in backrefs.routes(hook, is_end))
        driven = [obj for obj in reached if is_a(obj, Optimizer)]
        if all(cloner.is_copied(obj) and not cloner.is_dropped(obj) for obj in driven):
            kept[key] = cloner.rebind(hook)
            cloner.callables.append((owner, kept[key]))
        else:
            kept.pop(key, None)
    return kept
