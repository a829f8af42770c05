"""Sets aside what other people's code may change, so that a failed write can be undone."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _graph
from .._graph import closures, is_a, modules
from .._graph.kind import kind_of
from .._internals import autograd, classes, composite, handles, memory, torch_nn
from .._pipeline.batch import Request, copy_batch
from . import tables
from .operation import COPY
from .ties import is_same_view
from .writes import Writes

_FIELDS = (*torch_nn.REGISTRIES, torch_nn.NON_PERSISTENT, *torch_nn.HOOK_TABLES)
_PLAIN = (nn.Parameter, Tensor)


class Structure:
    """Which tensors, children, attributes and hooks some modules have. It copies no data."""

    def __init__(self, parts: Iterable[nn.Module], managers: Iterable[Any] = ()) -> None:
        """Tells the `managers` first, or their temporaries would be recorded as the weights."""
        self._managers = list(managers)
        self._tell_managers()
        self._modules = list(parts)
        self._classes = list(map(type, self._modules))
        self._attributes = list(map(dict.copy, map(vars, self._modules)))
        # By `id`, the contents of the registries and the tables of hooks that have any.
        self._filled: dict[int, Any] = {}
        # By `id`, each tensor with its class and another tensor over its memory.
        self._memory: dict[int, tuple[Tensor, type, Tensor]] = {}
        for field in _FIELDS:
            found = filter(None, map(dict.get, self._attributes, itertools.repeat(field)))
            filled = tables.contents_by_id(list(found))
            self._filled |= filled
            if field in torch_nn.REGISTRIES[:2]:
                self.note_memory([t for t in _values_in(filled.values()) if t is not None])
        recording = {
            cls: names for cls in set(self._classes) if (names := kind_of(cls).weight_records)
        }
        self._records = [
            (own, name, copy.copy(own[name]))
            for own in (vars(m) for m in self._modules if type(m) in recording)
            for name in own.keys() & set().union(*recording.values())
        ]
        self._layout, self._weights = self._weights_now()
        # parametrize keeps each tensor's property on a class that it has made for the module.
        made = filter(torch_nn.is_parametrized, set(self._classes))
        self._class_bodies = {cls: dict(vars(cls)) for cls in made}

    def note_memory(self, tensors: list[Tensor]) -> None:
        with memory.no_torch_function():
            notes = zip(tensors, map(type, tensors), map(Tensor.detach, tensors), strict=True)
            self._memory.update(zip(map(id, tensors), notes, strict=True))

    def _weights_now(self) -> tuple[list[Any], list[Any]]:
        """The sizes and keys of the modules' registries now, and each tensor and child in them."""
        every: list[Any] = []
        for field in torch_nn.REGISTRIES:
            every += map(operator.itemgetter(field), self._attributes)
        filled = list(filter(None, every))
        keys = itertools.chain.from_iterable(map(operator.methodcaller("keys"), filled))
        return [*map(len, every), *keys], list(_values_in(filled))

    def _tell_managers(self) -> None:
        for module in self._managers:
            modules.before_write(module)

    def put_weights_back(self) -> bool:
        """Puts back each tensor and child that was replaced or cast. It leaves other attributes.

        Returns whether the modules still had the very same tensors and children, by the same names.
        """
        self._tell_managers()
        for own, name, record in self._records:
            own[name] = record
        layout, now = self._weights_now()
        are_same = layout == self._layout and all(map(operator.is_, now, self._weights))
        if not are_same:
            for old, field in itertools.product(self._attributes, torch_nn.REGISTRIES):
                table = old[field]
                for name, part in self._filled.get(id(table), {}).items():
                    is_cache = field == torch_nn.BUFFERS and name in old[torch_nn.NON_PERSISTENT]
                    if _goes_back(part, table.get(name), field == torch_nn.BUFFERS, is_cache):
                        table[name] = part
        with memory.no_torch_function():
            for tensor, _, alias in self._memory.values():
                if tensor.dtype != alias.dtype and tensor.shape == alias.shape:
                    _cast_back(tensor, alias)
        return are_same

    def put_memory_back(self) -> None:
        """Undoes each `tensor.data = other`, so that a write to the tensor leaves `other` alone.

        A tensor that has moved to another device stays there.
        """
        with memory.no_torch_function():
            for tensor, cls, alias in self._memory.values():
                is_plain = cls in _PLAIN and tensor.layout is alias.layout is torch.strided
                if (
                    is_plain
                    and tensor.data_ptr() != alias.data_ptr() != 0
                    and (tensor.shape, tensor.device) == (alias.shape, alias.device)
                ):
                    _cast_back(tensor, alias)

    def roll_back(
        self, only_changed: bool = False, keeps: Callable[[Any], Any] = lambda _: ()
    ) -> None:
        """Undoes all changes. `keeps` names a module's attributes that stay, as `training` does."""
        for module, cls, old in zip(self._modules, self._classes, self._attributes, strict=True):
            if only_changed and self._is_intact(module, cls, old):
                continue
            now = vars(module)
            tables.refill(now, old | {n: now[n] for n in ("training", *keeps(module)) if n in now})
            if type(module) is not cls:
                module.__class__ = cls
            for name, member in self._class_bodies.get(cls, {}).items():
                if name not in vars(cls):
                    setattr(cls, name, member)
            for table in (old[field] for field in _FIELDS if is_a(old.get(field), tables.MUTABLE)):
                if table or id(table) in self._filled:
                    tables.refill(table, self._filled.get(id(table), {}))
        for tensor, cls, alias in self._memory.values():
            # The tensor's `.data` may have been assigned, or a lazy tensor may have been
            # initialised.
            if memory.is_strided(alias) and not is_same_view(memory.as_plain(tensor), alias):
                with memory.no_torch_function():
                    memory.replace_data(tensor, alias)
            if type(tensor) is not cls:
                tensor.__class__ = cls

    def _is_intact(self, module: Any, cls: type, old: dict[str, Any]) -> bool:
        """Whether the module has its old class and children, and tensors of the old shapes."""
        if type(module) is not cls or kind_of(cls).registries:
            return type(module) is cls
        before = [self._filled.get(id(old[field]), {}) for field in torch_nn.REGISTRIES]
        unsaved = {*self._filled.get(id(old[torch_nn.NON_PERSISTENT]), ())}
        unsaved.update(vars(module)[torch_nn.NON_PERSISTENT])
        *now, children = modules.registries(module)
        with memory.no_torch_function():
            return tables.holds(children, before[2]) and all(
                {n: self._memory[id(t)][2].shape for n, t in _saved(then, unsaved)}
                == {n: t.shape for n, t in _saved(table, unsaved)}
                for then, table in zip(before, now, strict=False)
            )


def _values_in(registries: Iterable[Any]) -> Iterable[Any]:
    return itertools.chain.from_iterable(map(operator.methodcaller("values"), registries))


def _goes_back(old: Any, new: Any, is_buffer: bool, is_cache: bool) -> bool:
    """Whether to put `old` back in place of `new`.

    A resized buffer or a new cache stays, since attributes may describe it. A moved buffer stays,
    since a move loses nothing.
    """
    if old is new or old is None or not is_buffer:
        return old is not new and old is not None
    is_alike = new is not None and (old.shape, old.device) == (new.shape, new.device)
    return is_alike and (not is_cache or old.dtype != new.dtype)


def _cast_back(tensor: Tensor, alias: Tensor) -> None:
    gradient = autograd.gradient(tensor)
    tensor.grad = None
    memory.replace_data(tensor, alias)
    tensor.grad = None if gradient is None else gradient.to(alias.device, alias.dtype)


def _saved(registry: dict[str, Any], unsaved: Container[str]) -> list[tuple[str, Tensor]]:
    return [(n, t) for n, t in registry.items() if t is not None and n not in unsaved]


class Backup:
    """A record of all that some objects hold, and of the values of some more tensors.

    It passes over callables, and over what a copy hook leaves out, such as a module's trainer.
    """

    def __init__(
        self, roots: Collection[Any], more: Iterable[Tensor] = (), untouched: Container[int] = ()
    ) -> None:
        """The tensors with an `id` among the `untouched` are sure to keep their values."""
        self._undo: list[Callable[[], object]] = []
        found = list(_graph.reach([*roots, *more], self._note_and_follow))
        self._structure = Structure(obj for obj in found if is_a(obj, nn.Module))
        self._tensors = [obj for obj in found if is_a(obj, Tensor)]
        self._structure.note_memory(self._tensors)
        self._versions = list(map(autograd.version_of, self._tensors))
        self._written = [_writable_view(t) for t in self._tensors if id(t) not in untouched]
        self._written = [view for view in self._written if view is not None]
        with memory.ordinary_tensors():
            self._values = _copies_of(self._written)

    def _note_and_follow(self, obj: Any) -> Iterable[Any]:
        cls = type(obj)
        if issubclass(cls, nn.Module):
            return _held_by_module(obj)
        if issubclass(cls, Tensor):
            if memory.is_wrapper(obj):
                return [part for _, part in composite.inner_tensors(obj)]
            own = _graph.attributes(obj)
            return [own] if own else ()
        if access := kind_of(cls).inner_state:
            state, set_state = access(obj)
            self._undo.append(functools.partial(set_state, obj, state))
            return ()
        if issubclass(cls, (tuple, frozenset)):
            return list(obj)
        if closures.is_holder(obj) or handles.is_opaque(cls) or kind_of(cls).stays:
            return ()
        own, slots = _graph.attributes(obj), list(_graph.slots(obj))
        for table in (own, obj) if issubclass(cls, tables.MUTABLE) else (own,):
            self._undo.append(functools.partial(tables.refill, table, tables.contents_of(table)))
        self._undo += (functools.partial(slot.__set__, obj, value) for slot, value in slots)
        if narrow := kind_of(cls).changed_by_loader:
            shallow, parts = narrow(obj)
            self._undo += (functools.partial(tables.refill, t, t.copy()) for t in shallow)
            return parts
        return modules.kept_values(obj)

    def roll_back(self, keeps_left_out: bool = False) -> None:
        """Puts everything back, with the version counters, so that autograd sees no change."""
        self._structure.roll_back(keeps=modules.left_out if keeps_left_out else lambda _: ())
        for undo in self._undo:
            undo()
        with torch.inference_mode():
            Writes(self._written, self._values, 0, COPY).run()
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if version is not None:
                autograd.set_version(tensor, version)


def _held_by_module(module: Any) -> Iterable[Any]:
    own = vars(module)
    if _has_unusual_state(type(module)):
        fields = {id(own.get(name)) for name in torch_nn.MODULE_FIELDS}
        return [value for value in modules.kept_values(module) if id(value) not in fields]
    held = [own[name] for name in own.keys() - torch_nn.MODULE_FIELDS]
    for field in torch_nn.REGISTRIES:
        held += own[field].values()
    return held


@classes.per_class
def _has_unusual_state(cls: type) -> bool:
    """Whether such a module's state may differ from what its attributes and registries show."""
    return not _graph.is_ordinary_module(cls) or classes.has_foreign_hook(cls, "__getstate__")


def _writable_view(tensor: Tensor) -> Any:
    """A view with each of the tensor's elements once. None if it has no values of its own."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    if memory.is_wrapper(tensor) and any(composite.inner_tensors(tensor)):
        return None
    if not memory.is_strided(tensor):
        return tensor
    view = memory.as_plain(tensor)
    if 0 in view.stride():
        sizes = [min(n, 1) if s == 0 else n for n, s in zip(view.shape, view.stride(), strict=True)]
        view = view.as_strided(sizes, view.stride())
    return None if memory.is_freed(view) else view


def _copies_of(tensors: list[Tensor]) -> list[Tensor]:
    is_plain = [type(t) is Tensor and memory.is_strided(t) for t in tensors]
    plain = (t for t, ordinary in zip(tensors, is_plain, strict=True) if ordinary)
    copies = iter(copy_batch([Request(t, None, None, Tensor, False) for t in plain], None))
    return [
        next(copies) if ordinary else tensor.detach().clone()
        for tensor, ordinary in zip(tensors, is_plain, strict=True)
    ]
