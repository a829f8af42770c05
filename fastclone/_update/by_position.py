"""The shortcut for pairing a module with one that has the same names in the same order."""

from __future__ import annotations

import itertools

from torch import nn

from .. import _native
from .._graph import modules
from .._internals import wrappers
from .caches import differing_attributes
from .pairing import Pairing
from .state import managers_of, shortcut_rules


def pair_by_position(
    target: nn.Module, source: nn.Module, buffers: str, both_ways: bool
) -> Pairing | None:
    """The pairs, without their names. None if anything needs a closer look."""
    core = _native.usable_core()
    if core is None:
        return None
    roots = wrappers.unwrap(target), wrappers.unwrap(source)
    paired = core.pair_by_position(*roots, shortcut_rules())
    if paired is None:
        return None
    (targets, sources), (target_buffers, source_buffers), managers, caching, ordinary = paired
    averaged = len(targets) + len(target_buffers) * (buffers == "average")
    if buffers != "keep":
        if any(map(differing_attributes, *caching)) or (
            both_ways and any(map(differing_attributes, *caching[::-1]))
        ):
            return None
        targets += target_buffers
        sources += source_buffers
    for found, root in zip(managers, roots, strict=True):
        found += managers_of(root)
    if shards := modules.real_parameters(itertools.chain(*managers)):
        targets, sources = ([shards.get(id(t), t) for t in side] for side in (targets, sources))
    if not ordinary and modules.may_refuse_any(targets + sources):
        return None
    return Pairing(
        targets=targets,
        sources=sources,
        averaged=averaged,
        managers=managers[0] + managers[1] * both_ways,
        all_ordinary=ordinary and not shards,
    )
