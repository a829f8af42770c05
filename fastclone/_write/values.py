"""Whether tensors hold the same values, with little scratch and few waits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._internals import memory
from .pieces import pieces

# A piece is this fraction of its tensor, within these numbers of elements.
_PIECES = 16
_SMALLEST_PIECE = 1 << 16
_LARGEST_PIECE = 1 << 24


class Comparison(NamedTuple):
    """Two tensors of one shape, to be compared in `dtype` on the first one's device."""

    first: Tensor
    second: Tensor
    dtype: torch.dtype


def same_values(target: Tensor, source: Tensor) -> bool:
    """Whether copying `source` would leave `target` as it is. It waits for the device."""
    return all_same([Comparison(target, source, target.dtype)])


def all_same(comparisons: Sequence[Comparison]) -> bool:
    """Whether every pair is equal, NaNs included. Equal numbers take one wait for each device."""
    return not (_any(torch.ne, comparisons) and _any(_differ_beyond_nan, comparisons))


def _differ_beyond_nan(a: Tensor, b: Tensor) -> Tensor:
    return (a != b) & ((a == a) | (b == b))


def _any(test: Callable[[Tensor, Tensor], Tensor], comparisons: Sequence[Comparison]) -> bool:
    found: dict[torch.device, Tensor] = {}
    for comparison in comparisons:
        device, dtype = comparison.first.device, comparison.dtype
        for pair in _pieces_of(comparison.first, comparison.second):
            flag = test(*(memory.as_bits(side.to(device, dtype)) for side in pair)).any()
            found[device] = found[device] | flag if device in found else flag
    return any(found.values())


def _pieces_of(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if a.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    if not (memory.is_strided(a) and memory.is_strided(b)):
        return iter([(a, b)])
    return pieces(a, b, min(max(a.numel() // _PIECES, _SMALLEST_PIECE), _LARGEST_PIECE))
