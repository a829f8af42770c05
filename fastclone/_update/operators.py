"""In-place writes through torch's operators, for whatever the CPU kernels do not take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._internals import fused, memory

# Averaging goes through flat buckets. Each is this fraction of the work, within these numbers of
# elements: large enough to need few launches, small enough that its temporaries do not matter.
_BUCKETS = 32
_SMALLEST_BUCKET = 1 << 17
_LARGEST_BUCKET = 1 << 24
_LARGEST_SWAPPED = 1 << 19


@torch.no_grad()
def write(
    targets: list[Tensor], sources: list[Tensor], decay: float, non_blocking: bool = False
) -> None:
    """`target = decay * target + (1 - decay) * source`."""
    if decay == 0:
        for target, source in zip(targets, sources, strict=True):
            if target.dtype == source.dtype:
                target, source = memory.as_bits(target), memory.as_bits(source)
            # A lazy tensor cannot be copied into any other kind.
            target.copy_(
                source.to(target.device) if memory.is_functional(source) else source, non_blocking
            )
        return
    groups: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        if _can_fuse(target) and memory.is_strided(source):
            groups[target.device, target.dtype, source.device, source.dtype].append(
                (target, source)
            )
        elif target.layout != torch.strided:
            # Compressed layouts have no subtraction.
            target.add_(source.to(target).add(target, alpha=-1), alpha=1 - decay)
        else:
            target.copy_(_average(target, source.to(target.device, target.dtype), decay))
    for pairs in groups.values():
        for bucket in _buckets(pairs):
            olds, news = (list(side) for side in zip(*bucket, strict=True))
            old = fused.concatenate(olds)
            average = _average(old, fused.concatenate(news).to(old), decay)
            fused.copy_all(olds, fused.split_like(average, olds))


@torch.no_grad()
def exchange(ours: list[Tensor], theirs: list[Tensor]) -> None:
    for pair in zip(ours, theirs, strict=True):
        a, b = map(memory.as_bits, pair)
        are_strided = memory.is_strided(a) and memory.is_strided(b)
        for left, right in _pieces(a, b, _LARGEST_SWAPPED) if are_strided else [(a, b)]:
            write([left, right], [right, left.clone()], 0)


def _can_fuse(target: Tensor) -> bool:
    return memory.is_strided(target) and not (target.is_conj() or target.is_neg())


def _average(old: Tensor, new: Tensor, decay: float) -> Tensor:
    """`lerp` keeps equal values exactly, but turns infinities, such as a mask's, into NaN."""
    if old.element_size() == 1 or (old.is_complex() and old.element_size() == 4):
        wide = torch.complex64 if old.is_complex() else torch.float32
        return _average(old.to(wide), new.to(wide), decay).to(old.dtype)
    lerp = torch.lerp(old, new, 1 - decay)
    # Not `alpha`, which half precision may round to 0.
    return torch.where(lerp.isfinite(), lerp, (old * decay).add_(new * (1 - decay)))


def _buckets(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    total = sum(target.numel() for target, _ in pairs)
    most = min(max(total // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
    bucket: list[tuple[Tensor, Tensor]] = []
    filled = 0
    for target, source in pairs:
        if not target.is_contiguous():
            # In memory order, a channels-last target still fuses with the rest.
            order = memory.dims_in_memory_order(target)
            target, source = target.permute(order), source.permute(order)
        for piece in _pieces(target, source, most):
            if filled + piece[0].numel() > most:
                yield bucket
                bucket, filled = [], 0
            bucket.append(piece)
            filled += piece[0].numel()
    if bucket:
        yield bucket


def _pieces(target: Tensor, source: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    if target.numel() <= most:
        yield target, source
        return
    dim = next(dim for dim, size in enumerate(target.shape) if size > 1)
    rows = max(1, most // (target.numel() // target.shape[dim]))
    for halves in zip(target.split(rows, dim), source.split(rows, dim), strict=True):  # type: ignore[no-untyped-call]
        yield from _pieces(halves[0], halves[1], most)


def same_values(target: Tensor, source: Tensor) -> bool:
    """Whether copying `source` would leave `target` as it is. It waits for the device."""
    if target.layout != torch.strided:
        target, source = target.to_dense(), source.to_dense()
    a, b = memory.as_bits(target), memory.as_bits(source.to(target.device, target.dtype))
    return bool(((a == b) | ((a != a) & (b != b))).all())
