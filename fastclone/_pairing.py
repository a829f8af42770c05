"""Pairs a module's state with a source's by name, and lists the names that do not match."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from . import _overlap
from ._adapters import loading, memory, sharding, wrappers
from ._errors import CloneError, where
from ._graph import join
from ._select import Selector, select, selected_objects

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
    # The target's, which must let go of gathered parameters after the write.
    fsdp_modules: list[Any] = dataclasses.field(default_factory=list)


class _Entry(NamedTuple):
    value: Any
    role: str  # "parameter", "buffer", "transient" (a buffer that is not saved) or "outside"
    owner: str


class _Table:
    """A module's state by name, with wrappers looked through and every name of a tie listed."""

    def __init__(self, root: nn.Module) -> None:
        self.entries: dict[str, _Entry] = {}
        self.modules: dict[str, Any] = {}
        # Names that are registered as None.
        self.holes: set[str] = set()
        self.fsdp_modules: list[Any] = []
        self._shards: dict[int, Any] = {}
        plain: dict[type, bool] = {}
        stack: list[tuple[str, Any, tuple[int, ...]]] = [("", root, ())]
        while stack:
            path, module, ancestors = stack.pop()
            cls = type(module)
            if not (plain.get(cls) or plain.setdefault(cls, loading.is_plain(cls))):
                module = wrappers.unwrap(module)
                for name, value in loading.outside_state(module).items():
                    self.entries[join(path, name)] = _Entry(value, "outside", path)
            self.modules[path] = module
            _refuse_hidden_shards(path, module)
            if sharding.is_fsdp2(type(module)):
                self.fsdp_modules.append(module)
                self._shards.update(sharding.shards_of_gathered([module]))
            parameters, buffers, children = loading.registries(module)
            for name, value in parameters.items():
                self._add(path, name, value, "parameter")
            for name, value in buffers.items():
                self._add(
                    path,
                    name,
                    value,
                    "buffer" if loading.is_persistent(module, name) else "transient",
                )
            ancestors = (*ancestors, id(module))
            for name, child in reversed(list(children.items())):
                if child is None:
                    self.holes.add(join(path, name))
                elif id(child) not in ancestors:
                    stack.append((join(path, name), child, ancestors))

    def _add(self, path: str, name: str, value: Any, role: str) -> None:
        if value is None:
            self.holes.add(join(path, name))
        else:
            _refuse_hidden_shards(join(path, name), value)
            self.entries[join(path, name)] = _Entry(self._shards.get(id(value), value), role, path)


def _refuse_hidden_shards(path: str, obj: object) -> None:
    if advice := sharding.refusal(obj):
        raise CloneError(f"cannot update {where(path, obj)}: {advice[0]}. {advice[1]}", path)


def pair(
    target: nn.Module,
    source: nn.Module | Mapping[str, Any],
    *,
    skip: Selector | None,
    buffers: bool,
    skips_holes: bool,
) -> Pairing:
    """With `skips_holes`, what is None in the source is left alone in the target."""
    table = _Table(target)
    if isinstance(source, nn.Module):
        theirs = _Table(source)
        values = {name: entry.value for name, entry in theirs.entries.items()}
        unwanted = {n for n, e in theirs.entries.items() if not buffers and e.role != "parameter"}
        holes = theirs.holes if skips_holes else set()
    else:
        theirs, values, unwanted = None, _renamed(source, target, table), set()
        holes = {name for name, value in values.items() if value is None and skips_holes}
    is_skipped = _skipper(target, source if theirs else values, skip, holes)

    result = Pairing(fsdp_modules=table.fsdp_modules)
    absent: list[str] = []
    # What each module's loader is to be given, and which of that it may refuse.
    given: dict[str, dict[str, Any]] = {}
    doubtful: dict[str, dict[str, str]] = {}

    def delegate(owner: str, name: str, complaint: str = "") -> None:
        local = name.removeprefix(f"{owner}." if owner else "")
        given.setdefault(owner, {})[local] = values[name]
        if complaint:
            doubtful.setdefault(owner, {})[local] = complaint

    for name, (value, role, owner) in table.entries.items():
        new: Any = values.get(name)
        if (not buffers and role != "parameter") or is_skipped(name, owner, table, value, new):
            continue
        if name not in values:
            if theirs is not None or role != "transient":
                absent.append(name)
        elif role == "outside":
            if (ours := loading.packed_shapes(value)) != (others := loading.packed_shapes(new)):
                result.problems.append((name, shape_complaint(ours, others)))
            elif theirs is None or theirs.modules.get(owner) is not table.modules[owner]:
                delegate(owner, name)
        elif role == "buffer" and _may_be_resized(value, new, table.modules[owner]):
            delegate(owner, name, shape_complaint([value.shape], [new.shape]))
        else:
            result.pairs.append(Pair(name, value, new, role == "parameter"))

    absent = absent if theirs is not None else list(_not_tied(absent, table, result.pairs))
    result.problems += ((name, "missing from the source") for name in absent)
    for name in values.keys() - table.entries.keys() - unwanted:
        owner = name.rpartition(".")[0]
        if is_skipped(name, owner, table, None, values[name]):
            continue
        if (
            theirs is None
            and owner in table.modules
            and loading.has_own_loader(type(table.modules[owner]))
        ):
            delegate(owner, name, "not in the target")
        else:
            result.problems.append((name, "not in the target"))

    for owner, entries in given.items():
        module = table.modules[owner]
        if theirs is None:
            version = loading.saved_version(source, owner) or loading.version_of(module)
        else:
            version = loading.version_of(theirs.modules.get(owner, module))
        if owner in doubtful:
            trial = loading.Load(module, {name: entries[name] for name in doubtful[owner]}, version)
            result.problems += ((join(owner, n), doubtful[owner][n]) for n in trial.rejected())
        result.loads.append(loading.Load(module, entries, version))
    return result


def shape_complaint(ours: list[Any], theirs: list[Any]) -> str:
    target, source = (", ".join(str(tuple(s)) for s in side) or "none" for side in (ours, theirs))
    return f"shape {target} in the target, but {source} in the source"


def _may_be_resized(buffer: Any, new: Any, module: nn.Module) -> bool:
    if not (isinstance(new, Tensor) and loading.has_own_loader(type(module))):
        return False
    if any(nn.parameter.is_lazy(t) or memory.is_freed(t) for t in (buffer, new)):
        return False
    return bool(buffer.shape != new.shape)


def _renamed(state: Mapping[str, Any], target: nn.Module, table: _Table) -> dict[str, Any]:
    """A state dict's entries under the table's names."""
    for key in state:
        if not isinstance(key, str):
            raise TypeError(f"source must have names for keys, not {type(key).__qualname__}")
    values = {wrappers.without_wrappers(key): value for key, value in state.items()}
    if values.keys() <= table.entries.keys():
        return values
    prefix = wrappers.PARALLEL_PREFIX
    if all(key.startswith(prefix) for key in values):
        bare = {key.removeprefix(prefix): value for key, value in values.items()}
        if len(bare.keys() & table.entries.keys()) > len(values.keys() & table.entries.keys()):
            return bare
    # The target's own state dict shows what its hooks and inner wrappers call each tensor.
    names = {id(entry.value): name for name, entry in table.entries.items()}
    aliases = {
        wrappers.without_wrappers(key): names[id(value)]
        for key, value in target.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and id(value) in names
    }
    return {k if k in table.entries else aliases.get(k, k): v for k, v in values.items()}


def _not_tied(absent: list[str], table: _Table, pairs: list[Pair]) -> Iterator[str]:
    """A state dict needs only one name of a tie."""
    written = {id(pair.target) for pair in pairs}
    covers = [
        _overlap.extent(pair.target)
        for pair in (pairs if absent else ())
        if memory.is_dense(pair.target)
    ]
    for name in absent:
        value = table.entries[name].value
        start, end = _overlap.extent(value)
        is_covered = start < end and any(c.start <= start and end <= c.end for c in covers)
        if id(value) not in written and not is_covered:
            yield name


def _skipper(
    target: nn.Module, source: Any, skip: Selector | None, holes: set[str]
) -> Callable[[str, str, _Table, Any, Any], bool]:
    """Paths and objects may belong to either side. Types and functions are asked of the target."""
    inner = [wrappers.unwrap(side) for side in (target, source) if wrappers.is_wrapper(type(side))]
    matches = select(target, skip, "skip", also=[source, *inner])
    objects = selected_objects(matches)
    paths = holes | {wrappers.without_wrappers(match.path) for match in matches}

    def is_skipped(name: str, owner: str, table: _Table, ours: Any, theirs: Any) -> bool:
        if not paths:
            return False
        if any(id(obj) in objects for obj in (ours, theirs, table.modules.get(owner))):
            return True
        while name and name not in paths:
            name = name.rpartition(".")[0]
        return name in paths

    return is_skipped
