"""Tries the kernel on its own tensors, against torch's operators, before it may touch a model."""

from __future__ import annotations

import itertools
import math
from array import array

import torch
from torch import Tensor, bfloat16, float32, float64, int64

from ..lerp import wide_type
from . import launch
from .launch import Lerp, Mean
from .tables import BLOCK

# A job, and the types of its targets and sources. Each case is compiled on its own.
Case = tuple[str, torch.dtype, torch.dtype]

# What programs in float32 and bfloat16 come to need. A GPU's first check has these too, so that
# such a program waits only once.
USUAL_CASES: list[Case] = [
    ("lerp", bfloat16, bfloat16),
    *((job, float32, source) for job in ("lerp", "copy") for source in (float32, bfloat16)),
    ("copy", bfloat16, float32),
    *((job, dtype, dtype) for job in ("copy", "swap") for dtype in (bfloat16, int64)),
    ("swap", float32, float32),
    ("mean", float32, float32),
]
# Each row's place in a flat buffer: whole blocks and a tail, an unaligned one, and a single
# element. The last is one block, which shows how a 16-bit lerp rounds. Gaps must stay untouched.
_ROWS = [
    slice(16, 2 * BLOCK + 21),
    slice(2 * BLOCK + 33, 3 * BLOCK + 40),
    slice(3 * BLOCK + 48, 3 * BLOCK + 49),
    slice(3 * BLOCK + 64, 4 * BLOCK + 64),
]
_LENGTH = _ROWS[-1].stop + 16
_LERP = Lerp(weight=0.25, step=3)
_SHARES = (0.375, 1.125, -0.5)
_MEAN = Mean(steps=(1, 0.75, 1), positives=2, totals=(1.5, -0.5))


class Mismatch(Exception):
    pass


def run(gpu: int, cases: list[Case]) -> None:
    """Raises `Mismatch`, or whatever Triton does. It waits for the device once."""
    with torch.no_grad(), torch.cuda.device(gpu):
        verdicts = torch.stack([_agrees(gpu, *case) for case in cases])
        # A caller who has forbidden waits cannot avoid this one, so the ban is lifted for it.
        if mode := torch.cuda.get_sync_debug_mode():
            torch.cuda.set_sync_debug_mode(0)
        try:
            agreements = verdicts.tolist()
        finally:
            if mode:
                torch.cuda.set_sync_debug_mode(mode)
    for (job, to, source), agrees in zip(cases, agreements, strict=True):
        if not agrees:
            raise Mismatch(f"its {job} of {source} into {to} differs from torch's")


def _agrees(gpu: int, job: str, to: torch.dtype, source: torch.dtype) -> Tensor:
    to, source = launch.handled_types(job, to, source)
    device, unit = torch.device("cuda", gpu), torch.finfo(to).eps if to.is_floating_point else 0.0
    target, *sources = (
        _values(device, to if n == 0 else source, n) for n in range(4 if job == "mean" else 2)
    )
    if is_rounded := job == "lerp" and to.itemsize == 2:
        target[_ROWS[-1]].fill_(1 + unit)
        sources[0][_ROWS[-1]].fill_(1)
    old, *news = (tensor.to(float64, copy=True) for tensor in (target, *sources))
    rows = array("q")
    for number, row in enumerate(_ROWS):
        rows.extend(
            [row.stop - row.start, number, *(t[row].data_ptr() for t in (target, *sources))]
        )
    launch.prepare((job, gpu, to, source), rows.tobytes(), _MEAN if job == "mean" else _LERP)()

    if job == "lerp":
        wanted = old * (1 - _LERP.weight) + news[0] * _LERP.weight
    elif job == "mean":
        wanted = torch.stack([new * share for new, share in zip(news, _SHARES, strict=True)]).sum(0)
    else:
        wanted = news[0].to(to).double()
    # A -inf that all sides have must stay -inf.
    wanted = torch.where(old == -math.inf, old, wanted)
    # An absolute tolerance will do, since no value is as large as 2.
    tolerance = 2 * unit if job == "lerp" else 0.0
    if job == "mean":
        tolerance = 8 * max(unit, torch.finfo(wide_type(source)).eps)
    verdicts = [_holds(target, old, wanted, tolerance)]
    verdicts += (
        _holds(s, n, old if job == "swap" else n, 0) for s, n in zip(sources, news, strict=True)
    )
    if is_rounded:
        # Rounding to the nearest would be off by a quarter of a unit.
        verdicts.append((target - wanted)[_ROWS[-1]].mean().abs() < unit / 16)
    return torch.stack(verdicts).all()


def _values(device: torch.device, dtype: torch.dtype, side: int) -> Tensor:
    """Varied test values, made without a random generator."""
    values = torch.arange(_LENGTH, dtype=float64, device=device).mul_(0.37 + side).sin_()
    if not dtype.is_floating_point:
        return values.mul_(torch.iinfo(dtype).max // 2).to(dtype)
    values[::97].fill_(-math.inf)
    return values.to(dtype)


def _holds(tensor: Tensor, before: Tensor, wanted: Tensor, tolerance: float) -> Tensor:
    """Whether the tensor's rows are as `wanted`, and its gaps as `before`."""
    now = tensor.double()
    is_right = (now == wanted) | ((now - wanted).abs() <= tolerance)
    edges = [0, *itertools.chain.from_iterable((row.start, row.stop) for row in _ROWS), _LENGTH]
    for gap in map(slice, edges[::2], edges[1::2]):
        is_right[gap] = now[gap] == before[gap]
    return is_right.all()
