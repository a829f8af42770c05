"""How a contender is timed. Every suite goes through here, so the rules are the same for all."""

import gc
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, NamedTuple

import torch

from bench import system
from bench.results import SUBJECT, Figures, Target, figure, speed_targets

# Without --rounds, quick rows get more rounds than slow ones: they are the noisier.
MIN_ROUNDS, MAX_ROUNDS, ROW_SECONDS = 5, 15, 4.0
BRIEF_ROW_SECONDS = 0.5
# A loop is timed once it is hot: by then fastclone keeps pages, and malloc reuses them.
_WARM_UPS = 3

Sampler = Callable[[], float]
Outcome = tuple[Figures, list[Target]]

notes: list[str] = []


def note(text: str) -> None:
    """Record a caveat that whoever reads the results must see."""
    if text not in notes:
        notes.append(text)


class Row(NamedTuple):
    """Builds nothing until it is measured, so a row that is filtered out costs nothing."""

    name: str
    measure: Callable[[], Outcome]


class Unavailable(Exception):
    """This environment lacks what a row or a contender needs."""


@dataclass(frozen=True)
class Config:
    device: str = "cpu"
    rounds: int | None = None
    quick: bool = False
    # Only what has a target, in few rounds.
    brief: bool = False

    @property
    def on_cpu(self) -> bool:
        return torch.device(self.device).type == "cpu"

    def in_new_process(self) -> "Config":
        """Its first call loads fastclone, which would use up a brief row's time."""
        return replace(self, rounds=self.rounds or 3) if self.brief else self

    def loops(self, count: int) -> int:
        return min(count, 2) if self.quick else count


@dataclass(frozen=True)
class Contender:
    """One way to do a job. Calling it gives one checked sample, in seconds per `run`."""

    run: Callable[[], Any]
    check: Callable[[Any], object]
    prepare: Callable[[], object] = lambda: None
    # In a hot loop each result is freed by the next, on the clock, and the last one is checked.
    loops: int = 1
    device: str = "cpu"
    # The bytes of fresh memory that a run needs.
    fresh: int = 0

    def __call__(self) -> float:
        self.prepare()
        # A training loop keeps the kernel's tables of addresses, which `settle` would drop.
        if self.device == "cpu":
            system.settle()
        else:
            gc.collect()
        system.claim_from_host(self.fresh if self.device == "cpu" else 0)
        run = self.run
        for _ in range(_WARM_UPS if self.loops > 1 else 0):
            result = run()
        self._synchronize()
        start = time.perf_counter()
        for _ in repeat(None, self.loops):
            result = run()
        # Pausing the collector only postpones this pass, so whoever left it pending pays.
        gc.collect(0)
        self._synchronize()
        seconds = time.perf_counter() - start
        self.check(result)
        return seconds / self.loops

    def _synchronize(self) -> None:
        if not self.device.startswith("cpu"):
            torch.accelerator.synchronize(self.device)


def interleave(samplers: Mapping[str, Sampler], config: Config) -> Figures:
    """Sample each in turn, round after round, so that a slow spell falls on all alike."""
    names = list(samplers)
    samples: dict[str, list[float]] = {name: [] for name in names}
    least, seconds = (1, BRIEF_ROW_SECONDS) if config.brief else (MIN_ROUNDS, ROW_SECONDS)
    deadline = time.monotonic() + seconds
    if not config.on_cpu:
        # The heap is frozen here too, or the device would lower its clock between samples. Garbage
        # that was frozen would hold on to the device's memory.
        gc.collect()
    with system.frozen_heap() if config.brief or not config.on_cpu else nullcontext():
        for done in range(config.rounds or MAX_ROUNDS):
            if config.rounds is None and done >= least and time.monotonic() > deadline:
                break
            # Reversed every other round, so that none always inherits the same neighbour's state.
            for name in reversed(names) if done % 2 else names:
                samples[name].append(samplers[name]())
            print(".", end="", file=sys.stderr, flush=True)
    return {name: figure("seconds", *samples[name]) for name in names}


def contest(
    samplers: Mapping[str, Sampler], bounds: Mapping[str, float], config: Config
) -> Outcome:
    """fastclone against rivals, each of which it should beat by its factor in `bounds`."""
    wanted = {SUBJECT, *bounds} if config.brief else samplers.keys()
    figures = interleave({name: one for name, one in samplers.items() if name in wanted}, config)
    return figures, speed_targets(figures, bounds)


def duel(ours: Sampler, name: str, theirs: Sampler, bound: float, config: Config) -> Outcome:
    return contest({SUBJECT: ours, name: theirs}, {name: bound}, config)
