"""Writes whose targets overlap: each element is written once, and gets one value."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .._errors import Refusal
from .._graph import overlap
from .._internals import functional, memory
from . import operators
from .operators import same_values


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


def untangle(group: list[Write], weight: float, step: int) -> list[Write]:
    """Writes that give each of several overlapping targets its right value, each element once.

    An element that belongs both to a parameter and to a copied buffer is averaged.
    """
    needed = _without_repeats(group)
    if len(needed) == 1:
        return needed
    # Work the result out apart, to see whether the new values can all hold at once.
    results = _tied_alike([write.target for write in needed])
    operators.copy(results, [write.source for write in needed])
    for write, result in zip(needed, results, strict=True):
        if not same_values(result, write.source):
            others = ", ".join(repr(write.name) for write in group[1:])
            raise Refusal(f"tied to {others} in the target, but their new values differ")
    for write, result in zip(needed, results, strict=True):
        if write.changes:
            operators.copy([result], [write.target])
            if weight > 0:
                operators.prepare_lerp([result], [write.source], weight, step)()
    return [Write(w.name, w.target, r, False) for w, r in zip(needed, results, strict=True)]


def _without_repeats(group: list[Write]) -> list[Write]:
    """Less each write that another does too: the two are tied alike in target and source."""

    def outermost_first(write: Write) -> tuple[int, int, bool, bool]:
        start, end = overlap.footprint(write.target)
        return start, -end, not write.changes, not memory.is_dense(write.target)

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


def _tied_alike(targets: list[Tensor]) -> list[Tensor]:
    """Scratch tensors that overlap each other just as these do."""
    if memory.is_strided(targets[0]):
        return memory.overlapping_alike(targets)
    if not memory.is_functional(targets[0]):
        return [targets[0].clone()] * len(targets)
    if (whole := next(filter(functional.is_whole, targets), None)) is None:
        return [target.clone() for target in targets]
    scratch = whole.clone()
    return [functional.view_like(target, scratch) for target in targets]
