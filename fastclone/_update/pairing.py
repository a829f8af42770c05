"""Pairs a module's state with a source's by name, and lists the names that do not match."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from .._graph import DroppedPlaces, interface, join, overlap
from .._internals import loading, memory
from .caches import Action, Caches
from .skip import skipped_paths, under
from .state import ModuleState, SavedState, State, lineage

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
    # These two follow the writes.
    loads: list[loading.Load] = dataclasses.field(default_factory=list)
    actions: list[Action] = dataclasses.field(default_factory=list)
    # By name, what plans to replace a target that proves not to be writable.
    alternatives: dict[str, Callable[[], Action]] = dataclasses.field(default_factory=dict)
    # The paths that `skip` selects.
    skipped: set[str] = dataclasses.field(default_factory=set)
    # What lies under those on either side, with its name. No write may reach it.
    spared: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    skips_every_parameter: bool = False
    # The target's modules that must be told before a write.
    managers: list[Any] = dataclasses.field(default_factory=list)
    # False if a tensor may be a subclass, or hold 16-bit floats.
    all_ordinary: bool = False


def pair_by_name(
    target: nn.Module,
    source: nn.Module | Mapping[str, Any],
    *,
    skip: list[Any],
    buffers: str,
    dropped_places: DroppedPlaces,
) -> Pairing:
    """What the source has dropped is left alone in the target."""
    ours = ModuleState(target, dropped_places={})
    theirs: State
    if isinstance(source, nn.Module):
        theirs = ModuleState(source, dropped_places)
    else:
        theirs = SavedState(source, ours, dropped_places)
    result = Pairing(managers=ours.managers)
    ignored: set[str] = set()
    if skip:
        result.skipped = skipped_paths(ours, theirs, skip)
        ignored.update(under(result.skipped, {**ours.values, **theirs.values}))
        sides = (*ours.values.items(), *theirs.values.items())
        result.spared = [(value, name) for name, value in sides if name in ignored]
        result.skips_every_parameter = bool(ours.parameters) and ours.parameters.keys() <= ignored
    if theirs.dropped:
        ignored.update(under(theirs.dropped, {**ours.values, **theirs.values}))
    copied: set[str] = set()
    if buffers == "keep":
        ignored |= ours.values.keys() - ours.parameters.keys()
        if isinstance(theirs, ModuleState):
            ignored |= theirs.values.keys() - theirs.parameters.keys() - ours.values.keys()
    elif isinstance(theirs, ModuleState) and (ours.non_persistent or theirs.non_persistent):
        left_alone = result.skipped | theirs.dropped
        caches = Caches(ours, theirs, lambda name: not left_alone.isdisjoint(lineage(name)))
        result.actions, result.alternatives = caches.actions, caches.alternatives
        ignored |= caches.replaced
        copied = caches.copied
    names = _Matcher(ours, theirs, result).match(ignored)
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

    def __init__(self, ours: ModuleState, theirs: State, result: Pairing) -> None:
        self._ours, self._theirs, self._result = ours, theirs, result
        # By module: the names for its loader, each with the problem that it is if not taken.
        self._delegated: dict[str, dict[str, str | None]] = {}

    def match(self, ignored: set[str]) -> list[str]:
        """Returns the names of the pairs."""
        ours, theirs = self._ours.values, self._theirs.values
        names = [name for name in ours if name not in ignored] if ignored else list(ours)
        common = list(filter(theirs.__contains__, names))
        parameters = self._ours.parameters
        paired = [name for name in common if name in parameters or not self._is_for_loader(name)]
        if len(common) < len(names):
            self._add_absent([name for name in names if name not in theirs], paired)
        for name in theirs if len(common) < len(theirs) else ():
            if name not in ours and name not in ignored:
                self._add_extra(name)
        for owner, entries in self._delegated.items():
            self._add_load(owner, entries)
        return paired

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
        """A state dict needs no non-persistent buffer, and only one name of a tie."""
        if isinstance(self._theirs, SavedState):
            ours = self._ours
            absent = {name: ours.values[name] for name in names if name not in ours.non_persistent}
            names = overlap.uncovered(absent, list(map(ours.values.__getitem__, paired)))
        self._result.problems += ((name, "missing from the source") for name in names)

    def _add_extra(self, name: str) -> None:
        """A loader may know a key from an older version of its module."""
        owner = name.rpartition(".")[0]
        module = self._ours.modules.get(owner) if isinstance(self._theirs, SavedState) else None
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
        self._result.loads.append(loading.Load(module, entries, version))

    def _version(self, owner: str, name: str) -> int:
        """Of the format that the source has `name` in."""
        # Where the key was renamed, the version under this path is a wrapper's.
        is_recorded = isinstance(self._theirs, SavedState) and name in self._theirs.root
        saved = loading.saved_version(self._theirs.root, owner) if is_recorded else None
        return saved or loading.version_of(
            self._theirs.modules.get(owner, self._ours.modules[owner])
        )


def _may_be_resized(module: nn.Module, buffer: Any, new: Any) -> bool:
    if not (isinstance(new, Tensor) and loading.has_own_loader(type(module))):
        return False
    with memory.unobserved():
        if buffer.shape == new.shape:
            return False
    return not any(nn.parameter.is_lazy(t) or memory.is_freed(t) for t in (buffer, new))
