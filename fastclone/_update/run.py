"""One in-place update: pair, check everything, then write."""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CloneError, Refusal, warn_caller
from .._graph import DroppedPlaces, interface, join
from .._internals import signals
from .._pipeline.steps import plain_clone
from .._select import Selector, flatten, frozen
from . import checks
from .by_position import pair_by_position
from .caches import Action
from .pairing import Pairing, Problem, pair_by_name
from .rounding import warn_if_stuck
from .write import Writes


class Update:
    """Gathers what is to be written. `run` checks it as a whole, and writes all of it or none."""

    def __init__(
        self,
        owner: object,
        *,
        decay: float = 0.0,
        buffers: str = "copy",
        skip: Selector | None = None,
        dropped_places: DroppedPlaces = types.MappingProxyType({}),
        copy_out: Callable[[Any], Any] = plain_clone,
    ) -> None:
        """
        Args:
            owner: the call's target.
            dropped_places: what was dropped from the source, and is left alone in the target.
            copy_out: copies state that is handed to a loader, which may keep it.
        """
        self._owner, self._decay, self._buffers = owner, decay, buffers
        self._skip = list(flatten(skip, "skip"))
        self._dropped_places, self._copy_out = dropped_places, copy_out
        self.problems: list[Problem] = []
        # These may refuse, as a `load_state_dict` may, and so come before the writes.
        self.first: list[Action] = []
        self.last: list[Action] = []
        self._tensors = Pairing()
        # Each with its path and, if it lacks names, what makes it anew with them.
        self._pairings: list[tuple[str, Pairing, Callable[[], Pairing] | None]] = []

    def add_module(
        self, path: str, target: nn.Module, source: nn.Module | Mapping[str, Any]
    ) -> Pairing:
        by_name = functools.partial(
            pair_by_name,
            target,
            source,
            skip=self._skip,
            buffers=self._buffers,
            dropped_places=self._dropped_places,
        )
        may_be_alike = isinstance(source, nn.Module) and not (self._skip or self._dropped_places)
        unnamed = pair_by_position(target, source, self._buffers) if may_be_alike else None  # type: ignore[arg-type]
        with torch.no_grad():
            pairing = unnamed or by_name()
        self._pairings.append((path, pairing, by_name if unnamed else None))
        return pairing

    def add_tensor(self, name: str, target: Any, source: Any) -> None:
        self._tensors.names.append(name)
        self._tensors.targets.append(target)
        self._tensors.sources.append(source)

    def run(self) -> None:
        if self._tensors.targets:
            self._pairings.append(("", self._tensors, None))
        writes, also_changed = self._quickly_checked() or self._closely_checked()
        pairings = [pairing for _, pairing, _ in self._pairings]
        loads = [
            load._replace(entries=self._copy_out(load.entries))
            for p in pairings
            for load in p.loads
        ]
        last = [
            *(load.run for load in loads),
            *(a for p in pairings for a in p.actions),
            *self.last,
        ]
        self._warn(pairings, writes)
        is_one_call = writes.is_one_call and not (self.first or last)
        with contextlib.nullcontext() if is_one_call else signals.deferred():
            _run_all(self.first)
            for module in (module for pairing in pairings for module in pairing.managers):
                if tell := interface.before_write.find(type(module)):
                    tell(module)
            if also_changed:
                torch.autograd.graph.increment_version(also_changed)
            (writes.replanned() if self.first or loads else writes).run()
            _run_all(last)

    def _quickly_checked(self) -> tuple[Writes, list[Tensor]] | None:
        """The writes, if the native core finds nothing in them that needs a closer look."""
        pairings = [pairing for _, pairing, _ in self._pairings]
        if self.problems or any(pairing.problems for pairing in pairings):
            return None
        # A tensor paired with itself is not written, but no write may overlap it.
        spared = [value for p in pairings for value, _ in p.spared if isinstance(value, Tensor)]
        targets = _averaged_first([(p.targets, p.averaged) for p in pairings], spared)
        sources = _averaged_first([(p.sources, p.averaged) for p in pairings], spared)
        ordinary = all(pairing.all_ordinary for pairing in pairings)
        if (distributed := [] if ordinary else _put_shards(targets, sources)) is None:
            return None
        writes = Writes(targets, sources, sum(p.averaged for p in pairings), self._decay)
        return (writes, distributed) if writes.is_simple else None

    @torch.no_grad()
    def _closely_checked(self) -> tuple[Writes, list[Tensor]]:
        self._pairings = [(at, again() if again else p, None) for at, p, again in self._pairings]
        pairs: list[checks.Write] = []
        spared: list[tuple[Any, str]] = []
        problems: list[Problem] = []
        alternatives: dict[str, Callable[[], Action]] = {}
        for path, pairing, _ in self._pairings:
            averaged = pairing.averaged if self._decay else 0
            sides = enumerate(zip(pairing.names, pairing.targets, pairing.sources, strict=True))
            pairs += (checks.Write(join(path, n), t, s, at < averaged) for at, (n, t, s) in sides)
            spared += ((value, join(path, name)) for value, name in pairing.spared)
            problems += ((join(path, name), what) for name, what in pairing.problems)
            alternatives.update((join(path, n), plan) for n, plan in pairing.alternatives.items())
        verdict = checks.check(pairs, self._decay, spared)
        if replaced := verdict.unwritable & alternatives.keys():
            self.last += (alternatives[name]() for name in replaced)
            verdict = checks.check(
                [p for p in pairs if p.name not in replaced], self._decay, spared
            )
        raise_if_any(problems + self.problems + verdict.problems)
        writes = sorted(verdict.writes, key=lambda write: not write.averages)
        targets, sources = [write.target for write in writes], [write.source for write in writes]
        averaged = sum(write.averages for write in writes)
        return Writes(targets, sources, averaged, self._decay), verdict.also_changed

    def _warn(self, pairings: list[Pairing], writes: Writes) -> None:
        if self._decay and not all(pairing.all_ordinary for pairing in pairings):
            warn_if_stuck(self._owner, writes.targets[: writes.averaged], self._decay)
        if not any(pairing.spared for pairing in pairings):
            return
        is_for_weights = any(one is frozen for one in self._skip)
        if not any(pairing.targets or pairing.loads or pairing.actions for pairing in pairings):
            warn_caller("skip= selects everything, so nothing is written.")
        elif (is_for_weights and all(p.skips_every_parameter for p in pairings)) or (
            self._decay and not any(pairing.averaged for pairing in pairings)
        ):
            warn_caller("skip= selects every parameter, so none is written.")


def _put_shards(targets: list[Any], sources: list[Any]) -> list[Tensor] | None:
    """Replaces sharded tensors by their shards, and returns those targets. None on a mismatch."""
    adapters = {c: interface.shards.find(c) for c in {*map(type, targets), *map(type, sources)}}
    replaced = []
    for at, target in enumerate(targets) if any(adapters.values()) else ():
        source = sources[at]
        if adapter := adapters[type(target)] or adapters[type(source)]:
            try:
                targets[at], sources[at] = adapter(target, source)
            except Refusal:
                return None
            if target is not source:
                replaced.append(target)
    return replaced


def _averaged_first(sides: list[tuple[list[Any], int]], more: list[Any]) -> list[Any]:
    if len(sides) == 1:
        return sides[0][0] + more
    heads, tails = (side[:n] for side, n in sides), (side[n:] for side, n in sides)
    return list(itertools.chain(*heads, *tails, more))


def _run_all(actions: list[Action]) -> None:
    if actions:
        with torch.no_grad():
            for action in actions:
                action()


def raise_if_any(problems: list[Problem]) -> None:
    if problems:
        lines = "".join(f"\n  {name or '(root)'}: {what}" for name, what in problems)
        message = f"the source does not fit the target, which is unchanged:{lines}"
        raise CloneError(message, problems[0][0])
