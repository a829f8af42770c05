"""Finds, before the first write, every reason why a pair of tensors could not be written."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _graph, _native
from .._errors import Refusal, hint_for
from .._graph import is_a, modules, overlap
from .._graph.kind import kind_of
from .._internals import composite, memory, torch_nn
from . import operators
from .mismatch import Problem as Problem
from .ties import Write, is_same_view, untangle
from .values import same_values

OFFLOADED = (
    "offloaded: a hook fetches it for each forward pass, and a meta tensor stands in its place. "
    "Load the weights first, or leave it out with skip="
)
NO_MEAN = "it differs, but cannot be averaged, as it is not made of floats. Leave it out with skip="


class Verdict(NamedTuple):
    # The writes that passed, which can be done in any order.
    writes: list[Write]
    # Targets that change through a write to another tensor, which autograd does not see.
    also_changed: list[Tensor]
    problems: list[Problem]
    # Every name that has a part in a problem.
    unwritable: set[str]


def check(
    pairs: list[Write],
    spared: Iterable[tuple[object, str]],
    weight: float = 1.0,
    step: int = 0,
    spares_sources: bool = True,
) -> Verdict:
    """Checks each pair and its overlaps. `spared` names other tensors that must not change."""
    writes: list[Write] = []
    problems: list[Problem] = []
    also_changed: list[Tensor] = []
    read: list[tuple[object, str]] = []
    for name, target, source, changes in pairs:
        try:
            shards = kind_of(type(target)).shards or kind_of(type(source)).shards
            if shards and target is not source:
                _check(target, source)
                also_changed.append(target)
                target, source = shards(target, source)
            parts = list(_writes(Write(name, target, source, changes), weight))
            also_changed += [target] if parts and memory.is_wrapper(target) else []
            writes += parts
        except Refusal as error:
            problems.append((name, str(error)))
        read.append((source, name))
    problems += _forbidden_overlaps(writes, read if spares_sources else [], spared)
    unwritable = {name for name, _ in problems}

    overlapping = overlap.groups(((w.target, w) for w in writes), overlap.footprint)
    groups = [[write for _, write in group] for group in overlapping]
    tangled = {id(write): write.target for group in groups for write in group}
    untangled, contradictory = untangle(groups, weight, step)
    for group in contradictory:
        others = ", ".join(repr(write.name) for write in group[1:])
        what = f"tied to {others} in the target, but their new values differ"
        problems.append((group[0].name, what))
        unwritable.update(write.name for write in group)
    writes = [write for write in writes if id(write) not in tangled] + untangled
    # Averages of weight 0 are dropped last, as they still overrule a copy into the same memory.
    writes = [write for write in writes if not (write.changes and weight == 0)]
    return Verdict(writes, [*also_changed, *tangled.values()], problems, unwritable)


def check_exchange(pairs: list[Write], spared: list[tuple[object, str]]) -> Verdict:
    """Checks a swap. Pairs marked as `changes` are exchanged, and the others are copied one way."""
    there = check([pair._replace(changes=False) for pair in pairs], spared)
    for name, a, b, _ in pairs:
        if isinstance(b, Tensor) and a.dtype != b.dtype:
            there.problems.append((name, type_complaint(a, b)))
            there.unwritable.add(name)
    if there.problems:
        return there
    back = check([Write(name, b, a, False) for name, a, b, changes in pairs if changes], spared)
    returns = {write.name: write for write in back.writes}
    exchanges = {
        write.name: write._replace(changes=True)
        for write in there.writes
        if write.name in returns and _are_opposite(write, returns[write.name])
    }
    # The rest are tied in other ways on the two sides, so their old values must be set aside.
    rest = (write for write in there.writes + back.writes if write.name not in exchanges)
    writes = [*exchanges.values(), *(w._replace(source=w.source.clone()) for w in rest)]
    return back._replace(writes=writes, also_changed=there.also_changed + back.also_changed)


def _are_opposite(a: Write, b: Write) -> bool:
    return is_same_view(a.target, b.source) and is_same_view(a.source, b.target)


def shape_complaint(ours: list[Any], theirs: list[Any]) -> str:
    target, source = (", ".join(str(tuple(s)) for s in side) or "none" for side in (ours, theirs))
    return f"shape {target} in the target, but {source} in the source"


def no_tensor_complaint(value: object) -> str:
    return f"the source has a {type(value).__qualname__}, not a tensor{hint_for(value)}"


def type_complaint(a: Tensor, b: Tensor) -> str:
    return (
        f"{a.dtype} in a, but {b.dtype} in b, and a swap never rounds. Convert one side with .to() "
        "first, or use copy_into, which converts"
    )


def _forbidden_overlaps(
    writes: list[Write], read: list[tuple[object, str]], spared: Iterable[tuple[object, str]]
) -> Iterator[Problem]:
    sources = overlap.MemoryMap(read)
    skipped = overlap.MemoryMap((tensor, (tensor, name)) for tensor, name in spared)
    for name, target, _, _ in writes:
        if (other := sources.find(target)) is not None:
            yield name, f"lies in the memory of the source's {other!r}"
        elif found := skipped.find(target):
            neighbour: Any = found[0]
            # Two views with gaps, such as columns of one matrix, only seem to overlap.
            if overlap.fills_its_extent(target) or overlap.fills_its_extent(neighbour):
                yield name, f"shares memory with {found[1]!r}, which is skipped"


def _writes(write: Write, weight: float) -> Iterator[Write]:
    """The writes that one pair comes to, if any. Raises a Refusal if it cannot be written."""
    name, target, source, changes = write
    if target is source or (nn.parameter.is_lazy(target) and nn.parameter.is_lazy(source)):
        return
    if is_a(source, Tensor) and not any(map(nn.parameter.is_lazy, (target, source))):
        # `load_state_dict` accepts shape (1,) for a scalar, as old versions of torch saved one.
        is_boxed = memory.is_strided(source) and target.dim() == 0 and source.shape == (1,)
        source = source[0] if is_boxed and not memory.is_freed(source) else source
    _check(target, source)
    if target.is_meta or target.numel() == 0:
        return
    changes = changes and composite.holds_floats(target)
    if is_same_view(target, source):
        return
    # A quantized wrapper's own `copy_` may write into a dequantized temporary, and so do nothing.
    if not changes and (inner := composite.paired_inner_tensors(target, source)):
        for part, ours, theirs in inner:
            yield from _writes(Write(f"{name}.{part}", ours, theirs, False), weight)
        return
    if not {target.dtype, source.dtype} <= operators.COMMON_TYPES and not (
        target.is_quantized or source.is_quantized
    ):
        kinds = ((tensor.dtype, tensor.device) for tensor in (target, source))
        _rehearse_types(*kinds, changes)
    if not (memory.is_strided(target) and memory.is_strided(source)):
        _rehearse(target.clone, source, weight if changes else 1)
    elif not memory.is_dense(target):
        target, source = each_element_once(target, source)
    yield Write(name, target, source, changes)


def is_same_tensor(a: Any, b: Any) -> bool:
    """Whether `a` and `b` are the same elements, so that a write between them has nothing to do."""
    if a is b or not (is_a(a, Tensor) and is_a(b, Tensor)):
        return a is b
    if nn.parameter.is_lazy(a) or nn.parameter.is_lazy(b):
        return False
    shards = kind_of(type(a)).shards if type(a) is type(b) else None
    try:
        return is_same_view(*(shards(a, b) if shards else (a, b)))
    except Refusal:
        return False


def _check(target: Tensor, source: object) -> None:
    if not isinstance(source, Tensor):
        raise Refusal(no_tensor_complaint(source))
    for side, tensor in (("target", target), ("source", source)):
        if nn.parameter.is_lazy(tensor):
            raise Refusal(f"not yet initialised in the {side}: run it once first")
        if memory.is_freed(tensor):
            raise Refusal(f"its storage was freed or shrunk in the {side}")
    if not (target.is_nested or source.is_nested) and target.shape != source.shape:
        raise Refusal(shape_complaint([target.shape], [source.shape]))
    check_nothing_is_lost(target, source)
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise Refusal(
            "made under inference_mode, and so can be written only there. Use a fastclone.clone of "
            "the target"
        )


def check_nothing_is_lost(target: Tensor, source: Tensor) -> None:
    """Refuses a pair that loses data, which torch would write with only a warning, or none."""
    if target.is_meta != source.is_meta:
        side = "target" if target.is_meta else "source"
        raise Refusal(
            f"on the meta device in the {side}, where it has no data. Load its weights first, or "
            "leave it out with skip="
        )
    if source.is_complex() and not target.is_complex():
        raise Refusal(
            f"{source.dtype} does not fit in {target.dtype}. Make the target complex, or pass the "
            "source's .real"
        )


def _rehearse(make_target: Any, source: Tensor, weight: float) -> None:
    """Tries the write on a scratch target: only that tells what an unusual tensor supports."""
    try:
        if weight == 1:
            operators.copy([make_target()], [source])
        else:
            operators.prepare_lerp([make_target()], [source], weight)()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise Refusal(f"cannot be written ({first_line}); skip= leaves it out") from error


@functools.cache
def _rehearse_types(
    ours: tuple[torch.dtype, torch.device], theirs: tuple[torch.dtype, torch.device], averages: bool
) -> None:
    """Tries a rare pair of dtypes on one element of their devices. Only a success is cached."""
    if ours[0] != theirs[0] and (memory.is_packed(ours[0]) or memory.is_packed(theirs[0])):
        raise Refusal(f"torch cannot convert {theirs[0]} to {ours[0]}; skip= leaves it out")
    target, source = (torch.empty(1, dtype=dtype, device=at) for dtype, at in (ours, theirs))
    _rehearse(lambda: target, source, 0.5 if averages else 1)


def each_element_once(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    for dim, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
        if stride == 0 and size > 1:
            first = source.narrow(dim, 0, 1)
            # A state dict that was saved and loaded may have materialised the repeats.
            if source.stride(dim) != 0 and not same_values(first.expand_as(source), source):
                raise Refusal("expanded in the target, but not in the source")
            target, source = target.narrow(dim, 0, 1), first
    reach = 0
    for stride, size in sorted(zip(target.stride(), target.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise Refusal("its elements overlap in the target")
        reach += stride * (size - 1)
    return target, source


def offloaded(roots: Iterable[Any]) -> set[int]:
    """The `id` of each meta tensor in these modules for which a hook may fetch the real one."""
    everything = _graph.reach(roots, _children)
    fetching = filter(torch_nn.runs_code_before_forward, everything)
    tables = (t for m in _graph.reach(fetching, _children) for t in modules.registries(m)[:2])
    return {id(t) for table in tables for _, t in table.items() if t is not None and t.is_meta}


def _children(module: Any) -> list[Any]:
    return [child for _, child in modules.registries(module)[2].items()]


def unreadable(tensors: Mapping[str, Any], module: nn.Module) -> list[Problem]:
    """The module's freed or offloaded tensors, which its own saver or loader must not be run on."""
    core = _native.load()
    if core and all(core.storage_ids(list(tensors.values()), False)):
        return []
    away = offloaded([module]) if any(tensor.is_meta for tensor in tensors.values()) else set()
    return [
        (name, OFFLOADED if id(tensor) in away else "its storage was freed or shrunk")
        for name, tensor in tensors.items()
        if id(tensor) in away or memory.is_freed(tensor)
    ]
