"""One side of an in-place update: the state of a module or of a state dict, by name."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ._adapters import loading, sharding, wrappers
from ._errors import CloneError, where
from ._graph import Holes, join


class Role(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    # A buffer that state dicts leave out.
    TRANSIENT = enum.auto()
    # State that only its module's saver and loader know.
    OUTSIDE = enum.auto()


class State:
    """One side's state by name, with wrappers looked through and every name of a tie listed."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.values: dict[str, Any] = {}
        # The names of its holes.
        self.dropped: set[str] = set()
        # A state dict leaves these two empty.
        self.roles: dict[str, Role] = {}
        self.modules: dict[str, Any] = {}


class ModuleState(State):
    def __init__(self, root: nn.Module, holes: Holes) -> None:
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

    def _outside_state(self, path: str, module: Any) -> dict[str, Any]:
        lost = sorted(self._holes.get(id(module), ()))
        try:
            saved = loading.outside_state(module)
        except Exception as error:
            if not lost:
                raise
            name = join(path, lost[0])
            raise CloneError(
                f"cannot restore {where(path, module)}: it cannot give its state without {name!r}, "
                "which was dropped. Let drop= select the whole module.",
                name,
            ) from error
        self.dropped.update(join(path, name) for name in lost if name in saved)
        return saved

    def _add_module(self, path: str, module: Any) -> Any:
        """Returns its children."""
        outside = {}
        if type(module) in self._plain_classes or loading.is_plain(type(module)):
            self._plain_classes.add(type(module))
        else:
            module = wrappers.unwrap(module)
            _refuse_hidden_shards(path, module)
            outside = self._outside_state(path, module)
        self.modules[path] = module
        if sharding.is_fsdp2(type(module)):
            self.fsdp_modules.append(module)
            self._shards.update(sharding.shards_of_gathered([module]))
        parameters, buffers, children = loading.registries(module)
        for name, value in parameters.items():
            self._add(path, name, value, Role.PARAMETER)
        for name, value in buffers.items():
            is_saved = loading.is_persistent(module, name)
            self._add(path, name, value, Role.BUFFER if is_saved else Role.TRANSIENT)
        for name, value in outside.items():
            self._add(path, name, value, Role.OUTSIDE)
        return children

    def _add(self, owner: str, local_name: str, value: Any, role: Role) -> None:
        name = join(owner, local_name)
        if value is None and role is not Role.OUTSIDE:
            self._add_none(owner, local_name)
        else:
            _refuse_hidden_shards(name, value)
            self.values[name] = self._shards.get(id(value), value)
            self.roles[name], self.owners[name] = role, owner

    def _add_none(self, owner: str, local_name: str) -> None:
        if local_name in self._holes.get(id(self.modules[owner]), ()):
            self.dropped.add(join(owner, local_name))


def _refuse_hidden_shards(path: str, obj: object) -> None:
    if advice := sharding.obstacle(obj):
        raise CloneError(f"cannot update {where(path, obj)}: {advice[0]}. {advice[1]}", path)


class SavedState(State):
    """A state dict, under the names that the target has for its entries."""

    def __init__(self, saved: Mapping[str, Any], target: ModuleState, holes: Holes) -> None:
        super().__init__(saved)
        for key in saved:
            if not isinstance(key, str):
                raise TypeError(f"source must have names for keys, not {type(key).__qualname__}")
        # Marks each hole through the renaming.
        hole = object()
        self.values = dict(saved)
        self.values.update((key, hole) for key in holes.get(id(saved), ()))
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


def _names_by_saved_key(target: ModuleState) -> dict[str, str]:
    """The target's own state dict shows what its hooks call each tensor."""
    names = {id(value): name for name, value in target.values.items()}
    keys = {
        wrappers.without_wrappers(key): names[id(value)]
        for key, value in target.root.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and id(value) in names
    }
    return {key: name for key, name in keys.items() if key not in target.values}
