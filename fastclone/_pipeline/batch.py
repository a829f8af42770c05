"""Copies a batch of tensors: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._internals import composite, memory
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
    """In a loop, the pages of all the batches that are made within it are kept."""
    core = _native.load()
    return core.OneCopy() if core else contextlib.nullcontext()


def batchable_storages(tensors: list[Tensor]) -> list[int]:
    """Each tensor's storage `id` if the native core can copy it now, and 0 otherwise."""
    core = _native.usable_core()
    if core is None:
        return [0] * len(tensors)
    ids: list[int] = core.storage_ids(tensors)
    return ids


def copy_batch(requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
    storages = batchable_storages([request.source for request in requests])
    foreign = {d for d in {o.device for o in requests} if d and d.type not in _NATIVE_DESTINATIONS}
    if foreign:
        storages = [s * (o.device not in foreign) for s, o in zip(storages, requests, strict=True)]
    batch = [request for request, storage in zip(requests, storages, strict=True) if storage]
    core = _native.load()
    copies: list[Tensor] = core.copy_tensors(batch, allocate) if core and batch else []
    if len(copies) == len(requests):
        return copies
    positions = itertools.compress(itertools.count(), storages)
    return with_the_rest(requests, dict(zip(positions, copies, strict=True)), allocate, _copy_each)


def with_the_rest(
    requests: list[Request],
    done: dict[int, Tensor],
    allocate: Allocator | None,
    copier: BatchCopier = copy_batch,
) -> list[Tensor]:
    """A copy for each request: the one in `done`, by its position, or else one from `copier`."""
    rest = iter(
        copier([request for at, request in enumerate(requests) if at not in done], allocate)
    )
    return [done[at] if at in done else next(rest) for at in range(len(requests))]


def _copy_each(requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
    return [_copy_by_operators(request, allocate) for request in requests]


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
