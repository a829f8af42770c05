"""Where a tensor's elements lie, and how to put a tensor over given memory."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

_C: Any = torch._C

# Lets tensor subclasses and lazy parameters be inspected without running their code.
no_torch_function: Any = _C.DisableTorchFunction

# Supplies a CPU storage of so many bytes.
Allocator = Callable[[int], UntypedStorage]

_PACKED = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and re.fullmatch(r"u?int[1-7]|bits.*|float4.*", name)
)
_STRIDED_BY_KEYS: dict[int, bool] = {}
_INTEGERS = {1: torch.uint8, 2: torch.int16}


class Extent(NamedTuple):
    """Bytes from a view's first element to the end of its last."""

    start: int
    end: int


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's data lives in other tensors, or nowhere, and not in its own storage."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def is_functional(tensor: Tensor) -> bool:
    """Whether the tensor stands for a value that its back end has yet to compute, as on XLA."""
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Functionalize))


def is_strided(tensor: Tensor) -> bool:
    """Whether the tensor is a view of a storage, described in full by dtype, shape and strides."""
    keys = _C._dispatch_keys(tensor)
    if (known := _STRIDED_BY_KEYS.get(keys.raw_repr())) is None:
        with no_torch_function():
            known = _STRIDED_BY_KEYS[keys.raw_repr()] = (
                tensor.layout == torch.strided
                and not (keys.has(_C.DispatchKey.Python) or keys.has(_C.DispatchKey.Functionalize))
                and not (tensor.is_quantized or tensor.is_nested)
                and not _C._functorch.is_functorch_wrapped_tensor(tensor)
            )
    return known and _C._has_storage(tensor)


def has_storage(tensor: Tensor) -> bool:
    return bool(_C._has_storage(tensor))


def storage_id(tensor: Tensor) -> int:
    return int(_C._storage_id(tensor))


def extent_in_storage(tensor: Tensor) -> Extent:
    with no_torch_function():
        size, first = tensor.element_size(), int(tensor.storage_offset())
        if tensor.numel() == 0 or tensor.is_contiguous():
            return Extent(first * size, (first + tensor.numel()) * size)
        last = first + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        return Extent(first * size, (last + 1) * size)


def extent_in_memory(tensor: Tensor) -> Extent:
    """The addresses that the tensor spans. Empty if it has no memory.

    Two tensors' extents overlap only if their elements may.
    """
    if is_strided(tensor):
        origin, (start, end) = _origin(tensor), extent_in_storage(tensor)
    elif is_functional(tensor) and _C._has_storage(tensor):
        # A functional tensor's offset and strides say nothing, so it may be any part of its
        # storage. Its device is unreliable too: in torch 2.9, the parts of a lazy tensor's `chunk`
        # claim to be on the CPU.
        with no_torch_function():
            origin, start, end = _own_range(tensor), 0, min(tensor.numel(), 1)
    else:
        return Extent(0, 0)
    return Extent(origin + start, origin + end) if origin else Extent(0, 0)


def _origin(tensor: Tensor) -> int:
    """The storage's address or, where that means nothing, a unique number beyond all addresses.

    On MPS an address is a handle, and on lazy back ends it is always 0.
    """
    with no_torch_function():
        if tensor.is_cpu or tensor.is_cuda or tensor.is_xpu:
            return address_of(tensor)
        return _own_range(tensor)


def _own_range(tensor: Tensor) -> int:
    return 0 if tensor.is_meta else storage_id(tensor) << 64


def is_off_host(tensor: Tensor) -> bool:
    with no_torch_function():
        return not (tensor.is_cpu or tensor.is_meta)


def is_freed(tensor: Tensor) -> bool:
    """Whether the tensor's storage was shrunk under it, so that reading it would crash."""
    if not is_strided(tensor):
        return False
    start, end = extent_in_storage(tensor)
    with no_torch_function():
        return start < end and not tensor.is_meta and end > tensor.untyped_storage().nbytes()


def address_of(tensor: Tensor) -> int:
    """The address of the tensor's storage.

    Unlike `data_ptr`, it leaves a copy-on-write tensor lazy.
    """
    return int(_C._data_address(tensor))


def nbytes_of(tensor: Tensor) -> int:
    if tensor.is_meta:
        return 0
    if tensor.layout == torch.sparse_coo:
        return tensor._indices().nbytes + tensor._values().nbytes
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return sum(t.nbytes for t in (tensor.crow_indices(), tensor.col_indices(), tensor.values()))
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return sum(t.nbytes for t in (tensor.ccol_indices(), tensor.row_indices(), tensor.values()))
    return tensor.untyped_storage().nbytes() if _C._has_storage(tensor) else tensor.nbytes


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's elements fill the bytes that they span, each once."""
    if not is_strided(tensor):
        return False
    with no_torch_function():
        if tensor.is_contiguous():
            return True
        return tensor.permute(dims_in_memory_order(tensor)).is_contiguous()


def dims_in_memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _encoding(tensor: Tensor) -> tuple[Any, ...]:
    """All that decides how the tensor's bytes are read as values."""
    return tensor.device, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return (
        _origin(a) + a.storage_offset() * a.itemsize == _origin(b) + b.storage_offset() * b.itemsize
        and _encoding(a) == _encoding(b)
        and (a.shape, a.stride()) == (b.shape, b.stride())
    )


def offset_within(outer: Tensor, inner: Tensor) -> int | None:
    """The offset of `inner` in the dense `outer`, in elements.

    None unless it lies inside `outer`.
    """
    if not (is_dense(outer) and is_strided(inner) and _encoding(outer) == _encoding(inner)):
        return None
    around, within = extent_in_memory(outer), extent_in_memory(inner)
    if around.start <= within.start and within.end <= around.end:
        return (within.start - around.start) // outer.itemsize
    return None


def overlapping_alike(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Uninitialised tensors that overlap each other just as `tensors` do."""
    extents = [extent_in_memory(tensor) for tensor in tensors]
    first = min(extent.start for extent in extents) // 16 * 16
    storage = new_storage(max(extent.end for extent in extents) - first, device)
    return [
        with_signs_of(
            t, view_of(storage, t.dtype, (start - first) // t.itemsize, t.shape, t.stride())
        )
        for t, (start, _) in zip(tensors, extents, strict=True)
    ]


def view_of(
    storage: UntypedStorage,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    """A tensor over `storage` that autograd does not know as a view of anything."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def bytes_of(storage: UntypedStorage) -> Tensor:
    return view_of(storage, torch.uint8, 0, (storage.nbytes(),), (1,))


def storage_over(extent: Extent) -> UntypedStorage:
    """A storage over CPU memory that something else owns, and must keep alive."""
    storage: UntypedStorage = _C._construct_storage_from_data_pointer(
        extent.start, torch.device("cpu"), extent.end - extent.start
    )
    return storage


def is_packed(dtype: torch.dtype) -> bool:
    """Whether torch has no arithmetic for `dtype`, as for `uint4` and `float4_e2m1fn_x2`."""
    return dtype in _PACKED


def as_bits(tensor: Tensor) -> Tensor:
    """A view that every operator can move: as integers, if the tensor's dtype is packed."""
    return tensor.view(_INTEGERS[tensor.itemsize]) if is_packed(tensor.dtype) else tensor


def with_signs_of(source: Tensor, view: Tensor) -> Tensor:
    """Gives `view` the lazy conjugation and negation of `source`."""
    if source.is_conj():
        _C._set_conj(view, True)
    if source.is_neg():
        _C._set_neg(view, True)
    return view


def as_plain(tensor: Tensor) -> Tensor:
    """A detached, exact Tensor over the memory of a tensor that is not a wrapper."""
    with no_torch_function():
        return Tensor.detach(tensor)


def as_class(cls: type, data: Tensor, requires_grad: bool) -> Tensor:
    """A leaf of class `cls` over `data`, made without running the class's constructor."""
    return Tensor._make_subclass(cls, data, requires_grad)


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """Gives `tensor` new data, even on meta, and keeps its identity, class and attributes."""
    if torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
    else:
        replace_all(tensor, as_class(type(tensor), data, False))


def replace_all(tensor: Tensor, other: Tensor) -> None:
    """`replace_data` for wrappers too.

    `tensor` loses its history, and `other` must not be reused.
    """
    _C._swap_tensor_impl(tensor, other)


def new_shared_storage(nbytes: int) -> UntypedStorage:
    storage: UntypedStorage = UntypedStorage._new_shared(nbytes)  # type: ignore[no-untyped-call]
    return storage


def new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def new_pinned_storage(nbytes: int) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True).untyped_storage()


@contextlib.contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Tensors made here can be trained later, whatever mode the caller is in."""
    with _C._InferenceMode(False), torch.no_grad():
        yield
