"""One in-place update of a module: pair, check everything, then write."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _native, _operators, _pairing, _vetting
from ._adapters import loading, sharding, stock, wrappers
from ._clone import clone
from ._errors import CloneError, warn_caller
from ._graph import Place
from ._pairing import Problem
from ._select import Selector

Commit = Callable[[], None]

_dtype_of = operator.attrgetter("dtype")
_warned_of_rounding: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class Update(NamedTuple):
    target: nn.Module
    source: nn.Module | Mapping[str, Any]
    decay: float = 0.0
    buffers: str = "copy"
    skip: Selector | None = None
    # What was dropped from the source, and is left alone in the target.
    holes: frozenset[Place] = frozenset()
    # Copies state that is handed to a loader, which may keep it.
    thaw: Callable[[Any], Any] = clone

    def run(self) -> None:
        if not self._run_as_twins():
            commit, problems = self.prepare()
            refuse(problems)
            commit()

    def _run_as_twins(self) -> bool:
        """The whole job in one native call, unless anything needs a closer look."""
        core = _native.usable_core()
        if core is None or self.skip is not None or not isinstance(self.source, nn.Module):
            return False
        roots = wrappers.unwrap(self.target), wrappers.unwrap(self.source)
        twins = core.twins(*roots, stock.REGISTRIES, tuple(sharding.MARKS), _judge)
        if twins is None:
            return False
        (targets, sources), buffers, fsdp_modules, all_ordinary = twins
        averaged = len(targets) + len(buffers[0]) * (self.buffers == "average")
        if self.buffers != "keep":
            targets += buffers[0]
            sources += buffers[1]
        for found, root in zip(fsdp_modules, roots, strict=True):
            found += sharding.enclosing(root)
        if shards := sharding.shards_of_gathered(itertools.chain(*fsdp_modules)):
            targets, sources = ([shards.get(id(t), t) for t in side] for side in (targets, sources))
        distributed: list[Tensor] | None = []
        if shards or not all_ordinary:
            is_hidden = sharding.any_partitioned(targets + sources)
            if is_hidden or (distributed := sharding.localize(targets, sources)) is None:
                return False
            self._warn_of_rounding(targets[:averaged])
        if not _write(targets, sources, averaged, self.decay, vetted=False):
            return False
        if distributed:
            torch.autograd.graph.increment_version(distributed)
        sharding.reshard(fsdp_modules[0])
        return True

    def prepare(self) -> tuple[Commit, list[Problem]]:
        """Writes nothing. The commit is good only if there is no problem."""
        with torch.no_grad():
            pairing = _pairing.pair(
                self.target,
                self.source,
                skip=self.skip,
                buffers=self.buffers != "keep",
                holes=self.holes,
            )
            verdict = _vetting.vet(
                pairing.pairs, self.decay, self.buffers == "average", pairing.spared
            )
        problems = pairing.problems + verdict.problems
        loads = [] if problems else pairing.loads
        loads = [load._replace(entries=self.thaw(load.entries)) for load in loads]

        def commit() -> None:
            self._warn_of_rounding([write.target for write in verdict.writes if write.averages])
            carry_out(verdict, self.decay)
            sharding.reshard(pairing.fsdp_modules)
            with torch.no_grad():
                for load in loads:
                    load.run()

        return commit, problems

    def _warn_of_rounding(self, averaged: list[Tensor]) -> None:
        if not _is_too_fine(self.decay, torch.bfloat16) or id(self.target) in _warned_of_rounding:
            return
        for dtype in {torch.bfloat16, torch.float16} & set(map(_dtype_of, averaged)):
            if _is_too_fine(self.decay, dtype):
                _warned_of_rounding[id(self.target)] = self.target
                warn_caller(
                    f"with decay={self.decay}, most steps are too small for {dtype} and the "
                    "average will be stuck. Keep it in float32: clone(model, dtype=torch.float32)."
                )
                return


def _is_too_fine(decay: float, dtype: torch.dtype) -> bool:
    """Whether rounding undoes every step of a value that is within an eighth of its source."""
    return decay > 0 and 0 < 1 - decay < 2 * torch.finfo(dtype).eps


def carry_out(verdict: _vetting.Verdict, decay: float) -> None:
    writes = sorted(verdict.writes, key=lambda write: not write.averages)
    targets, sources = [write.target for write in writes], [write.source for write in writes]
    _write(targets, sources, sum(write.averages for write in writes), decay, vetted=True)
    torch.autograd.graph.increment_version(verdict.bystanders)


def _write(
    targets: list[Tensor], sources: list[Tensor], averaged: int, decay: float, vetted: bool
) -> bool:
    """Averages the first pairs and copies the rest. False if they need vetting first."""
    core = _native.usable_core()
    if core is None:
        leftovers = list(range(len(targets)))
    elif (leftovers := core.update(targets, sources, averaged, 1 - decay, vetted)) is None:
        return False
    if leftovers:
        for rate, chosen in (
            (decay, [i for i in leftovers if i < averaged]),
            (0.0, [i for i in leftovers if i >= averaged]),
        ):
            _operators.write([targets[i] for i in chosen], [sources[i] for i in chosen], rate)
    # An open autocast block keeps its casts of the old values.
    torch.clear_autocast_cache()
    return True


def _judge(cls: type) -> bool | None:
    """None for a module whose state must be paired by name; else whether FSDP2 manages it."""
    return sharding.is_fsdp2(cls) if loading.is_plain(cls) else None


def refuse(problems: list[Problem]) -> None:
    if problems:
        lines = "".join(f"\n  {name or '(root)'}: {what}" for name, what in problems)
        message = f"the source does not fit the target, which is unchanged:{lines}"
        raise CloneError(message, problems[0][0])
