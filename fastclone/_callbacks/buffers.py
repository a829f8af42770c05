"""Buffers that change outside training, such as a threshold that validation sets."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._internals import memory
from .._write.equality import are_equal
from .._write.listing import ModuleListing
from .states import State

_USUAL = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool})


def of(module: nn.Module) -> State:
    """The module's persistent buffers, by name."""
    listing = ModuleListing(module)
    return {name: listing.values[name] for name in listing.values.keys() - listing.parameters}


def changed(now: State, before: State) -> State:
    """Copies of the buffers in `now` that differ from `before`, rounded to their type.

    Values are compared, because a version counter misses a write through `.data`.
    """
    found = {n: v for n, v in now.items() if _differs(v, before.get(n))}
    with memory.ordinary_tensors():
        return {name: value.detach().clone() for name, value in found.items()}


def _differs(now: object, before: object) -> bool:
    if type(now) is not Tensor or type(before) is not Tensor:
        return False
    # A buffer that was made in inference mode is new, even if its values are the old ones.
    if now.is_inference() and not before.is_inference():
        return True
    if now.dtype is not before.dtype or now.device != before.device:
        before = before.to(now)
    # Each validation asks this of every buffer, and `are_equal` is many times slower.
    is_usual = now.dtype in _USUAL and now.layout is before.layout is torch.strided
    if is_usual and not now.is_meta and torch.equal(now, before):
        return False
    return not are_equal(before, now)


def put(module: nn.Module, values: State) -> None:
    """Each buffer keeps its type and device, and takes the shape of its new value."""
    listing = ModuleListing(module)
    for name in values.keys() & listing.values:
        buffer, value = listing.values[name], values[name]
        # Nothing outside inference mode could write a buffer that was made in that mode.
        if buffer.shape == value.shape and not buffer.is_inference():
            with torch.no_grad():
                buffer.copy_(value)
        else:
            owner, _, key = name.rpartition(".")
            with memory.ordinary_tensors():
                setattr(listing.modules[owner], key, value.to(buffer, copy=True))
