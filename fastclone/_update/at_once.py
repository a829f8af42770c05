"""The shortcut for a call that is one native write, with nothing to look at or to do around it.

On a small model, the steps of an `Update` would take several times as long as the write.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .pairing import Pairing
from .warnings import warn_if_stuck
from .write import Writes


def lists_written_at_once(
    targets: list[Any], sources: list[Any], decay: float | None, non_blocking: bool
) -> bool:
    """If not, nothing is written. Whatever is no plain tensor is a leftover."""
    return len(targets) == len(sources) and _run(
        targets, Writes(targets, sources, len(targets), decay), False, non_blocking
    )


def modules_written_at_once(
    target: nn.Module, pairing: Pairing, decay: float | None, non_blocking: bool
) -> bool:
    if pairing.managers:
        return False
    writes = Writes(pairing.targets, pairing.sources, pairing.averaged, decay)
    return _run(target, writes, pairing.all_ordinary, non_blocking)


def _run(target: Any, writes: Writes, all_ordinary: bool, non_blocking: bool) -> bool:
    if writes.leftovers or not writes.targets:
        return False
    if writes.decay and not all_ordinary:
        warn_if_stuck(target, writes, writes.decay)
    torch.clear_autocast_cache()
    writes.run(non_blocking)
    return True
