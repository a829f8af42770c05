"""All that one in-place call will do. It is checked as a whole, and done whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _graph
from .._errors import Refusal
from .._graph import closures, is_a, modules, overlap
from .._graph.kind import kind_of
from .._graph.routes import routes
from .._internals import loading, signals
from .._pipeline.batch import storage_ids
from .._pipeline.index import Inventory
from . import checks, equality
from .backup import Backup
from .checks import Problem, Verdict
from .mismatch import raise_if_any
from .operation import COPY, Operation
from .ties import Write
from .writes import Writes, with_step

Action = Callable[[], object]


class Pairs(NamedTuple):
    """Tensors to write, in lists that run in step."""

    targets: list[Any]
    sources: list[Any]
    # Gives the pairs' names. It is called only if a pair is doubtful.
    names: Callable[[], Iterable[str]]
    # Whether a target that proves not to be writable is left alone, as a cache is.
    is_optional: bool = False
    # False where no module tells which of the tensors are parameters.
    are_told_apart: bool = True


class Plan:
    """The writes and actions of one call. Building a plan writes nothing."""

    def __init__(self, operation: Operation = COPY, all_ordinary: bool = False) -> None:
        self.operation = operation
        # The operation applies to the weights, and perhaps to the buffers. The rest is copied.
        self.weights: list[Pairs] = []
        self.buffers: list[Pairs] = []
        self.copies: list[Pairs] = []
        # False if a tensor may be a subclass.
        self.all_ordinary = all_ordinary
        # What `skip` selects on either side, with its name. No write may reach it.
        self.spared: list[tuple[Any, str]] = []
        self.problems: list[Problem] = []
        # The modules on both sides, and those of the target that must be told before a write.
        self.roots: list[nn.Module] = []
        self.managers: list[Any] = []

        # Actions that run other people's code, which may raise, or add to the problems.
        self.calls: list[Action] = []
        # The objects that `calls` may change. They are backed up first, less the `untouched`
        # tensors.
        self.guarded: list[Any] = []
        self.untouched: set[int] = set()
        # Plans that run before the first write, and undo themselves.
        self.rehearsals: list[Plan] = []
        # Actions that follow the writes, and cannot fail.
        self.last: list[Action] = []
        self.is_done = False

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.last.append(functools.partial(action, *arguments))

    def all_pairs(self) -> list[Pairs]:
        return self.weights + self.buffers + self.copies

    def run(self) -> None:
        self.attempt()
        raise_if_any(self.problems, self.operation.terms)

    def attempt(self, is_rehearsal: bool = False) -> None:
        """Checks and writes. If there are `problems` afterwards, nothing has changed.

        A rehearsal is undone too, except for the attributes that a module's copy hook leaves out.
        """
        try:
            writes, also_changed = self._checked()
            if self.problems:
                return
            # No signal handler can run within one native call.
            is_one_call = writes.is_one_call and not (
                self.calls or self.last or self.managers or self.rehearsals
            )
            with contextlib.nullcontext() if is_one_call else signals.deferred():
                self.tell_managers()
                for tensor in also_changed:
                    modules.before_write(tensor)
                for rehearsal in self.rehearsals:
                    rehearsal.attempt(is_rehearsal=True)
                    # The rehearsal's loaders may have moved a storage, so the writes are planned
                    # again.
                    writes = writes.part([True] * len(writes.targets))
                if self.calls:
                    self._write_around_calls(writes, is_rehearsal)
                elif not is_rehearsal:
                    writes.run()
                if not (self.problems or is_rehearsal):
                    self.is_done = True
                    self._finish(also_changed)
        finally:
            # The actions refer to this plan, and the cycle would keep both sides alive.
            self.calls, self.last, self.rehearsals = [], [], []

    def tell_managers(self) -> None:
        for module in self.managers:
            modules.before_write(module)

    def _finish(self, also_changed: list[Tensor]) -> None:
        if also_changed:
            torch.autograd.graph.increment_version(also_changed)
        if self.last:
            with torch.no_grad():
                for action in self.last:
                    action()

    def _write_around_calls(self, writes: Writes, is_rehearsal: bool) -> None:
        """Backs up and writes what the calls can see, runs the calls, and then writes the rest."""
        is_seen = self._is_seen_by_calls(writes.targets)
        if self.operation.swaps:
            is_seen = list(map(max, is_seen, self._is_seen_by_calls(writes.sources)))
        if is_rehearsal:
            is_seen = [True] * len(is_seen)
        early = writes.part(is_seen)
        exchanged = early.sources[: early.changed] if self.operation.swaps else []
        pairs = zip(early.targets, early.sources, strict=True)
        written = [target for target, source in pairs if target is not source]
        backup = Backup(self.guarded, written + exchanged, self.untouched)
        try:
            early.run()
            for call in self.calls:
                call()
            if not (self.problems or is_rehearsal):
                return writes.part([not seen for seen in is_seen]).run()
        except BaseException:
            backup.roll_back()
            raise
        finally:
            torch.clear_autocast_cache()
        backup.roll_back(keeps_left_out=not self.problems)

    def _is_seen_by_calls(self, tensors: list[Tensor]) -> list[bool]:
        """For each tensor, whether a guarded module or one of its hooks can reach its storage."""
        guarded = [obj for obj in self.guarded if is_a(obj, nn.Module)]
        if not (tensors and guarded):
            return [False] * len(tensors)
        seen = list(_tensors_in_reach(guarded))
        storages, objects = set(storage_ids(seen)) - {0}, set(map(id, seen))
        return [
            storage in storages or id(tensor) in objects
            for tensor, storage in zip(tensors, storage_ids(tensors), strict=True)
        ]

    def _planned(self) -> tuple[Writes, list[Tensor]]:
        """The unchecked writes, and the sharded tensors that their local shards have replaced."""
        targets: list[Any] = []
        sources: list[Any] = []
        for pairs in self.all_pairs():
            targets += pairs.targets
            sources += pairs.sources
        changed = _count(self.weights) + _count(self.buffers) * self.operation.changes_buffers
        sharded = [] if self.all_ordinary else _put_shards(targets, sources, self.operation.swaps)
        # A tensor paired with itself is not written, but no write may overlap it.
        spared = [value for value, _ in self.spared if isinstance(value, Tensor)]
        return Writes(targets + spared, sources + spared, changed, self.operation), sharded

    def _checked(self) -> tuple[Writes, list[Tensor]]:
        writes, sharded = self._planned()
        if writes.doubtful or writes.unaveraged:
            names = _Names(self.all_pairs())
            with torch.no_grad():
                self._check_means(writes, names)
                if writes.doubtful:
                    return self._closely_checked(writes, sharded, names)
        return writes, sharded

    def _check_means(self, planned: Writes, names: _Names) -> None:
        """Reports each weight that cannot be averaged and differs between the sides."""
        if not self.operation.averages:
            return
        # A caller who averages buffers too has said that the integers among them are copied.
        is_strict = [
            pairs.are_told_apart or not self.operation.changes_buffers
            for pairs in self.weights
            for _ in pairs.targets
        ]
        for at in sorted(n for n in (*planned.unaveraged, *planned.doubtful) if n < len(is_strict)):
            old, new = planned.targets[at], planned.sources[at]
            if equality.has_mean(old) or not is_a(new, Tensor) or equality.is_counter(old):
                continue
            is_weight = is_strict[at] or isinstance(old, nn.Parameter) or old.is_quantized
            if (is_weight or old.is_floating_point()) and not equality.are_equal(old, new):
                self.problems.append((names.at(at), checks.NO_MEAN))

    def _closely_checked(
        self, planned: Writes, sharded: list[Tensor], names: _Names
    ) -> tuple[Writes, list[Tensor]]:
        """Looks at the doubtful pairs, and at all that they may overlap."""
        tensors = [t for t in planned.targets + planned.sources if isinstance(t, Tensor)]
        overlapping, doubtful = set(map(id, overlap.candidates(tensors))), set(planned.doubtful)
        flags = (pairs.is_optional for pairs in self.all_pairs() for _ in pairs.targets)
        sure, unsure, optional = [], [], set()
        rows = zip(planned.targets, planned.sources, flags, strict=False)
        for at, (ours, theirs, is_optional) in enumerate(rows):
            if at in doubtful or id(ours) in overlapping or id(theirs) in overlapping:
                unsure.append(Write(names.at(at), ours, theirs, at < planned.changed))
                optional.update([names.at(at)] * is_optional)
            else:
                sure.append(Write("", ours, theirs, at < planned.changed))
        operation = with_step(self.operation, planned.targets[: planned.changed])

        def verdict_on(pairs: list[Write]) -> Verdict:
            if operation.swaps:
                return checks.check_exchange(pairs, self.spared)
            return checks.check(pairs, self.spared, operation.weight, operation.step or 0)

        verdict = verdict_on(unsure)
        # A swap's check stops at the first direction that fails, so it may take several turns.
        while left := verdict.unwritable & optional:
            verdict = verdict_on(unsure := [pair for pair in unsure if pair.name not in left])
        away = self._offloaded([pair for pair in unsure if pair.name not in optional])
        self.problems += (problem for problem in verdict.problems if problem[0] not in away)
        self.problems += away.items()
        writes = sorted(sure + verdict.writes, key=lambda write: not write.changes)
        targets, sources = [write.target for write in writes], [write.source for write in writes]
        changed = sum(write.changes for write in writes)
        return Writes(targets, sources, changed, operation), sharded + verdict.also_changed

    def _offloaded(self, pairs: list[Write]) -> dict[str, str]:
        unshared = (pair for pair in pairs if pair.target is not pair.source)
        empty = [(p.name, t) for p in unshared for t in p[1:3] if is_a(t, Tensor) and t.is_meta]
        away = checks.offloaded(self.roots) if empty else set()
        if not self.roots:
            # With no module at hand, there is no telling that a parameter is not offloaded.
            away = {id(pair.target) for pair in pairs if isinstance(pair.target, nn.Parameter)}
        return {name: checks.OFFLOADED for name, tensor in empty if id(tensor) in away}


class _Names:
    def __init__(self, pairs: list[Pairs]) -> None:
        self._pairs = pairs
        self._all: list[str] = []

    def at(self, position: int) -> str:
        self._all = self._all or [name for pairs in self._pairs for name in pairs.names()]
        return self._all[position]


def _count(pairs: list[Pairs]) -> int:
    return sum([len(some.targets) for some in pairs])


def _tensors_in_reach(guarded: list[nn.Module]) -> Iterator[Tensor]:
    """The tensors that the modules hold, or that their callables capture or name."""
    held = Inventory(guarded, {}, list_all=False)
    yield from held.tensors
    parts = _graph.reach(guarded, lambda m: (c for _, c in modules.registries(m)[2].items()))
    hooks = (hook for module in parts for hook in loading.callables_of_loader(module))
    own = set(map(id, guarded))

    def is_end(obj: Any) -> bool:
        return id(obj) in own or is_a(obj, (nn.Module, Tensor))

    named = (route.target for route in routes(hooks, is_end))
    found = itertools.chain(named, closures.reachable(held.others))
    if further := [obj for obj in found if id(obj) not in own and is_a(obj, (nn.Module, Tensor))]:
        yield from Inventory(further, {}, list_all=False).tensors


def _put_shards(targets: list[Any], sources: list[Any], both_ways: bool) -> list[Tensor]:
    """Puts shards in place of the sharded tensors that match. Returns those that will change."""
    finders = {c: kind_of(c).shards for c in {*map(type, targets), *map(type, sources)}}
    replaced: list[Tensor] = []
    if not any(finders.values()):
        return replaced
    for at, target in enumerate(targets):
        source = sources[at]
        if find_shards := finders[type(target)] or finders[type(source)]:
            try:
                targets[at], sources[at] = find_shards(target, source)
            except Refusal:
                continue
            if target is not source:
                replaced += (target, source) if both_ways else (target,)
    return replaced
