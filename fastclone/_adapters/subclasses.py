"""Tensors that are more than a view of a storage: wrappers, quantized tensors, hooked tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import memory
from .sharding import is_dtensor

if TYPE_CHECKING:
    from .._policy import Policy

GRADIENT_HOOKS = "_backward_hooks"
POST_ACCUMULATE_HOOKS = "_post_accumulate_grad_hooks"

# Caches of C++ objects that belong to one wrapper.
SIZE_CACHES = ("_sym_sizes_capsule", "_sym_strides_capsule")

_COMPRESSED_LAYOUTS = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")


def is_bare(tensor: Any) -> bool:
    """For an exact Tensor or Parameter: whether it has no attribute, hook or gradient setting."""
    return (
        not tensor.__dict__
        and tensor._backward_hooks is None
        and tensor._post_accumulate_grad_hooks is None
        and not has_own_grad_dtype(tensor)
    )


def has_own_grad_dtype(tensor: Any) -> bool:
    return bool(
        _HAS_GRAD_DTYPE
        and tensor.requires_grad
        and memory.is_leaf(tensor)
        and tensor.grad_dtype is not tensor.dtype
    )


def inner_tensors(wrapper: Any) -> Iterator[tuple[str, Any]]:
    """The tensors that hold a wrapper's data. A jagged tensor's offsets are its shape instead."""
    if hasattr(type(wrapper), "__tensor_flatten__") and not wrapper.is_nested:
        yield from ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])


def hidden_tensors(obj: Any) -> Iterator[Tensor]:
    """What C++ holds for `obj`: packed weights, per-channel scales, a sparse tensor's values."""
    cls: type = type(obj)
    if cls is torch.ScriptObject and obj._has_method("__getstate__"):
        pending: list[Any] = [obj.__getstate__()]
        while pending:
            part = pending.pop()
            pending += part if type(part) in (list, tuple) else ()
            yield from [part] if isinstance(part, Tensor) else ()
            yield from hidden_tensors(part)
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
    return (tensor.is_floating_point() or tensor.is_complex()) and all(map(holds_floats, inner))


def typed_parts(tensor: Any) -> list[Any]:
    """The tensors under this one whose type is not the `dtype` option's to change."""
    if memory.is_wrapper(tensor):
        return [] if is_dtensor(type(tensor)) else [inner for _, inner in inner_tensors(tensor)]
    with memory.unobserved():
        return [tensor.grad] if has_own_grad_dtype(tensor) else []


def copy_wrapper(policy: Policy, x: Any) -> Any:
    """The data alone. Inner tensors keep their type, because only the wrapper knows how to cast."""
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
    dtype, device = policy.tensors.destination(x)
    if device is not None and y.device != device:
        y = y.to(device)
    if dtype is not None and y.dtype != dtype:
        y = y.to(dtype)
    return y


def _keep_ragged_size(sources: dict[str, Tensor], copies: dict[str, Tensor]) -> None:
    """A ragged size is a symbol filed under the offsets, so new offsets would be another shape."""
    symbols = sys.modules["torch.nested._internal.nested_tensor"]._tensor_symint_registry
    for name, tensor in sources.items():
        if tensor in symbols:
            symbols[copies[name]] = symbols[tensor]


def copy_quantized(source: Any, device: torch.device) -> Tensor:
    """`clone` shares the per-channel scales, and fails on types that pack a byte with several."""
    scheme: tuple[Any, ...]
    if source.qscheme() == torch.per_tensor_affine:
        scheme = (source.qscheme(), source.q_scale(), source.q_zero_point())
    else:
        scales = source.q_per_channel_scales().to(device, copy=True)
        zero_points = source.q_per_channel_zero_points().to(device, copy=True)
        scheme = (source.qscheme(), scales, zero_points, source.q_per_channel_axis())
    storage = bytes_of(source.untyped_storage()).to(device, copy=True).untyped_storage()
    private: Any = torch
    typed = private.TypedStorage(wrap_storage=storage, dtype=source.dtype, _internal=True)
    copy: Tensor = private._utils._rebuild_qtensor(
        typed, source.storage_offset(), source.shape, source.stride(), scheme, False, None
    )
    return copy


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return memory.view_of(storage, torch.uint8, 0, (storage.nbytes(),), (1,))


def copy_storage(policy: Policy, x: Any) -> Any:
    """Through a tensor, so that it stays the storage of the tensors that view it."""
    view = policy.index.storage_views.get(id(x))
    return policy.copy(bytes_of(x) if view is None else view).untyped_storage()
