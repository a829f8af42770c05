"""Copies a batch of tensors: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._graph import overlap
from .._internals import composite, memory, sieves
from .._internals.memory import Allocator

_NATIVE_DESTINATIONS = ("cpu", "cuda", "xpu", "meta")


class Request(NamedTuple):
    """A compact copy of `source`'s elements, as a leaf of class Tensor or Parameter."""

    source: Tensor
    dtype: torch.dtype | None
    device: torch.device | None
    cls: type
    requires_grad: bool


BatchCopier = Callable[[list[Request], Allocator | None], list[Tensor]]


def one_copy() -> contextlib.AbstractContextManager[None]:
    """A scope whose batches count as one copy, so that a loop keeps the freed pages of them all."""
    core = _native.load()
    return core.OneCopy() if core else contextlib.nullcontext()


def batchable_storages(tensors: list[Tensor]) -> list[int]:
    """Each tensor's storage `id` if the native core can copy it now, and 0 otherwise."""
    core = _native.usable_core()
    if core is None:
        return [0] * len(tensors)
    ids: list[int] = core.storage_ids(tensors, True)
    return ids


def copy_batch(requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
    storages = batchable_storages([request.source for request in requests])
    devices = {request.device for request in requests}
    if foreign := {d for d in devices if d and d.type not in _NATIVE_DESTINATIONS}:
        storages = [s * (r.device not in foreign) for s, r in zip(storages, requests, strict=True)]
    batch, core = list(itertools.compress(requests, storages)), _native.load()
    copies: list[Tensor] = core.copy_tensors(batch, allocate) if core and batch else []
    if len(copies) == len(requests):
        return copies
    native = iter(copies)
    return [
        next(native) if storage else _copy_by_operators(request, allocate)
        for request, storage in zip(requests, storages, strict=True)
    ]


def _copy_by_operators(request: Request, allocate: Allocator | None) -> Tensor:
    plain = memory.as_plain(request.source)
    source = memory.as_bits(plain)
    dtype, device = request.dtype or source.dtype, request.device or source.device
    allocate = allocate if device.type == "cpu" else None
    if source.is_quantized:
        data = composite.copy_quantized(source, device, allocate)
    elif allocate is not None and memory.is_strided(source):
        layout = torch.empty_like(source, dtype=dtype, device="meta")
        storage = allocate(layout.untyped_storage().nbytes())
        data = memory.view_of(storage, dtype, 0, layout.shape, layout.stride()).copy_(source)
    elif (dtype, device) == (source.dtype, source.device):
        data = source.clone()
    else:
        data = source.to(device, dtype, copy=True)
    if memory.is_packed(plain.dtype):
        data = data.view(plain.dtype)
    return memory.as_class(request.cls, data, request.requires_grad)


def storage_ids(tensors: list[Tensor]) -> list[int]:
    """Each tensor's storage `id`, or 0 for one that is not a readable view of a storage."""
    if _native.load():
        storages = batchable_storages(tensors)
    else:
        wholes = zip(tensors, sieves.whole_storages(tensors), strict=True)
        storages = [0 if whole is None else memory.storage_id(tensor) for tensor, whole in wholes]
    if all(storages):
        return storages
    return [
        storage or (memory.storage_id(t) if _is_readable_view(t) else 0)
        for t, storage in zip(tensors, storages, strict=True)
    ]


def _is_readable_view(tensor: Tensor) -> bool:
    if memory.is_functional(tensor):
        return overlap.has_memory(tensor) and not memory.is_wrapper(tensor)
    return memory.is_strided(tensor) and not memory.is_freed(tensor)
