"""One in-place update: pair, check everything, then write."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import CloneError, Refusal
from .._graph import interface, join, overlap
from .._internals import signals
from .._pipeline.steps import plain_clone
from . import checks
from .by_position import pair_by_position
from .caches import Action
from .checks import Verdict, Write
from .members import Member, Stored, members, states_of
from .pairing import Pairing, Problem, pair_by_name
from .skip import Skip, within
from .state import State
from .warnings import warn_if_all_skipped, warn_if_stuck
from .write import Writes

_NO_SKIP = Skip(None)


class Entry(NamedTuple):
    path: str
    pairing: Pairing
    # If it has no names, what makes it anew with names.
    by_name: Callable[[], Pairing] | None = None


class Update:
    """Gathers what is to be written. `run` checks it as a whole, and writes all of it or none."""

    def __init__(
        self, decay: float | None = 0.0, buffers: str = "copy", skip: Skip | None = None
    ) -> None:
        """With no `decay`, it exchanges what it would average."""
        self._decay, self._buffers, self._skip = decay, buffers, skip or _NO_SKIP
        self._first_target: object = None
        self.problems: list[Problem] = []
        # These may refuse, as a `load_state_dict` may, and so come before the writes.
        self.first: list[Action] = []
        self.last: list[Action] = []
        self.entries: list[Entry] = []

    def add(
        self, path: str, target: Any, source: Stored, paired: Pairing | None = None
    ) -> set[str]:
        """Both sides must be `listed`. Returns the paths in the target that are skipped.

        Two modules may be `paired` by position already.
        """
        problems: list[Problem] = []
        found, skipped = list(members("", target, source, problems)), set[str]()
        self._first_target = found[0].target if found else None
        if self._skip:
            sides = [(member.path, *states_of(member, problems)) for member in found]
            skipped = self._skip.paths(target, source.value, sides)
            for member, (_, *states) in zip(found, sides, strict=True):
                pairing = self._by_name(member, states, within(member.path, skipped))
                self.entries.append(Entry(_joined(path, member.path), pairing))
        for member in () if self._skip else found:
            self.entries.append(self._entry(_joined(path, member.path), member, problems, paired))
        self.problems += ((_joined(path, name), what) for name, what in problems)
        return skipped

    def add_tensors(
        self, names: Callable[[], list[str]], targets: list[Any], sources: list[Any]
    ) -> None:
        """Their `names` are asked for only if something is amiss."""
        pairing = Pairing([], targets, sources)
        self.entries.append(Entry("", pairing, lambda: Pairing(names(), targets, sources)))

    def _entry(
        self, path: str, member: Member, problems: list[Problem], paired: Pairing | None
    ) -> Entry:
        def by_name() -> Pairing:
            return self._by_name(member, states_of(member, problems), set())

        target, (source, dropped_places, _) = member.target, member.source
        if isinstance(target, nn.Module) and isinstance(source, nn.Module) and not dropped_places:
            pairing = paired or pair_by_position(target, source, self._buffers, self._decay is None)
            if pairing is not None:
                return Entry(path, pairing, by_name)
        return Entry(path, by_name())

    def _by_name(self, member: Member, states: Sequence[State], skipped: set[str]) -> Pairing:
        ours, theirs = states
        with torch.no_grad():
            pairing = pair_by_name(ours, theirs, skipped, self._buffers, member.source.copy_out)
            if self._decay is None:
                back = pair_by_name(theirs, ours, skipped, self._buffers, plain_clone)
                pairing.add_way_back(back)
        return pairing

    def run(self, non_blocking: bool = False) -> None:
        try:
            writes, also_changed = self._checked()
            pairings = [entry.pairing for entry in self.entries]
            if self._decay and not all(pairing.all_ordinary for pairing in pairings):
                warn_if_stuck(self._first_target, writes, self._decay)
            warn_if_all_skipped(pairings, self._skip, bool(self._decay))

            def write(is_stale: bool) -> bool:
                if also_changed:
                    torch.autograd.graph.increment_version(also_changed)
                (writes.replanned() if is_stale else writes).run(non_blocking)
                return True

            self.commit(write, is_one_call=not writes.leftovers)
        finally:
            # Its entries refer to it, and the cycle would keep both sides alive.
            self.entries = []

    def commit(self, write: Callable[[bool], bool], is_one_call: bool) -> bool:
        """`write` is told whether other code has run meanwhile. If it gives up, so does this."""
        pairings = [entry.pairing for entry in self.entries]
        loads = [plan() for pairing in pairings for plan in pairing.loads]
        last = [*loads, *(action for pairing in pairings for action in pairing.actions), *self.last]
        # No signal handler can run within one native call.
        with (
            contextlib.nullcontext()
            if is_one_call and not (self.first or last)
            else signals.deferred()
        ):
            _run_all(self.first)
            for module in (module for pairing in pairings for module in pairing.managers):
                interface.before_write.of(module)(module)
            # An open autocast block keeps its casts of the old values.
            torch.clear_autocast_cache()
            if is_written := write(bool(self.first or loads)):
                _run_all(last)
        return is_written

    def _planned(self) -> tuple[Writes, list[Tensor]]:
        """As if nothing needed a closer look. The list has the targets that gave way to shards."""
        pairings = [entry.pairing for entry in self.entries]
        # A tensor paired with itself is not written, but no write may overlap it.
        spared = [value for p in pairings for value, _ in p.spared if isinstance(value, Tensor)]
        targets = _changed_first([(p.targets, p.averaged) for p in pairings], spared)
        sources = _changed_first([(p.sources, p.averaged) for p in pairings], spared)
        sharded = (
            []
            if all(p.all_ordinary for p in pairings)
            else _put_shards(targets, sources, self._decay is None)
        )
        return Writes(targets, sources, sum(p.averaged for p in pairings), self._decay), sharded

    def _checked(self) -> tuple[Writes, list[Tensor]]:
        writes, sharded = self._planned()
        if not (writes.doubtful or self.problems or any(e.pairing.problems for e in self.entries)):
            return writes, sharded
        if any(entry.by_name for entry in self.entries):
            self.entries = [Entry(at, again() if again else p) for at, p, again in self.entries]
            writes, sharded = self._planned()
        with torch.no_grad():
            return self._closely_checked(writes, sharded)

    def _closely_checked(
        self, planned: Writes, sharded: list[Tensor]
    ) -> tuple[Writes, list[Tensor]]:
        """Looks at the doubtful pairs, and at all that they may overlap."""
        named = [([(path, name) for name in p.names], p.averaged) for path, p, _ in self.entries]
        names = _changed_first(named, [])
        tensors = [t for t in planned.targets + planned.sources if isinstance(t, Tensor)]
        suspects, doubtful = set(map(id, overlap.suspects(tensors))), set(planned.doubtful)
        sure, unsure = [], []
        changed = 0 if self._decay == 0 else planned.changed
        for at, (name, ours, theirs) in enumerate(
            zip(names, planned.targets, planned.sources, strict=False)
        ):
            if at in doubtful or id(ours) in suspects or id(theirs) in suspects:
                unsure.append(Write(_joined(*name), ours, theirs, at < changed))
            else:
                sure.append(Write("", ours, theirs, at < changed))
        problems: list[Problem] = []
        spared: list[tuple[object, str]] = []
        alternatives: dict[str, list[Callable[[], Action]]] = {}
        for path, pairing, _ in self.entries:
            problems += ((join(path, name), what) for name, what in pairing.problems)
            spared += ((value, join(path, name)) for value, name in pairing.spared)
            alternatives.update((join(path, n), plans) for n, plans in pairing.alternatives.items())

        def verdict_on(pairs: list[Write]) -> Verdict:
            decay = self._decay
            return (
                checks.check_exchange(pairs, spared)
                if decay is None
                else checks.check(pairs, decay, spared)
            )

        verdict = verdict_on(unsure)
        if replaced := verdict.unwritable & alternatives.keys():
            self.last += (plan() for name in replaced for plan in alternatives[name])
            verdict = verdict_on([pair for pair in unsure if pair.name not in replaced])
        raise_if_any(problems + self.problems + verdict.problems)
        writes = sorted(sure + verdict.writes, key=lambda write: not write.averages)
        targets, sources = [write.target for write in writes], [write.source for write in writes]
        changed = sum(write.averages for write in writes)
        return Writes(targets, sources, changed, self._decay), sharded + verdict.also_changed


def _joined(path: str, name: str) -> str:
    return join(path, name) if name else path


def _put_shards(targets: list[Any], sources: list[Any], both_ways: bool) -> list[Tensor]:
    """Puts shards in place of the sharded tensors that match. Returns those that will change."""
    adapters = {c: interface.shards.find(c) for c in {*map(type, targets), *map(type, sources)}}
    replaced: list[Tensor] = []
    for at, target in enumerate(targets) if any(adapters.values()) else ():
        source = sources[at]
        if adapter := adapters[type(target)] or adapters[type(source)]:
            try:
                targets[at], sources[at] = adapter(target, source)
            except Refusal:
                continue
            if target is not source:
                replaced += (target, source) if both_ways else (target,)
    return replaced


def _changed_first(sides: list[tuple[list[Any], int]], more: list[Any]) -> list[Any]:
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
