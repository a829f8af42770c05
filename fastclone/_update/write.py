"""Writes pairs of tensors in place: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .. import _native
from . import operators


class Writes:
    """Run it before anything can change the tensors."""

    def __init__(
        self, targets: list[Tensor], sources: list[Tensor], changed: int, decay: float | None
    ) -> None:
        """The first `changed` pairs are averaged, or without `decay` swapped. The rest: copied."""
        self.targets, self.sources, self.changed, self.decay = targets, sources, changed, decay
        core, weight = _native.usable_core(), None if decay is None else 1 - decay
        self._native = core and core.Update(targets, sources, changed, weight)
        everything = range(len(targets))
        # The pairs that need a closer look, and those that are left to torch's operators.
        self.doubtful: Sequence[int] = self._native.doubtful if self._native else everything
        self.leftovers: Sequence[int] = self._native.leftovers if self._native else everything

    def replanned(self) -> Writes:
        return Writes(self.targets, self.sources, self.changed, self.decay)

    def run(self, non_blocking: bool) -> None:
        if self._native and self.targets:
            self._native.run(non_blocking)
        if not self.leftovers:
            return
        changed = [at for at in self.leftovers if at < self.changed]
        for chosen, decay in ((changed, self.decay), (self.leftovers[len(changed) :], 0.0)):
            if chosen:
                targets, sources = ([s[at] for at in chosen] for s in (self.targets, self.sources))
                if decay is None:
                    operators.exchange(targets, sources)
                else:
                    operators.write(targets, sources, decay, non_blocking)
