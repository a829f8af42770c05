"""Pairs a module's state with a source's by name, and lists the names that do not match."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _overlap
from ._adapters import loading, memory, wrappers
from ._graph import Holes, join
from ._select import Selector, select, selected_objects
from ._states import ModuleState, Role, SavedState, State

# A name, and what is wrong with it.
Problem = tuple[str, str]


class Pair(NamedTuple):
    name: str
    target: Any
    source: Any
    is_parameter: bool


@dataclasses.dataclass
class Pairing:
    pairs: list[Pair] = dataclasses.field(default_factory=list)
    loads: list[loading.Load] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # What `skip` selects on either side, with its name. No write may reach it.
    spared: list[tuple[Any, str]] = dataclasses.field(default_factory=list)
    # The target's, which must let go of gathered parameters after the write.
    fsdp_modules: list[Any] = dataclasses.field(default_factory=list)


def pair(
    target: nn.Module,
    source: nn.Module | Mapping[str, Any],
    *,
    skip: Selector | None,
    buffers: bool,
    holes: Holes,
) -> Pairing:
    """What the source has `holes` for is left alone in the target."""
    ours = ModuleState(target, holes={})
    theirs: State
    if isinstance(source, nn.Module):
        theirs = ModuleState(source, holes)
    else:
        theirs = SavedState(source, ours, holes)
    sides: list[State] = [ours, theirs]
    skipped = _skipped(ours, theirs, skip)
    ignored = set(skipped)
    if theirs.dropped:
        ignored.update(_under(theirs.dropped, {**ours.values, **theirs.values}))
    if not buffers:
        roles = {**theirs.roles, **ours.roles}
        ignored.update(name for name, role in roles.items() if role is not Role.PARAMETER)
    result = _Matcher(ours, theirs).match(ignored)
    result.spared = [(v, n) for side in sides for n, v in side.values.items() if n in skipped]
    return result


def shape_complaint(ours: list[Any], theirs: list[Any]) -> str:
    target, source = (", ".join(str(tuple(s)) for s in side) or "none" for side in (ours, theirs))
    return f"shape {target} in the target, but {source} in the source"


def _skipped(ours: ModuleState, theirs: State, skip: Selector | None) -> set[str]:
    """Paths and objects may belong to either side. Types and functions are asked of the target."""
    if skip is None:
        return set()
    names = {**ours.values, **theirs.values}
    # Outside state, the modules behind a state dict's keys and wrapped parts have paths too.
    paths = dict.fromkeys(path for name in names for path in _lineage(name) if path)
    also = [theirs.root, theirs.values, paths, wrappers.unwrap(ours.root)]
    matches = select(ours.root, skip, "skip", also)
    chosen = {wrappers.without_wrappers(match.path) for match in matches}
    # Where the path says what is meant, a tie that only the source has must not add to it.
    objects = selected_objects(m for m in matches if m.path not in paths)
    for side in (ours, theirs):
        parts = (*side.modules.items(), *side.values.items())
        chosen.update(name for name, part in parts if id(part) in objects)
    skipped = set(_under(chosen, names))
    ties = {_identity(ours, name) for name in skipped & ours.values.keys()}
    return skipped | {name for name in ours.values if _identity(ours, name) in ties}


def _identity(state: ModuleState, name: str) -> object:
    """Equal for the names of a tie, be it of objects or of memory."""
    if state.roles[name] is Role.OUTSIDE:
        return id(state.modules[state.owners[name]]), name.rpartition(".")[2]
    value = state.values[name]
    is_solid = _overlap.has_memory(value) and memory.is_dense(value)
    return _overlap.extent(value) if is_solid else id(value)


def _lineage(name: str) -> Iterator[str]:
    """The name, then each path above it up to the root's."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def _under(paths: set[str], names: Iterable[str]) -> Iterator[str]:
    return (name for name in names if not paths.isdisjoint(_lineage(name)))


class _Matcher:
    """Sorts each name into a pair of tensors, an entry for its module's loader, or a problem."""

    def __init__(self, ours: ModuleState, theirs: State) -> None:
        self._ours, self._theirs = ours, theirs
        self._result = Pairing(fsdp_modules=ours.fsdp_modules)
        # By module: the names for its loader, each with the problem that it is if not taken.
        self._delegated: dict[str, dict[str, str | None]] = {}

    def match(self, ignored: set[str]) -> Pairing:
        ours, theirs = self._ours.values, self._theirs.values
        for name in ours:
            if name in theirs and name not in ignored:
                self._add_common(name)
        self._add_absent([name for name in ours if name not in theirs and name not in ignored])
        for name in theirs:
            if name not in ours and name not in ignored:
                self._add_extra(name)
        for owner, names in self._delegated.items():
            self._add_load(owner, names)
        return self._result

    def _add_common(self, name: str) -> None:
        old, new = self._ours.values[name], self._theirs.values[name]
        role, owner = self._ours.roles[name], self._ours.owners[name]
        module = self._ours.modules[owner]
        if role is Role.OUTSIDE:
            shapes = [loading.packed_shapes(module, state) for state in (old, new)]
            if shapes[0] != shapes[1]:
                self._result.problems.append((name, shape_complaint(*shapes)))
            elif module is self._theirs.modules.get(owner):
                return
            elif loading.can_load(module):
                self._delegate(owner, name)
            else:
                self._result.problems.append((name, "its module cannot load this state"))
        elif role is Role.BUFFER and _may_be_resized(module, old, new):
            self._delegate(owner, name, shape_complaint([old.shape], [new.shape]))
        else:
            self._result.pairs.append(Pair(name, old, new, role is Role.PARAMETER))

    def _add_absent(self, names: list[str]) -> None:
        """A state dict needs no transient buffer, and only one name of a tie."""
        if isinstance(self._theirs, SavedState):
            names = [name for name in names if self._ours.roles[name] is not Role.TRANSIENT]
            written = [pair.target for pair in self._result.pairs]
            names = _overlap.uncovered({name: self._ours.values[name] for name in names}, written)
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
    if any(nn.parameter.is_lazy(t) or memory.is_freed(t) for t in (buffer, new)):
        return False
    return bool(buffer.shape != new.shape)
