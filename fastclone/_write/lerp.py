"""The arithmetic of an average, in torch's operators. csrc/cpu/loops.h has the CPU's own."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import captures

_EXPONENT_BITS = 0x7F800000


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which an average of this type is worked out."""
    if dtype.is_complex:
        return torch.complex64 if dtype.itemsize < 8 else dtype
    return torch.float32 if dtype.itemsize < 4 else dtype


class Scratch(NamedTuple):
    """Flat buffers of one length. With None for them, each operator allocates its own result."""

    old: Any = None
    new: Any = None
    result: Any = None
    flags: Any = None

    @staticmethod
    def of(count: int, device: torch.device, dtype: torch.dtype) -> Scratch:
        if wide_type(dtype) != dtype:
            captures.prepare(device)
        old, new, result = torch.empty(3, count, dtype=wide_type(dtype), device=device)
        shape = (count, 2) if dtype.is_complex else (count,)
        return Scratch(old, new, result, torch.empty(shape, dtype=torch.bool, device=device))

    def first(self, count: int) -> Scratch:
        return Scratch(*(buffer[:count] for buffer in self))


NO_SCRATCH = Scratch()


class Lerp:
    """One update's arithmetic. It uses up the tensors that it is given."""

    def __init__(self, weight: float, step: int) -> None:
        self.weight = weight
        # The counter of the next element that is rounded. Each step starts somewhere else.
        self._counter = hash((step, 0x9E3779B9)) >> 8

    def __call__(self, old: Tensor, new: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
        """The average of two tensors of the wide type, in values that `dtype` holds exactly."""
        if old.is_complex():
            old, new = old.resolve_conj(), new.resolve_conj()
            flat = (part if part is None else torch.view_as_real(part) for part in scratch[:3])
            parts = Scratch(*flat, scratch.flags)  # type: ignore[call-arg]
            real = self(torch.view_as_real(old), torch.view_as_real(new), dtype.to_real(), parts)
            return torch.view_as_complex(real)
        # `lerp` keeps equal values exactly, but turns infinities, such as a mask's, into NaN. So
        # would a factor that is rounded to 0.
        least = torch.finfo(old.dtype).tiny
        result = torch.lerp(old, new, self.weight, out=scratch.result)
        old.mul_(max(1 - self.weight, least)).add_(new, alpha=max(self.weight, least))
        is_finite = torch.lt(torch.abs(result, out=scratch.new), math.inf, out=scratch.flags)
        return self.rounded(torch.where(is_finite, result, old, out=scratch.result), dtype, scratch)

    def rounded(self, values: Tensor, dtype: torch.dtype, scratch: Scratch) -> Tensor:
        """Rounds float32 values up or down to those of `dtype`, so that the mean is exact."""
        if dtype.itemsize >= 4:
            return values
        limits = torch.finfo(dtype)
        # With no more bits than the float32 has to spare, the sum below is exact.
        spare_bits = min(16, 23 + round(math.log2(limits.eps)))
        noise = self._noise(values, scratch).bitwise_and_((1 << spare_bits) - 1)
        power = torch.bitwise_and(_bits(values), _EXPONENT_BITS, out=_bits(scratch.new))
        power = power.view(torch.float32).clamp_(limits.tiny, 2.0**127)
        units = values.div_(power).mul_(1 / limits.eps)
        return units.add_(noise, alpha=2.0**-spare_bits).floor_().mul_(limits.eps).mul_(power)

    def _noise(self, like: Tensor, scratch: Scratch) -> Tensor:
        """Random low bits for each element: the hash of a counter that csrc/cpu/rounding.h has."""
        count, out = like.numel(), _bits(scratch.old)
        flat = out if out is None else out.view(-1)
        bits = torch.arange(count, dtype=torch.int32, device=like.device, out=flat).view(like.shape)
        if (replay := captures.advanced_counter(like.device)) is not None:
            bits.add_(replay)
        bits.add_(_signed(self._counter)).mul_(_signed(0x9E3779B1))
        self._counter += count
        bits.bitwise_xor_(torch.bitwise_right_shift(bits, 16, out=_bits(scratch.new)))
        return bits.mul_(_signed(0x85EBCA6B)).bitwise_right_shift_(16)


def _bits(floats: Any) -> Any:
    return floats if floats is None else floats.view(torch.int32)


def _signed(number: int) -> int:
    return (number + (1 << 31)) % (1 << 32) - (1 << 31)
