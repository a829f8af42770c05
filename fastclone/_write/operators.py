"""In-place writes through torch's operators, for whatever the native core does not take."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._internals import fused, memory
from .lerp import NO_SCRATCH, Lerp, Scratch, wide_type
from .pieces import pieces
from .transit import Transit

# Averaging goes through flat buckets. Each is this fraction of the work, within these numbers of
# elements: large enough to need few launches, small enough that its scratch does not matter.
_BUCKETS = 64
_SMALLEST_BUCKET = 1 << 16
_LARGEST_BUCKET = 1 << 23
_LARGEST_SWAPPED = 1 << 19

# Every back end converts between these, and averages the floats among them.
COMMON_TYPES = frozenset(
    getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32")
) | {torch.bfloat16, torch.float64}

_FLOAT32 = torch.finfo(torch.float32)
_form, _is_cpu = operator.attrgetter("shape", "dtype"), operator.attrgetter("is_cpu")
_Pairs = list[tuple[Tensor, Tensor]]


def copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    prepare_copy(targets, sources)()


def prepare_copy(
    targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False
) -> Callable[[], None]:
    """Allocates the scratch, and returns what copies each source."""
    transit = Transit(zip(targets, sources, strict=True), non_blocking)
    return functools.partial(transit.copy_all, targets, sources)


@torch.no_grad()
def prepare_lerp(
    targets: list[Tensor], sources: list[Tensor], weight: float, step: int = 0
) -> Callable[[], None]:
    """Allocates the scratch, and returns what moves each target `weight` of the way."""
    groups: dict[Any, _Pairs] = defaultdict(list)
    lone: _Pairs = []
    for target, source in zip(targets, sources, strict=True):
        can_fuse = memory.is_strided(target) and not (target.is_conj() or target.is_neg())
        is_grouped = can_fuse and memory.is_strided(source)
        (groups[target.device, target.dtype] if is_grouped else lone).append((target, source))
    lerp = Lerp(weight, step)
    work = [(Scratch.of(_capacity(pairs), *kind), pairs) for kind, pairs in groups.items()]
    transit = Transit(pair for scratch, pairs in work for pair in _arrivals(pairs, scratch))

    @torch.no_grad()
    def run() -> None:
        for scratch, pairs in work:
            for bucket in _buckets(pairs):
                olds, news = (list(side) for side in zip(*bucket, strict=True))
                _lerp_bucket(olds, news, lerp, scratch, transit)
        for target, source in lone:
            _lerp_alone(target, source, lerp)

    return run


@torch.no_grad()
def prepare_ordinary_lerp(
    targets: list[Tensor], sources: list[Tensor], weight: float, step: int, doubtful: Sequence[int]
) -> Callable[[], None]:
    """As `prepare_lerp`, where all pairs but the `doubtful` are contiguous and of one type.

    On the CPU, `lerp_` alone does for most. It goes wrong only where the side that it starts from
    is not finite, or is near that.
    """
    if not _FLOAT32.tiny < weight < 1 - _FLOAT32.eps:
        # One side's factor rounds to 0, which would turn an infinity there into NaN.
        return prepare_lerp(targets, sources, weight, step)
    starts, easy = targets if weight < 0.5 else sources, list[int]()
    is_candidate = [True] * len(targets)
    for at in doubtful[: bisect.bisect_left(doubtful, len(targets))]:
        is_candidate[at] = False
    on_cpu = map(operator.and_, map(_is_cpu, targets), map(_is_cpu, sources))
    candidates = list(
        itertools.compress(itertools.count(), map(operator.and_, is_candidate, on_cpu))
    )
    groups: dict[Any, list[int]] = defaultdict(list)
    for at, form in zip(candidates, map(_form, map(targets.__getitem__, candidates)), strict=True):
        groups[form].append(at)
    for (shape, dtype), group in groups.items():
        count = max(1, _SMALLEST_BUCKET // max(1, shape.numel())) if shape else 1
        for some in (group[at : at + count] for at in range(0, len(group), count)):
            if dtype.itemsize >= 4 and _are_moderate(list(map(starts.__getitem__, some))):
                easy += some
    hard = sorted({*range(len(targets))} - {*easy}) if len(easy) < len(targets) else []
    rest = prepare_lerp([targets[at] for at in hard], [sources[at] for at in hard], weight, step)

    @torch.no_grad()
    def run() -> None:
        rest()
        if easy:
            fused.lerp_all(*(list(map(s.__getitem__, easy)) for s in (targets, sources)), weight)

    return run


def _are_moderate(tensors: list[Tensor]) -> bool:
    """Whether even the sum of their squares is finite."""
    flat = (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).view(-1)
    return math.isfinite(torch.dot(flat, flat))


def _arrivals(pairs: _Pairs, scratch: Scratch) -> Iterator[tuple[Tensor, Tensor]]:
    """Stand-ins for the copies into the scratch, if any comes from another device."""
    if any(not source.is_cpu and source.device != scratch.new.device for _, source in pairs):
        for _, new in itertools.chain.from_iterable(_buckets(pairs)):
            yield scratch.new[: new.numel()].view(new.shape), new


def _lerp_bucket(
    olds: list[Tensor], news: list[Tensor], lerp: Lerp, scratch: Scratch, transit: Transit
) -> None:
    scratch = scratch.first(sum(old.numel() for old in olds))
    fused.copy_all(fused.split_like(scratch.old, olds), olds)
    (transit.copy_all if transit else fused.copy_all)(fused.split_like(scratch.new, olds), news)
    result = lerp(scratch.old, scratch.new, olds[0].dtype, scratch)
    fused.copy_all(olds, fused.split_like(result, olds))


def _lerp_alone(target: Tensor, source: Tensor, lerp: Lerp) -> None:
    wide = wide_type(target.dtype)
    old, new = (side.to(target.device, wide, copy=True) for side in (target, source))
    if target.layout == torch.strided:
        target.copy_(lerp(old, new, target.dtype, NO_SCRATCH))
        return
    # Compressed layouts have no subtraction, and are copied only onto the same elements.
    result = old.add(new.add(old, alpha=-1), alpha=lerp.weight)
    result = result.coalesce() if result.is_sparse else result
    result.values().copy_(lerp.rounded(result.values().clone(), target.dtype, NO_SCRATCH))
    if not result.is_sparse and result.values().shape != target.values().shape:
        target.add_(result.to(target.dtype))
    target.copy_(result.to(target.dtype))


@torch.no_grad()
def exchange(ours: list[Tensor], theirs: list[Tensor]) -> None:
    """If it fails, what it has exchanged so far is put back."""
    done: _Pairs = []
    try:
        for pair in zip(ours, theirs, strict=True):
            a, b = map(memory.as_bits, pair)
            are_strided = memory.is_strided(a) and memory.is_strided(b)
            for left, right in pieces(a, b, _LARGEST_SWAPPED) if are_strided else [(a, b)]:
                _exchange_one(left, right)
                done.append((left, right))
    except BaseException:
        for left, right in reversed(done):
            _exchange_one(left, right)
        raise


def _exchange_one(left: Tensor, right: Tensor) -> None:
    kept = left.clone()
    try:
        copy([left, right], [right, kept])
    except BaseException:
        copy([left], [kept])
        raise


def _capacity(pairs: _Pairs) -> int:
    total = sum(target.numel() for target, _ in pairs)
    return min(max(total // _BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET, total)


def _buckets(pairs: _Pairs) -> Iterator[_Pairs]:
    most = _capacity(pairs)
    bucket: _Pairs = []
    filled = 0
    for target, source in pairs:
        if not target.is_contiguous():
            # In memory order, a channels-last target still fuses with the rest.
            order = memory.dims_in_memory_order(target)
            target, source = target.permute(order), source.permute(order)
        for piece in pieces(target, source, most):
            if filled + piece[0].numel() > most:
                yield bucket
                bucket, filled = [], 0
            bucket.append(piece)
            filled += piece[0].numel()
    if bucket:
        yield bucket
