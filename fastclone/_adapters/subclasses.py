"""Tensors that are more than a view of a storage: wrappers, quantized tensors, hooked tensors."""

from __future__ import annotations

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
        and tensor.is_leaf
        and tensor.grad_dtype is not tensor.dtype
    )


def inner_tensors(wrapper: Any) -> Iterator[tuple[str, Any]]:
    """The tensors that a wrapper can be rebuilt from. A jagged tensor's shape depends on their
    identity, so it cannot."""
    if hasattr(type(wrapper), "__tensor_flatten__") and not wrapper.is_nested:
        yield from ((name, getattr(wrapper, name)) for name in wrapper.__tensor_flatten__()[0])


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
    inner = dict(inner_tensors(x))
    y: Any
    if inner:
        policy.resume_survey(inner)
        copies = {name: policy.copy(tensor) for name, tensor in inner.items()}
        y = type(x).__tensor_unflatten__(copies, x.__tensor_flatten__()[1], x.shape, x.stride())
    else:
        y = x.clone()
    dtype, device = policy.tensors.destination(x)
    if device is not None and y.device != device:
        y = y.to(device)
    if dtype is not None and y.dtype != dtype:
        y = y.to(dtype)
    return y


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
