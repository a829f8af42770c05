"""One side of a write by name: the state of a module, a state dict or a list of tensors."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from .. import _native
from .._errors import CloneError, where
from .._graph import DroppedPlaces, closures, is_a, join, modules, reach, values_of
from .._graph.kind import kind_of
from .._internals import forks, loading, wrappers
from .._pipeline.steps import plain_clone
from . import checks
from .checks import Problem
from .names import joined, lineage, outermost, prefix_of, split_by_owner
from .roles import Role, managers_of, native_rules, role_of_class


class CopyOut(Protocol):
    def __call__(self, part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
        """Copies a part of a source. `stand_ins` replace the objects with their `id`s."""


Saver = Callable[[Any, str], Mapping[str, Any]]


class Source(NamedTuple):
    """The object that a write reads from, with what a snapshot knows about it."""

    value: Any
    # What was dropped from the source, and so is left alone in the target.
    dropped_places: DroppedPlaces = types.MappingProxyType({})
    copy_out: CopyOut = plain_clone
    # Gives a part's state dict, with a prefix. A saver may change its module, so a snapshot has
    # its own way.
    save: Saver = loading.save
    # Keeps a snapshot's memory readable while this is held.
    lease: object = None

    def copy_around(self, part: Any, live: dict[int, Any]) -> Any:
        """A copy of a part, in which `live` objects take the places of those with their `id`s."""

        def held_by(obj: Any) -> list[Any]:
            if id(obj) in live:
                return []
            is_callable = is_a(obj, closures.CAPTURING)
            return [held for _, held in closures.captures(obj)] if is_callable else values_of(obj)

        # Passing them all would cost each small part the time of the whole group.
        reached = filter(live.__contains__, map(id, reach([part], held_by)))
        return self.copy_out(part, stand_ins={key: live[key] for key in reached})


class Listing:
    """State by name, with wrappers looked through and every name of a tie listed."""

    def __init__(self, root: Any) -> None:
        self.root = root
        # A module's parameters and persistent buffers, or the entries of anything else.
        self.values: dict[str, Any] = {}
        # The entries of the state dict. They differ from `values` once the savers have run.
        self.saved: dict[str, Any] = self.values
        self.metadata: loading.Metadata = {}
        # The names of what was dropped from this side.
        self.dropped: set[str] = set()
        self.parameters: dict[str, Any] = {}
        # The remaining attributes are filled only for a module.
        self.modules: dict[str, Any] = {}
        # Each non-persistent buffer that is not None, and the path of its module.
        self.caches: dict[str, tuple[Tensor, str]] = {}
        # (path, module) for each module with its own code for saving or for loading, parents first.
        self.savers: list[tuple[str, Any]] = []
        self.loaders: list[tuple[str, Any]] = []
        # The modules that must be told before a write.
        self.managers: list[Any] = []
        # What cannot be read or written, unless it is skipped.
        self.problems: list[Problem] = []
        self.has_wrappers = False

    def metadata_at(self, path: str) -> dict[str, Any]:
        """What `load_state_dict` would tell the loader at this path about the format."""
        if path in self.metadata or path not in self.modules:
            return dict(self.metadata.get(path, {}))
        return loading.metadata_for(self.modules[path])

    def tensors(self) -> dict[str, Any]:
        """The listing's values and its non-persistent buffers."""
        cached = {name: tensor for name, (tensor, _) in self.caches.items()}
        return self.values | cached if cached else self.values


class ModuleListing(Listing):
    def __init__(
        self,
        root: nn.Module,
        path: str = "",
        roles: int = 0,
        dropped_places: DroppedPlaces = types.MappingProxyType({}),
    ) -> None:
        """Lists `root` under the prefix `path`. `roles` says whether to find savers and loaders."""
        super().__init__(root)
        self.path, self._roles, self._dropped_places = path, roles, dropped_places
        self.managers = managers_of(root)
        core = None if dropped_places else _native.load()
        *outer, inner = wrappers.layers_of(root)
        if listed := core and core.list_by_name(inner, path, native_rules(), roles):
            self._note_roles(path, outer)
            self.modules, self.values, self.parameters, caching, savers, loaders, managers = listed
            self.savers += ((at, self.modules[at]) for at in savers)
            self.loaders += ((at, self.modules[at]) for at in loaders)
            self.managers += managers
            for at in caching:
                self._add_caches(at, self.modules[at])
        else:
            self._add_modules(root)
        self.saved, self.has_wrappers = self.values, self.has_wrappers or bool(outer)
        if roles & Role.LOADS and not path and loading.takes_over_loading(inner):
            self.loaders.insert(0, ("", inner))
        if shards := modules.real_parameters(self.managers):
            for table in (self.values, self.parameters):
                table.update({name: shards.get(id(t), t) for name, t in table.items()})
        if modules.may_refuse_any(self.values.values()):
            for name, value in self.values.items():
                refuse_if_hidden(name, value)

    def _add_modules(self, root: nn.Module) -> None:
        values, parameters = self.values, self.parameters
        role_of: Callable[[Any], int] = functools.cache(role_of_class)
        # By `id`, the ancestors of the current module. A path of None on the stack marks leaving a
        # module.
        above: set[int] = set()
        stack: list[tuple[str | None, Any]] = [(self.path, root)]
        while stack:
            path, module = stack.pop()
            if path is None:
                above.remove(id(module))
                continue
            layers = [module]
            if (role := role_of(type(module))) & Role.UNUSUAL:
                layers = self._look_into(path, module)
                role = role_of(type(module := layers[-1]))
            if id(module) in above:
                continue
            self.modules[path] = module
            self._note_roles(path, layers, role_of)
            if role & Role.MANAGES:
                self.managers.append(module)
            prefix = prefix_of(path)
            if dropped := self._dropped_places.get(id(module)):
                self.dropped.update(prefix + name for name in dropped)
            own_parameters, buffers, children = modules.registries(module)
            for name, tensor in own_parameters.items():
                if tensor is not None:
                    values[prefix + name] = parameters[prefix + name] = tensor
            if buffers:
                unsaved = loading.non_persistent(module)
                saved = ((n, b) for n, b in buffers.items() if b is not None and n not in unsaved)
                values.update((prefix + name, buffer) for name, buffer in saved)
                self._add_caches(path, module)
            if children:
                above.add(id(module))
                stack.append((None, module))
                stack += [(prefix + n, c) for n, c in children.items() if c is not None][::-1]

    def _look_into(self, path: str, module: Any) -> list[Any]:
        layers = wrappers.layers_of(module)
        self.has_wrappers |= len(layers) > 1
        refuse_if_hidden(path, inner := layers[-1])
        what = "its module cannot load this state, which its state dict leaves out"
        self.problems += ((join(path, n), what) for n in kind_of(type(inner)).unsaved_state(inner))
        return layers

    def _note_roles(
        self, path: str, layers: list[Any], role_of: Callable[[Any], int] = role_of_class
    ) -> None:
        if not self._roles:
            return
        for layer in layers:
            role = role_of(type(layer))
            if self._roles & Role.SAVES and (role & Role.SAVES or loading.instance_saves(layer)):
                self.savers.append((path, layer))
            if self._roles & Role.LOADS and (role & Role.LOADS or loading.instance_loads(layer)):
                self.loaders.append((path, layer))

    def _add_caches(self, path: str, module: Any) -> None:
        self.caches.update(
            (join(path, name), (tensor, path)) for name, tensor in caches_of(module).items()
        )

    @forks.cached_property
    def as_saved(self) -> ModuleListing:
        """The listing with its savers run. A target needs that only if its keys are in doubt."""
        return ModuleListing(self.root, self.path, Role.SAVES).run_savers()

    def note_upgraders(self, misfits: Iterable[str]) -> None:
        """Counts as loaders the modules that may accept these keys as an old checkpoint's."""
        above = {path for name in misfits for path in lineage(name)} & self.modules.keys()
        above.difference_update(path for path, _ in self.loaders)
        if found := [(p, m) for p in above if loading.may_upgrade(m := self.modules[p])]:
            order = {path: position for position, path in enumerate(self.modules)}
            self.loaders = sorted(self.loaders + found, key=lambda loader: order[loader[0]])

    def run_savers(self, save: Saver = loading.save) -> ModuleListing:
        """Fills in `saved` as `state_dict` would. Only modules that have savers are asked."""
        if not self.savers or self.saved is not self.values:
            return self
        savers = outermost(self.savers)
        self.saved = dict(self.values)
        for path, tensors in split_by_owner(savers, self.values).items():
            # A saver would crash on a freed tensor.
            if problems := checks.unreadable(tensors, savers[path]):
                self.problems += problems
                continue
            for name in tensors:
                del self.saved[name]
            try:
                self._add_saved(path, savers[path], save)
            except Exception as error:
                if not (lost := sorted(split_by_owner([path], dict.fromkeys(self.dropped))[path])):
                    raise
                raise CloneError(
                    f"cannot read {where(path, savers[path])}: it cannot give its state without "
                    f"{lost[0]!r}, which was dropped. Let drop= select the whole module.",
                    lost[0],
                ) from error
        return self

    def _add_saved(self, path: str, module: Any, save: Saver) -> None:
        prefix = prefix_of(path)
        state = save(module, prefix)
        metadata = loading.metadata_of(state) or {}
        if self.has_wrappers:
            state = {respelled(module, prefix, key, False): value for key, value in state.items()}
            metadata = {respelled(module, prefix, at, False): own for at, own in metadata.items()}
        self.saved.update(state)
        self.metadata.update(metadata)


def caches_of(module: Any) -> dict[str, Tensor]:
    """The module's own non-persistent buffers, by name."""
    if not (unsaved := loading.non_persistent(module)):
        return {}
    buffers = modules.registries(module)[1].items()
    return {name: buffer for name, buffer in buffers if name in unsaved and buffer is not None}


def respelled(module: Any, prefix: str, key: str, with_wrappers: bool) -> str:
    """A key of a module that has this prefix, with or without the steps through wrappers."""
    if not key.startswith(prefix):
        return key
    return joined(prefix[:-1], wrappers.respelled(module, key[len(prefix) :], with_wrappers))


def refuse_if_hidden(path: str, obj: object) -> None:
    if advice := modules.refusal(obj):
        raise CloneError(f"cannot update {where(path, obj)}: {advice[0]}. {advice[1]}", path)


def plain_dict(state: Any) -> dict[Any, Any]:
    """`state` as a dict. An OrderedDict's own iterator is several times as slow as a dict's."""
    return dict(dict.items(state) if type(state) is OrderedDict else state)


class DictListing(Listing):
    """A state dict, under the names that the `other` side has for its entries."""

    def __init__(
        self,
        saved: Mapping[Any, Any],
        other: Listing | None,
        dropped: Collection[str] = (),
        is_source: bool = False,
    ) -> None:
        super().__init__(saved)
        self.values = self.saved = plain_dict(saved)
        self.metadata = loading.metadata_of(saved) or {}
        # The original key of each entry that has been renamed.
        self.keys: dict[str, Any] = {}
        # Whether the keys are already the other side's names, in the same order.
        self.matches = (
            other is not None
            and other.saved is other.values
            and list(self.values) == list(other.values)
        )
        if not self.matches:
            if (
                is_source
                and isinstance(other, ModuleListing)
                and self.values.keys() != other.values.keys()
            ):
                # The target's own savers show which other keys it knows.
                other = other.as_saved
            if other is None or not self.values.keys() <= other.saved.keys():
                self._match_keys(other)
        if dropped:
            self.dropped = {n for n in self.values if str(self.keys.get(n, n)) in dropped}

    def _match_keys(self, other: Listing | None) -> None:
        if odd := [key for key in self.values if type(key) is not str and not isinstance(key, str)]:
            if isinstance(other, ModuleListing):
                kind = type(odd[0]).__qualname__
                raise TypeError(f"a source or target must have names for keys, not {kind}")
            self.rename({key: str(key) for key in odd})
        if other is None:
            return
        known = other.saved.keys()
        if other.has_wrappers:
            unknown = (key for key in self.values if key not in known)
            self.rename({key: respelled(other.root, "", key, False) for key in unknown})
        self.rename({k: wrappers.without_wrappers(k) for k in self.values if k not in known})
        if not self.values.keys() <= known:
            self.rename(wrappers.without_parallel_wrappers(self.values, known))
        if self.keys and self.metadata:
            # A wrapper has an entry too, which that of the module inside it then replaces.
            paths = (wrappers.without_wrappers(prefix_of(path)) for path in self.metadata)
            noted = dict(zip(paths, self.metadata.values(), strict=True))
            self.metadata = {path.rstrip("."): own for path, own in noted.items()}
            for name, key in self.keys.items():
                self._carry_metadata(name, wrappers.without_wrappers(str(key)), noted)

    def _carry_metadata(self, name: str, key: str, noted: loading.Metadata) -> None:
        """Moves the metadata of each module above a renamed entry to that module's new path."""
        while name:
            name, key = name.rpartition(".")[0], key.rpartition(".")[0]
            if prefix_of(key) in noted:
                self.metadata[name] = noted[prefix_of(key)]
            while key and key.rpartition(".")[2] != name.rpartition(".")[2]:
                key = key.rpartition(".")[0]

    def rename(self, names: dict[Any, str]) -> None:
        """Renames entries. One whose new name is taken keeps its old name, to be reported later."""
        renamed: dict[str, Any] = {}
        saved: dict[str, Any] = {}
        for old, value in self.values.items():
            name = names.get(old, old)
            if name in renamed or (name in self.values and names.get(name, name) == name):
                name = old
            renamed[name] = value
            if old in self.saved:
                saved[name] = value
            if name != old:
                self.keys[name] = self.keys.pop(old, old)
        self.values, self.saved = renamed, renamed if self.saved is self.values else saved


class TensorListing(Listing):
    """Tensors that are matched by position, such as a module's `parameters()`."""

    def __init__(self, root: Any, values: dict[str, Any], module: Listing | None) -> None:
        super().__init__(root)
        self.values = self.saved = self.parameters = values
        if module is not None:
            self.managers, self.loaders = module.managers, module.loaders
