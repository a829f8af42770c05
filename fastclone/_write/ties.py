"""Writes whose targets overlap: each element is written once, and gets one value."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._graph import overlap
from .._internals import functional, memory
from . import operators
from .values import Comparison, all_same


class Write(NamedTuple):
    name: str
    target: Tensor
    source: Tensor
    # Whether the operation applies to it. If not, it is just copied.
    changes: bool


def is_same_view(a: Tensor, b: Tensor) -> bool:
    if memory.is_strided(a) and memory.is_strided(b):
        return memory.is_same_view(a, b)
    return a is b or (all(map(memory.is_functional, (a, b))) and functional.is_same_view(a, b))


def untangle(
    groups: list[list[Write]], weight: float, step: int
) -> tuple[list[Write], list[list[Write]]]:
    """Writes that give each group of overlapping targets its right values, each element once.

    The second list has the groups whose new values cannot all hold at once. An element that
    belongs both to a parameter and to a copied buffer is averaged.
    """
    reduced = [_without_twins(_without_repeats(group)) for group in groups]
    # All together, so that equal sources on a device take one wait.
    all_agree = all_same([one for _, comparisons in reduced for one in comparisons])
    writes: list[Write] = []
    contradictory = []
    for group, (needed, comparisons) in zip(groups, reduced, strict=True):
        if (all_agree or all_same(comparisons)) and (found := _merged(needed, weight, step)):
            writes += found
        else:
            contradictory.append(group)
    return writes, contradictory


def _without_twins(group: list[Write]) -> tuple[list[Write], list[Comparison]]:
    """Less each write within the first one's target, and what must be equal for that to be right.

    This serves a checkpoint that has spelled a tie out. Its entries are compared where they are.
    """
    outer, *others = group
    needed, comparisons = [outer], []
    for write in others:
        if (twin := _source_for_part(outer, write)) is None:
            needed.append(write)
            continue
        # A cast to a wider float changes no verdict, and their device may not have that type.
        is_widened = write.target.is_floating_point() and write.target.itemsize > twin.itemsize
        dtype = (
            twin.dtype if is_widened and twin.dtype == write.source.dtype else write.target.dtype
        )
        comparisons.append(Comparison(twin, write.source, dtype))
    return needed, comparisons


def _source_for_part(outer: Write, inner: Write) -> Tensor | None:
    """The values that `outer` brings for the target of `inner`, if a view can give them."""
    tensors = outer.target, outer.source, inner.target, inner.source
    if (inner.changes and not outer.changes) or not all(map(memory.is_strided, tensors)):
        return None
    if memory.is_same_view(outer.target, inner.target):
        return outer.source
    offset = memory.offset_within(outer.target, inner.target)
    if offset is None or outer.target.stride() != outer.source.stride():
        return None
    start = outer.source.storage_offset() + offset
    return outer.source.as_strided(inner.target.shape, inner.target.stride(), start)


def _merged(group: list[Write], weight: float, step: int) -> list[Write] | None:
    """Works the result out apart, to see whether the new values can all hold at once."""
    if len(group) == 1:
        return group
    # What comes from the host is merged there, unless the target's own values take part.
    is_on_host = all(write.source.is_cpu and not write.changes for write in group)
    device = torch.device("cpu") if is_on_host else group[0].target.device
    results = _tied_alike([write.target for write in group], device)
    operators.copy(results, [write.source for write in group])
    pairs = list(zip(group, results, strict=True))
    if not all_same([Comparison(result, write.source, result.dtype) for write, result in pairs]):
        return None
    for write, result in pairs:
        if write.changes:
            operators.copy([result], [write.target])
            if weight > 0:
                operators.prepare_lerp([result], [write.source], weight, step)()
    return [Write(write.name, write.target, result, False) for write, result in pairs]


def _without_repeats(group: list[Write]) -> list[Write]:
    """Less each write that another does too: the two are tied alike in target and source."""

    def outermost_first(write: Write) -> tuple[int, int, bool, bool, bool]:
        start, end = overlap.footprint(write.target)
        is_dense = memory.is_dense(write.target)
        is_alike = is_dense and memory.is_strided(write.source)
        is_alike = is_alike and write.target.stride() == write.source.stride()
        return start, -end, not write.changes, not is_dense, not is_alike

    needed: list[Write] = []
    # By where the source lies from the target, and whether it averages: the last needed write,
    # and the dense one that reaches furthest.
    last: dict[tuple[int, bool], Write] = {}
    furthest: dict[tuple[int, bool], Write] = {}
    for write in sorted(group, key=outermost_first):
        start, end = overlap.footprint(write.target)
        shift = overlap.footprint(write.source).start - start
        keys = [(shift, changes) for changes in {True, write.changes}]
        others = (table[key] for table in (last, furthest) for key in keys if key in table)
        if not any(_includes(other, write) for other in others):
            needed.append(write)
            last[shift, write.changes] = write
            known = furthest.get((shift, write.changes))
            if memory.is_dense(write.target) and (
                not known or end > overlap.extent(known.target).end
            ):
                furthest[shift, write.changes] = write
    return needed


def _includes(outer: Write, inner: Write) -> bool:
    sides = [(outer.target, inner.target), (outer.source, inner.source)]
    if all(is_same_view(a, b) for a, b in sides):
        return True
    offsets = [memory.offset_within(a, b) for a, b in sides]
    return (
        offsets[0] is not None
        and offsets[0] == offsets[1]
        and all(write.target.stride() == write.source.stride() for write in (outer, inner))
    )


def _tied_alike(targets: list[Tensor], device: torch.device) -> list[Tensor]:
    """Scratch tensors that overlap each other just as these do, on `device` if strided."""
    if memory.is_strided(targets[0]):
        return memory.overlapping_alike(targets, device)
    if not memory.is_functional(targets[0]):
        return [targets[0].clone()] * len(targets)
    if (whole := next(filter(functional.is_whole, targets), None)) is None:
        return [target.clone() for target in targets]
    scratch = whole.clone()
    return [functional.view_like(target, scratch) for target in targets]
