"""The warning that a half-precision average would be stuck."""

from __future__ import annotations

import operator
import weakref

import torch
from torch import Tensor

from .._errors import warn_caller

_dtype_of = operator.attrgetter("dtype")
_warned: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def warn_if_stuck(target: object, averaged: list[Tensor], decay: float) -> None:
    """Warns once for each target."""
    if not _is_too_fine(decay, torch.bfloat16) or id(target) in _warned:
        return
    for dtype in {torch.bfloat16, torch.float16} & set(map(_dtype_of, averaged)):
        if _is_too_fine(decay, dtype):
            _warned[id(target)] = target
            warn_caller(
                f"with decay={decay}, most steps are too small for {dtype} and the "
                "average will be stuck. Keep it in float32: clone(model, dtype=torch.float32)."
            )
            return


def _is_too_fine(decay: float, dtype: torch.dtype) -> bool:
    """Whether rounding undoes every step of a value that is within an eighth of its source."""
    return decay > 0 and 0 < 1 - decay < 2 * torch.finfo(dtype).eps
