"""What `clone` must know about the whole source beforehand, read past any copy hook."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import _native
from .._adapters import script_parts as script
from .._adapters.fsdp import shards as sharding
from .._adapters.optimizers import state as optimizers
from .._graph import backrefs as _leaks
from .._graph import closures as _callables
from .._graph import interface as registry
from .._graph import objects as _graph
from .._graph import overlap as _overlap
from .._graph.objects import is_a
from .._internals import autograd, handles, memory
from .._internals import classes as stock
from .._internals import forks as _forks
from .._protocol import kinds as _kinds

if TYPE_CHECKING:
    from .. import _C

# `copy.deepcopy` returns these as they are, though they may hold part of the source.
CAPTURING_ATOMS = frozenset({types.FunctionType, types.BuiltinFunctionType, weakref.ref})


def classify(cls: type) -> _kinds.Kind:
    """`clone`'s amendments to how the copy protocol treats a class."""
    if cls in CAPTURING_ATOMS:
        return "opaque"
    if handles.is_handle(cls):
        return "constant"
    kind = _kinds.classify(cls)
    if kind == "object" and _leaks.call_of(cls):
        # The policy must see it, for the globals that it names.
        kind = "transparent"
    if kind == "module" and stock.has_users_hook(cls):
        # Likewise, to learn that its `__setstate__` has run.
        kind = "transparent"
    if kind not in ("opaque", "hooked") and registry.find(cls) is None:
        return kind
    copies_every_attribute = (
        issubclass(cls, (nn.Module, torch.optim.Optimizer))
        and not script.is_script_class(cls)
        and not stock.has_foreign_hook(cls, *stock.STATE_HOOKS)
    )
    return "transparent" if copies_every_attribute else "opaque"


@functools.cache
def native_rules(core: Any) -> _C.Rules:
    return _kinds.native_rules(core, classify)


class Index:
    """Everything that `root` holds, short of what `seeds` has by `id`."""

    def __init__(self, root: object, seeds: dict[Any, Any]) -> None:
        self._root, self._seeds = root, seeds
        # The others are what is not plain data: the hooked, the callable and the unknown.
        self.tensors, self.others, adorned, _ = _explore(root, seeds, _graph.parts, False)
        # Tensors with more to them than data, by `id`.
        self.adorned = adorned
        self.storage_views = {
            id(obj): memory.bytes_of(obj)
            for obj in self.others
            if type(obj) is torch.UntypedStorage
        }
        # By `id`: the shard that each of FSDP2's gathered parameters stands in for.
        self.shards = sharding.shards_of_gathered(
            obj for obj in self.of_type(nn.Module) if sharding.is_fsdp2(type(obj))
        )
        self.arrays = list(filter(_overlap.is_plain_array, self.others))
        self._captured_tensors = self._find_captured_tensors()
        self.arrays += (obj for obj in self._captured_tensors if not is_a(obj, Tensor))
        captured = (obj for obj in self._captured_tensors if is_a(obj, Tensor))
        self.tensors += [*self.storage_views.values(), *captured]

    @_forks.cached_property
    def private_cells(self) -> set[int]:
        return _callables.private_cells(self.others)

    def _find_captured_tensors(self) -> list[Any]:
        """Tensors and arrays that only callables hold, but that come from the source's tensors."""
        captured = {
            id(obj): obj
            for obj in _callables.reachable(self.others)
            if id(obj) not in self._seeds
            if _overlap.is_plain_array(obj) or (is_a(obj, Tensor) and not memory.is_wrapper(obj))
        }
        if not captured:
            return []
        own = {*map(id, self.tensors), *map(id, self.arrays)}
        captured = {key: obj for key, obj in captured.items() if key not in own}
        strided = list(filter(memory.is_strided, self.tensors)) if captured else []
        storages = set(map(memory.storage_id, strided))
        atlas = _overlap.Atlas((tensor, True) for tensor in (self.tensors if captured else ()))

        def is_derived(tensor: Tensor) -> bool:
            is_beside = memory.is_strided(tensor) and memory.storage_id(tensor) in storages
            return is_beside or not own.isdisjoint(map(id, autograd.leaves_behind(tensor)))

        found = [
            o for o in captured.values() if atlas.find(o) or (is_a(o, Tensor) and is_derived(o))
        ]
        self.adorned.update(map(id, found))
        return found

    @_forks.cached_property
    def members(self) -> dict[int, Any]:
        """The mutable objects that the copy will have its own of, by `id`."""
        *_, objects = _explore(self._root, self._seeds, _kept_parts, True)
        objects += self._captured_tensors
        shared = set(filter(handles.is_handle, set(map(type, objects))))
        return {id(obj): obj for obj in objects if type(obj) not in shared}

    @_forks.cached_property
    def inert_functions(self) -> list[Any]:
        """The functions that lead nowhere, such as `F.relu`, and so need no look in a replica."""
        return [
            obj
            for obj in self.others
            if type(obj) in CAPTURING_ATOMS and not any(_leaks.routes(obj, lambda _: True))
        ]

    @_forks.cached_property
    def _is_parameter(self) -> Callable[[Any], bool]:
        return script.parameter_test(self.others)

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or self._is_parameter(tensor)

    def is_only_captured(self, obj: Any) -> bool:
        return any(obj is tensor for tensor in self._captured_tensors)

    def of_type(self, cls: type) -> Iterable[Any]:
        return (obj for obj in self.others if is_a(obj, cls))


def everything_in(root: object) -> dict[int, Any]:
    """All that `root` holds now, by `id`."""
    *_, objects = _explore(root, {}, _graph.parts, True)
    return dict(zip(map(id, objects), objects, strict=True))


def _explore(
    root: object,
    seeds: dict[Any, Any],
    parts_of: Callable[[Any], list[_graph.Part]],
    list_members: bool,
) -> tuple[list[Tensor], list[Any], set[int], list[Any]]:
    """The tensors, the others, each adorned tensor's `id` and, if asked for, every object."""
    core = _native.load()
    survey = core and core.Survey(native_rules(core), True)
    tensors: list[Tensor] = []
    others: dict[int, Any] = {}
    objects: list[Any] = []
    pending = [root]
    while pending:
        if survey:
            exact, stops, listed = survey.scan(pending, seeds or None, list_members)
        else:
            exact, listed = [], [obj for obj in pending if type(obj) not in _graph.SCALARS]
            stops = [obj for obj in listed if id(obj) not in seeds]
        stops += [tensor for tensor in exact if not autograd.is_bare(tensor)]
        new = {id(obj): obj for obj in stops if id(obj) not in others}
        others.update(new)
        tensors += exact
        objects += listed
        pending = [part.value for obj in new.values() for part in parts_of(obj)]
        if list_members:
            objects += map(_graph.attributes, new.values())
    adorned = {key: obj for key, obj in others.items() if is_a(obj, Tensor)}
    if adorned:
        tensors = list({**{id(tensor): tensor for tensor in tensors}, **adorned}.values())
    rest = [obj for key, obj in others.items() if key not in adorned]
    return tensors, rest, set(adorned), objects


def _kept_parts(obj: Any) -> list[_graph.Part]:
    """Its parts, less what a `__getstate__` drops, such as a Lightning module's trainer.

    That takes a second call of the hook, which only a copy that needs `members` makes.
    """
    parts, cls = _graph.parts(obj), type(obj)
    chooses_state = stock.has_foreign_hook(cls, "__getstate__") and not optimizers.is_wrapper(obj)
    if chooses_state and not hasattr(cls, "__deepcopy__"):
        with contextlib.suppress(Exception):
            state, own = obj.__getstate__(), _graph.attributes(obj)
            if type(state) is dict and state.keys() <= own.keys():
                return [p for p in parts if p.name not in own or state.get(p.name) is not None]
    return parts
