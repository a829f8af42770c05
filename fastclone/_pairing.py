"""Pairs a module's state with a source's by name, and lists the names that do not match."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _overlap
from ._adapters import loading, memory, sharding, wrappers
from ._errors import CloneError, where
from ._graph import Place, join
from ._select import Selector, select, selected_objects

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
    holes: Set[Place],
) -> Pairing:
    """What the source has `holes` for is left alone in the target."""
    ours = _ModuleState(target)
    theirs: _State
    if isinstance(source, nn.Module):
        theirs = _ModuleState(source, holes)
    else:
        theirs = _SavedState(source, ours, holes)
    sides: list[_State] = [ours, theirs]
    skipped = _skipped(ours, theirs, skip)
    ignored = set(skipped)
    if theirs.dropped:
        ignored.update(_under(theirs.dropped, {**ours.values, **theirs.values}))
    if not buffers:
        roles = {**theirs.roles, **ours.roles}
        ignored.update(name for name, role in roles.items() if role is not _Role.PARAMETER)
    result = _Matcher(ours, theirs).match(ignored)
    result.spared = [(v, n) for side in sides for n, v in side.values.items() if n in skipped]
    return result


def shape_complaint(ours: list[Any], theirs: list[Any]) -> str:
    target, source = (", ".join(str(tuple(s)) for s in side) or "none" for side in (ours, theirs))
    return f"shape {target} in the target, but {source} in the source"


class _Role(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    # A buffer that state dicts leave out.
    TRANSIENT = enum.auto()
    # State that only its module's saver and loader know.
    OUTSIDE = enum.auto()


class _State:
    """One side's state by name, with wrappers looked through and every name of a tie listed."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.values: dict[str, Any] = {}
        # The names of its holes.
        self.dropped: set[str] = set()
        # A state dict leaves these two empty.
        self.roles: dict[str, _Role] = {}
        self.modules: dict[str, Any] = {}


class _ModuleState(_State):
    def __init__(self, root: nn.Module, holes: Set[Place] = frozenset()) -> None:
        super().__init__(root)
        self._holes = holes
        # The path of the module that each name belongs to.
        self.owners: dict[str, str] = {}
        self.fsdp_modules = sharding.enclosing(root)
        self._shards = sharding.shards_of_gathered(self.fsdp_modules)
        self._plain_classes: set[type] = set()
        stack: list[tuple[str, Any, tuple[int, ...]]] = [("", root, ())]
        while stack:
            path, module, ancestors = stack.pop()
            children = self._add_module(path, module)
            ancestors = (*ancestors, id(module), id(self.modules[path]))
            for name, child in reversed(list(children.items())):
                if child is None:
                    self._add_none(path, name)
                elif id(child) not in ancestors:
                    stack.append((join(path, name), child, ancestors))

    def _add_module(self, path: str, module: Any) -> Any:
        """Returns its children."""
        outside = {}
        if type(module) in self._plain_classes or loading.is_plain(type(module)):
            self._plain_classes.add(type(module))
        else:
            module = wrappers.unwrap(module)
            _refuse_hidden_shards(path, module)
            outside = loading.outside_state(module)
        self.modules[path] = module
        if sharding.is_fsdp2(type(module)):
            self.fsdp_modules.append(module)
            self._shards.update(sharding.shards_of_gathered([module]))
        parameters, buffers, children = loading.registries(module)
        for name, value in parameters.items():
            self._add(path, name, value, _Role.PARAMETER)
        for name, value in buffers.items():
            is_saved = loading.is_persistent(module, name)
            self._add(path, name, value, _Role.BUFFER if is_saved else _Role.TRANSIENT)
        for name, value in outside.items():
            self._add(path, name, value, _Role.OUTSIDE)
        return children

    def _add(self, owner: str, local_name: str, value: Any, role: _Role) -> None:
        name = join(owner, local_name)
        if value is None and role is not _Role.OUTSIDE:
            self._add_none(owner, local_name)
        else:
            _refuse_hidden_shards(name, value)
            self.values[name] = self._shards.get(id(value), value)
            self.roles[name], self.owners[name] = role, owner

    def _add_none(self, owner: str, local_name: str) -> None:
        if (id(self.modules[owner]), local_name) in self._holes:
            self.dropped.add(join(owner, local_name))


def _refuse_hidden_shards(path: str, obj: object) -> None:
    if advice := sharding.obstacle(obj):
        raise CloneError(f"cannot update {where(path, obj)}: {advice[0]}. {advice[1]}", path)


class _SavedState(_State):
    """A state dict, under the names that the target has for its entries."""

    def __init__(self, saved: Mapping[str, Any], target: _ModuleState, holes: Set[Place]) -> None:
        super().__init__(saved)
        for key in saved:
            if not isinstance(key, str):
                raise TypeError(f"source must have names for keys, not {type(key).__qualname__}")
        # Marks each hole through the renaming.
        hole = object()
        self.values = dict(saved)
        self.values.update((key, hole) for holder, key in holes if holder == id(saved))
        self._rename({key: wrappers.without_wrappers(key) for key in saved})
        known = target.values.keys()
        if not self.values.keys() <= known:
            self._rename(wrappers.without_parallel_wrappers(self.values, known))
        if not self.values.keys() <= known:
            self._rename(_names_by_saved_key(target))
        self.dropped = {name for name, value in self.values.items() if value is hole}

    def _rename(self, names: dict[str, str]) -> None:
        """No entry displaces another: the one that would is left to be reported."""
        renamed: dict[str, Any] = {}
        for key, value in self.values.items():
            name = names.get(key, key)
            is_taken = name in renamed or (name in self.values and names.get(name, name) == name)
            renamed[key if is_taken else name] = value
        self.values = renamed


def _names_by_saved_key(target: _ModuleState) -> dict[str, str]:
    """The target's own state dict shows what its hooks call each tensor."""
    names = {id(value): name for name, value in target.values.items()}
    keys = {
        wrappers.without_wrappers(key): names[id(value)]
        for key, value in target.root.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and id(value) in names
    }
    return {key: name for key, name in keys.items() if key not in target.values}


def _skipped(ours: _ModuleState, theirs: _State, skip: Selector | None) -> set[str]:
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


def _identity(state: _ModuleState, name: str) -> object:
    """Equal for the names of a tie, be it of objects or of memory."""
    if state.roles[name] is _Role.OUTSIDE:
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

    def __init__(self, ours: _ModuleState, theirs: _State) -> None:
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
        if role is _Role.OUTSIDE:
            shapes = [loading.packed_shapes(module, state) for state in (old, new)]
            if shapes[0] != shapes[1]:
                self._result.problems.append((name, shape_complaint(*shapes)))
            elif module is self._theirs.modules.get(owner):
                return
            elif loading.can_load(module):
                self._delegate(owner, name)
            else:
                self._result.problems.append((name, "its module cannot load this state"))
        elif role is _Role.BUFFER and _may_be_resized(module, old, new):
            self._delegate(owner, name, shape_complaint([old.shape], [new.shape]))
        else:
            self._result.pairs.append(Pair(name, old, new, role is _Role.PARAMETER))

    def _add_absent(self, names: list[str]) -> None:
        """A state dict needs no transient buffer, and only one name of a tie."""
        if isinstance(self._theirs, _SavedState):
            names = [name for name in names if self._ours.roles[name] is not _Role.TRANSIENT]
            written = [pair.target for pair in self._result.pairs]
            names = _overlap.uncovered({name: self._ours.values[name] for name in names}, written)
        self._result.problems += ((name, "missing from the source") for name in names)

    def _add_extra(self, name: str) -> None:
        """A loader may know a key from an older version of its module."""
        owner = name.rpartition(".")[0]
        module = self._ours.modules.get(owner) if isinstance(self._theirs, _SavedState) else None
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
        is_recorded = isinstance(self._theirs, _SavedState) and name in self._theirs.root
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
