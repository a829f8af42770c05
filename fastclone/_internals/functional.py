"""Ties between the tensors of lazy back ends, such as XLA, whose views are recorded operations."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import memory

_C: Any = torch._C


def _operations(view: Tensor) -> list[Any]:
    """Those that lead to it from the first tensor on its storage."""
    recorded = _C._functionalization.get_view_meta_sequence(view)
    return [step for step in recorded if not type(step).__name__.startswith(("detach_", "alias_"))]


def is_whole(view: Tensor) -> bool:
    return not _operations(view)


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return memory.storage_id(a) == memory.storage_id(b) and is_whole(a) and is_whole(b)


def view_like(view: Tensor, whole: Tensor) -> Tensor:
    """The part of `whole` that `view` is of its own storage."""
    if not (operations := _operations(view)):
        return whole.detach()
    numbered = torch.arange(whole.numel(), device="cpu").view(whole.shape)
    positions = _C._functionalization.apply_view_meta_sequence(numbered, operations)
    first = int(positions.flatten()[0])
    strides = [
        int(positions.select(dim, min(1, size - 1)).flatten()[0]) - first
        for dim, size in enumerate(view.shape)
    ]
    return whole.as_strided(view.shape, strides, first).detach()
