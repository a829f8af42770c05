"""One in-place update of a module: pair, check everything, then write."""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _pairing, _twins, _vetting
from ._adapters import sharding
from ._clone import clone
from ._errors import CloneError
from ._graph import Holes
from ._pairing import Problem
from ._rounding import warn_if_stuck
from ._select import Selector
from ._writing import write_all

Commit = Callable[[], None]


class Update(NamedTuple):
    target: nn.Module
    source: nn.Module | Mapping[str, Any]
    decay: float = 0.0
    buffers: str = "copy"
    skip: Selector | None = None
    # What was dropped from the source, and is left alone in the target.
    holes: Holes = types.MappingProxyType({})
    # Copies state that is handed to a loader, which may keep it.
    thaw: Callable[[Any], Any] = clone

    def run(self) -> None:
        if not (
            self.skip is None
            and isinstance(self.source, nn.Module)
            and _twins.try_update(self.target, self.source, self.decay, self.buffers)
        ):
            commit, problems = self.prepare()
            raise_if_any(problems)
            commit()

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
            averaged = [write.target for write in verdict.writes if write.averages]
            warn_if_stuck(self.target, averaged, self.decay)
            carry_out(verdict, self.decay)
            sharding.reshard(pairing.fsdp_modules)
            with torch.no_grad():
                for load in loads:
                    load.run()

        return commit, problems


def carry_out(verdict: _vetting.Verdict, decay: float) -> None:
    writes = sorted(verdict.writes, key=lambda write: not write.averages)
    targets, sources = [write.target for write in writes], [write.source for write in writes]
    write_all(targets, sources, sum(write.averages for write in writes), decay, vetted=True)
    torch.autograd.graph.increment_version(verdict.bystanders)


def raise_if_any(problems: list[Problem]) -> None:
    if problems:
        lines = "".join(f"\n  {name or '(root)'}: {what}" for name, what in problems)
        message = f"the source does not fit the target, which is unchanged:{lines}"
        raise CloneError(message, problems[0][0])
