"""The shortcut for pairing a module with its twin: one with the same names in the same order."""

from __future__ import annotations

import itertools

from torch import nn

from .. import _native
from .._adapters.fsdp import shards as sharding
from .._internals import classes as stock
from .._internals import loading, wrappers
from .caches import differing_attributes
from .pairing import Pairing

_FIELDS = (*stock.REGISTRIES, stock.NON_PERSISTENT)


def pair(target: nn.Module, source: nn.Module, buffers: str) -> Pairing | None:
    """The pairs, without their names. None if anything needs a closer look."""
    core = _native.usable_core()
    if core is None:
        return None
    roots = wrappers.unwrap(target), wrappers.unwrap(source)
    twins = core.twins(*roots, _FIELDS, tuple(sharding.MARKS), _is_fsdp2_if_plain)
    if twins is None:
        return None
    (targets, sources), (target_buffers, source_buffers), fsdp_modules, caching, ordinary = twins
    averaged = len(targets) + len(target_buffers) * (buffers == "average")
    if buffers != "keep":
        if any(map(differing_attributes, *caching)):
            return None
        targets += target_buffers
        sources += source_buffers
    for found, root in zip(fsdp_modules, roots, strict=True):
        found += sharding.enclosing(root)
    if shards := sharding.shards_of_gathered(itertools.chain(*fsdp_modules)):
        targets, sources = ([shards.get(id(t), t) for t in side] for side in (targets, sources))
    if not ordinary and sharding.any_partitioned(targets + sources):
        return None
    return Pairing(
        targets=targets,
        sources=sources,
        averaged=averaged,
        fsdp_modules=fsdp_modules[0],
        all_ordinary=ordinary and not shards,
    )


def _is_fsdp2_if_plain(cls: type) -> bool | None:
    """None for a module whose state must be paired by name, which rules the shortcut out."""
    return sharding.is_fsdp2(cls) if loading.is_plain(cls) else None
