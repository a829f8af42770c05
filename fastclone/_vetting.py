"""Finds, before the first write, every reason why a pair of tensors could not be written."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import _operators, _overlap
from ._adapters import memory, sharding, subclasses
from ._pairing import Pair, Problem, shape_complaint


class Write(NamedTuple):
    name: str
    target: Tensor
    source: Tensor
    averages: bool


class _Unwritable(Exception):
    pass


class Verdict(NamedTuple):
    # These can be done in any order.
    writes: list[Write]
    # Targets that change through a write to another tensor, which autograd does not see.
    bystanders: list[Tensor]
    problems: list[Problem]


def vet(pairs: list[Pair], decay: float, averages_buffers: bool) -> Verdict:
    writes: list[Write] = []
    problems: list[Problem] = []
    bystanders: list[Tensor] = []
    read: list[tuple[object, str]] = []
    for name, target, source, is_parameter in pairs:
        averages = decay > 0 and (is_parameter or averages_buffers)
        try:
            if target is not source and any(sharding.is_dtensor(type(t)) for t in (target, source)):
                _check(target, source)
                if reason := sharding.mismatch(target, source):
                    raise _Unwritable(reason)
                bystanders.append(target)
                target, source = sharding.local(target), sharding.local(source)
            writes += _writes(Write(name, target, source, averages), decay)
        except _Unwritable as error:
            problems.append((name, str(error)))
        read.append((source, name))
    sources = _overlap.Atlas(read)
    for write in writes:
        if (other := sources.find(write.target)) is not None:
            problems.append((write.name, f"lies in the memory of the source's {other!r}"))
    if problems:
        return Verdict([], [], problems)
    tangled: dict[int, Tensor] = {}
    untangled: list[Write] = []
    for group in _overlap.groups((write.target, write) for write in writes):
        tangled.update((id(write), target) for target, write in group)
        try:
            untangled += _untangle([write for _, write in group], decay)
        except _Unwritable as error:
            problems.append((group[0][1].name, str(error)))
    lone = [write for write in writes if id(write) not in tangled]
    return Verdict(lone + untangled, [*bystanders, *tangled.values()], problems)


def _writes(write: Write, decay: float) -> Iterator[Write]:
    name, target, source, averages = write
    if target is source or (nn.parameter.is_lazy(target) and nn.parameter.is_lazy(source)):
        return
    _check(target, source)
    if target.is_meta or target.numel() == 0:
        return
    averages = averages and subclasses.holds_floats(target)
    if averages and decay == 1:
        return
    if not (memory.is_strided(target) and memory.is_strided(source)):
        _rehearse(target, source, decay if averages else 0)
    elif memory.is_same_view(target, source):
        return
    elif not memory.is_dense(target):
        target, source = _each_element_once(target, source)
    yield Write(name, target, source, averages)


def _check(target: Tensor, source: object) -> None:
    if not isinstance(source, Tensor):
        raise _Unwritable(f"the source has a {type(source).__qualname__}, not a tensor")
    for side, tensor in (("target", target), ("source", source)):
        if nn.parameter.is_lazy(tensor):
            raise _Unwritable(f"not yet initialised in the {side}: run it once first")
        if memory.is_freed(tensor):
            raise _Unwritable(f"its storage was freed or shrunk in the {side}")
    if not (target.is_nested or source.is_nested) and target.shape != source.shape:
        raise _Unwritable(shape_complaint([target.shape], [source.shape]))
    if target.is_meta != source.is_meta:
        side = "target" if target.is_meta else "source"
        raise _Unwritable(f"on the meta device in the {side}, where it has no data")
    if source.is_complex() and not target.is_complex():
        raise _Unwritable(f"{source.dtype} does not fit in {target.dtype}")
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise _Unwritable("made under inference_mode, and so can be written only there")


def _rehearse(target: Tensor, source: Tensor, decay: float) -> None:
    """Only trying tells what a sparse or quantized tensor, or a subclass, supports."""
    try:
        _operators.write([target.clone()], [source], decay)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise _Unwritable(f"cannot be written ({first_line}); skip= leaves it out") from error


def _each_element_once(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if stride == 0 and size > 1:
            first = source.narrow(dim, 0, 1)
            # A saved and loaded state dict may have spelled the repeats out.
            if source.stride(dim) != 0 and not _same_values(first.expand_as(source), source):
                raise _Unwritable("expanded in the target, but not in the source")
            target, source = target.narrow(dim, 0, 1), first
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise _Unwritable("its elements overlap in the target")
        reach += stride * (size - 1)
    return target, source


def _untangle(group: list[Write], decay: float) -> list[Write]:
    """Writes that give each of several overlapping targets its right value, each element once."""
    needed: list[Write] = []
    for write in sorted(group, key=lambda write: -write.target.numel()):
        if not any(_includes(other, write) for other in needed):
            needed.append(write)
    if len(needed) == 1:
        return needed
    # Work out each result apart, and see whether they can all hold at once.
    results = [write.target.clone() for write in needed]
    for write, result in zip(needed, results, strict=True):
        _operators.write([result], [write.source], decay if write.averages else 0)
    stand_ins = memory.overlapping_alike([write.target for write in needed])
    _operators.write(stand_ins, results, 0)
    if not all(map(_same_values, stand_ins, results)):
        others = ", ".join(repr(write.name) for write in group[1:])
        raise _Unwritable(f"tied to {others} in the target, but their new values differ")
    return [Write(w.name, w.target, r, False) for w, r in zip(needed, results, strict=True)]


def _includes(outer: Write, inner: Write) -> bool:
    """Whether doing `outer` does `inner` too: the two are tied alike in target and source."""
    if outer.averages != inner.averages or not memory.is_strided(outer.source):
        return False
    sides = [(outer.target, inner.target), (outer.source, inner.source)]
    if all(memory.is_same_view(a, b) for a, b in sides):
        return True
    offsets = [memory.offset_within(a, b) for a, b in sides]
    return (
        offsets[0] is not None
        and offsets[0] == offsets[1]
        and all(write.target.stride() == write.source.stride() for write in (outer, inner))
    )


def _same_values(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
