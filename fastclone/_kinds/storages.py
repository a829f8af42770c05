"""Wrapper subclasses, storages and NumPy arrays: data that is no ordinary tensor's."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from .. import _graph
from .._graph import overlap
from .._graph.kind import Kind
from .._internals import autograd, classes, composite, memory, stdlib
from .._pipeline import ties
from .._pipeline.cloner import Cloner
from .._restore.walk import Scope, Walk


class AnyTensor(Kind, of=["torch.Tensor"]):
    def copy_wrapper(self, cloner: Cloner, x: Any) -> Any:
        """Copies a wrapper subclass's data. The cast comes last, as only the wrapper knows how."""
        can_flatten = hasattr(type(x), "__tensor_flatten__")
        names, context = x.__tensor_flatten__() if can_flatten else ((), ())
        y: Any
        if inner := {name: getattr(x, name) for name in names}:
            cloner.resume_survey(inner)
            copies = cloner.copy(inner)
            with memory.no_torch_function():
                is_nested, shape, strides = x.is_nested, x.shape, x.stride()
            if is_nested:
                _keep_ragged_size(inner, copies)
            y = type(x).__tensor_unflatten__(copies, context, shape, strides)
        else:
            y = x.clone()
        return cloner.stage.convert_wrapper(x, y)

    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        """The attributes of a wrapper that consists of nothing else, as torchao's do."""
        if not _is_copied_as_attributes(type(x)):
            return None
        with memory.no_torch_function():
            is_bare = x.is_leaf and x.grad is None and not autograd.has_own_grad_dtype(x)
            return [vars(x)] if is_bare and not autograd.hook_tables(x) else None

    def fixed_tensors(self, tensor: Any) -> list[tuple[Any, bool]]:
        """A wrapper's data, and a gradient with a type of its own."""
        if memory.is_wrapper(tensor):
            return [(inner, False) for _, inner in composite.inner_tensors(tensor)]
        with memory.no_torch_function():
            return [(tensor.grad, False)] if autograd.has_own_grad_dtype(tensor) else []


@classes.per_class
def _is_copied_as_attributes(cls: type) -> bool:
    return composite.is_copied_as_its_parts(cls) and not stdlib.slot_names(cls)


def _keep_ragged_size(sources: dict[str, Tensor], copies: dict[str, Tensor]) -> None:
    """A ragged size is a symbol filed under the offsets, so new offsets would be another shape."""
    symbols = sys.modules["torch.nested._internal.nested_tensor"]._tensor_symint_registry
    for name, tensor in sources.items():
        if tensor in symbols:
            symbols[copies[name]] = symbols[tensor]


class Storage(Kind, of=["torch.UntypedStorage"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Copies the storage through a tensor, so that it stays tied to the tensors over it."""
        view = cloner.index.storage_views.get(id(x))
        return cloner.copy(memory.bytes_of(x) if view is None else view).untyped_storage()


class Array(Kind, of=["numpy.ndarray"]):
    yields_to = ()

    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Copies an array. If it shares memory with a tensor, so does its copy."""
        # An array of numbers holds no object that `clone`'s rules must reach.
        y = x.__deepcopy__({}) if overlap.is_plain_array(x) else cloner.run_hook(x, x.__deepcopy__)
        if (span := cloner.stage.span_of(x)) is None or type(y) is not type(x) or y is x:
            return y
        tied = ties.array_over(cloner.copy(span), x)
        _graph.attributes(tied).update(_graph.attributes(y))
        return tied

    def inner_state(self, array: Any) -> tuple[Any, Any]:
        return array.copy(), _fill

    def restore(self, walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
        walk.plan.later(_fill, live, saved)


def _fill(array: Any, values: Any) -> None:
    if array.flags.writeable:
        array[...] = values
