"""Where a tensor's elements lie, and how to put a tensor over given memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C

# Lets tensor subclasses and lazy parameters be inspected without running their code.
unobserved: Any = _C.DisableTorchFunction


class Extent(NamedTuple):
    """Bytes from a view's first element to the end of its last."""

    start: int
    end: int


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its data lives in other tensors, or nowhere, and not in its own storage."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def is_strided(tensor: Tensor) -> bool:
    """Whether it is a view of a storage, described in full by its type, shape and strides."""
    with unobserved():
        return (
            tensor.layout == torch.strided
            and _C._has_storage(tensor)
            and not (tensor.is_quantized or tensor.is_nested or is_wrapper(tensor))
            and not _C._functorch.is_functorch_wrapped_tensor(tensor)
        )


def storage_id(tensor: Tensor) -> int:
    return int(_C._storage_id(tensor))


def extent_in_storage(tensor: Tensor) -> Extent:
    with unobserved():
        size, first = tensor.element_size(), int(tensor.storage_offset())
        if tensor.numel() == 0:
            return Extent(first * size, first * size)
        last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        return Extent(first * size, (last + 1) * size)


def extent_in_memory(tensor: Tensor) -> Extent:
    """Empty if it has no memory. Reading the address leaves a copy-on-write tensor lazy."""
    with unobserved():
        base = 0 if tensor.is_meta else _C._data_address(tensor)
    start, end = extent_in_storage(tensor)
    return Extent(base + start, base + end) if base else Extent(0, 0)


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was shrunk under it, so that reading it would crash."""
    if not is_strided(tensor):
        return False
    start, end = extent_in_storage(tensor)
    with unobserved():
        return start < end and not tensor.is_meta and end > tensor.untyped_storage().nbytes()


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    """A tensor over `storage` that autograd does not know as a view of anything."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def with_signs_of(source: Tensor, view: Tensor) -> Tensor:
    """Gives `view` the lazy conjugation and negation of `source`."""
    if source.is_conj():
        _C._set_conj(view, True)
    if source.is_neg():
        _C._set_neg(view, True)
    return view


def as_plain(tensor: Tensor) -> Tensor:
    """A detached, exact Tensor over the memory of a tensor that is not a wrapper."""
    with unobserved():
        return Tensor.detach(tensor)


def as_class(cls: type, data: Tensor, requires_grad: bool) -> Tensor:
    """A leaf of class `cls` over `data`, made without running the class's constructor."""
    return Tensor._make_subclass(cls, data, requires_grad)


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """Keeps the tensor's identity, class and attributes, even on a move to the meta device."""
    if torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
    else:
        _C._swap_tensor_impl(tensor, as_class(type(tensor), data, False))


def new_shared_storage(nbytes: int) -> UntypedStorage:
    storage: UntypedStorage = UntypedStorage._new_shared(nbytes)  # type: ignore[no-untyped-call]
    return storage


def new_pinned_storage(nbytes: int) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Tensors made here can be trained later, whatever mode the caller is in."""
    with _C._InferenceMode(False), torch.no_grad():
        yield
