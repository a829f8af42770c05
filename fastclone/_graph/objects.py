"""What an object holds, read raw: past its copy hooks, and without running any of its code."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import re
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from datetime import datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._internals import autograd, classes, handles, torch_nn
from .kind import kind_of

_T = TypeVar("_T")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype})

_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    defaultdict: ("default_factory",),
}
# Each class of dict view, and the function that makes such a view of a dict.
DICT_VIEWS: dict[type, Callable[[Any], Any]] = {
    type(make(cls())): make
    for cls in (dict, OrderedDict)
    for make in (cls.keys, cls.values, cls.items, types.MappingProxyType)
}
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
CONTAINERS = (dict, *_SEQUENCES)
_BARE_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_VALUES = SCALARS | {torch.device, torch.Size, torch.layout, torch.memory_format, torch.qscheme}
_VALUES |= {type(Path()), type(PurePath()), re.Pattern, datetime, timedelta, Decimal, Fraction}


# By a holder's `id`, the names of its parts that are None because they were dropped.
DroppedPlaces = Mapping[int, Set[str]]


# A name, a value, and whether the part is public. Selectors pass over private parts, such as a
# module's hook tables.
Part = tuple[str, Any, bool]


def by_id(objects: Iterable[_T]) -> dict[int, _T]:
    """A set by identity, which keeps its members alive, so that no `id` is used again."""
    return {id(obj): obj for obj in objects}


def is_value(obj: object) -> bool:
    """Whether the object's identity means nothing: it is immutable and holds nothing mutable."""
    cls = type(obj)
    if cls is tuple or cls is frozenset:
        return all(map(is_value, obj))  # type: ignore[call-overload]
    return cls in _VALUES or obj is ... or issubclass(cls, type)


def is_a(obj: object, cls: type | tuple[type, ...]) -> bool:
    """`isinstance`, without asking the object for its `__class__`."""
    return issubclass(type(obj), cls)


def is_like(old: Any, new: Any) -> bool:
    """Whether `new` could be a copy of `old`."""
    if type(old) is type(new) is types.FunctionType:
        return bool(old.__code__ is new.__code__)
    # Classes are compared by name, since parametrize and FX make a class for each instance.
    old_name, new_name = ((cls.__module__, cls.__qualname__) for cls in (type(old), type(new)))
    return old_name == new_name


def attributes(obj: object) -> dict[str, Any]:
    """The instance's own `__dict__`, or an empty one."""
    if (position := _base_with_dict(type(obj))) is None:
        return {}
    found = classes.namespace_of(classes.bases_of(type(obj))[position])["__dict__"].__get__(obj)
    return found if issubclass(type(found), dict) else {}


@classes.per_class
def _base_with_dict(cls: type) -> int | None:
    getters = (classes.namespace_of(base).get("__dict__") for base in classes.bases_of(cls))
    native = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((at for at, getter in enumerate(getters) if type(getter) in native), None)


def slots(obj: object) -> Iterator[tuple[Any, Any]]:
    """Each filled slot's descriptor and value."""
    if not _has_slots(type(obj)):
        return
    for base in classes.bases_of(type(obj)):
        if "__slots__" not in (namespace := classes.namespace_of(base)):
            continue
        for slot in namespace.values():
            if type(slot) is types.MemberDescriptorType and slot.__objclass__ is base:
                with contextlib.suppress(AttributeError):
                    yield slot, slot.__get__(obj)


@classes.per_class
def _has_slots(cls: type) -> bool:
    return any(classes.namespace_of(base).get("__slots__") for base in classes.bases_of(cls))


def parts(obj: Any, with_private: bool = True) -> list[Part]:
    """The objects that a copy of `obj` would copy too, other than what a callable captures."""
    cls = type(obj)
    if cls is tuple or cls is list or cls is dict:
        return _items(obj, with_private)
    if cls in DICT_VIEWS:
        return [("mapping", viewed_dict(obj), False)] if with_private else []
    if (shape := _part_layout(cls)) is None:
        return []
    is_module, is_tensor, has_items, has_slots, fields = shape
    found = _module_parts(obj, with_private) if is_module else []
    if has_items:
        found += _items(obj, with_private)
    if not is_module and (own := attributes(obj)):
        found += [(str(name), value, True) for name, value in own.items()]
    if has_slots:
        found += [(slot.__name__, value, True) for slot, value in slots(obj)]
    for name, field in fields:
        found.append((name, field.__get__(obj), True))
    if is_tensor and with_private:
        if (gradient := autograd.gradient(obj)) is not None:
            found.append(("grad", gradient, False))
        found += [(name, table, False) for name, table in autograd.hook_tables(obj)]
    return found


@classes.per_class
def _part_layout(cls: type) -> tuple[bool, bool, bool, bool, list[tuple[str, Any]]] | None:
    """Where instances of `cls` keep their parts. None if they have no parts."""
    if cls in SCALARS or cls is types.FunctionType or handles.is_opaque(cls):
        return None
    bases = (base for base in _FIELDS if issubclass(cls, base))
    fields = [(name, vars(base)[name]) for base in bases for name in _FIELDS[base]]
    has_items = issubclass(cls, CONTAINERS) or is_array_class(cls)
    return issubclass(cls, nn.Module), issubclass(cls, Tensor), has_items, _has_slots(cls), fields


def viewed_dict(view: Any) -> Any:
    """The dict behind `keys()`, `values()`, `items()` or a proxy, which none of them shows."""
    return gc.get_referents(view)[0]


def is_ordinary_module(cls: type) -> bool:
    """Whether `cls` is a module class with all of its parts in `__dict__` and the registries."""
    is_only_a_module = _part_layout(cls) == (True, False, False, False, [])
    return is_only_a_module and not kind_of(cls).hidden_parts


def is_empty(obj: Any) -> bool:
    """Whether `obj` is an empty builtin container, of which each module has a dozen."""
    cls = type(obj)
    return cls in _BARE_CONTAINERS and not obj and (cls is not OrderedDict or not vars(obj))


def item_name(position: int, key: object) -> str:
    """What a path calls a dict's item."""
    return str(key) if type(key) in SCALARS else f"values().{position}"


def _items(obj: Any, with_private: bool) -> list[Part]:
    cls = type(obj)
    found: list[Part] = []
    if issubclass(cls, dict):
        for position, (key, value) in enumerate(list(dict.items(obj))):
            if with_private and type(key) not in SCALARS:
                found.append((f"keys().{position}", key, False))
            found.append((item_name(position, key), value, True))
    elif issubclass(cls, _SEQUENCES):
        base = cls if cls in _SEQUENCES else next(b for b in _SEQUENCES if issubclass(cls, b))
        found = [(str(at), item, True) for at, item in enumerate(list(base.__iter__(obj)))]
    elif is_array_class(cls) and obj.dtype.kind == "O":
        found = [(f"flat.{at}", item, True) for at, item in enumerate(obj.flat)]
    return found


@classes.per_class
def is_array_class(cls: type) -> bool:
    return classes.derives_from(cls, "numpy.ndarray")


def _module_parts(module: nn.Module, with_private: bool) -> list[Part]:
    """Parameters, buffers and submodules come first, named as `named_parameters` names them."""
    own, found = attributes(module), list[Part]()
    tables = list(map(own.get, torch_nn.REGISTRIES))
    if read_hidden := kind_of(type(module)).hidden_parts:
        hidden, machinery = read_hidden(module)
        tables.append(hidden)
        own = {name: value for name, value in own.items() if name not in machinery}
    for table in tables:
        if isinstance(table, dict) and table:
            found += [(name, value, True) for name, value in table.items()]
    private = torch_nn.MODULE_FIELDS
    if with_private:
        return found + [(name, value, name not in private) for name, value in own.items()]
    return found + [(n, own[n], True) for n in itertools.filterfalse(private.__contains__, own)]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def values_of(obj: Any) -> list[Any]:
    """The object's parts without their names, which take most of the time on plain data.

    Post-accumulate hooks are left out, since the optimizers that they hold are not the tensor's
    parts.
    """
    if (cls := type(obj)) is dict:
        return [value for item in obj.items() for value in item]
    if cls is list or cls is tuple:
        return list(obj)
    if cls is types.MethodType:
        return [obj.__self__, obj.__func__]
    if is_ordinary_module(cls):
        own = vars(obj)
        tables = (t for t in map(own.get, torch_nn.REGISTRIES) if isinstance(t, dict))
        return [*(value for table in tables for value in table.values()), *own.values()]
    return [value for name, value, _ in parts(obj) if name != autograd.POST_ACCUMULATE_HOOKS]


def named_parts(obj: Any) -> dict[str, Any]:
    """The object's parts by name. Where two have one name, the first wins."""
    return {name: value for name, value, _ in reversed(parts(obj))}


def replace(holder: Any, values: dict[str, Any]) -> list[str]:
    """Sets the holder's attributes or items by name. Returns the names that it could not set."""
    own, placeless = attributes(holder), []
    filled = {slot.__name__: slot for slot, _ in slots(holder)}
    items = enumerate(dict.keys(holder) if is_a(holder, dict) else ())
    keys = {item_name(position, key): key for position, key in reversed(list(items))}
    for name, value in values.items():
        if name in own:
            own[name] = value
        elif (registry := registry_of(holder, name)) is not None:
            own[registry][name] = value
        elif name in filled:
            filled[name].__set__(holder, value)
        elif name in keys:
            holder[keys[name]] = value
        elif is_a(holder, (list, deque)):
            holder[int(name)] = value
        else:
            placeless.append(name)
    return placeless


def registry_of(holder: Any, name: str) -> str | None:
    """The field in which a module keeps the parameter, buffer or submodule of this name."""
    own = attributes(holder) if is_a(holder, nn.Module) else {}
    return next((f for f in torch_nn.REGISTRIES if is_a(own.get(f), dict) and name in own[f]), None)


def tuple_like(old: tuple[Any, ...], items: list[Any]) -> Any:
    """A tuple of the same class, made without running a constructor written in Python."""
    cls: Any = type(old)
    # A struct sequence, such as what `Tensor.max` returns, can be made in no other way.
    return cls(items) if "n_sequence_fields" in vars(cls) else tuple.__new__(cls, items)


def tuple_with(old: tuple[Any, ...], values: dict[str, Any]) -> Any:
    """A tuple like `old`, with the items whose positions `values` names replaced."""
    return tuple_like(old, [values.get(str(position), item) for position, item in enumerate(old)])
