"""Wrapper subclasses, storages and random generators."""

from __future__ import annotations

import copy
import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._graph import overlap as _overlap
from .._internals import memory
from .._pipeline import ties as _arrays

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy


def copy_wrapper(policy: Policy, x: Any) -> Any:
    """Copies a wrapper subclass's data. It is cast last, as only the wrapper knows how to."""
    names, context = x.__tensor_flatten__() if hasattr(type(x), "__tensor_flatten__") else ((), ())
    y: Any
    if inner := {name: getattr(x, name) for name in names}:
        policy.resume_survey(inner)
        copies = {name: policy.copy(tensor) for name, tensor in inner.items()}
        if x.is_nested:
            _keep_ragged_size(inner, copies)
        y = type(x).__tensor_unflatten__(copies, context, x.shape, x.stride())
    else:
        y = x.clone()
    return policy.stage.convert_wrapper(x, y)


def _keep_ragged_size(sources: dict[str, Tensor], copies: dict[str, Tensor]) -> None:
    """A ragged size is a symbol filed under the offsets, so new offsets would be another shape."""
    symbols = sys.modules["torch.nested._internal.nested_tensor"]._tensor_symint_registry
    for name, tensor in sources.items():
        if tensor in symbols:
            symbols[copies[name]] = symbols[tensor]


def copy_storage(policy: Policy, x: Any) -> Any:
    """Copies it through a tensor, so that it stays the storage of the tensors that view it."""
    view = policy.index.storage_views.get(id(x))
    return policy.copy(memory.bytes_of(x) if view is None else view).untyped_storage()


def copy_array(policy: Policy, x: Any) -> Any:
    """One that shares memory with a tensor does so in the copy too."""
    if (span := policy.stage.span_of(x)) is not None:
        return _arrays.array_over(policy.copy(span), x)
    # An array of numbers holds nothing that the rules must reach.
    return x.__deepcopy__({}) if _overlap.is_plain_array(x) else policy.run_hook(x, x.__deepcopy__)


def copy_generator(policy: Policy, x: Any) -> Any:
    """Copies it with no option applied: its state is a tensor that must stay on the CPU."""
    return copy.deepcopy(x)
