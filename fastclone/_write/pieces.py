"""Cuts a pair of tensors into pieces, so that scratch memory stays small."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor


def pieces(target: Tensor, source: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    if target.numel() <= most:
        yield target, source
        return
    dim = next(dim for dim, size in enumerate(target.shape) if size > 1)
    rows = max(1, most // (target.numel() // target.shape[dim]))
    for halves in zip(target.split(rows, dim), source.split(rows, dim), strict=True):  # type: ignore[no-untyped-call]
        yield from pieces(halves[0], halves[1], most)
