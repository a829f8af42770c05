"""What an object holds, read raw: past its copy hooks, and without running any of its code."""

from __future__ import annotations

import contextlib
import functools
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._adapters import script_parts as script
from .._internals import autograd, handles
from .._internals import classes as stock

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype})

_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    defaultdict: ("default_factory",),
}
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
CONTAINERS = (dict, *_SEQUENCES)
_VALUES = SCALARS | {torch.device, torch.Size, torch.layout, torch.memory_format, torch.qscheme}


# By a holder's `id`, the names of its parts that are None because they were dropped.
Holes = Mapping[int, Set[str]]


class Part(NamedTuple):
    name: str
    value: Any
    # False for bookkeeping, such as a module's hook tables, which no selector should match.
    public: bool = True


def is_value(obj: object) -> bool:
    """Whether its identity means nothing: it is immutable and holds nothing mutable."""
    cls = type(obj)
    if cls is tuple or cls is frozenset:
        return all(map(is_value, obj))  # type: ignore[call-overload]
    return cls in _VALUES or obj is ... or issubclass(cls, type)


def is_a(obj: object, cls: type | tuple[type, ...]) -> bool:
    """`isinstance`, without asking the object for its `__class__`."""
    return issubclass(type(obj), cls)


def attributes(obj: object) -> dict[str, Any]:
    """The instance's own `__dict__`, or an empty one."""
    for base in stock.bases_of(type(obj)):
        getter = stock.namespace_of(base).get("__dict__")
        if type(getter) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            found = getter.__get__(obj)  # type: ignore[union-attr]
            return found if is_a(found, dict) else {}
    return {}


def slots(obj: object) -> Iterator[tuple[Any, Any]]:
    """Each filled slot's descriptor and value."""
    for base in stock.bases_of(type(obj)):
        namespace = stock.namespace_of(base)
        for slot in namespace.values() if "__slots__" in namespace else ():
            if type(slot) is types.MemberDescriptorType and slot.__objclass__ is base:
                with contextlib.suppress(AttributeError):
                    yield slot, slot.__get__(obj)


def parts(obj: Any) -> list[Part]:
    """What a copy of `obj` would copy too. What a callable captures is not among it."""
    cls = type(obj)
    if cls in SCALARS or cls is types.FunctionType or handles.is_opaque(cls):
        return []
    if issubclass(cls, nn.Module):
        return _module_parts(obj)
    found = [*_items(obj), *(Part(str(name), value) for name, value in attributes(obj).items())]
    found += (Part(slot.__name__, value) for slot, value in slots(obj))
    for base, names in _FIELDS.items():
        if issubclass(cls, base):
            found += (Part(name, vars(base)[name].__get__(obj)) for name in names)
    if issubclass(cls, Tensor):
        hooks = autograd.gradient_hooks(obj)
        extras = {"grad": autograd.gradient(obj), autograd.GRADIENT_HOOKS: hooks}
        found += (Part(name, extra, False) for name, extra in extras.items() if extra is not None)
    return found


def item_name(position: int, key: object) -> str:
    """What a path calls a dict's item."""
    return str(key) if type(key) in SCALARS else f"values().{position}"


def _items(obj: Any) -> Iterator[Part]:
    if is_a(obj, dict):
        for position, (key, value) in enumerate(list(dict.items(obj))):
            if type(key) not in SCALARS:
                yield Part(f"keys().{position}", key, False)
            yield Part(item_name(position, key), value)
    elif handles.derives_from(type(obj), "numpy", "ndarray") and obj.dtype.kind == "O":
        yield from (Part(f"flat.{position}", item) for position, item in enumerate(obj.flat))
    for base in _SEQUENCES:
        if is_a(obj, base):
            yield from (Part(str(i), item) for i, item in enumerate(list(base.__iter__(obj))))


def _module_parts(module: nn.Module) -> list[Part]:
    """Parameters, buffers and submodules come first, named as `named_parameters` names them."""
    own = attributes(module)
    found = [
        Part(name, value)
        for field in stock.REGISTRIES
        if is_a(own.get(field), dict)
        for name, value in own[field].items()
    ]
    if script.is_scripted(module):
        held, machinery = script.parts(module)
        found += (Part(name, value) for name, value in held.items())
        own = {name: value for name, value in own.items() if name not in machinery}
    found += (Part(name, value, name not in stock.MODULE_FIELDS) for name, value in own.items())
    found += (Part(slot.__name__, value) for slot, value in slots(module))
    return found + list(_items(module))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def walk(root: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[str, Any]]:
    """Each object that `root` holds, once, with its shortest path. Scalars are left out."""
    seen = {id(root): root}
    queue = deque([("", root)])
    while queue:
        path, obj = queue.popleft()
        yield path, obj
        for name, value, _ in parts(obj) if enters(obj) else ():
            if type(value) not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                queue.append((join(path, name), value))


def walk_pairs(
    old: Any, new: Any, enters: Callable[[Any, Any], bool] = lambda *_: True
) -> Iterator[tuple[str, Any, Any]]:
    """Each object that `old` holds, once, with its path and what `new` has there, if anything."""
    seen = {id(old): old}
    queue = deque([("", old, new)])
    while queue:
        yield (entry := queue.popleft())
        path, old, new = entry
        if new is not None and enters(old, new):
            theirs = named_parts(new)
            for name, value, _ in parts(old):
                if type(value) not in SCALARS and id(value) not in seen:
                    seen[id(value)] = value
                    queue.append((join(path, name), value, theirs.get(name)))


def values_of(obj: Any) -> list[Any]:
    """Its parts without their names, which take most of the time on plain data."""
    if type(obj) is dict:
        return [value for item in obj.items() for value in item]
    return list(obj) if type(obj) in (list, tuple) else [part.value for part in parts(obj)]


def named_parts(obj: Any) -> dict[str, Any]:
    """Where two have one name, the first."""
    return {name: value for name, value, _ in reversed(parts(obj))}


def follow(root: Any, names: Iterable[str]) -> Any:
    """The object at the end of a path, or None if there is none."""
    for name in names:
        root = named_parts(root).get(name)
    return root


def replace(holder: Any, values: dict[str, Any]) -> list[str]:
    """Puts each in place of the attribute or item of its name. Returns the names with no place."""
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
    return next((f for f in stock.REGISTRIES if is_a(own.get(f), dict) and name in own[f]), None)


def tuple_like(old: tuple[Any, ...], items: list[Any]) -> Any:
    """A tuple of the same class, made without running a constructor written in Python."""
    cls: Any = type(old)
    # A struct sequence, such as what `Tensor.max` returns, can be made in no other way.
    return cls(items) if "n_sequence_fields" in vars(cls) else tuple.__new__(cls, items)


def tuple_with(old: tuple[Any, ...], values: dict[str, Any]) -> Any:
    """Like `old`, but for the items that `values` names."""
    return tuple_like(old, [values.get(str(position), item) for position, item in enumerate(old)])
