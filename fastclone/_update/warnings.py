"""The warnings of an in-place call that would do less than its caller thinks."""

from __future__ import annotations

import operator
import weakref

import torch
from torch import Tensor, nn

from .._errors import warn_caller
from .pairing import Pairing
from .skip import Skip

_dtype_of = operator.attrgetter("dtype")
_warned: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def warn_if_stuck(target: object, averaged: list[Tensor], decay: float) -> None:
    """Warns once for each module. For any other target, Python warns once for each caller."""
    if not _is_too_fine(decay, torch.bfloat16) or id(target) in _warned:
        return
    for dtype in {torch.bfloat16, torch.float16} & set(map(_dtype_of, averaged)):
        if _is_too_fine(decay, dtype):
            if isinstance(target, nn.Module):
                _warned[id(target)] = target
            warn_caller(
                f"with decay={decay}, most steps are too small for {dtype} and the "
                "average will be stuck. Keep it in float32: clone(model, dtype=torch.float32)."
            )
            return


def _is_too_fine(decay: float, dtype: torch.dtype) -> bool:
    """Whether rounding undoes every step of a value that is within an eighth of its source."""
    return decay > 0 and 0 < 1 - decay < 2 * torch.finfo(dtype).eps


def warn_if_all_skipped(pairings: list[Pairing], skip: Skip, averages: bool) -> None:
    if not any(pairing.spared for pairing in pairings):
        return
    if not any(pairing.targets or pairing.loads or pairing.actions for pairing in pairings):
        warn_caller("skip= selects everything, so nothing is written.")
    elif (skip.asks_frozen and all(pairing.skips_every_parameter for pairing in pairings)) or (
        averages and not any(pairing.averaged for pairing in pairings)
    ):
        warn_caller("skip= selects every parameter, so none is written.")
