"""Finds the objects that a stored callable can use when it runs.

Its captures and the globals that it names are followed along the attributes and items that its code
reads, and into the methods that it calls. A value that is used in any other way has "escaped". All
of a container then counts, and of any other object the attributes that the code names anywhere.
"""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._internals import classes, handles, stdlib
from . import bytecode, closures, lookups
from .bytecode import ANY_NAME, End, Item, Use
from .kind import kind_of
from .lookups import definitions
from .objects import CONTAINERS, SCALARS, attributes, is_a, values_of
from .walks import ABSENT

_WHOLE = Use((), End.USED)
_TESTED = Use((), End.TESTED)
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
# The methods of a container that read none of its items, and return None.
_ADDING_METHODS = frozenset(
    {"append", "appendleft", "add", "extend", "insert", "update", "clear", "__setitem__"}
)
# The methods that a call, a `for` or a `with` runs on an object that has escaped.
_IMPLICIT_METHODS = ("__call__", "__iter__", "__next__", "__enter__")
# A property that leads back to itself would lengthen a use for ever.
_MOST_STEPS = 16


class Route(NamedTuple):
    target: Any
    # How the last function on the route names the target, such as "the global 'model'". Empty for a
    # capture.
    through: str
    # What that function does with the target. None if the callable holds it outside any Python
    # code.
    use: Use | None = None


class _Way(NamedTuple):
    """How the search got to an object."""

    through: str = ""
    # The top-level package of the code that makes the use. Empty until a function is entered.
    package: str = ""
    # Set while the way leads to a call whose result the stored callable returns.
    returned_call: tuple[int, Use] | None = None


def routes(starts: Iterable[Any], stops_at: Callable[[Any], bool]) -> Iterator[Route]:
    """Each object that the callables can use, nearest first. None that it `stops_at` is entered."""
    return Search(stops_at).run(starts)


class Search:
    def __init__(self, stops_at: Callable[[Any], bool]) -> None:
        self._stops_at = stops_at
        self._queue: deque[tuple[Any, Use, _Way]] = deque()
        # The values keep the objects alive, so that no `id` is reused.
        self._seen: dict[tuple[int, Use, object], Any] = {}
        self._entered: dict[tuple[int, ...], Any] = {}
        # By attribute name: the escaped objects that have it, and the uses that begin with it.
        self._escaped: dict[str, list[tuple[Any, _Way]]] = defaultdict(list)
        self._unresolved_uses: dict[str, dict[Use, str]] = defaultdict(dict)
        self._returns_its_own = False
        # Each returned call, and whether it was followed to a function or to an adding method.
        self._returned_calls: dict[tuple[int, Use] | None, bool] = {None: True}
        # After a run: whether the code may change a tensor in place, or assign into an argument.
        self.writes = False

    @property
    def only_logs(self) -> bool:
        """After a run: whether nothing that the callables read can change what a model computes."""
        return not (self.writes or self._returns_its_own) and all(self._returned_calls.values())

    def run(self, starts: Iterable[Any]) -> Iterator[Route]:
        for start in starts:
            self._seen[id(start), _WHOLE, None] = start
            if is_a(start, (weakref.ref, *weakref.ProxyTypes)):
                # A weak reference to a parent or a trainer runs no code of its own.
                self._add([closures.captures(start)[0][1]], _TESTED, _Way())
            else:
                self._escape(start, _WHOLE, _Way())
        while self._queue:
            obj, use, way = self._queue.popleft()
            yield Route(obj, way.through, use if way.package else None)
            if self._stops_at(obj):
                # A hook object's methods are code that the hook runs.
                is_helper = use.is_called and not is_a(obj, (nn.Module, Tensor, type))
                self._add([type(obj)] if is_helper and len(use.steps) == 1 else (), use, way)
                continue
            if use.steps:
                self._step(obj, use, way)
            elif use.end not in (End.TESTED, End.ASSIGNED):
                self._escape(obj, use, way)

    def _add(self, values: Iterable[Any], use: Use, way: _Way) -> None:
        use = use if len(use.steps) <= _MOST_STEPS else _WHOLE
        way = way if use.is_called else way._replace(returned_call=None)
        for value in values:
            if type(value) not in SCALARS and (key := (id(value), use, way[-1])) not in self._seen:
                self._seen[key] = value
                self._queue.append((value, use, way))

    def _step(self, obj: Any, use: Use, way: _Way) -> None:
        step, rest = use.steps[0], use._replace(steps=use.steps[1:])
        if is_a(obj, (types.CellType, *weakref.ProxyTypes)):
            self._add((held for _, held in closures.captures(obj)), use, way)
        elif step == ANY_NAME:
            for name in lookups.names_of(obj, way.package) | attributes(obj).keys():
                self._add([obj], use._replace(steps=(name, *rest.steps)), way)
        elif isinstance(step, str):
            self._attribute(obj, step, rest, way)
        elif is_a(obj, (*CONTAINERS, types.MappingProxyType)):
            self._add(lookups.items(obj, step), rest, way)
            if step.key is bytecode.ANY_KEY and is_a(obj, dict):
                # Looking up the copy's module in a dict keyed by the source's finds nothing. That
                # raises, unless the code has tested for the key first, and otherwise matters only
                # to what the code goes on to compute.
                has_looked = (id(obj), Use((Item("__contains__"),), End.TESTED), None) in self._seen
                raises = step.method == "__getitem__" and type(obj) is dict and not has_looked
                self._add(dict.keys(obj), Use((), End.ASSIGNED) if raises else _TESTED, way)
        else:
            self._attribute(obj, step.method, _WHOLE, way)
            self._add_unresolved([rest], way)

    def _attribute(self, obj: Any, name: str, rest: Use, way: _Way) -> None:
        cls = type(obj)
        if issubclass(cls, (type, types.ModuleType)):
            found = lookups.static_member(obj, name, way.package)
            if (
                found
                and is_a(found[0], types.MethodType)
                and not classes.is_users(found[0].__func__)
            ):
                # A library's class method, such as `Function.apply`, runs the subclass's own.
                found += filter(
                    classes.is_users, (lookups.bound(m, obj) for m in vars(obj).values())
                )
            return self._add(found, rest, way)
        if issubclass(cls, Tensor) or handles.is_opaque(cls):
            return
        if closures.is_holder(obj):
            return self._add([obj], _WHOLE, way)
        if (value := lookups.own_attribute(obj, name)) is not ABSENT:
            return self._add([value], rest, way)
        members = definitions(cls, name)
        if not members:
            self._add_unresolved([rest._replace(steps=(name, *rest.steps))], way)
            self._add(lookups.items(obj, Item("get", name)) if is_a(obj, dict) else (), rest, way)
            self._call(obj, definitions(cls, "__getattr__"), End.USED, way, is_known=False)
        elif is_a(members[0], (property, functools.cached_property)):
            self._property(obj, getattr(members[0], "fget", None) or members[0].func, rest, way)
        elif is_a(members[0], closures.CACHED):
            self._add([types.MethodType(members[0], obj)], rest, way)
        elif not is_a(members[0], _METHODS):
            self._add([lookups.bound(members[0], cls)], rest, way)
        elif name in _ADDING_METHODS and issubclass(cls, CONTAINERS):
            self._returned_calls[way.returned_call] = True
        else:
            self._call(obj, members, rest.end, way)

    def _call(
        self, obj: Any, methods: list[Any], end: End, way: _Way, is_known: bool = True
    ) -> None:
        """Follows a method call. `methods` has the overridden definitions too, for `super()`."""
        functions = list(filter(classes.is_users, methods + closures.reachable(methods)))
        is_whole = (
            is_known
            and not functions
            and (end is not End.REPORTED or is_a(obj, (nn.Module, *CONTAINERS)))
        )
        if is_whole or (is_known and kind_of(type(obj)).steps_tensors):
            self._add([*values_of(obj), stdlib.context_value(obj)], _WHOLE, way)
        for function in functions:
            code = function.__code__
            is_silent = not bytecode.read(code).returns_a_value
            # Another package's call that gives nothing back, such as a trainer's `log`, can reach
            # all that the trainer holds. Following it would refuse every hook that logs.
            if not (
                (is_silent or end is End.REPORTED) and lookups.is_foreign(function, way.package)
            ):
                owner = dict.fromkeys(code.co_varnames[: min(code.co_argcount, 1)], obj)
                self._enter(function, owner, way)
            elif is_silent:
                self._returned_calls[way.returned_call] = True

    def _property(self, obj: Any, getter: Any, rest: Use, way: _Way) -> None:
        if not classes.is_users(getter) or not (code := getter.__code__).co_argcount:
            return
        if not lookups.is_foreign(getter, way.package):
            self._add_unresolved([rest], way)
            return self._enter(getter, {code.co_varnames[0]: obj}, way._replace(returned_call=None))
        # For another package's property, only the value that it returns is followed.
        for use in bytecode.read(code).uses.get(code.co_varnames[0], ()):
            if use.end is End.RETURNED and not use.is_called:
                self._add([obj], rest._replace(steps=use.steps + rest.steps), way)

    def _escape(self, obj: Any, use: Use, way: _Way) -> None:
        cls, whole = type(obj), Use((), End.REPORTED) if use.end is End.REPORTED else _WHOLE
        if issubclass(cls, (types.FunctionType, types.MethodType, functools.partial)):
            self._enter_callable(obj, way)
        elif issubclass(cls, closures.METHODS):
            self._add([closures.captures(obj)[0][1]], use._replace(steps=(obj.__name__,)), way)
        elif cls is types.CellType:
            self._add((held for _, held in closures.captures(obj)), use, way)
        elif closures.is_holder(obj):
            self._add((held for _, held in closures.captures(obj)), whole, way)
            self._add(stdlib.cached_results(obj) if cls is closures.CACHED else (), whole, way)
        elif issubclass(cls, (nn.Module, *CONTAINERS)) or kind_of(cls).steps_tensors:
            self._add(values_of(obj), whole, way)
        elif not issubclass(cls, Tensor):
            if use.is_called and issubclass(cls, type):
                self._add(lookups.static_member(obj, "__init__", way.package), _WHOLE, way)
            methods = [method for name in _IMPLICIT_METHODS for method in definitions(cls, name)]
            self._call(obj, methods, use.end, way, is_known=False)
            for name in lookups.names_of(obj, way.package):
                self._escaped[name].append((obj, way))
                for unresolved, package in self._unresolved_uses.get(name, {}).items():
                    self._add([obj], unresolved, _Way(way.through, package))

    def _add_unresolved(self, uses: Iterable[Use], way: _Way) -> None:
        """Notes uses of values that the search cannot identify, which may be any escaped object."""
        for use in uses:
            while use.steps and not isinstance(use.steps[0], str):
                use = use._replace(steps=use.steps[1:])
            if use.steps and use not in self._unresolved_uses[name := str(use.steps[0])]:
                self._unresolved_uses[name][use] = way.package
                for obj, its_way in self._escaped.get(name, ()):
                    self._add([obj], use, _Way(its_way.through, way.package))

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
                self._add([held], _WHOLE if is_called else _TESTED, way)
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
        is_returned = way.returned_call is not None or not way.package
        self._returned_calls[way.returned_call] = True
        key = id(function), is_returned, *map(id, arguments.values())
        if key in self._entered or self._stops_at(function):
            return
        self._entered[key] = function, arguments
        code = bytecode.read(function.__code__)
        way = _Way(way.through, lookups.package_of(function) or "?")
        captures = closures.captures(function)
        known = {name: (value, f"the variable {name!r}") for name, value in captures if name}
        known.update((name, (value, way.through)) for name, value in arguments.items())
        for name in sorted(code.globals & function.__globals__.keys()):
            if not lookups.is_installed_helper(value := function.__globals__[name], function):
                known.setdefault(name, (value, f"the global {name!r}"))
        for name, (value, through) in known.items():
            # A test for a key comes before the lookup that it guards.
            for use in sorted(code.uses.get(name, ()), key=lambda use: use.end is not End.TESTED):
                call = (id(value), use) if is_returned and _is_returned_call(use) else None
                self._returned_calls.setdefault(call, False)
                self._add([value], use, _Way(through, way.package, call))
        for name in code.imports:
            self._add([sys.modules.get(name)], _WHOLE, way._replace(through=f"the import {name!r}"))
        # `update_wrapper` gives one function's annotations to all of its wrappers.
        own = (v for n, v in vars(function).items() if n not in functools.WRAPPER_ASSIGNMENTS)
        self._add(own, _WHOLE, way)
        unknown = code.uses.keys() - known.keys()
        unresolved = code.other_uses.union(*map(code.uses.__getitem__, unknown - code.globals))
        self._add_unresolved(unresolved, way)
        self.writes |= code.works_in_place or any(use.end is End.ASSIGNED for use in unresolved)
        if is_returned:
            calls = unresolved.union(*map(code.uses.__getitem__, unknown))
            self._returns_its_own |= code.returns_its_own or any(map(_is_returned_call, calls))


def _is_returned_call(use: Use) -> bool:
    return use.is_called and use.end is End.RETURNED
