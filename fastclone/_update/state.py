"""One side of an in-place update: the state of a module or of a state dict, by name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any

from torch import Tensor, nn

from .. import _native
from .._errors import CloneError, where
from .._graph import DroppedPlaces, interface, join, modules
from .._internals import classes, loading, torch_nn, wrappers


def lineage(name: str) -> Iterator[str]:
    """The name, then each path above it up to the root's."""
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


@classes.per_class
def _has_ordinary_registries(cls: type) -> bool:
    return issubclass(cls, nn.Module) and not (
        interface.registries.find(cls)
        or interface.refusal.find(cls)
        or wrappers.wraps_a_module(cls)
    )


def is_plain(cls: type) -> bool:
    """Whether all of a module's state is in its three ordinary registries."""
    return _has_ordinary_registries(cls) and not loading.has_outside_state(cls)


def _is_manager_if_plain(cls: type) -> bool | None:
    """None for a module that rules the native shortcuts out."""
    return bool(interface.before_write.find(cls)) if is_plain(cls) else None


def shortcut_rules() -> tuple[Any, ...]:
    fields = *torch_nn.REGISTRIES, torch_nn.NON_PERSISTENT
    return _is_manager_if_plain, *fields, *interface.refused_attributes


def managers_of(root: nn.Module) -> list[Any]:
    return [module for find in interface.managers for module in find(root)]


def under(paths: Set[str], names: Mapping[str, Any]) -> set[str]:
    """The names that are one of these paths, or lie under one."""
    named = names.keys() & paths
    if len(above := paths - named) > 8 or "" in above:
        return named | {name for name in names if not above.isdisjoint(lineage(name))}
    stems = tuple(f"{path}." for path in above)
    return named.union([name for name in names if name.startswith(stems)]) if above else named


class State:
    """One side's state by name, with wrappers looked through and every name of a tie listed."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.values: dict[str, Any] = {}
        # The names of what was dropped from it.
        self.dropped: set[str] = set()
        # A state dict leaves the rest empty.
        self.parameters: dict[str, Any] = {}
        self.modules: dict[str, Any] = {}
        # The names of the buffers that state dicts leave out, be they None or not.
        self.non_persistent: set[str] = set()
        # For what only a module's own saver and loader know, the path of that module.
        self.outside: dict[str, str] = {}
        # The modules that must be told before a write.
        self.managers: list[Any] = []

    def owner_of(self, name: str) -> str:
        return self.outside.get(name, name.rpartition(".")[0])


class ModuleState(State):
    def __init__(self, root: nn.Module, dropped_places: DroppedPlaces) -> None:
        super().__init__(root)
        self._dropped_places = dropped_places
        self.managers = managers_of(root)
        core = None if dropped_places else _native.load()
        if listed := core and core.list_by_name(wrappers.unwrap(root), shortcut_rules()):
            self.modules, self.values, self.parameters, self.non_persistent, managers = listed
            self.managers += managers
        else:
            self._add_modules(root)
        if shards := modules.real_parameters(self.managers):
            for table in (self.values, self.parameters):
                table.update({name: shards.get(id(t), t) for name, t in table.items()})
        if modules.may_refuse_any(self.values.values()):
            for name, value in self.values.items():
                _refuse_if_hidden(name, value)

    def _add_modules(self, root: nn.Module) -> None:
        values, parameters = self.values, self.parameters
        verdict_on: Callable[[Any], bool | None] = functools.cache(_is_manager_if_plain)
        of_attributes = operator.itemgetter(*torch_nn.REGISTRIES)
        seen: set[int] = set()
        stack: list[tuple[str, Any]] = [("", root)]
        while stack:
            path, module = stack.pop()
            if id(module) in seen and self._is_above(module, path):
                continue
            seen.add(id(module))
            outside = None
            if verdict_on(type(module)) is False and id(module) not in self._dropped_places:
                own_parameters, buffers, children = of_attributes(module.__dict__)
            else:
                module, outside = self._look_into(path, module)
                own_parameters, buffers, children = modules.registries(module)
                seen.add(id(module))
            self.modules[path] = module
            prefix = path and path + "."
            for name, tensor in own_parameters.items():
                if tensor is not None:
                    name = prefix + name
                    values[name] = parameters[name] = tensor
            if buffers:
                values.update((prefix + n, b) for n, b in buffers.items() if b is not None)
                unsaved = loading.non_persistent(module)
                self.non_persistent.update(prefix + n for n in unsaved if n in buffers)
            if outside:
                values.update((prefix + name, value) for name, value in outside.items())
                self.outside.update((prefix + name, path) for name in outside)
            if children:
                stack += [(prefix + n, c) for n, c in children.items() if c is not None][::-1]

    def saved(self) -> dict[str, Any]:
        """What its state dict has, short of what hooks and overrides do."""
        unsaved = self.non_persistent
        return (
            {n: v for n, v in self.values.items() if n not in unsaved} if unsaved else self.values
        )

    def _is_above(self, module: nn.Module, path: str) -> bool:
        inner = wrappers.unwrap(module)
        return any(self.modules.get(above) is inner for above in lineage(path))

    def _look_into(self, path: str, module: Any) -> tuple[Any, dict[str, Any]]:
        """The module inside any wrappers, and its state beyond parameters and buffers."""
        module = wrappers.unwrap(module)
        _refuse_if_hidden(path, module)
        if interface.before_write.find(type(module)):
            self.managers.append(module)
        lost = sorted(self._dropped_places.get(id(module), ()))
        self.dropped.update(join(path, name) for name in lost)
        try:
            return module, (interface.outside_state.find(type(module)) or loading.outside_state)(
                module
            )
        except Exception as error:
            if not lost:
                raise
            name = join(path, lost[0])
            raise CloneError(
                f"cannot restore {where(path, module)}: it cannot give its state without {name!r}, "
                "which was dropped. Let drop= select the whole module.",
                name,
            ) from error


def _refuse_if_hidden(path: str, obj: object) -> None:
    if advice := modules.refusal(obj):
        raise CloneError(f"cannot update {where(path, obj)}: {advice[0]}. {advice[1]}", path)


class SavedState(State):
    """A state dict, under the names that the `other` side has for its entries."""

    def __init__(
        self, saved: Mapping[Any, Any], other: State | None, dropped: Collection[str] = ()
    ) -> None:
        super().__init__(saved)
        self.values = dict(saved)
        # The key of each entry that has another name now.
        self.keys: dict[str, Any] = {}
        if other is not None and not dropped and self.values.keys() <= other.values.keys():
            return
        if odd := [key for key in saved if type(key) is not str and not isinstance(key, str)]:
            if isinstance(other, ModuleState):
                kind = type(odd[0]).__qualname__
                raise TypeError(f"a source or target must have names for keys, not {kind}")
            self._rename({key: str(key) for key in odd})
        if other is not None:
            known = other.values.keys()
            self._rename(
                {key: wrappers.without_wrappers(key) for key in self.values if key not in known}
            )
            if not self.values.keys() <= known:
                self._rename(wrappers.without_parallel_wrappers(self.values, known))
            if not self.values.keys() <= known and isinstance(other, ModuleState):
                self._rename(_names_by_saved_key(other))
        self.dropped = (
            {name for name in self.values if str(self.keys.get(name, name)) in dropped}
            if dropped
            else set()
        )

    def _rename(self, names: dict[Any, str]) -> None:
        """No entry displaces another: the one that would is left to be reported."""
        renamed: dict[str, Any] = {}
        for old, value in self.values.items():
            name = names.get(old, old)
            if name in renamed or (name in self.values and names.get(name, name) == name):
                name = old
            renamed[name] = value
            if name != old:
                self.keys[name] = self.keys.pop(old, old)
        self.values = renamed


class ListedState(State):
    """Tensors that are matched by position. All count as parameters."""

    def __init__(self, root: Any, values: dict[str, Any], managers: list[Any]) -> None:
        super().__init__(root)
        self.values = self.parameters = values
        self.managers = managers


def _names_by_saved_key(target: ModuleState) -> dict[str, str]:
    """The target's own state dict shows what its hooks call each tensor."""
    names = {id(value): name for name, value in target.values.items()}
    keys = {
        wrappers.without_wrappers(key): names[id(value)]
        for key, value in target.root.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and id(value) in names
    }
    return {key: name for key, name in keys.items() if key not in target.values}
