"""Finds the ways back to the source that a callable has and no copy can cut.

A callable's captures are followed, and beyond them what its code can name: globals, attributes of
outside objects, and the items of outside containers.
"""

from __future__ import annotations

import functools
import itertools
import math
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _graph
from .._internals import autograd, classes, forks, handles
from . import bytecode, closures, modules, overlap
from .objects import is_a

# By an object's `id`, its depth and the attribute names of the function that the way began at: the
# object, and the attribute names that it has been searched for.
Visited = dict[tuple[int, float, frozenset[str]], tuple[Any, frozenset[str]]]
# An object, how a function names it, the attribute names in use, and its `bytecode.Names` depth.
_Step = tuple[Any, str, frozenset[str], float]


class Route(NamedTuple):
    target: Any
    # How the last function on the way names it, such as "the global 'model'". Empty for a capture.
    through: str


def call_of(cls: type) -> types.FunctionType | None:
    """The user's code that runs when an instance is called, unless it is a module."""
    call = None if issubclass(cls, nn.Module) else classes.class_attribute(cls, "__call__")
    return call if classes.is_users(call) else None


def run_by_shared(shared: dict[int, Any]) -> Iterator[tuple[Any, str, Any]]:
    """What is shared on purpose may still run a callable that is not: each, with a path in it."""
    for obj in shared.values():
        if type(obj) is not nn.Parameter or not autograd.is_bare(obj):
            yield from ((obj, path, f) for path, f in _run_by(obj) if id(f) not in shared)


def _run_by(obj: Any) -> Iterator[tuple[str, Any]]:
    """The hooks of a module or a tensor, and the callables stored on it, with their paths in it."""
    for name, table in modules.hook_tables(obj):
        named = ((name and f"{name}.{key}", hook) for key, hook in table.items())
        yield from ((path, hook) for path, hook in named if callable(hook))
    for name, value in _graph.attributes(obj).items() if is_a(obj, nn.Module) else ():
        is_function = closures.is_holder(value) and not is_a(value, weakref.ref)
        if callable(value) and (is_function or name == "forward"):
            yield name, value


def leaves_behind(tensor: Tensor) -> Iterator[Any]:
    """The leaves that a backward pass from `tensor` would reach, nearest first."""
    if (last := autograd.history(tensor)) is None:
        return iter(())
    nodes = _graph.reach([last], lambda node: (before for before, _ in node.next_functions))
    return (leaf for node in nodes if is_a(leaf := getattr(node, "variable", None), Tensor))


def routes(
    start: Any,
    stops_at: Callable[[Any], bool],
    visited: Visited | None = None,
    searched: Visited | None = None,
) -> Iterator[Route]:
    """Each object that `start` can reach, nearest first. Does not look inside a stop.

    It fills in `visited`, and skips what has been `searched` before.
    """
    visited, searched = {} if visited is None else visited, searched or {}
    first = id(start), math.inf, frozenset[str]()
    # An object waits once, however many ways bring it new names meanwhile.
    waiting = OrderedDict({first: (start, "", set[str]())})
    while waiting:
        key, (obj, through, arrived) = waiting.popitem(last=False)
        _, depth, origin = key
        before = visited.get(key) or searched.get(key)
        attributes = frozenset(arrived.union(before[1]) if before else arrived)
        visited[key] = obj, attributes
        is_code = type(obj) in (types.FunctionType, types.MethodType)
        for value, label, names, levels in _steps(obj, attributes, depth):
            if type(value) in _graph.SCALARS or value is start:
                continue
            key = id(value), levels, names if is_code else origin
            if key in waiting:
                waiting[key][2].update(names)
            elif not (before := visited.get(key) or searched.get(key)) or not names <= before[1]:
                yield Route(value, label or through)
                if stops_at(value):
                    visited[key] = value, names
                else:
                    waiting[key] = value, label or through, set(names)


class Source:
    """The one rule for whether something in a copy reaches its source."""

    def __init__(
        self,
        owns: Callable[[Any], bool],
        copy_owns: Callable[[Any], bool],
        memory: Callable[[], Iterable[tuple[Any, Any]]],
    ) -> None:
        """
        Args:
            copy_owns: true also for what is shared on purpose.
            memory: lists the source's own tensors and arrays, each with the part that it is of.
        """
        self._owns, self._copy_owns, self._list_memory = owns, copy_owns, memory
        # What has been found to lead nowhere, so that a log which many hooks hold is searched once.
        self._clean: Visited = {}

    @forks.cached_property
    def _memory(self) -> overlap.Atlas[tuple[Any, Any]]:
        # The labels hold each block: unpacked weights are temporaries, whose address is used again.
        return overlap.Atlas((block, (block, part)) for block, part in self._list_memory())

    def part_under(self, obj: Any) -> Any:
        """The part in whose memory `obj` lies, or None."""
        found = self._memory.find(obj) if overlap.has_memory(obj) else None
        return found and found[1]

    def routes_from(self, start: Any) -> list[Route]:
        """The shortest way from a callable to each part that it reaches, nearest first."""

        def is_settled(obj: Any) -> bool:
            return not closures.is_holder(obj) and (self._copy_owns(obj) or self._owns(obj))

        found: dict[int, Route] = {}
        visited: Visited = {}
        ways = routes(start, is_settled, visited, self._clean)
        for obj, through in itertools.chain([Route(start, "a direct call")], ways):
            if (part := self._part_tied_to(obj)) is not None:
                found.setdefault(id(part), Route(part, through))
        if not found:
            self._clean.update(visited)
        return list(found.values())

    def _part_tied_to(self, obj: Any) -> Any:
        if closures.is_holder(obj) or _graph.is_value(obj) or self._copy_owns(obj):
            return None
        if self._owns(obj):
            return None if handles.is_handle(type(obj)) else obj
        if (part := self.part_under(obj)) is not None:
            return part
        leaves = leaves_behind(obj) if is_a(obj, Tensor) else ()
        return next((t for t in leaves if self._owns(t) and not self._copy_owns(t)), None)


def _steps(obj: Any, attributes: frozenset[str], depth: float) -> Iterator[_Step]:
    """What `obj` leads to, given the attribute names that the code which reached it uses."""
    cls = type(obj)
    if cls is types.FunctionType:
        yield from _function_steps(obj)
        return
    if cls is types.MethodType and type(function := obj.__func__) is types.FunctionType:
        attributes = bytecode.names_in(function.__code__).attributes | _attributes_used(function)
    if issubclass(cls, closures.HOLDERS):
        # `update_wrapper` gives one function's annotations to all of its wrappers.
        own = _graph.attributes(obj)
        labels = {id(own.get(name)) for name in functools.WRAPPER_ASSIGNMENTS} if own else ()
        values = [value for _, value in closures.captures(obj) if id(value) not in labels]
        yield from ((value, "", attributes, depth) for value in values)
        return
    if issubclass(cls, _graph.CONTAINERS) and not issubclass(cls, nn.Module) and depth:
        yield from ((value, "", attributes, depth - 1) for value in _graph.values_of(obj))
        return
    if issubclass(cls, (type, types.ModuleType)):
        space = vars(obj)
        is_followed = not classes.is_library(str(space.get("__module__") or space.get("__name__")))
        values = [space[name] for name in attributes if is_followed and name in space]
    elif issubclass(cls, nn.Module):
        values = _graph.values_of(obj)
    elif issubclass(cls, Tensor) or handles.is_opaque(cls):
        values = []
    else:
        attributes = _through_methods(cls, attributes)
        values = [value for name, value, _ in _graph.parts(obj) if name in attributes]
    yield from ((value, "", attributes, math.inf) for value in values)


def _through_methods(cls: type, attributes: frozenset[str]) -> frozenset[str]:
    """These names, and all that the methods and properties among them go on to use."""
    namespaces = list(map(classes.namespace_of, classes.bases_of(cls)))
    found, pending = attributes, attributes | {"__call__"}
    while pending:
        # Overridden ones too, which `super()` reaches.
        members = (space[name] for space in namespaces for name in pending.intersection(space))
        pending = frozenset().union(*map(_attributes_used, members)) - found
        found = found | pending if pending else found
    return found


def _attributes_used(member: Any) -> set[str]:
    """By the user's code in a method or a property, behind any decorators."""
    if type(member) is property:
        member = member.fget
    elif type(member) is functools.cached_property:
        member = member.func
    return {name for names in bytecode.names_behind([member]) for name in names.attributes}


def _function_steps(function: types.FunctionType) -> Iterator[_Step]:
    if not classes.is_users(function):
        yield from ((value, "", frozenset(), 0) for _, value in closures.captures(function))
        return
    names = bytecode.names_in(function.__code__)
    for name, value in closures.captures(function):
        yield value, name and f"the variable {name!r}", names.attributes, names.depths.get(name, 0)
    for name in sorted(names.globals & function.__globals__.keys()):
        value = function.__globals__[name]
        # A helper from another file has other globals, and following those has no end.
        if type(value) is not types.FunctionType or value.__globals__ is function.__globals__:
            yield value, f"the global {name!r}", names.attributes, names.depths[name]
