"""What `clone` must know about the whole source beforehand, read past any copy hook."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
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
from .._protocol.survey import RawSurvey

if TYPE_CHECKING:
    from .. import _C

# `copy.deepcopy` returns objects of these types as they are, though they may hold part of the
# source.
CAPTURING_ATOMS = frozenset({types.FunctionType, types.BuiltinFunctionType, weakref.ref})


def classify(cls: type) -> categories.Category:
    """`clone`'s amendments to how the copy protocol treats a class."""
    if cls in CAPTURING_ATOMS:
        return "opaque"
    if handles.is_handle(cls):
        return "constant"
    category = categories.classify(cls)
    if category == "special" and issubclass(cls, Tensor):
        # A wrapper's kind knows which of its tensors can be read yet.
        return "opaque"
    if category == "object" and backrefs.call_of(cls):
        # The Cloner must see a callable object, to check the globals that its `__call__` names.
        category = "transparent"
    if category == "module" and classes.has_users_hook(cls):
        # The Cloner must see such a module, to note that its `__setstate__` has run.
        category = "transparent"
    if category not in ("opaque", "hooked") and copier_of(cls) is None:
        return category
    kind = kind_of(cls)
    chooses = kind.hidden_parts or classes.has_foreign_hook(cls, *classes.STATE_HOOKS)
    return "transparent" if kind.copies_every_attribute and not chooses else "opaque"


@functools.cache
def native_rules(core: Any) -> _C.Rules:
    return categories.native_rules(core, classify)


def raw_survey() -> _C.Survey | RawSurvey:
    core = _native.load()
    survey: _C.Survey | RawSurvey = (
        core.Survey(native_rules(core), True) if core else RawSurvey(classify)
    )
    return survey


def not_bare(tensors: list[Tensor], with_gradients: bool = True) -> list[Tensor]:
    """The tensors that have more than data.

    Without `with_gradients`, a parameter's may not count.
    """
    core = _native.load()
    unusual = core.maybe_not_bare(tensors, with_gradients) if core else tensors
    return list(itertools.filterfalse(autograd.is_bare, unusual))


class Inventory:
    """Everything that `root` holds, without entering the objects whose `id` is among the `ends`.

    It finds what `_graph.reach` would, but the survey covers the plain data far more quickly.
    """

    def __init__(
        self,
        root: object,
        ends: dict[Any, Any],
        values_of: Callable[[Any], list[Any]] = _graph.values_of,
        list_all: bool = True,
        notes_holders: bool = False,
        with_gradients: bool = True,
    ) -> None:
        survey = raw_survey()
        self._survey = survey if notes_holders else None
        self.tensors: list[Tensor] = []
        self.arrays: list[Any] = []
        # With `list_all`, every object met. That includes the ends, and some objects twice.
        self.everything: list[Any] = []
        # By `id`, the tensors with more to them than data: attributes, hooks, a gradient, a class.
        self.annotated: dict[int, Any] = {}
        # The objects that are not plain data: those with copy hooks, callables and unknown types.
        self.others: list[Any] = []
        # The parts of `annotated` and `others`, which the survey does not find by itself.
        self._beyond_stops: list[Any] = []
        seen: set[int] = set()
        pending: list[tuple[object, list[Any]]] = [(seen, [root])]
        for holder, values in pending:
            if notes_holders:
                survey.note_holder(holder)
            tensors, stops, listed = survey.scan(values, ends or None, list_all)
            self.tensors += tensors
            self.everything += listed
            arrays, stops = overlap.plain_arrays_apart(stops)
            self.arrays += arrays
            found, first = [], len(self._beyond_stops)
            for obj in stops + not_bare(tensors, with_gradients):
                if id(obj) in seen:
                    continue
                seen.add(id(obj))
                if issubclass(cls := type(obj), Tensor):
                    self.annotated[id(obj)] = obj
                else:
                    self.others.append(obj)
                if list_all and cls is not weakref.ref:
                    self.everything.append(_graph.attributes(obj))
                if cls not in CAPTURING_ATOMS:
                    found.append((obj, parts := values_of(obj)))
                    self._beyond_stops += parts
            # One scan covers a whole level, unless the survey must note each part's holder.
            pending += found if notes_holders or not found else [(None, self._beyond_stops[first:])]
        if self.annotated:
            self.tensors = list((_graph.by_id(self.tensors) | self.annotated).values())

    def others_leading_out(self, ends: dict[Any, Any]) -> list[Any]:
        """`others`, less weak references to the listed tensors or the `ends`, such as an RNN's."""
        if weakref.ref not in map(type, self.others):
            return self.others
        own = {*map(id, self.tensors), *(k for k, end in ends.items() if is_a(end, Tensor))}
        return [obj for obj in self.others if type(obj) is not weakref.ref or id(obj()) not in own]

    def leads_to(self, keys: Iterable[int]) -> Callable[[Any], bool]:
        """A test for whether a part may hold one of these `id`s, or anything but plain data."""
        holders = self.holders_of([*keys, *map(id, self.others)])
        return lambda obj: id(obj) in holders

    def holders_of(self, keys: Iterable[int]) -> set[int]:
        """`keys`, and the `id` of all their holders at any depth. It needs `notes_holders`."""
        assert self._survey is not None
        return set(self._survey.leading_to(list(keys)))

    def objects(self) -> dict[int, Any]:
        return dict(zip(map(id, self.everything), self.everything, strict=True))


class Index(Inventory):
    """A source's inventory, with the tensors that storages and callables hold."""

    def __init__(self, root: object, ends: dict[Any, Any], with_gradients: bool = True) -> None:
        # By a module's `id`, the parts that are not in its `__dict__`. Reading them is slow.
        self.hidden: dict[int, dict[str, Any]] = {}
        super().__init__(root, ends, self._values_of, False, with_gradients=with_gradients)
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

    def _values_of(self, obj: Any) -> list[Any]:
        if (read := kind_of(type(obj)).hidden_parts) is None:
            return _graph.values_of(obj)
        self.hidden[id(obj)], machinery = read(obj)
        own = [value for name, value in vars(obj).items() if name not in machinery]
        return [*self.hidden[id(obj)].values(), *own]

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
        stops = [*self.others, *self.annotated.values()]
        if any(map(modules.may_leave_out, set(map(type, stops)))):
            objects = Inventory(self.root, self._ends, modules.kept_values).everything
        else:
            # All objects that stop the survey are known by now, so one scan is enough.
            objects = raw_survey().scan([self.root, *self._beyond_stops], self._ends or None, True)[
                2
            ]
            objects += (_graph.attributes(obj) for obj in stops if type(obj) is not weakref.ref)
        if shared := set(filter(handles.is_handle, set(map(type, objects)))):
            objects = [obj for obj in objects if type(obj) not in shared]
        return dict(zip(map(id, objects), objects, strict=True)) | self.captured

    @forks.cached_property
    def inert_functions(self) -> list[Any]:
        """The functions that reach no object, such as `F.relu`, and are shared with no check."""
        atoms = (obj for obj in self._leading_out if type(obj) in CAPTURING_ATOMS)
        return [
            obj
            for obj in atoms
            if closures.is_inert(obj) or not any(routes([obj], lambda x: not closures.is_holder(x)))
        ]

    @forks.cached_property
    def _is_parameter(self) -> Callable[[Any], bool]:
        return modules.parameter_test(self.others)

    def is_parameter(self, tensor: Tensor) -> bool:
        return type(tensor) is nn.Parameter or self._is_parameter(tensor)


def everything_in(root: object) -> dict[int, Any]:
    """All that `root` holds now, by `id`."""
    return Inventory(root, {}).objects()
