"""What an in-place call does to each pair of tensors."""

from __future__ import annotations

import enum
from typing import Literal, NamedTuple

from .mismatch import COPYING, SWAPPING, Terms

Buffers = Literal["copy", "average", "keep"]


class Verb(enum.Enum):
    # As `load_state_dict` does: the target gets what the source's savers give.
    COPY = enum.auto()
    # LERP and SWAP work on the tensors themselves, even where a saver would give other values.
    LERP = enum.auto()
    SWAP = enum.auto()


class Operation(NamedTuple):
    verb: Verb = Verb.COPY
    # How far a lerp moves the target. At 1 it is an exact copy.
    weight: float = 1.0
    buffers: Buffers = "copy"
    writes_caches: bool = True
    # The counter for stochastic rounding. None counts the updates of the target.
    step: int | None = None
    non_blocking: bool = False
    terms: Terms = COPYING

    @property
    def averages(self) -> bool:
        return self.weight < 1

    @property
    def swaps(self) -> bool:
        return self.verb is Verb.SWAP

    @property
    def changes_buffers(self) -> bool:
        """Whether buffers are treated as parameters are, and not just copied."""
        return self.swaps or self.buffers == "average"


COPY = Operation()
SWAP = Operation(Verb.SWAP, terms=SWAPPING)
