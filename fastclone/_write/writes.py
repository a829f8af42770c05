"""Writes pairs of tensors in place: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

import bisect
import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._internals import autograd, forks, memory, sieves
from . import kernel, operators
from .operation import Operation, Verb

# By the `id` of a 16-bit target's storage, the count of its updates. The storage outlasts the
# tensors that `state_dict()` and `.data` make anew for each call.
_updates: dict[int, tuple[int, Any]] = {}


def with_step(operation: Operation, averaged: Iterable[Tensor]) -> Operation:
    """With a counter for stochastic rounding, if it has none and one of these targets needs one."""
    if not operation.averages or operation.step is not None:
        return operation
    narrow = filter(_is_narrow, averaged)
    if (target := next(filter(autograd.can_train, narrow), None)) is None:
        return operation
    step = _count_of(target)
    _set_count(target, step + 1)
    return operation._replace(step=step)


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.itemsize < 4 or tensor.dtype is torch.complex32


def _owner_of(target: Tensor) -> Any:
    return target.untyped_storage() if memory.is_strided(target) else target


def _count_of(target: Tensor) -> int:
    return _updates.get(id(_owner_of(target)), (0,))[0]


def _set_count(target: Tensor, count: int) -> None:
    key = id(owner := _owner_of(target))
    _updates[key] = count, weakref.ref(owner, lambda _: _updates.pop(key, None))


def counts_updates() -> bool:
    return bool(_updates)


def counts_of(copies: Iterable[tuple[Tensor, Tensor]]) -> dict[int, int]:
    """By the `id` of its copy, each tensor's count of updates, for a snapshot to keep."""
    with memory.no_torch_function():
        narrow = ((t, copy) for t, copy in copies if _is_narrow(t)) if _updates else ()
        return {id(copy): count for t, copy in narrow if (count := _count_of(t))}


def set_counts(written: Iterable[Any], counts: dict[int, int]) -> None:
    """Rolls the counts of the targets back, so that the same updates get the same noise."""
    for pairs in written:
        for target, saved in zip(pairs.targets, pairs.sources, strict=True):
            if _is_narrow(target) and (count := counts.get(id(saved), 0)) != _count_of(target):
                _set_count(target, count)


def _doubtful(targets: list[Any], sources: list[Any], changed: int) -> Sequence[int]:
    """All pairs but those of two ordinary tensors alike, each with a whole storage to itself."""
    count, both = len(targets), targets + sources
    storages = sieves.whole_storages(both)
    if (tied := sieves.may_overlap(both, storages)) is None:
        return range(count)
    if sieves.lacks_any(storages):
        tied.update(at for at, storage in enumerate(storages) if storage is None)
    types, theirs = (list(map(operator.attrgetter("dtype"), side)) for side in (targets, sources))
    are_alike = map(
        operator.and_, map(operator.is_, types, theirs), map(Tensor.is_same_size, targets, sources)
    )
    tied.update(itertools.compress(range(count), map(operator.not_, are_alike)))
    if rare := set(types) - operators.COMMON_TYPES:
        tied.update(at for at in range(count) if types[at] in rare)
    if integers := {dtype for dtype in set(types[:changed]) if not dtype.is_floating_point}:
        tied.update(at for at in range(changed) if types[at] in integers)
    return sorted({at % count for at in tied})


class Writes:
    """Run it before anything can change the tensors."""

    def __init__(
        self, targets: list[Tensor], sources: list[Tensor], changed: int, operation: Operation
    ) -> None:
        """The operation applies to the first `changed` pairs, and the rest are copied."""
        self.targets, self.sources, self.operation = targets, sources, operation
        self.changed = changed if operation.averages or operation.swaps else 0
        core, weight = _native.usable_core(), None if operation.swaps else operation.weight
        # A plain copy never needs the kernel, and so never waits for it to be compiled.
        self._wants_kernel = wanted = operation.verb is not Verb.COPY
        work = targets, sources, self.changed, weight
        self._native = native = core and kernel.planned(core.Update, work, wanted)
        # The pairs that are left to torch's operators.
        self.leftovers: Sequence[int] = native.leftovers if native else range(len(targets))
        # The other pairs that were to be averaged, but hold no floats.
        self.unaveraged: Sequence[int] = native.unaveraged if native else ()

    @forks.cached_property
    def doubtful(self) -> Sequence[int]:
        """The pairs that need a closer look."""
        if self._native:
            return self._native.doubtful  # type: ignore[no-any-return]
        if self.operation.weight == 0:
            # The closer look leaves out what is not to move, which even a NaN must not change.
            return range(len(self.targets))
        return _doubtful(self.targets, self.sources, self.changed)

    @property
    def is_one_call(self) -> bool:
        """Whether the native module does it all."""
        return not (self.leftovers or (self._native and self._native.kernel_kinds))

    def part(self, is_wanted: Sequence[bool]) -> Writes:
        """Some of the pairs, planned anew."""
        sides = [list(itertools.compress(s, is_wanted)) for s in (self.targets, self.sources)]
        return Writes(sides[0], sides[1], sum(is_wanted[: self.changed]), self.operation)

    def run(self) -> None:
        # An open autocast block keeps its casts of the old values.
        torch.clear_autocast_cache()
        if not self.leftovers:
            return self._run_natively(self._step(()))
        if self._wants_kernel and not self._native and self._ran_with_kernel():
            return
        changed = self.leftovers[: bisect.bisect_left(self.leftovers, self.changed)]
        step, (ours, theirs) = self._step(changed), self._sides(changed)
        # All scratch comes first, so that running out of memory changes nothing.
        copied = self._sides(self.leftovers[len(changed) :])
        copy = operators.prepare_copy(*copied, self.operation.non_blocking)
        if self.operation.swaps:
            operators.exchange(ours, theirs)
            try:
                self._run_natively(step)
            except BaseException:
                operators.exchange(ours, theirs)
                raise
        else:
            work = ours, theirs, self.operation.weight, step
            if self._native or not changed:
                lerp = operators.prepare_lerp(*work)
            else:
                lerp = operators.prepare_ordinary_lerp(*work, self.doubtful)
            self._run_natively(step)
            lerp()
        copy()

    def _run_natively(self, step: int) -> None:
        if self._native and self.targets:
            numbers = kernel.Lerp(self.operation.weight, step)
            kernel.run_natively(self._native, numbers, self.operation.non_blocking, step)

    def _ran_with_kernel(self) -> bool:
        found = kernel.scan.pairs_for_kernel(
            self.targets, self.sources, self.changed, self.operation
        )
        if found is None:
            return False
        rest = self.part(found.is_left)
        rest.operation = operation = with_step(self.operation, self.targets[: self.changed])
        numbers = kernel.Lerp(operation.weight, operation.step or 0)
        kernel.run_with(found.rows.items(), numbers, rest.run)
        torch.autograd.graph.increment_version(found.written)
        return True

    def _sides(self, chosen: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        return [*map(self.targets.__getitem__, chosen)], [*map(self.sources.__getitem__, chosen)]

    def _step(self, changed_by_operators: Sequence[int]) -> int:
        first = self._native.first_rounded if self._native else None
        chosen = changed_by_operators if first is None else [first]
        if not chosen:
            return 0
        return with_step(self.operation, map(self.targets.__getitem__, chosen)).step or 0
