"""Writes a module that has code of its own for loading, by running that code as torch would."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import Any

import torch
from torch import Tensor, nn

from .._graph import is_a, overlap
from .._internals import autograd, composite, loading, memory, wrappers
from . import checks, equality
from .checks import is_same_tensor
from .copies import values_cloned
from .listing import Listing, ModuleListing, TensorListing
from .loader import Loader
from .names import joined, nearest
from .operation import COPY, Operation, Verb
from .pairing import Keys, differs_packed
from .plan import Pairs, Plan
from .roles import Role
from .ties import Write
from .writes import with_step


class Load:
    """A module that loads for itself, with all that lies beneath it.

    Its loader is handed the source's entries. For a tensor that is to be averaged or left alone, it
    is handed the value that the tensor should end with. Where a saver hides such a tensor under
    another key, that value is written after the load, and the module then loads its own state, so
    that whatever it derives is right.
    """

    def __init__(
        self,
        plan: Plan,
        keys: Keys,
        ours: ModuleListing,
        theirs: Listing,
        entries: dict[str, Any],
        ignored: Set[str],
    ) -> None:
        """`entries` is the part of the source's state dict that is meant for this module."""
        self.plan, self.keys, self.ours, self._theirs = plan, keys, ours, theirs
        operation, tensors = plan.operation, ours.values
        # A list of tensors is not a state dict, so the tensors are written directly, and the module
        # then reloads its own state.
        self._has_entries = not isinstance(theirs, TensorListing)
        entries = entries if self._has_entries else {}
        self.state = {name: value for name, value in entries.items() if name not in ignored}
        self.shared = {n for n, t in tensors.items() if t is theirs.values.get(n)}
        self.shared.update(self._aliased(tensors.keys() - self.shared))
        self.skipped = (tensors.keys() & ignored) - self.shared
        changing = tensors if operation.changes_buffers else ours.parameters
        left_alone = self.shared | self.skipped
        self.averaged = [n for n in changing if n not in left_alone] if operation.averages else []
        # What a saver leaves out is still written, before the loader runs.
        self.omitted = {
            name: theirs.values[name]
            for name in tensors.keys() - entries.keys() - left_alone
            if _fits(tensors[name], theirs.values.get(name))
        }
        keys.excused |= self.omitted.keys() | (left_alone - entries.keys())
        # By name, the values that tensors must have in the end, whatever the loader has done.
        self.exact: dict[str, Tensor] = {}
        # The old values of the averaged tensors, if the source's can be known only by loading them.
        self.before: dict[str, Tensor] = {}
        # What the source's saver gave for each `exact` tensor that it changes.
        self.as_saved: dict[str, Any] = {}
        self._reloads = False
        self._is_copied = any(loading.sees_entries(module) for _, module in ours.loaders)
        self._is_copied |= not ours.path and loading.takes_over_loading(wrappers.unwrap(ours.root))
        is_quantized = any(loading.is_quantized(module) for _, module in ours.loaders)
        has_ignored = bool(self.skipped) or len(self.state) < len(entries)
        if operation.averages or operation.buffers == "keep" or has_ignored or is_quantized:
            self._substitute(ours.run_savers().saved, ignored)
        if operation.verb is not Verb.COPY and not operation.averages:
            self._keep_exact(left_alone)
        if not self._has_entries:
            self._reloads = True
            self.exact.update({} if operation.averages else self.omitted)

    def has_nothing_to_do(self) -> bool:
        """Whether all tensors are shared or skipped, and the rest of the state is equal already."""
        tensors = self.ours.values
        if not tensors or len(self.shared | self.skipped) < len(tensors):
            return False
        others = self.state.keys() - tensors.keys()
        own = self.ours.run_savers().saved if others else {}
        return all(n in own and equality.are_equal(own[n], self.state[n]) for n in others)

    def _aliased(self, names: Set[str]) -> list[str]:
        ours, theirs = self.ours.values, self._theirs.values
        common = [name for name in names if is_a(theirs.get(name), Tensor)]
        sides = [side[name] for side in (ours, theirs) for name in common]
        overlapping = set(map(id, overlap.candidates(sides)))
        return [
            n for n in common if id(ours[n]) in overlapping and is_same_tensor(ours[n], theirs[n])
        ]

    def _substitute(self, own: dict[str, Any], ignored: Set[str]) -> None:
        """Puts the target's own entries, `own`, in the state for all that must not change."""
        tensors, state, operation = self.ours.values, self.state, self.plan.operation
        hidden = {name for name in tensors if not is_same_tensor(own.get(name), tensors[name])}
        # An entry that only a saver gives counts as a buffer, unless it may stand for a parameter.
        keeps_all = operation.buffers == "keep" and hidden.isdisjoint(self.ours.parameters)
        if keeps_all:
            for name in state.keys() - own.keys():
                if self._theirs.modules or loading.is_extra_state(name):
                    del state[name]
        for name, old in own.items():
            if name in ignored or (keeps_all and name not in tensors):
                state[name] = old
                # Unless a loader may look for it, `set_extra_state` need not be called at all.
                if loading.is_extra_state(name) and not self._is_copied:
                    del state[name]
                    self.keys.excused.add(name)
            elif name not in tensors and name in state:
                self._check_packed(name, old, state[name])
        state.update((name, own[name]) for name in self.shared - hidden)
        self.exact.update((name, tensors[name]) for name in self.skipped)
        self._reloads = not hidden.isdisjoint(self.skipped)
        is_direct = hidden.isdisjoint(self.averaged) and all(
            _fits(tensors[name], state.get(name)) for name in self.averaged
        )
        if not is_direct:
            self.before, self.averaged = {name: tensors[name] for name in self.averaged}, []
            self._reloads = True

    def _check_packed(self, name: str, old: Any, new: Any) -> None:
        owner = self.ours.modules[nearest(name, self.ours.modules) or self.ours.path]
        shapes = [[t.shape for t in composite.packed_tensors(side)] for side in (old, new)]
        if loading.is_quantized(owner) and shapes[0] != shapes[1]:
            self._complain(name, checks.shape_complaint(*shapes))
        elif self.plan.operation.averages and differs_packed(name, old, new):
            self._complain(name, checks.NO_MEAN)

    def _keep_exact(self, left_alone: Set[str]) -> None:
        """Notes the tensors that a saver changes, as a swap or an exact copy must not round."""
        saved, values = self._theirs.saved, self._theirs.values
        if saved is values:
            return
        for name, tensor in self.ours.values.items():
            is_changed = name in values and not is_same_tensor(saved.get(name), values[name])
            if is_changed and name not in left_alone and _fits(tensor, values[name]):
                self.exact[name] = values[name]
                self.as_saved.update({name: saved[name]} if name in saved else {})

    def _complain(self, name: str, what: str) -> None:
        self.plan.problems.append((joined(self.keys.path, name), what))

    def to_copy(self) -> dict[tuple[str, str], Any]:
        """The values to copy before the first write, by (name of their table, name in it).

        A loader may keep or edit what it is handed, so it must not get the source's own tensors.
        """
        tensors, is_copied = self.ours.values, self._is_copied or self.plan.operation.swaps
        found = {
            ("state", name): value
            for name, value in self.state.items()
            if name not in self.shared and (is_copied or name not in tensors)
        }
        found.update((("state", name), tensors[name]) for name in self.averaged)
        if self.plan.operation.swaps:
            found.update((("omitted", name), tensor) for name, tensor in self.omitted.items())
        return found

    def direct_writes(self, among: Set[int]) -> Iterator[Write]:
        """A write for each tensor in `among`, by `id`, whose value is known before the load."""
        tensors, theirs = self.ours.values, self._theirs
        names = [name for name, t in tensors.items() if id(t) in among and name not in self.skipped]
        # A state dict holds what a saver made of a tensor, which may not be the tensor's own value.
        own = tensors if theirs.modules or not names else self.ours.run_savers().saved
        for name in names:
            new: Any = theirs.values.get(name)
            if _fits(tensors[name], new) and is_same_tensor(own.get(name), tensors[name]):
                yield Write(joined(self.keys.path, name), tensors[name], new, False)

    def run(self) -> None:
        versions = {n: autograd.version_of(self.ours.values[n]) for n in self.skipped | self.shared}
        if self.omitted:
            self._write({name: self.ours.values[name] for name in self.omitted}, self.omitted, COPY)
        if self._has_entries:
            Loader(self.plan, self.keys, self._theirs).load_root(self.ours, self.state)
        if (self.before or self.exact or self._reloads) and not self.plan.problems:
            self._mend()
        for name, version in versions.items():
            if version is not None and not self.plan.problems:
                autograd.set_version(self.ours.values[name], version)

    def _mend(self) -> None:
        root, path = self.ours.root, self.ours.path
        loaded = ModuleListing(root, path).values
        before = {name: old for name, old in self.before.items() if _fits(old, loaded.get(name))}
        self._write(before, loaded, self.plan.operation)
        exact = {n: t for n, t in (before | self.exact).items() if _fits(t, loaded.get(n))}
        as_loaded = values_cloned({name: loaded[name] for name in self.as_saved.keys() & exact})
        self._write({name: loaded[name] for name in exact}, exact, COPY)
        if as_loaded:
            # If the module now saves other values than the source did, its saver and loader do
            # more than round: they may move a running statistic into a parameter.
            now = ModuleListing(root, path, Role.SAVES).run_savers().saved
            moved = [n for n in as_loaded if not equality.are_equal(now.get(n), self.as_saved[n])]
            exact.update((name, as_loaded[name]) for name in moved)
            self._write({name: loaded[name] for name in moved}, exact, COPY)
        if self._reloads and not self.plan.problems:
            own = ModuleListing(root, path, Role.SAVES | Role.LOADS).run_savers()
            Loader(self.plan, Keys(self.keys.path), own).load_root(own, values_cloned(own.saved))
            loaded = ModuleListing(root, path).values
            self._write({name: loaded[name] for name in exact}, exact, COPY)

    def _write(
        self, targets: dict[str, Any], sources: dict[str, Any], operation: Operation
    ) -> None:
        step = Plan(operation)
        self.add_pairs(step, targets, sources)
        step.attempt()
        self.plan.problems += step.problems

    def add_pairs(self, step: Plan, targets: dict[str, Any], sources: dict[str, Any]) -> None:
        for pairs, are_parameters in ((step.weights, True), (step.buffers, False)):
            names = [name for name in targets if (name in self.ours.parameters) == are_parameters]
            ours, theirs = ([side[name] for name in names] for side in (targets, sources))
            paths = [joined(self.keys.path, name) for name in names]
            pairs.append(Pairs(ours, theirs, paths.copy))


def _fits(tensor: Tensor, value: Any) -> bool:
    if not is_a(value, Tensor) or any(map(nn.parameter.is_lazy, (tensor, value))):
        return False
    return bool(tensor.shape == value.shape)


def prepare(plan: Plan, loads: list[Load]) -> None:
    """Makes, in one batch, the copies and the averages that will be handed to the loaders."""
    _check_ties(plan, loads)
    wanted = {(n, *key): v for n, load in enumerate(loads) for key, v in load.to_copy().items()}
    copies = values_cloned(wanted)
    # These tables get a batch of their own, or they would be tied to the entries that a loader may
    # edit.
    tables = [table for load in loads for table in (load.exact, load.before, load.as_saved)]
    kept = {(n, name): tensor for n, table in enumerate(tables) for name, tensor in table.items()}
    for (n, name), copy in values_cloned(kept).items():
        tables[n][name] = copy
    average = Plan(plan.operation)
    for n, load in enumerate(loads):
        load.add_pairs(
            average, {name: copies[n, "state", name] for name in load.averaged}, load.state
        )
    for (n, table, name), copy in copies.items():
        getattr(loads[n], table)[name] = copy
    if any(load.averaged or load.before for load in loads):
        # The copies are new for each call, so the target's own tensors must count its updates.
        tensors = (t for load in loads for t in load.ours.parameters.values())
        plan.operation = average.operation = with_step(plan.operation, tensors)
        average.attempt()
        plan.problems += average.problems


def _check_ties(plan: Plan, loads: list[Load]) -> None:
    """Reports a tie that would get two different values, as a loader would just keep the second."""
    loaded = [tensor for load in loads for tensor in load.ours.values.values()]
    planned, swaps = plan.all_pairs(), plan.operation.swaps
    if swaps:
        exchanged = plan.weights + plan.buffers
        planned += (some._replace(targets=some.sources, sources=some.targets) for some in exchanged)
    tied = set(map(id, overlap.candidates(loaded + [t for some in planned for t in some.targets])))
    if tied.isdisjoint(map(id, loaded)):
        return
    writes = [write for load in loads for write in load.direct_writes(tied)]
    for pairs in planned:
        if not pairs.is_optional and not tied.isdisjoint(map(id, pairs.targets)):
            rows = zip(pairs.names(), pairs.targets, pairs.sources, strict=True)
            writes += (Write(*row, False) for row in rows if id(row[1]) in tied)
    strided = [w for w in writes if memory.is_strided(w.target) and not w.target.is_meta]
    with torch.no_grad():
        plan.problems += checks.check(strided, [], spares_sources=not swaps).problems
