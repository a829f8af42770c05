"""The shortcut for updating a module from its twin: one with the same names in the same order."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor, nn

from . import _native
from ._adapters import loading, sharding, stock, wrappers
from ._rounding import warn_if_stuck
from ._writing import write_all


def try_update(target: nn.Module, source: nn.Module, decay: float, buffers: str) -> bool:
    """Does it all in one native call. If anything needs a closer look, writes nothing: False."""
    core = _native.usable_core()
    if core is None:
        return False
    roots = wrappers.unwrap(target), wrappers.unwrap(source)
    twins = core.twins(*roots, stock.REGISTRIES, tuple(sharding.MARKS), _is_fsdp2_if_plain)
    if twins is None:
        return False
    (targets, sources), (target_buffers, source_buffers), fsdp_modules, all_ordinary = twins
    averaged = len(targets) + len(target_buffers) * (buffers == "average")
    if buffers != "keep":
        targets += target_buffers
        sources += source_buffers
    for found, root in zip(fsdp_modules, roots, strict=True):
        found += sharding.enclosing(root)
    if shards := sharding.shards_of_gathered(itertools.chain(*fsdp_modules)):
        targets, sources = ([shards.get(id(t), t) for t in side] for side in (targets, sources))
    distributed: list[Tensor] | None = []
    if shards or not all_ordinary:
        is_hidden = sharding.any_partitioned(targets + sources)
        if is_hidden or (distributed := sharding.localize(targets, sources)) is None:
            return False
        warn_if_stuck(target, targets[:averaged], decay)
    if not write_all(targets, sources, averaged, decay, vetted=False):
        return False
    if distributed:
        torch.autograd.graph.increment_version(distributed)
    sharding.reshard(fsdp_modules[0])
    return True


def _is_fsdp2_if_plain(cls: type) -> bool | None:
    """None for a module whose state must be paired by name, which rules the shortcut out."""
    return sharding.is_fsdp2(cls) if loading.is_plain(cls) else None
