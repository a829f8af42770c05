"""Copies between devices that allocate nothing once they have begun.

Where a layout or a type changes on the way, `copy_` takes a temporary on the device, as large as
the tensor. Here the tensor passes piece by piece through a buffer that was allocated beforehand.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from .._internals import memory
from .pieces import pieces

_LARGEST_BUFFER = 16 << 20


class Transit:
    """The buffers for copying some (target, source) pairs. False if no pair needs one."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], non_blocking: bool = False) -> None:
        self._non_blocking = non_blocking
        sizes: dict[torch.device, int] = {}
        for pair in pairs:
            if self._is_needed(*pair):
                nbytes = min(pair[0].numel() * self._type_sent(*pair).itemsize, _LARGEST_BUFFER)
                for device in (side.device for side in pair if not side.is_cpu):
                    sizes[device] = max(sizes.get(device, 0), nbytes)
        self._buffers = {device: memory.new_storage(n, device) for device, n in sizes.items()}

    def __bool__(self) -> bool:
        return bool(self._buffers)

    @torch.no_grad()
    def copy_all(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            if target.dtype == source.dtype:
                target, source = memory.as_bits(target), memory.as_bits(source)
            if self._buffers and self._is_needed(target, source):
                self._pass_through(target, source)
            else:
                # A lazy tensor cannot be copied into any other kind.
                source = source.to(target.device) if memory.is_functional(source) else source
                target.copy_(source, self._non_blocking)

    def _is_needed(self, target: Tensor, source: Tensor) -> bool:
        """Whether `copy_` would take a temporary on a device."""
        if (target.is_cpu and source.is_cpu) or target.device == source.device:
            return False
        sides = target, source
        if not all(memory.is_strided(side) and side.numel() and not side.is_meta for side in sides):
            return False
        is_alike = target.dtype == source.dtype and target.stride() == source.stride()
        if is_alike and memory.is_dense(target):
            return False
        sent = self._type_sent(target, source)
        return not all(t.is_cpu or (t.dtype == sent and t.is_contiguous()) for t in sides)

    def _type_sent(self, target: Tensor, source: Tensor) -> torch.dtype:
        """As in torch, the host makes a cast unless the call to a CUDA device must not block."""
        if not (target.is_cpu or source.is_cpu):
            return target.dtype
        host, other = (target, source) if target.is_cpu else (source, target)
        return host.dtype if self._non_blocking and other.is_cuda else other.dtype

    def _pass_through(self, target: Tensor, source: Tensor) -> None:
        dtype = self._type_sent(target, source)
        buffers = [self._buffers[side.device] for side in (source, target) if not side.is_cpu]
        most = min(buffer.nbytes() for buffer in buffers) // dtype.itemsize
        flats = [memory.view_of(buffer, dtype, 0, (most,), (1,)) for buffer in buffers]
        # In the host's order, a piece of pinned memory is one block, which needs no wait.
        order = memory.dims_in_memory_order(source if source.is_cpu else target)
        for last, piece in pieces(target.permute(order), source.permute(order), most):
            for stop in (*(flat[: last.numel()].view(last.shape) for flat in flats), last):
                piece = stop.copy_(piece, self._non_blocking)
