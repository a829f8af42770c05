"""Callables and weak references: what they hold, and how to make one that holds something else."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from torch.utils.hooks import RemovableHandle

from .. import _graph
from .._internals import classes, dynamo
from . import bytecode
from .objects import DICT_VIEWS, is_a, viewed_dict

CACHED = type(functools.lru_cache(len))
_BUILTIN_METHODS = (types.BuiltinFunctionType, types.MethodWrapperType)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
METHODS = (types.MethodType, *_BUILTIN_METHODS)
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
_FUNCTION_FIELDS = ("__qualname__", "__module__", "__doc__")

# Callables and references of these types are rebuilt if they hold part of the source, and shared
# otherwise.
CAPTURING = (types.FunctionType, types.CellType, *_BUILTIN_METHODS, weakref.ref, *_PROXIES, CACHED)
# The types that a search for references to the source passes through.
HOLDERS = (
    *CAPTURING,
    types.MethodType,
    functools.partial,
    tuple,
    frozenset,
    *DICT_VIEWS,
    RemovableHandle,
)


class Rebinder(Protocol):
    memo: dict[Any, Any]

    def rebind(self, x: Any) -> Any: ...
    def remember(self, x: Any, y: Any) -> None: ...


def is_holder(obj: object) -> bool:
    """Whether `obj` only holds other objects, as a function, a tuple or a hook's handle does."""
    return issubclass(type(obj), HOLDERS)


def captures(x: Any) -> list[tuple[str, Any]]:
    """The objects that a holder holds directly, as (variable name or "", object) pairs."""
    cls = type(x)
    if cls is types.FunctionType:
        return _function_captures(x)
    if cls is types.CellType:
        try:
            return [("", x.cell_contents)]
        except ValueError:
            return []
    if cls in _BUILTIN_METHODS:
        return [("", x.__self__)]
    if cls is CACHED:
        return [("", value) for value in vars(x).values()]
    if issubclass(cls, (weakref.ref, *_PROXIES)):
        return [("", _referent(x))]
    if issubclass(cls, functools.partial):
        held = [x.func, *x.args, *x.keywords.values(), *_graph.attributes(x).values()]
        return [("", value) for value in held]
    if issubclass(cls, HOLDERS):
        return [("", value) for value in _graph.values_of(x)]
    return []


def _function_captures(function: types.FunctionType) -> list[tuple[str, Any]]:
    code = function.__code__
    found: list[tuple[str, Any]] = []
    if cells := function.__closure__:
        found += zip(code.co_freevars, cells, strict=True)
    if defaults := function.__defaults__:
        found += zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    if keywords := function.__kwdefaults__:
        found += keywords.items()
    if own := vars(function):
        found += [("", value) for value in own.values()]
    return found


def is_inert(function: Any) -> bool:
    """Whether this is a function of torch or Python that holds only constants, as `F.relu` does."""
    if type(function) not in _FUNCTIONS or classes.is_users(function):
        return False
    held = [value for _, value in captures(function)]
    cells = [value for cell in held if type(cell) is types.CellType for _, value in captures(cell)]
    kinds = set(map(type, held + cells)) - {types.CellType, types.ModuleType}
    return kinds <= _graph.SCALARS


def _referent(x: Any) -> Any:
    if is_a(x, weakref.ref):
        return weakref.ref.__call__(x)
    try:
        # A proxy shows its referent only as the `__self__` of a method looked up through it.
        return x.__sizeof__.__self__
    except (ReferenceError, AttributeError):
        return None


def reachable(roots: Iterable[Any], enters: Callable[[Any], bool] = lambda _: True) -> list[Any]:
    """All that the holders among `roots` hold, directly or through other holders."""
    return list(each_reachable(roots, enters))


def each_reachable(roots: Iterable[Any], enters: Callable[[Any], bool]) -> Iterator[Any]:
    """`reachable` as an iterator, nearest first, for a search that may end early."""
    starts = _graph.by_id(filter(is_holder, roots))

    def held(obj: Any) -> list[Any]:
        is_entered = is_holder(obj) and (id(obj) in starts or enters(obj))
        return [value for _, value in captures(obj)] if is_entered else []

    return itertools.islice(_graph.reach(starts.values(), held), len(starts), None)


def state_cells(functions: Iterable[types.FunctionType]) -> set[int]:
    """The `id` of each `nonlocal` variable that these functions both assign and read.

    Such a variable is their state, as an attribute would be. One that they only assign or add to,
    such as a count of calls, is a log for someone else to read.
    """
    assigned, read = set[int](), set[int]()
    for function in functions:
        if function.__closure__ and classes.is_users(function):
            code = bytecode.read(function.__code__)
            cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
            assigned.update(id(cells[name]) for name in code.assigned)
            read.update(id(cells[name]) for name in code.read)
    return assigned & read


def rebuild(x: Any, binder: Rebinder) -> Any:
    """A holder like `x` that holds `binder.rebind` of whatever `x` holds."""
    cls, rebind = type(x), binder.rebind
    if cls is types.FunctionType:
        return _rebuild_function(x, binder)
    if cls is types.CellType:
        cell = types.CellType()
        binder.remember(x, cell)
        for _, held in captures(x):
            cell.cell_contents = rebind(held)
        return cell
    if cls is types.MethodType:
        return bind(rebind(x.__func__), rebind(x.__self__))
    if cls in _BUILTIN_METHODS:
        return _rebuild_builtin_method(x, rebind(x.__self__))
    if cls is CACHED:
        return _rebuild_cache(x, binder)
    if issubclass(cls, functools.partial):
        y: Any = functools.partial.__new__(cls, rebind(x.func))
        binder.remember(x, y)
        keywords, own = _rebind_values(x.keywords, binder), _rebind_values(vars(x), binder)
        vars(functools.partial)["__setstate__"](y, (rebind(x.func), rebind(x.args), keywords, own))
        return y
    if issubclass(cls, tuple):
        return _graph.tuple_like(x, [rebind(item) for item in x])
    if cls in DICT_VIEWS:
        return view_like(x, rebind(viewed_dict(x)))
    if issubclass(cls, RemovableHandle):
        binder.remember(x, y := object.__new__(cls))
        vars(y).update(_rebind_values(vars(x), binder))
        return y
    if issubclass(cls, frozenset):
        return frozenset.__new__(cls, [rebind(item) for item in x])
    return _rebuild_weak_reference(x, binder)


def view_like(view: Any, mapping: Any) -> Any:
    """The same sort of view as `view`, of `mapping`. None if the mapping was dropped."""
    return None if mapping is None else DICT_VIEWS[type(view)](mapping)


def bind(function: Any, owner: Any) -> types.MethodType | None:
    """A bound method, or None if its function or its owner was dropped."""
    return None if function is None or owner is None else types.MethodType(function, owner)


def _rebind_values(mapping: dict[str, Any], binder: Rebinder) -> dict[str, Any]:
    return {name: binder.rebind(value) for name, value in mapping.items()}


def _rebuild_function(x: Any, binder: Rebinder) -> Any:
    # Functions that share a cell still do, and a cell that holds nothing of the source is shared
    # with the source. The cells are rebuilt first, and one of them may lead back to `x` and rebuild
    # it.
    cells = x.__closure__ and tuple(binder.rebind(cell) for cell in x.__closure__)
    if (done := binder.memo.get(id(x))) is not None:
        return done
    y = types.FunctionType(x.__code__, x.__globals__, x.__name__, None, cells)
    binder.remember(x, y)
    y.__defaults__ = binder.rebind(x.__defaults__)
    y.__kwdefaults__ = x.__kwdefaults__ and _rebind_values(x.__kwdefaults__, binder)
    for field in _FUNCTION_FIELDS:
        setattr(y, field, getattr(x, field))
    if annotate := getattr(x, "__annotate__", None):
        y.__annotate__ = annotate  # type: ignore[attr-defined]
    else:
        y.__annotations__ = dict(x.__annotations__)
    vars(y).update(_rebind_values(vars(x), binder))
    dynamo.update_wrapper_id(x, y, vars(y))
    return y


def _rebuild_cache(x: Any, binder: Rebinder) -> Any:
    """Rebuilds an `lru_cache` function with no entries, as those were computed from the source."""
    function = binder.rebind(x.__wrapped__)
    # A recursive function leads back to `x`, and then has rebuilt it already.
    if (done := binder.memo.get(id(x))) is not None:
        return done
    y = functools.lru_cache(**x.cache_parameters())(function)
    binder.remember(x, y)
    vars(y).update(_rebind_values(vars(x), binder))
    return y


def _rebuild_builtin_method(x: Any, owner: Any) -> Any:
    # The name is not enough: `super().append` is not the `append` of a subclass that overrides it.
    if owner is not None:
        for base in type(x.__self__).__mro__:
            method = vars(base).get(x.__name__)
            if hasattr(method, "__get__") and method.__get__(x.__self__) == x:  # type: ignore[union-attr]
                return method.__get__(owner)  # type: ignore[union-attr]
    return getattr(owner, x.__name__, None)


def _rebuild_weak_reference(x: Any, binder: Rebinder) -> Any:
    cls, target = type(x), binder.rebind(_referent(x))
    if target is None:
        # The referent was dropped, so the copy gets a dead reference.
        return weakref.proxy(set()) if cls in _PROXIES else weakref.ref(set())
    if cls in _PROXIES:
        return weakref.proxy(target)
    if issubclass(cls, weakref.WeakMethod):
        return cls(types.MethodType(x().__func__, target))
    callback = binder.rebind(x.__callback__)
    return cls(target, callback, x.key) if cls is weakref.KeyedRef else cls(target, callback)
