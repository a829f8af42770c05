"""Finds, before the first write, every reason why a pair of tensors could not be written."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import Refusal
from .._graph import interface, overlap
from .._internals import composite, functional, memory
from . import operators
from .operators import same_values
from .pairing import Problem, shape_complaint

# Every back end converts between these, and averages the floats among them.
_COMMON_TYPES = frozenset(
    getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32")
) | {torch.bfloat16, torch.float64}


class Write(NamedTuple):
    name: str
    target: Tensor
    source: Tensor
    averages: bool


class Verdict(NamedTuple):
    # These can be done in any order.
    writes: list[Write]
    # Targets that change through a write to another tensor, which autograd does not see.
    also_changed: list[Tensor]
    problems: list[Problem]
    # Every name that has a part in a problem.
    unwritable: set[str]


def check(pairs: list[Write], decay: float, spared: Iterable[tuple[object, str]]) -> Verdict:
    """`spared` names the tensors that must not change, besides the sources."""
    writes: list[Write] = []
    problems: list[Problem] = []
    also_changed: list[Tensor] = []
    read: list[tuple[object, str]] = []
    for name, target, source, averages in pairs:
        try:
            shards = interface.shards.find(type(target)) or interface.shards.find(type(source))
            if shards and target is not source:
                _check(target, source)
                also_changed.append(target)
                target, source = shards(target, source)
            writes += _writes(Write(name, target, source, averages), decay)
        except Refusal as error:
            problems.append((name, str(error)))
        read.append((source, name))
    problems += _forbidden_overlaps(writes, read, spared)
    unwritable = {name for name, _ in problems}

    tangled: dict[int, Tensor] = {}
    untangled: list[Write] = []
    for overlapping in overlap.groups(((w.target, w) for w in writes), overlap.footprint):
        group = [write for _, write in overlapping]
        tangled.update((id(write), write.target) for write in group)
        try:
            untangled += _untangle(group, decay)
        except Refusal as error:
            problems.append((group[0].name, str(error)))
            unwritable.update(write.name for write in group)
    writes = [write for write in writes if id(write) not in tangled] + untangled
    # Only now: an average that stays put still overrules a copy into the same memory.
    writes = [write for write in writes if not (write.averages and decay == 1)]
    return Verdict(writes, [*also_changed, *tangled.values()], problems, unwritable)


def check_exchange(pairs: list[Write], spared: list[tuple[object, str]]) -> Verdict:
    """Those of its writes that are marked as averages are exchanges."""
    there = check([Write(name, a, b, False) for name, a, b, _ in pairs], 0, spared)
    for name, a, b, _ in pairs:
        if isinstance(b, Tensor) and a.dtype != b.dtype:
            there.problems.append((name, f"{a.dtype} against {b.dtype}, and a swap never rounds"))
            there.unwritable.add(name)
    if there.problems:
        return there
    back = check([Write(name, b, a, False) for name, a, b, _ in pairs], 0, spared)
    returns = {write.name: write for write in back.writes}
    exchanges = {
        write.name: write._replace(averages=True)
        for write in there.writes
        if write.name in returns and _are_opposite(write, returns[write.name])
    }
    # The rest are tied in other ways on the two sides, so their old values must be set aside.
    rest = (write for write in there.writes + back.writes if write.name not in exchanges)
    writes = [*exchanges.values(), *(w._replace(source=w.source.clone()) for w in rest)]
    return back._replace(writes=writes, also_changed=there.also_changed + back.also_changed)


def _are_opposite(a: Write, b: Write) -> bool:
    return _is_same_view(a.target, b.source) and _is_same_view(a.source, b.target)


def _forbidden_overlaps(
    writes: list[Write], read: list[tuple[object, str]], spared: Iterable[tuple[object, str]]
) -> Iterator[Problem]:
    sources = overlap.Atlas(read)
    skipped = overlap.Atlas((tensor, (tensor, name)) for tensor, name in spared)
    for name, target, _, _ in writes:
        if (other := sources.find(target)) is not None:
            yield name, f"lies in the memory of the source's {other!r}"
        elif found := skipped.find(target):
            neighbour: Any = found[0]
            # Two views with gaps, such as columns of one matrix, only seem to overlap.
            if overlap.fills_its_extent(target) or overlap.fills_its_extent(neighbour):
                yield name, f"shares memory with {found[1]!r}, which is skipped"


def _writes(write: Write, decay: float) -> Iterator[Write]:
    """The write as it will be done, unless there is nothing to do."""
    name, target, source, averages = write
    if target is source or (nn.parameter.is_lazy(target) and nn.parameter.is_lazy(source)):
        return
    _check(target, source)
    if target.is_meta or target.numel() == 0:
        return
    averages = averages and composite.holds_floats(target)
    if _is_same_view(target, source):
        return
    if not {target.dtype, source.dtype} <= _COMMON_TYPES and not (
        target.is_quantized or source.is_quantized
    ):
        kinds = ((tensor.dtype, tensor.device) for tensor in (target, source))
        _rehearse_types(*kinds, averages)
    if not (memory.is_strided(target) and memory.is_strided(source)):
        _rehearse(target, source, decay if averages else 0)
    elif not memory.is_dense(target):
        target, source = _each_element_once(target, source)
    yield Write(name, target, source, averages)


def is_same_tensor(a: Tensor, b: Tensor) -> bool:
    """Whether an update from one to the other has nothing to write."""
    shards = interface.shards.find(type(a)) if type(a) is type(b) and a is not b else None
    try:
        return a is b or _is_same_view(*(shards(a, b) if shards else (a, b)))
    except Refusal:
        return False


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    if memory.is_strided(a) and memory.is_strided(b):
        return memory.is_same_view(a, b)
    return a is b or (all(map(memory.is_functional, (a, b))) and functional.is_same_view(a, b))


def _check(target: Tensor, source: object) -> None:
    if not isinstance(source, Tensor):
        raise Refusal(f"the source has a {type(source).__qualname__}, not a tensor")
    for side, tensor in (("target", target), ("source", source)):
        if nn.parameter.is_lazy(tensor):
            raise Refusal(f"not yet initialised in the {side}: run it once first")
        if memory.is_freed(tensor):
            raise Refusal(f"its storage was freed or shrunk in the {side}")
    if not (target.is_nested or source.is_nested) and target.shape != source.shape:
        raise Refusal(shape_complaint([target.shape], [source.shape]))
    if target.is_meta != source.is_meta:
        side = "target" if target.is_meta else "source"
        raise Refusal(f"on the meta device in the {side}, where it has no data")
    if source.is_complex() and not target.is_complex():
        raise Refusal(f"{source.dtype} does not fit in {target.dtype}")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise Refusal("made under inference_mode, and so can be written only there")


def _rehearse(target: Tensor, source: Tensor, decay: float) -> None:
    """Only trying tells what a sparse or quantized tensor, or a subclass, supports."""
    try:
        operators.write([target.clone()], [source], decay)
    except Exception as error:
        raise _cannot_be_written(error) from error


@functools.cache
def _rehearse_types(
    ours: tuple[torch.dtype, torch.device], theirs: tuple[torch.dtype, torch.device], averages: bool
) -> None:
    """Likewise for what a device can do with a rare type. Only a success is remembered."""
    if ours[0] != theirs[0] and (memory.is_packed(ours[0]) or memory.is_packed(theirs[0])):
        raise Refusal(f"torch cannot convert {theirs[0]} to {ours[0]}; skip= leaves it out")
    try:
        target, source = (torch.empty(1, dtype=dtype, device=at) for dtype, at in (ours, theirs))
        operators.write([target], [source], 0.5 if averages else 0)
    except Exception as error:
        raise _cannot_be_written(error) from error


def _cannot_be_written(error: Exception) -> Refusal:
    first_line = str(error).partition("\n")[0]
    return Refusal(f"cannot be written ({first_line}); skip= leaves it out")


def _each_element_once(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if stride == 0 and size > 1:
            first = source.narrow(dim, 0, 1)
            # A saved and loaded state dict may have spelled the repeats out.
            if source.stride(dim) != 0 and not same_values(first.expand_as(source), source):
                raise Refusal("expanded in the target, but not in the source")
            target, source = target.narrow(dim, 0, 1), first
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise Refusal("its elements overlap in the target")
        reach += stride * (size - 1)
    return target, source


def _untangle(group: list[Write], decay: float) -> list[Write]:
    """Writes that give each of several overlapping targets its right value, each element once.

    An element that belongs both to a parameter and to a copied buffer is averaged.
    """
    needed = _without_repeats(group)
    if len(needed) == 1:
        return needed
    # Work the result out apart, to see whether the new values can all hold at once.
    results = _tied_alike([write.target for write in needed])
    operators.write(results, [write.source for write in needed], 0)
    for write, result in zip(needed, results, strict=True):
        if not same_values(result, write.source):
            others = ", ".join(repr(write.name) for write in group[1:])
            raise Refusal(f"tied to {others} in the target, but their new values differ")
    for write, result in zip(needed, results, strict=True):
        if write.averages:
            operators.write([result], [write.target], 0)
            if decay < 1:
                operators.write([result], [write.source], decay)
    return [Write(w.name, w.target, r, False) for w, r in zip(needed, results, strict=True)]


def _without_repeats(group: list[Write]) -> list[Write]:
    """Less each write that another does too: the two are tied alike in target and source."""

    def outermost_first(write: Write) -> tuple[int, int, bool, bool]:
        start, end = overlap.footprint(write.target)
        return start, -end, not write.averages, not memory.is_dense(write.target)

    needed: list[Write] = []
    # By where the source lies from the target, and whether it averages: the last needed write,
    # and the dense one that reaches furthest.
    last: dict[tuple[int, bool], Write] = {}
    furthest: dict[tuple[int, bool], Write] = {}
    for write in sorted(group, key=outermost_first):
        start, end = overlap.footprint(write.target)
        shift = overlap.footprint(write.source).start - start
        keys = [(shift, averages) for averages in {True, write.averages}]
        others = (table[key] for table in (last, furthest) for key in keys if key in table)
        if not any(_includes(other, write) for other in others):
            needed.append(write)
            last[shift, write.averages] = write
            known = furthest.get((shift, write.averages))
            if memory.is_dense(write.target) and (
                not known or end > overlap.extent(known.target).end
            ):
                furthest[shift, write.averages] = write
    return needed


def _includes(outer: Write, inner: Write) -> bool:
    sides = [(outer.target, inner.target), (outer.source, inner.source)]
    if all(_is_same_view(a, b) for a, b in sides):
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
