"""Writes pairs of tensors in place: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._internals import autograd, memory
from . import operators
from .operation import Operation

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


class Writes:
    """Run it before anything can change the tensors."""

    def __init__(
        self, targets: list[Tensor], sources: list[Tensor], changed: int, operation: Operation
    ) -> None:
        """The operation applies to the first `changed` pairs, and the rest are copied."""
        self.targets, self.sources, self.operation = targets, sources, operation
        self.changed = changed if operation.averages or operation.swaps else 0
        core, weight = _native.usable_core(), None if operation.swaps else operation.weight
        self._native = native = core and core.Update(targets, sources, self.changed, weight)
        everything = range(len(targets))
        # The pairs that need a closer look, and those that are left to torch's operators.
        self.doubtful: Sequence[int] = native.doubtful if native else everything
        self.leftovers: Sequence[int] = native.leftovers if native else everything
        # The other pairs that were to be averaged, but hold no floats.
        self.unaveraged: Sequence[int] = native.unaveraged if native else ()

    def part(self, is_wanted: Sequence[bool]) -> Writes:
        """Some of the pairs, planned anew."""
        sides = [list(itertools.compress(s, is_wanted)) for s in (self.targets, self.sources)]
        return Writes(sides[0], sides[1], sum(is_wanted[: self.changed]), self.operation)

    def run(self) -> None:
        # An open autocast block keeps its casts of the old values.
        torch.clear_autocast_cache()
        if not self.leftovers:
            return self._run_natively(self._step(()))
        changed = [at for at in self.leftovers if at < self.changed]
        step, (ours, theirs) = self._step(changed), self._sides(changed)
        if self.operation.swaps:
            operators.exchange(ours, theirs)
            try:
                self._run_natively(step)
            except BaseException:
                operators.exchange(ours, theirs)
                raise
        else:
            # All scratch comes first, so that running out of memory changes nothing.
            lerp = operators.prepare_lerp(ours, theirs, self.operation.weight, step)
            self._run_natively(step)
            lerp()
        operators.copy(*self._sides(self.leftovers[len(changed) :]), self.operation.non_blocking)

    def _run_natively(self, step: int) -> None:
        if self._native and self.targets:
            self._native.run(self.operation.non_blocking, step)

    def _sides(self, chosen: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        return [self.targets[at] for at in chosen], [self.sources[at] for at in chosen]

    def _step(self, changed_by_operators: Sequence[int]) -> int:
        first = self._native.first_rounded if self._native else None
        chosen = changed_by_operators if first is None else [first]
        if not chosen:
            return 0
        return with_step(self.operation, map(self.targets.__getitem__, chosen)).step or 0
