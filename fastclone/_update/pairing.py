"""Pairs a target's state with a source's by name, and lists the names that do not match."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor, nn

from .._graph import interface, join, overlap
from .._internals import loading, memory
from .caches import Action, Caches
from .state import ModuleState, SavedState, State, lineage, under

# A name, and what is wrong with it.
Problem = tuple[str, str]


@dataclasses.dataclass
class Pairing:
    """Tensors to write, in lists that run in step, and all else that an update must know."""

    names: list[str] = dataclasses.field(default_factory=list)
    targets: list[Any] = dataclasses.field(default_factory=list)
    sources: list[Any] = dataclasses.field(default_factory=list)
    # So many of the first pairs are averaged, if the update averages at all.
    averaged: int = 0
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # Plans what follows the writes, once nothing is wrong: these copy state that is no tensor.
    loads: list[Callable[[], Action]] = dataclasses.field(default_factory=list)
    # These follow the writes.
    actions: list[Action] = dataclasses.field(default_factory=list)
    # By name, what plans to replace a target that proves not to be writable.
    alternatives: dict[str, list[Callable[[], Action]]] = dataclasses.field(default_factory=dict)
    # What `skip` selects on either side, with its name. No write may reach it.
    spared: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    skips_every_parameter: bool = False
    # The target's modules that must be told before a write.
    managers: list[Any] = dataclasses.field(default_factory=list)
    # False if a tensor may be a subclass, or hold 16-bit floats.
    all_ordinary: bool = False

    def add_way_back(self, back: Pairing) -> None:
        """For an exchange, which has the same pairs in both directions."""
        self.averaged = len(self.names)
        self.problems += () if self.problems else back.problems
        if not self.problems and (one_way := set(back.names).difference(self.names)):
            self.problems += ((name, "not a tensor of the same shape") for name in sorted(one_way))
        self.loads += back.loads
        self.actions += back.actions
        self.managers = self.managers + back.managers
        for name, plans in back.alternatives.items():
            self.alternatives.setdefault(name, []).extend(plans)


def pair_by_name(
    ours: State, theirs: State, skipped: set[str], buffers: str, copy_out: Callable[[Any], Any]
) -> Pairing:
    """What the source has dropped is left alone in the target."""
    result = Pairing(managers=ours.managers)
    names_on_both = {**ours.values, **theirs.values} if skipped or theirs.dropped else {}
    ignored = under(skipped, names_on_both)
    if ignored:
        result.spared = [(s.values[n], n) for s in (ours, theirs) for n in ignored if n in s.values]
        result.skips_every_parameter = bool(ours.parameters) and ours.parameters.keys() <= ignored
    ignored |= under(theirs.dropped, names_on_both)
    copied: set[str] = set()
    if buffers == "keep":
        ignored |= ours.values.keys() - ours.parameters.keys()
        if isinstance(theirs, ModuleState):
            ignored |= theirs.values.keys() - theirs.parameters.keys() - ours.values.keys()
    elif isinstance(ours, ModuleState) and isinstance(theirs, ModuleState):
        left_alone = skipped | theirs.dropped
        caches = Caches(ours, theirs, lambda name: not left_alone.isdisjoint(lineage(name)))
        result.actions = caches.actions
        result.alternatives = {name: [plan] for name, plan in caches.alternatives.items()}
        ignored |= caches.replaced
        copied = caches.copied
    names = _Matcher(ours, theirs, result, copy_out).match(ignored)
    if buffers == "average":
        averaged = [name for name in names if name not in copied]
    else:
        averaged = list(filter(ours.parameters.__contains__, names))
    result.averaged = len(averaged)
    result.names = names if len(averaged) == len(names) else [*dict.fromkeys(averaged + names)]
    result.targets = list(map(ours.values.__getitem__, result.names))
    result.sources = list(map(theirs.values.__getitem__, result.names))
    return result


def shape_complaint(ours: list[Any], theirs: list[Any]) -> str:
    target, source = (", ".join(str(tuple(s)) for s in side) or "none" for side in (ours, theirs))
    return f"shape {target} in the target, but {source} in the source"


class _Matcher:
    """Sorts each name into a pair of tensors, an entry for its module's loader, or a problem."""

    def __init__(
        self, ours: State, theirs: State, result: Pairing, copy_out: Callable[[Any], Any]
    ) -> None:
        self._ours, self._theirs, self._result, self._copy_out = ours, theirs, result, copy_out
        # By module: the names for its loader, each with the problem that it is if not taken.
        self._delegated: dict[str, dict[str, str | None]] = {}

    def match(self, ignored: set[str]) -> list[str]:
        """Returns the names of the pairs."""
        ours, theirs = self._ours.values, self._theirs.values
        names = list(itertools.filterfalse(ignored.__contains__, ours)) if ignored else list(ours)
        paired = common = list(filter(theirs.__contains__, names))
        if len(self._ours.parameters) < len(ours):
            is_apart = (
                self._is_for_loader if isinstance(self._ours, ModuleState) else self._is_assigned
            )
            parameters = self._ours.parameters
            paired = [name for name in common if name in parameters or not is_apart(name)]
        if len(common) < len(names):
            self._add_absent([name for name in names if name not in theirs], paired)
        if len(common) < len(theirs) and (extra := theirs.keys() - ours.keys() - ignored):
            self._add_extra([name for name in theirs if name in extra], paired)
        for owner, entries in self._delegated.items():
            self._add_load(owner, entries)
        return paired

    def _is_assigned(self, name: str) -> bool:
        """Whether a state dict's entry is replaced, being no tensor that can be written."""
        old, new = self._ours.values[name], self._theirs.values[name]
        if isinstance(old, Tensor) and name not in self._theirs.outside:
            return False
        assert isinstance(self._ours, SavedState)
        target, key = self._ours.root, self._ours.keys.get(name, name)
        if isinstance(target, MutableMapping):
            copy_out = self._copy_out
            self._result.loads.append(
                lambda: functools.partial(target.__setitem__, key, copy_out(new))
            )
        else:
            self._result.problems.append((name, "no tensor, and the target is read-only"))
        return True

    def _is_for_loader(self, name: str) -> bool:
        """If so, it is seen to here."""
        old, new = self._ours.values[name], self._theirs.values[name]
        owner = self._ours.owner_of(name)
        module = self._ours.modules[owner]
        if name in self._ours.outside:
            shapes = [loading.packed_shapes(module, state) for state in (old, new)]
            if shapes[0] != shapes[1]:
                self._result.problems.append((name, shape_complaint(*shapes)))
            elif module is self._theirs.modules.get(owner):
                pass
            elif loading.can_load(module) and not interface.outside_state.find(type(module)):
                self._delegate(owner, name)
            else:
                self._result.problems.append((name, "its module cannot load this state"))
            return True
        if name not in self._ours.non_persistent and _may_be_resized(module, old, new):
            self._delegate(owner, name, shape_complaint([old.shape], [new.shape]))
            return True
        return False

    def _add_absent(self, names: list[str], paired: list[str]) -> None:
        if isinstance(self._theirs, SavedState):
            names = _owed(self._ours, names, paired)
        self._result.problems += ((name, "missing from the source") for name in names)

    def _add_extra(self, names: list[str], paired: list[str]) -> None:
        if isinstance(self._ours, SavedState):
            names = _owed(self._theirs, names, paired)
        for name in names:
            owner = name.rpartition(".")[0]
            module = self._ours.modules.get(owner) if isinstance(self._theirs, SavedState) else None
            # A loader may know a key from an older version of its module.
            if module is not None and loading.has_own_loader(type(module)):
                self._delegate(owner, name, "not in the target")
            else:
                self._result.problems.append((name, "not in the target"))

    def _delegate(self, owner: str, name: str, doubt: str | None = None) -> None:
        self._delegated.setdefault(owner, {})[name.removeprefix(f"{owner}.")] = doubt

    def _add_load(self, owner: str, doubts: dict[str, str | None]) -> None:
        module = self._ours.modules[owner]
        version = self._version(owner, join(owner, next(iter(doubts))))
        entries = {name: self._theirs.values[join(owner, name)] for name in doubts}
        if doubtful := {name: doubt for name, doubt in doubts.items() if doubt}:
            trial = loading.Load(module, {name: entries[name] for name in doubtful}, version)
            self._result.problems += ((join(owner, n), doubtful[n]) for n in trial.rejected())
        copy_out = self._copy_out
        self._result.loads.append(lambda: loading.Load(module, copy_out(entries), version).run)

    def _version(self, owner: str, name: str) -> int:
        """Of the format that the source has `name` in."""
        # Where the key was renamed, the version under this path is a wrapper's.
        is_recorded = isinstance(self._theirs, SavedState) and name in self._theirs.root
        saved = loading.saved_version(self._theirs.root, owner) if is_recorded else None
        return saved or loading.version_of(
            self._theirs.modules.get(owner, self._ours.modules[owner])
        )


def _owed(state: State, absent: list[str], paired: list[str]) -> list[str]:
    """A state dict needs no non-persistent buffer, and only one name of a tie."""
    saved = {name: state.values[name] for name in absent if name not in state.non_persistent}
    return overlap.uncovered(saved, [state.values[name] for name in paired]) if saved else []


def _may_be_resized(module: nn.Module, buffer: Any, new: Any) -> bool:
    if not (isinstance(new, Tensor) and loading.has_own_loader(type(module))):
        return False
    with memory.unobserved():
        if buffer.shape == new.shape:
            return False
    return not any(nn.parameter.is_lazy(t) or memory.is_freed(t) for t in (buffer, new))
