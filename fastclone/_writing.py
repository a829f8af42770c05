"""Writes pairs of tensors in place: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _by_operators, _native


def write_all(
    targets: list[Tensor], sources: list[Tensor], averaged: int, decay: float, vetted: bool
) -> bool:
    """Averages the first pairs and copies the rest. False if they need vetting first."""
    core = _native.usable_core()
    if core is None:
        leftovers = list(range(len(targets)))
    elif (leftovers := core.update(targets, sources, averaged, 1 - decay, vetted)) is None:
        return False
    if leftovers:
        for rate, chosen in (
            (decay, [i for i in leftovers if i < averaged]),
            (0.0, [i for i in leftovers if i >= averaged]),
        ):
            _by_operators.write([targets[i] for i in chosen], [sources[i] for i in chosen], rate)
    # An open autocast block keeps its casts of the old values.
    torch.clear_autocast_cache()
    return True
