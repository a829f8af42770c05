"""Finds the objects that a stored callable can use when it runs.

Its captures and the globals that it names are followed along the attributes and items that its code
reads, and into the methods that it calls. A value that is used in any other way has "escaped". All
of a container then counts, and of any other object the attributes that the code names anywhere.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._internals import classes, handles
from . import bytecode, closures
from .bytecode import ANY_KEY, End, Item, Use
from .kind import kind_of
from .objects import (
    CONTAINERS,
    SCALARS,
    attributes,
    is_a,
    registry_of,
    slots,
    values_of,
)

_WHOLE = Use((), End.USED)
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_ADDING_METHODS = frozenset({"append", "appendleft", "add", "extend", "insert", "update", "clear"})
# A property that leads back to itself would lengthen a use for ever.
_MOST_STEPS = 16
_ABSENT: Any = object()


class Route(NamedTuple):
    target: Any
    # How the last function on the way names it, such as "the global 'model'". Empty for a capture.
    through: str
    # False if it is only handed to a call whose result is thrown away.
    is_read: bool = True


class _Way(NamedTuple):
    through: str = ""
    # The top-level package of the code that makes the use.
    package: str = ""


def routes(starts: Iterable[Any], stops_at: Callable[[Any], bool]) -> Iterator[Route]:
    """Each object that these callables can use, nearest first. It does not look inside a stop."""
    return _Search(stops_at).run(starts)


class _Search:
    def __init__(self, stops_at: Callable[[Any], bool]) -> None:
        self._stops_at = stops_at
        self._queue: deque[tuple[Any, Use, _Way]] = deque()
        # Each holds its object, so that no `id` is used again.
        self._seen: dict[tuple[int, Use], Any] = {}
        self._entered: dict[tuple[int, ...], Any] = {}
        # By attribute name: the escaped objects that have it, and the uses that begin with it.
        self._escaped: dict[str, list[tuple[Any, _Way]]] = defaultdict(list)
        self._loose_uses: dict[str, dict[Use, str]] = defaultdict(dict)

    def run(self, starts: Iterable[Any]) -> Iterator[Route]:
        for start in starts:
            self._seen[id(start), _WHOLE] = start
            if is_a(start, (weakref.ref, *weakref.ProxyTypes)):
                # A weak reference to a parent or a trainer runs no code of its own.
                self._add([closures.captures(start)[0][1]], Use((), End.TOUCHED), _Way())
            else:
                self._escape(start, End.USED, _Way())
        while self._queue:
            obj, use, way = self._queue.popleft()
            yield Route(obj, way.through, bool(use.steps) or use.end is not End.REPORTED)
            if self._stops_at(obj):
                continue
            if use.steps:
                self._step(obj, use, way)
            elif use.end is not End.TOUCHED:
                self._escape(obj, use.end, way)

    def _add(self, values: Iterable[Any], use: Use, way: _Way) -> None:
        use = use if len(use.steps) <= _MOST_STEPS else _WHOLE
        for value in values:
            if type(value) not in SCALARS and (id(value), use) not in self._seen:
                self._seen[id(value), use] = value
                self._queue.append((value, use, way))

    def _step(self, obj: Any, use: Use, way: _Way) -> None:
        step, rest = use.steps[0], Use(use.steps[1:], use.end)
        if is_a(obj, (types.CellType, *weakref.ProxyTypes)):
            self._add((held for _, held in closures.captures(obj)), use, way)
        elif isinstance(step, str):
            self._attribute(obj, step, rest, way)
        elif is_a(obj, (dict, list, tuple, deque, types.MappingProxyType)):
            self._add(_items(obj, step), rest, way)
            if step == Item("__getitem__") and type(obj) is dict:
                # The copy's modules would not be found under the source's.
                self._add(obj, Use((), End.TOUCHED), way)
        else:
            self._attribute(obj, step.method, _WHOLE, way)
            self._add_loose([rest], way)

    def _attribute(self, obj: Any, name: str, rest: Use, way: _Way) -> None:
        cls = type(obj)
        if issubclass(cls, (type, types.ModuleType)):
            return self._add(_static_member(obj, name, way), rest, way)
        if issubclass(cls, Tensor) or handles.is_opaque(cls):
            return
        if closures.is_holder(obj):
            return self._add([obj], _WHOLE, way)
        if (value := _own_attribute(obj, name)) is not _ABSENT:
            return self._add([value], rest, way)
        members = _definitions(cls, name)
        if not members:
            self._add_loose([Use((name, *rest.steps), rest.end)], way)
            self._add(_items(obj, Item("get", name)) if is_a(obj, dict) else (), rest, way)
            self._call(obj, _definitions(cls, "__getattr__"), End.USED, way, is_known=False)
        elif is_a(members[0], (property, functools.cached_property)):
            self._property(obj, getattr(members[0], "fget", None) or members[0].func, rest, way)
        elif not is_a(members[0], _METHODS):
            self._add(map(_unwrapped, members[:1]), rest, way)
        elif not (name in _ADDING_METHODS and issubclass(cls, CONTAINERS)):
            self._call(obj, members, rest.end, way)

    def _call(
        self, obj: Any, methods: list[Any], end: End, way: _Way, is_known: bool = True
    ) -> None:
        """`methods` are one method's definitions, with the overridden ones that `super()` finds."""
        functions = list(filter(classes.is_users, methods + closures.reachable(methods)))
        is_whole = (
            is_known
            and not functions
            and (end is not End.REPORTED or is_a(obj, (nn.Module, *CONTAINERS)))
        )
        if is_whole or (is_known and kind_of(type(obj)).steps_tensors):
            self._add(values_of(obj), _WHOLE, way)
        for function in functions:
            code = function.__code__
            # Another package's call that gives nothing back, such as a trainer's `log`, can reach
            # all that the trainer holds. Following it would refuse every hook that logs.
            is_report = end is End.REPORTED or not bytecode.read(code).returns_a_value
            if not (is_report and _is_foreign(function, way)):
                self._enter(
                    function,
                    dict(zip(code.co_varnames[: code.co_argcount], [obj], strict=False)),
                    way,
                )

    def _property(self, obj: Any, getter: Any, rest: Use, way: _Way) -> None:
        if not classes.is_users(getter) or not (code := getter.__code__).co_argcount:
            return
        if not _is_foreign(getter, way):
            self._add_loose([rest], way)
            return self._enter(getter, {code.co_varnames[0]: obj}, way)
        # Of another package's property, only what it gives back counts.
        for use in bytecode.read(code).uses.get(code.co_varnames[0], ()):
            if use.end is End.RETURNED:
                self._add([obj], Use(use.steps + rest.steps, rest.end), way)

    def _escape(self, obj: Any, end: End, way: _Way) -> None:
        cls, whole = type(obj), Use((), End.REPORTED if end is End.REPORTED else End.USED)
        if issubclass(cls, (types.FunctionType, types.MethodType, functools.partial)):
            self._enter_callable(obj, way)
        elif issubclass(cls, closures.METHODS):
            self._add([closures.captures(obj)[0][1]], Use((obj.__name__,), whole.end), way)
        elif closures.is_holder(obj):
            self._add((held for _, held in closures.captures(obj)), whole, way)
        elif issubclass(cls, (nn.Module, *CONTAINERS)) or kind_of(cls).steps_tensors:
            self._add(values_of(obj), whole, way)
        elif not issubclass(cls, Tensor):
            self._call(obj, _definitions(cls, "__call__"), end, way, is_known=False)
            for name in _names_of(obj, way):
                self._escaped[name].append((obj, way))
                for use, package in self._loose_uses.get(name, {}).items():
                    self._add([obj], use, way._replace(package=package))

    def _add_loose(self, uses: Iterable[Use], way: _Way) -> None:
        """These are uses of values that are not known, and so may be any escaped object."""
        for use in uses:
            while use.steps and not isinstance(use.steps[0], str):
                use = Use(use.steps[1:], use.end)
            if use.steps and use not in self._loose_uses[name := str(use.steps[0])]:
                self._loose_uses[name][use] = way.package
                for obj, its_way in self._escaped.get(name, ()):
                    self._add([obj], use, its_way._replace(package=way.package))

    def _enter_callable(self, callable_: Any, way: _Way) -> None:
        """Binds what a method or a partial holds to the parameters of its function."""
        function: Any = callable_
        arguments, keywords = list[Any](), dict[str, Any]()
        while is_a(function, (types.MethodType, functools.partial)):
            if type(function) is types.MethodType:
                function, arguments = function.__func__, [function.__self__, *arguments]
            else:
                arguments, keywords = [*function.args, *arguments], function.keywords | keywords
                function = function.func
        if not classes.is_users(function):
            self._add([*arguments, *keywords.values()], _WHOLE, way)
            if function is not callable_:
                return self._add([function], _WHOLE, way)
            # torch's wrappers hold tables and caches beside the function that they wrap.
            for held in closures.reachable([function], lambda holder: not classes.is_users(holder)):
                is_called = classes.is_users(held) or not is_a(
                    held, (*closures.HOLDERS, *CONTAINERS)
                )
                self._add([held], _WHOLE if is_called else Use((), End.TOUCHED), way)
            return
        code = function.__code__
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        others = [
            *arguments[code.co_argcount :],
            *(v for k, v in keywords.items() if k not in named),
        ]
        self._add(others, _WHOLE, way)
        self._enter(
            function, dict(zip(named[: code.co_argcount], arguments, strict=False)) | keywords, way
        )

    def _enter(self, function: types.FunctionType, arguments: dict[str, Any], way: _Way) -> None:
        key = id(function), *map(id, arguments.values())
        if key in self._entered or self._stops_at(function):
            return
        self._entered[key] = function, arguments
        code = bytecode.read(function.__code__)
        way = way._replace(package=_package_of(function))
        captures = closures.captures(function)
        known = {name: (value, f"the variable {name!r}") for name, value in captures if name}
        known.update((name, (value, way.through)) for name, value in arguments.items())
        for name in sorted(code.globals & function.__globals__.keys()):
            value = function.__globals__[name]
            # An installed package's helpers lead on to the rest of it, and never to a model.
            is_helper = (
                type(value) is types.FunctionType and value.__globals__ is not function.__globals__
            )
            if not (is_helper and _is_installed(value.__code__.co_filename)):
                known.setdefault(name, (value, f"the global {name!r}"))
        for name, (value, through) in known.items():
            for use in code.uses.get(name, ()):
                self._add([value], use, way._replace(through=through))
        # `update_wrapper` gives one function's annotations to all of its wrappers.
        own = (v for n, v in vars(function).items() if n not in functools.WRAPPER_ASSIGNMENTS)
        self._add(own, _WHOLE, way)
        unknown = code.uses.keys() - known.keys() - code.globals
        self._add_loose(code.other_uses.union(*map(code.uses.__getitem__, unknown)), way)


def _items(container: Any, step: Item) -> list[Any]:
    if type(container) is types.MappingProxyType:
        container = closures.captures(container)[0][1]
    if is_a(container, dict):
        is_any = step.key is ANY_KEY
        return list(dict.values(container)) if is_any else [dict.get(container, step.key)]
    items = values_of(container)
    return items[step.key :][:1] if type(step.key) is int else items


def _own_attribute(obj: Any, name: str) -> Any:
    own = attributes(obj)
    if name in own:
        return own[name]
    if (registry := registry_of(obj, name)) is not None:
        return own[registry][name]
    return next((value for slot, value in slots(obj) if slot.__name__ == name), _ABSENT)


def _definitions(cls: type, name: str) -> list[Any]:
    spaces = map(classes.namespace_of, classes.bases_of(cls)[:-1])
    return [space[name] for space in spaces if name in space]


def _is_followed(holder: Any, way: _Way) -> bool:
    """Whether a class or an imported module is the program's own."""
    space = vars(holder)
    name = str(space.get("__module__") or space.get("__name__"))
    is_installed = _is_installed(str(space.get("__file__")))
    return not (
        classes.is_library(name) or (is_installed and name.partition(".")[0] != way.package)
    )


def _static_member(holder: Any, name: str, way: _Way) -> list[Any]:
    if not _is_followed(holder, way):
        return []
    found = _definitions(holder, name) if is_a(holder, type) else [vars(holder).get(name)]
    return list(map(_unwrapped, found))


def _unwrapped(member: Any) -> Any:
    return member.__func__ if is_a(member, (staticmethod, classmethod)) else member


def _names_of(obj: Any, way: _Way) -> set[str]:
    """The attributes that an escaped object has."""
    if is_a(obj, (type, types.ModuleType)):
        return set(vars(obj)) if _is_followed(obj, way) else set()
    if handles.is_opaque(type(obj)):
        return set()
    own = (base for base in classes.bases_of(type(obj)) if not classes.is_library(base.__module__))
    return set(attributes(obj)).union(*map(classes.namespace_of, own))


def _package_of(function: Any) -> str:
    return classes.defining_module(function).partition(".")[0]


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def _is_foreign(function: types.FunctionType, way: _Way) -> bool:
    """Whether it belongs to an installed package other than the caller's."""
    return _is_installed(function.__code__.co_filename) and _package_of(function) != way.package
