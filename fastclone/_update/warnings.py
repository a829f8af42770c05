"""The warnings of an in-place call that would do less than its caller thinks."""

from __future__ import annotations

import operator
import weakref

import torch
from torch import nn

from .._errors import warn_caller
from .._internals import memory
from .checks import is_same_tensor
from .pairing import Pairing
from .skip import Skip
from .write import Writes

_dtype_of = operator.attrgetter("dtype")
# Under this, rounding undoes every step of a value that is within an eighth of its source.
_FINEST_STEPS = {dtype: 2 * torch.finfo(dtype).eps for dtype in (torch.bfloat16, torch.float16)}
_warned: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def warn_if_stuck(target: object, writes: Writes, decay: float) -> None:
    """Warns once for each target. A dict or a list is known by its first tensor that is stuck."""
    if not 0 < 1 - decay < _FINEST_STEPS[torch.bfloat16] or id(target) in _warned:
        return
    averaged = writes.targets[: writes.changed]
    halves = _FINEST_STEPS.keys() & map(_dtype_of, averaged)
    if not (stuck := {dtype for dtype in halves if 1 - decay < _FINEST_STEPS[dtype]}):
        return
    pairs = zip(averaged, writes.sources, strict=False)
    # What the two sides share, such as a frozen base, is not averaged.
    found = (a for a, b in pairs if a is not b and a.dtype in stuck and not is_same_tensor(a, b))
    if (tensor := next(found, None)) is None:
        return
    if not isinstance(target, nn.Module):
        # Each `state_dict()` has new tensors over the same storages.
        target = tensor.untyped_storage() if memory.is_strided(tensor) else tensor
    if id(target) not in _warned:
        _warned[id(target)] = target
        warn_caller(
            f"with decay={decay}, most steps are too small for {tensor.dtype} and the average "
            "will be stuck. Keep it in float32: clone(model, dtype=torch.float32)."
        )


def warn_if_all_skipped(pairings: list[Pairing], skip: Skip, averages: bool) -> None:
    if not any(pairing.spared for pairing in pairings):
        return
    if not any(pairing.targets or pairing.loads or pairing.actions for pairing in pairings):
        warn_caller("skip= selects everything, so nothing is written.")
    elif (skip.asks_frozen and all(pairing.skips_every_parameter for pairing in pairings)) or (
        averages and not any(pairing.averaged for pairing in pairings)
    ):
        warn_caller("skip= selects every parameter, so none is written.")
