"""Finds the pairs that the kernel takes, where there is no native module to do it.

csrc/device/tables.cpp has the same rule.
"""

from __future__ import annotations

import functools
from array import array
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._graph import overlap
from ..._internals import memory, sieves
from ..operation import Operation
from . import launch, status
from .tables import Kind

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_counter_of = functools.lru_cache(maxsize=1 << 14)(launch.scramble)


class Found(NamedTuple):
    rows: dict[Kind, bytes]
    # For each pair, whether it is left to torch's operators.
    is_left: list[bool]
    written: list[Tensor]


def pairs_for_kernel(
    targets: list[Tensor], sources: list[Tensor], changed: int, operation: Operation
) -> Found | None:
    """The checked pairs that the kernel takes. None if it takes none, or cannot run now."""
    if not status.is_on() or sieves.are_operators_observed():
        return None
    change = "swap" if operation.swaps else "lerp"
    kinds = {
        at: kind
        for at, pair in enumerate(zip(targets, sources, strict=True))
        if (kind := _kind_of(change if at < changed else "copy", *pair))
    }
    if not kinds or not status.can_run(set(kinds.values())):
        return None
    written = {at: [targets[at]] + [sources[at]] * (kinds[at][0] == "swap") for at in kinds}
    for tensors in written.values():
        for tensor in tensors:
            # This gives a lazy clone memory of its own.
            tensor.data_ptr()
    for at in _overlapping(targets, sources, changed * operation.swaps):
        kinds.pop(at, None)
    rows: dict[Kind, array[int]] = defaultdict(lambda: array("q"))
    # A lerp with no weight has nothing to write.
    moving = {at: kind for at, kind in kinds.items() if operation.weight or kind[0] != "lerp"}
    for at, kind in moving.items():
        addresses = map(_first_byte, (targets[at], sources[at]))
        rows[kind].extend((targets[at].numel(), _counter_of(at), *addresses))
    found = Found(
        {kind: cells.tobytes() for kind, cells in rows.items()},
        [at not in kinds for at in range(len(targets))],
        [tensor for at in moving for tensor in written[at]],
    )
    return found if kinds else None


def _kind_of(job: str, target: Tensor, source: Tensor) -> Kind | None:
    if not (_is_plain(target) and _is_plain(source)) or target.device != source.device:
        return None
    if job != "lerp" and target.dtype == source.dtype:
        has_types = not target.is_complex()
    else:
        has_types = target.dtype in _FLOATS and source.dtype in _FLOATS
    are_contiguous = target.is_contiguous() and source.is_contiguous()
    are_alike = are_contiguous or (memory.is_dense(target) and target.stride() == source.stride())
    is_taken = has_types and are_alike and target.shape == source.shape and target.numel()
    return (job, target.get_device(), target.dtype, source.dtype) if is_taken else None


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cuda
        and memory.is_strided(tensor)
        and not (tensor.is_neg() or memory.is_packed(tensor.dtype) or memory.is_freed(tensor))
        and memory.address_of(tensor) != 0
    )


def _first_byte(tensor: Tensor) -> int:
    return memory.address_of(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def _overlapping(targets: list[Tensor], sources: list[Tensor], swapped: int) -> set[int]:
    """The pairs whose order could matter, since one of them writes what another reads or writes."""
    both, count = targets + sources, len(targets)
    if (doubtful := sieves.may_overlap(both)) is None:
        doubtful = set(range(len(both)))
    return {
        at % count
        for group in overlap.groups((both[at], at) for at in doubtful)
        if any(at < count + swapped for _, at in group)
        for _, at in group
    }
