"""What `clone` must know about the whole source beforehand, read past any copy hook."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import _graph, _native
from .._graph import backrefs, closures, is_a, modules, overlap
from .._graph.kind import copier_of, kind_of
from .._graph.routes import routes
from .._internals import autograd, classes, forks, handles, memory
from .._protocol import categories

if TYPE_CHECKING:
    from .. import _C

# `copy.deepcopy` returns these as they are, though they may hold part of the source.
CAPTURING_ATOMS = frozenset({types.FunctionType, types.BuiltinFunctionType, weakref.ref})


def classify(cls: type) -> categories.Category:
    """`clone`'s amendments to how the copy protocol treats a class."""
    if cls in CAPTURING_ATOMS:
        return "opaque"
    if handles.is_handle(cls):
        return "constant"
    category = categories.classify(cls)
    if category == "object" and backrefs.call_of(cls):
        # The Cloner must see it, for the globals that it names.
        category = "transparent"
    if category == "module" and classes.has_users_hook(cls):
        # Likewise, to learn that its `__setstate__` has run.
        category = "transparent"
    if category not in ("opaque", "hooked") and copier_of(cls) is None:
        return category
    kind = kind_of(cls)
    chooses = kind.hidden_parts or classes.has_foreign_hook(cls, *classes.STATE_HOOKS)
    return "transparent" if kind.copies_every_attribute and not chooses else "opaque"


@functools.cache
def native_rules(core: Any) -> _C.Rules:
    return categories.native_rules(core, classify)


class Inventory:
    """Everything that `root` holds, short of the objects whose `id` is among the `ends`.

    It is `_graph.reach`, with the native survey racing through the plain data in between.
    """

    def __init__(
        self,
        root: object,
        ends: dict[Any, Any],
        values_of: Callable[[Any], list[Any]] = _graph.values_of,
        list_all: bool = True,
        notes_holders: bool = False,
    ) -> None:
        core = _native.load()
        survey = core.Survey(native_rules(core), True) if core else None
        self._survey = survey if notes_holders else None
        # Without the native survey: by a part's `id`, those of its holders.
        self._holders: dict[int, list[int]] = defaultdict(list)
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []
        # If it is to `list_all`: the ends too, and some objects twice.
        self.everything: list[Any] = []

        def following(obj: Any) -> list[Any]:
            if list_all and type(obj) is not weakref.ref:
                self.everything.append(_graph.attributes(obj))
            if type(obj) in CAPTURING_ATOMS:
                return []
            values = [root] if obj is start else values_of(obj)
            if not values:
                return []
            if survey:
                if notes_holders:
                    survey.note_holder(obj)
                tensors, stops, listed = survey.scan(values, ends or None, list_all)
            else:
                tensors, listed = [], [v for v in values if type(v) not in _graph.SCALARS]
                stops = [v for v in listed if id(v) not in ends]
                for value in listed if notes_holders else ():
                    self._holders[id(value)].append(id(obj))
            self.tensors += tensors
            self.everything += listed if list_all else ()
            arrays, stops = overlap.plain_arrays_apart(stops)
            self.arrays += arrays
            return stops + list(itertools.filterfalse(autograd.is_bare, tensors))

        _, *reached = _graph.reach([start := object()], following)
        # By `id`, the tensors with more to them than data: attributes, hooks, a gradient, a class.
        self.annotated = {id(obj): obj for obj in reached if is_a(obj, Tensor)}
        # What is not plain data: the hooked, the callable and the unknown.
        self.others = [obj for obj in reached if id(obj) not in self.annotated]
        self.tensors = list((_graph.by_id(self.tensors) | self.annotated).values())
        # One survey meets no array twice.
        self.arrays = self.arrays if survey else list(_graph.by_id(self.arrays).values())

    def others_leading_out(self, ends: dict[Any, Any]) -> list[Any]:
        """`others`, less the weak references to its tensors and those among `ends`, as an RNN's."""
        if weakref.ref not in map(type, self.others):
            return self.others
        own = {*map(id, self.tensors), *(k for k, end in ends.items() if is_a(end, Tensor))}
        return [obj for obj in self.others if type(obj) is not weakref.ref or id(obj()) not in own]

    def leads_to(self, keys: Iterable[int]) -> Callable[[Any], bool]:
        """Tells whether a part may hold one with these `id`s, or anything but plain data."""
        if self._survey is None:
            return lambda _: True
        holders = self.holders_of([*keys, *map(id, self.others)])
        return lambda obj: id(obj) in holders

    def holders_of(self, keys: Iterable[int]) -> set[int]:
        """These `id`s, and those of all that holds one at any depth. It needs `notes_holders`."""
        found = set(keys)
        if self._survey is not None:
            return set(self._survey.leading_to(list(found)))
        pending = list(found)
        while pending:
            pending += (latest := set(self._holders[pending.pop()]) - found)
            found |= latest
        return found

    def objects(self) -> dict[int, Any]:
        return dict(zip(map(id, self.everything), self.everything, strict=True))


class Index(Inventory):
    """A source's inventory, with the tensors that storages and callables hold."""

    def __init__(self, root: object, ends: dict[Any, Any]) -> None:
        super().__init__(root, ends, list_all=False)
        self.root, self._ends = root, ends
        self.arrays += (o for o in self.others if overlap.is_array(o) and not o.dtype.hasobject)
        storages = (obj for obj in self.others if type(obj) is torch.UntypedStorage)
        self.storage_views = {id(storage): memory.bytes_of(storage) for storage in storages}
        self.real_parameters = modules.real_parameters(self.others)
        self._leading_out = outward = self.others_leading_out(ends)
        held = closures.reachable(outward) if outward else []
        self._functions = {id(f): f for f in outward + held if type(f) is types.FunctionType}
        self.captured = _graph.by_id(self._find_captured(held))
        tensors = {key: obj for key, obj in self.captured.items() if is_a(obj, Tensor)}
        self.annotated.update(tensors)
        self.arrays += (obj for key, obj in self.captured.items() if key not in tensors)
        self.is_plain = not (self.annotated or self.captured) and CAPTURING_ATOMS.issuperset(
            map(type, self.others)
        )
        self.tensors += [*self.storage_views.values(), *tensors.values()]

    @forks.cached_property
    def state_cells(self) -> set[int]:
        return closures.state_cells(self._functions.values())

    def _find_captured(self, held: list[Any]) -> list[Any]:
        """Tensors and arrays that only callables hold, but that come from the source's tensors."""
        captured = [
            obj
            for obj in held
            if id(obj) not in self._ends and not closures.is_holder(obj)
            if overlap.is_plain_array(obj) or (is_a(obj, Tensor) and not memory.is_wrapper(obj))
        ]
        own = {*map(id, self.tensors), *map(id, self.arrays)} if captured else set()
        if not (captured := [obj for obj in captured if id(obj) not in own]):
            return []
        tensors = [t for t in overlap.candidates(self.tensors + captured) if id(t) in own]
        storages = set(map(memory.storage_id, filter(memory.is_strided, tensors)))
        memory_map = overlap.MemoryMap((tensor, True) for tensor in tensors)

        def is_derived(tensor: Tensor) -> bool:
            is_beside = memory.is_strided(tensor) and memory.storage_id(tensor) in storages
            return is_beside or not own.isdisjoint(map(id, backrefs.leaves_behind(tensor)))

        return [
            obj
            for obj in captured
            if memory_map.find(obj) or (is_a(obj, Tensor) and is_derived(obj))
        ]

    @forks.cached_property
    def members(self) -> dict[int, Any]:
        """The mutable objects that the copy will have its own of, by `id`."""
        objects = Inventory(self.root, self._ends, modules.kept_values).everything
        shared = set(filter(handles.is_handle, set(map(type, objects))))
        return _graph.by_id(obj for obj in objects if type(obj) not in shared) | self.captured

    @forks.cached_property
    def inert_functions(self) -> list[Any]:
        """The functions that lead nowhere, such as `F.relu`, and so need no look in a replica."""
        return [
            obj
            for obj in self._leading_out
            if type(obj) in CAPTURING_ATOMS
            and not any(routes([obj], lambda part: not closures.is_holder(part)))
        ]

    @forks.cached_property
    def _is_parameter(self) -> Callable[[Any], bool]:
        return modules.parameter_test(self.others)

    def is_parameter(self, tensor: Tensor) -> bool:
        return type(tensor) is nn.Parameter or self._is_parameter(tensor)


def everything_in(root: object) -> dict[int, Any]:
    """All that `root` holds now, by `id`."""
    return Inventory(root, {}).objects()
