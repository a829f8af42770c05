"""Ties that no storage shows: NumPy arrays, and tensors of two storages, in the same memory."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from .._errors import Refusal
from .._graph import is_a, overlap
from .._internals import memory
from .._internals.memory import Extent


def joint_views(tensors: list[Tensor], arrays: list[Any]) -> dict[int, Tensor]:
    """By `id`, a stand-in for each tensor or array that overlaps an array or another storage.

    The stand-ins for one piece of memory view one storage. An array's stand-in holds the bytes that
    the array spans.
    """
    if not (overlapping := overlap.candidates(tensors + arrays)):
        return {}
    tensors = [obj for obj in overlapping if is_a(obj, Tensor)]
    arrays = [obj for obj in overlapping if not is_a(obj, Tensor)]
    with memory.no_torch_function():
        on_host = [
            t for t in tensors if t.is_cpu and memory.is_strided(t) and not memory.is_freed(t)
        ]
        by_storage: dict[int, list[Any]] = {id(array): [array] for array in arrays}
        for tensor in on_host:
            by_storage.setdefault(memory.storage_id(tensor), []).append(tensor)
        found = {}
        for group in overlap.groups(((views[0], views) for views in by_storage.values()), _bounds):
            found.update(_on_one_storage([member for _, views in group for member in views]))
        return found


def _bounds(obj: Any) -> Extent:
    if not is_a(obj, Tensor):
        return overlap.extent(obj)
    start = memory.address_of(obj)
    return Extent(start, start + obj.untyped_storage().nbytes())


def _on_one_storage(members: list[Any]) -> dict[int, Tensor]:
    starts, ends = zip(*map(_bounds, members), strict=True)
    storage, found = memory.storage_over(Extent(min(starts), max(ends))), {}
    for member in members:
        start, end = overlap.extent(member)
        if start == end:
            continue
        offset = start - min(starts)
        if not is_a(member, Tensor):
            found[id(member)] = memory.view_of(storage, torch.uint8, offset, [end - start], [1])
        elif offset % member.itemsize:
            raise Refusal("it lies at an odd offset in an array's memory", culprit=member)
        else:
            layout = member.dtype, offset // member.itemsize, member.shape, member.stride()
            found[id(member)] = memory.with_signs_of(member, memory.view_of(storage, *layout))
    return found


def array_over(span: Tensor, like: Any) -> Any:
    """An array laid out as `like` is, over the copy of the bytes that it spans."""
    numpy = sys.modules["numpy"]
    offset = like.__array_interface__["data"][0] - overlap.extent(like).start
    array = numpy.ndarray.__new__(
        type(like), like.shape, like.dtype, span.numpy(), offset, like.strides
    )
    array.flags.writeable = like.flags.writeable
    return array
