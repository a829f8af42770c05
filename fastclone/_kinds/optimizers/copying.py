"""How `clone` copies an optimizer."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ... import _graph
from ..._graph import is_a
from ..._pipeline import advice
from ..._pipeline.cloner import Cloner
from ..._protocol.copier import fill_attributes
from .state import is_wrapper, rekeyed, was_constructed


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
    chooses_state = cloner.obeys(cls, "__getstate__")
    if not wraps and (chooses_state or not is_a(x, Optimizer)):
        return cloner.copy_reduced(x)
    y = object.__new__(cls)
    if not wraps and was_constructed(own):
        cloner.memo[id(x)] = y
        cloner.resume_survey(own)
        cloner.set_state(x, y, {name: cloner.copy(value) for name, value in own.items()})
        return y
    # Published wrappers leave out of their state much that they need, such as `defaults`.
    cloner.note_state_hook(x)
    state = x.__getstate__() if chooses_state else dict(own)
    left_out = own.keys() - state.keys() if is_a(state, dict) else own.keys()
    # An attribute that the state replaces may be uncopyable too.
    replaced = {n for n in own.keys() - left_out if state[n] is not own[n]}
    unwanted = {n for n in left_out | replaced if not advice.can_copy(own[n])}
    cloner.copy_structure(x, y, without=unwanted)
    cloner.resume_survey(state)
    if cloner.obeys(cls, "__setstate__"):
        cloner.set_state(x, y, cloner.copy(state))
    elif chooses_state:
        fill_attributes(y, cloner.copy(state))
    return y
