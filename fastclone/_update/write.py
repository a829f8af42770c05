"""Writes pairs of tensors in place: in one native call, and by torch's operators otherwise."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _native
from . import operators


class Writes:
    """Averages the first pairs and copies the rest. Run it before anything can change them."""

    def __init__(
        self, targets: list[Tensor], sources: list[Tensor], averaged: int, decay: float
    ) -> None:
        self.targets, self.sources, self.averaged, self.decay = targets, sources, averaged, decay
        core = _native.usable_core()
        self._native = core and core.Update(targets, sources, averaged, 1 - decay)
        self._leftovers = self._native.leftovers if self._native else range(len(targets))

    @property
    def is_simple(self) -> bool:
        """Whether the native core has found that no pair needs a closer look."""
        return bool(self._native and self._native.is_simple)

    @property
    def is_one_call(self) -> bool:
        """Whether no signal handler can run between its first write and its last."""
        return not self._leftovers

    def replanned(self) -> Writes:
        return Writes(self.targets, self.sources, self.averaged, self.decay)

    def run(self) -> None:
        # An open autocast block keeps its casts of the old values.
        torch.clear_autocast_cache()
        if self._native and self.targets:
            self._native.run()
        averaged = [i for i in self._leftovers if i < self.averaged]
        for chosen, decay in ((averaged, self.decay), (self._leftovers[len(averaged) :], 0.0)):
            if chosen:
                targets, sources = ([s[i] for i in chosen] for s in (self.targets, self.sources))
                operators.write(targets, sources, decay)
