"""Tensors that are made of other tensors: wrapper subclasses, quantized and sparse tensors."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import autograd, classes, memory, sieves

# The attributes in which a wrapper caches C++ objects that are valid for it alone.
SIZE_CACHES = ("_sym_sizes_capsule", "_sym_strides_capsule")

# If a class has torchao's general version of all these methods, they agree on what a tensor is made
# of.
_TORCHAO_METHODS = (
    "_apply_fn_to_data",
    "__tensor_flatten__",
    "__tensor_unflatten__",
    "__torch_dispatch__",
    "__torch_function__",
)
_COMPRESSED_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def inner_tensors(wrapper: Any) -> Iterator[tuple[str, Any]]:
    """The tensors that hold a wrapper's data. A jagged tensor's offsets are its shape instead."""
    if hasattr(type(wrapper), "__tensor_flatten__") and not wrapper.is_nested:
        yield from ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])


def is_copied_as_its_parts(cls: Any) -> bool:
    """Whether `clone` of this wrapper class is known only to wrap clones of its inner tensors.

    `Tensor.__deepcopy__` then throws those clones away, as it copies all attributes once more.
    """
    if classes.class_attribute(cls, "__deepcopy__") is not vars(Tensor)["__deepcopy__"]:
        return False
    if cls is classes.loaded_class("torch.distributed.tensor.DTensor"):
        return not classes.has_foreign_hook(Tensor, "__deepcopy__")
    if not classes.derives_from(cls, "torchao.utils.TorchAOBaseTensor"):
        return False
    table = classes.class_attribute(cls, "_ATEN_OP_TABLE", {}).get(cls, {})
    methods = [classes.class_attribute(cls, name) for name in _TORCHAO_METHODS]
    functions = (
        getattr(m, "__func__", m) for m in [*methods, table.get(torch.ops.aten.clone.default)]
    )
    return (
        all(classes.defining_module(inspect.unwrap(f)) == "torchao.utils" for f in functions if f)
        and torch.ops.aten.clone.default in table
        and not classes.has_foreign_hook(Tensor, "__deepcopy__")
    )


def blank_like(wrapper: Any) -> Tensor | None:
    """The new wrapper that `Tensor.__deepcopy__` would fill, for a class copied as its parts.

    None if this instance, or a mode that expects to see each operator, needs `Tensor.__deepcopy__`
    itself.
    """
    if sieves.are_operators_observed():
        return None
    with memory.no_torch_function():
        if not (wrapper.is_leaf and wrapper.grad is None and wrapper.is_contiguous()):
            return None
        names, context = wrapper.__tensor_flatten__()
        inner = {name: getattr(wrapper, name) for name in names}
        parts = [part for part in inner.values() if isinstance(part, Tensor)]
        if not all(type(t) is Tensor and t.is_contiguous() for t in parts):
            return None
        if wrapper.storage_offset() or any(t.storage_offset() for t in parts):
            return None
        with torch.no_grad():
            blank: Tensor = wrapper.__tensor_unflatten__(
                inner, context, wrapper.shape, wrapper.stride()
            )
        Tensor._clear_non_serializable_cached_data(wrapper)  # type: ignore[no-untyped-call]
        return blank.requires_grad_(wrapper.requires_grad)


def paired_inner_tensors(a: Any, b: Any) -> list[tuple[str, Tensor, Tensor]]:
    """The inner tensors of two wrappers, as (name, a's, b's).

    Empty unless only their values differ.
    """
    if type(a) is not type(b) or not memory.is_wrapper(a) or not (ours := list(inner_tensors(a))):
        return []
    if a.dtype != b.dtype or a.__tensor_flatten__() != b.__tensor_flatten__():
        return []
    pairs = [(name, part, getattr(b, name)) for name, part in ours if isinstance(part, Tensor)]
    are_alike = all((x.shape, x.dtype) == (y.shape, y.dtype) for _, x, y in pairs)
    return pairs if are_alike else []


def packed_tensors(state: Any) -> list[Tensor]:
    """The tensors in a quantized module's packed weights, as it holds them or as it saves them."""
    cls: type = type(state)
    if cls is torch.ScriptObject and state._has_method("__getstate__"):
        return packed_tensors(state.__getstate__())
    if isinstance(state, (tuple, list)):
        return [tensor for item in state for tensor in packed_tensors(item)]
    return [state] if isinstance(state, Tensor) else []


def hidden_tensors(obj: Any) -> Iterator[Tensor]:
    """What C++ holds for `obj`: packed weights, per-channel scales, a sparse tensor's values."""
    cls: type = type(obj)
    if cls is torch.ScriptObject:
        for tensor in packed_tensors(obj):
            yield from (tensor, *hidden_tensors(tensor))
    elif issubclass(cls, Tensor) and not memory.is_wrapper(obj):
        if obj.is_quantized and obj.qscheme() != torch.per_tensor_affine:
            yield from (obj.q_per_channel_scales(), obj.q_per_channel_zero_points())
        elif obj.is_sparse:
            yield obj._values()
        elif obj.layout in _COMPRESSED_LAYOUTS:
            yield obj.detach().values()


def holds_floats(tensor: Tensor) -> bool:
    """False for a wrapper of quantized data, whatever type it shows."""
    parts = inner_tensors(tensor) if memory.is_wrapper(tensor) else ()
    inner = [part for _, part in parts if isinstance(part, Tensor)]
    return autograd.can_train(tensor) and all(map(holds_floats, inner))


def copy_quantized(source: Any, device: torch.device, allocate: memory.Allocator | None) -> Tensor:
    """Copies a quantized tensor.

    `clone` shares per-channel scales, and fails on sub-byte dtypes.
    """
    scheme: tuple[Any, ...]
    if source.qscheme() == torch.per_tensor_affine:
        scheme = (source.qscheme(), source.q_scale(), source.q_zero_point())
    else:
        scales = source.q_per_channel_scales().to(device, copy=True)
        zero_points = source.q_per_channel_zero_points().to(device, copy=True)
        scheme = (source.qscheme(), scales, zero_points, source.q_per_channel_axis())
    data = memory.bytes_of(source.untyped_storage())
    storage = memory.new_storage(len(data), device) if allocate is None else allocate(len(data))
    memory.bytes_of(storage).copy_(data)
    private: Any = torch
    typed = private.TypedStorage(wrap_storage=storage, dtype=source.dtype, _internal=True)
    copy: Tensor = private._utils._rebuild_qtensor(
        typed, source.storage_offset(), source.shape, source.stride(), scheme, False, None
    )
    return copy
