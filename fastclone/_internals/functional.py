"""Ties between the tensors of lazy back ends, such as XLA, whose views are recorded operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import memory

_C: Any = torch._C


def _operations(view: Tensor) -> list[Any]:
    """The recorded view operations that lead from the first tensor on the storage to `view`."""
    recorded = _C._functionalization.get_view_meta_sequence(view)
    return [step for step in recorded if not type(step).__name__.startswith(("detach_", "alias_"))]


def is_whole(view: Tensor) -> bool:
    return not _operations(view)


def is_same_view(a: Tensor, b: Tensor) -> bool:
    if memory.storage_id(a) != memory.storage_id(b):
        return False
    ours, theirs = ([(type(step), step.as_tuple()) for step in _operations(t)] for t in (a, b))
    return ours == theirs


def view_like(view: Tensor, whole: Tensor) -> Tensor:
    """The view of `whole` that covers the elements which `view` covers in its own storage."""
    if not (operations := _operations(view)):
        return whole.detach()
    numbered = torch.arange(whole.numel(), device="cpu").view(whole.shape)
    positions = _C._functionalization.apply_view_meta_sequence(numbered, operations)
    first = int(positions.flatten()[0])
    strides = [
        int(positions.select(dim, min(1, size - 1)).flatten()[0]) - first
        for dim, size in enumerate(view.shape)
    ]
    return view_in(whole, whole.dtype, first, view.shape, [stride or 1 for stride in strides])


def view_in(
    data: Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A view of the storage of `data`, on any back end."""
    if not memory.is_functional(data):
        return memory.view_of(data.untyped_storage(), dtype, offset, shape, strides)
    typed = data if data.dtype == dtype else data.view(dtype)
    order = sorted(range(len(shape)), key=strides.__getitem__, reverse=True)
    if torch.empty_strided(shape, strides, device="meta").permute(order).is_contiguous():
        # On a lazy back end, a write to an `as_strided` view does not reach its base.
        block = typed.view(-1).narrow(0, offset, math.prod(shape)).view([shape[d] for d in order])
        return block.permute(sorted(range(len(shape)), key=order.__getitem__)).detach()
    # Lazy back ends have no stride of 0, so an expanded tensor's repeats are materialised.
    distinct = [n if stride else 1 for n, stride in zip(shape, strides, strict=True)]
    view = typed.as_strided(distinct, [stride or 1 for stride in strides], offset)
    repeats = [n // once for n, once in zip(shape, distinct, strict=True)]
    return view.detach() if all(strides) else view.repeat(repeats)
