"""Turns a table and an operation's numbers into a launch."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from ..._internals import forks
from ..lerp import wide_type
from . import tables
from .tables import Kind, Table

# ROCm takes fewer than 2**32 threads in a launch. This is 17 billion elements.
_MOST_BLOCKS = 1 << 22
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Lerp(NamedTuple):
    """The numbers for a lerp. A swap and a copy ignore them."""

    weight: float = 1.0
    # The counter for stochastic rounding.
    step: int = 0


class Mean(NamedTuple):
    """The numbers for a mean, as `MeanSteps` in csrc/cpu/kernels.h describes them."""

    steps: Sequence[float]
    positives: int
    totals: tuple[float, ...]


@functools.cache
def program() -> ModuleType:
    return forks.import_module(f"{__package__}.program")


def handled_types(
    job: str, to: torch.dtype, source: torch.dtype
) -> tuple[torch.dtype, torch.dtype]:
    """A swap or a copy within one type moves bits, as integers of that size."""
    moves_bits = job in ("swap", "copy") and to == source
    return (_INTEGERS[to.itemsize], _INTEGERS[to.itemsize]) if moves_bits else (to, source)


@functools.cache
def constants(job: str, to: torch.dtype, source: torch.dtype) -> dict[str, Any]:
    """All that the kernel is compiled for."""
    to, source = handled_types(job, to, source)
    math = _math_type(job, to, source)
    types = [getattr(program().tl, str(t).removeprefix("torch.")) for t in (to, source, math)]
    return {
        "JOB": job,
        **dict(zip(("TO", "FROM", "MATH"), types, strict=True)),
        "BLOCK": tables.BLOCK,
        # 256 threads, each with at least one widest load.
        "num_warps": 4 if torch.version.hip else 8,
        # As on the CPU, only an explicit fma is fused.
        "enable_fp_fusion": False,
    }


def prepare(kind: Kind, rows: bytes, numbers: Lerp | Mean) -> Callable[[], None]:
    """Uploads the table, and returns what launches the kernel on the stream that is current now."""
    job, gpu, to, source = kind
    factors, arguments = arguments_for(numbers, _math_type(job, to, source))
    table = tables.uploaded(gpu, rows, arguments[0], factors)

    def start() -> None:
        # Triton takes the current device's current stream.
        with torch.cuda.device(gpu):
            run(table, arguments, constants(job, to, source))

    return start


def run(table: Table, arguments: tuple[int, ...], compiled_for: dict[str, Any]) -> None:
    for first in range(0, table.blocks, _MOST_BLOCKS):
        grid = (min(table.blocks - first, _MOST_BLOCKS),)
        program().write[grid](table.cells, table.rows, first, *arguments, **compiled_for)


def arguments_for(
    numbers: Lerp | Mean, math: torch.dtype
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The factors that go in the table, and the kernel's arguments from `sources` on."""
    if isinstance(numbers, Lerp):
        return (), (1, 1, scramble(~numbers.step), *_factors(numbers.weight, math))
    factors = tuple(factor for step in numbers.steps for factor in _factors(step, math))
    totals = (_bits(total, math) for total in numbers.totals)
    return factors, (len(numbers.steps), numbers.positives, 0, *totals)


def scramble(counter: int) -> int:
    """The hash of csrc/cpu/rounding.h, so that the kernel's noise is the CPU's."""
    bits = (counter + 1) * 0x9E3779B97F4A7C15 % 2**64
    bits = (bits ^ bits >> 31) * 0xD6E8FEB86659FD93 % 2**64
    return (bits ^ bits >> 29) * 0xD6E8FEB86659FD93 % 2**64 >> 32


def _math_type(job: str, to: torch.dtype, source: torch.dtype) -> torch.dtype:
    return wide_type(to if job == "lerp" else source)


def _factors(weight: float, math: torch.dtype) -> tuple[int, int]:
    """The weight and the decay. Neither is 0, which would turn an infinity into NaN."""
    least = 2.0**-1022 if math == torch.float64 else 2.0**-126
    return _bits(max(weight, least), math), _bits(max(1 - weight, least), math)


def _bits(number: float, math: torch.dtype) -> int:
    packed = struct.pack("<d" if math == torch.float64 else "<f", number)
    return int.from_bytes(packed, "little", signed=True)
