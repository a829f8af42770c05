"""The one rule for whether something in a copy still reaches its source."""

from __future__ import annotations

import functools
import itertools
import operator
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .. import _graph
from .._internals import autograd, classes, forks, handles
from . import closures, lookups, modules, overlap
from .bytecode import End
from .objects import is_a
from .routes import Route, Search

_OUTLINED = (types.FunctionType, types.CellType, types.MethodType, functools.partial)
_DEEPEST_OUTLINE = 4


def call_of(cls: type) -> types.MethodType | None:
    """The `__call__` that the user wrote for `cls`, if any. None for a module class."""
    call = None if issubclass(cls, nn.Module) else classes.class_attribute(cls, "__call__")
    # Bound to the class, the method leads to the other methods, but to no instance's attributes.
    return types.MethodType(call, cls) if classes.is_users(call) else None


def run_by_shared(shared: dict[int, Any]) -> Iterator[tuple[Any, str, Any]]:
    """The unshared callables that shared objects run, as (object, path in it, callable)."""
    for obj in shared.values():
        if type(obj) is not nn.Parameter or not autograd.is_bare(obj):
            yield from ((obj, path, f) for path, f in _run_by(obj) if id(f) not in shared)


def _run_by(obj: Any) -> Iterator[tuple[str, Any]]:
    """The hooks of a module or a tensor, and the callables stored on it, with their paths in it."""
    for name, table in modules.hook_tables(obj):
        named = ((f"{name}.{key}", hook) for key, hook in table.items())
        yield from ((path, hook) for path, hook in named if callable(hook))
    if not is_a(obj, nn.Module):
        return
    for name, value in _graph.attributes(obj).items():
        is_function = closures.is_holder(value) and not is_a(value, weakref.ref)
        if callable(value) and (is_function or name == "forward"):
            yield name, value


def leaves_behind(tensor: Tensor) -> Iterator[Any]:
    """The leaves that a backward pass from `tensor` would reach, nearest first."""
    if (last := autograd.history(tensor)) is None:
        return iter(())
    nodes = _graph.reach([last], lambda node: (before for before, _ in node.next_functions))
    return (leaf for node in nodes if is_a(leaf := getattr(node, "variable", None), Tensor))


class Source:
    """Tells which objects and memory belong to a source, and which callables reach them."""

    def __init__(
        self,
        owns: Callable[[Any], bool],
        copy_owns: Callable[[Any], bool],
        memory: Callable[[], Iterable[tuple[Any, Any]]],
        shared: Container[int],
    ) -> None:
        """
        Args:
            copy_owns: true also for what is shared on purpose.
                memory: lists the source's tensors and arrays, each with the part that holds it.
            shared: the `id` of all that is shared on purpose.
        """
        self._shared = shared
        self._owns, self._copy_owns, self._list_memory = owns, copy_owns, memory

    @forks.cached_property
    def _memory(self) -> overlap.MemoryMap[tuple[Any, Any]]:
        # The labels keep each block alive: unpacked weights are temporaries, whose addresses would
        # otherwise be reused.
        return overlap.MemoryMap((block, (block, part)) for block, part in self._list_memory())

    def part_under(self, obj: Any) -> Any:
        """The part of the source in whose memory `obj` lies, or None."""
        found = self._memory.find(obj) if overlap.has_memory(obj) else None
        return found and found[1]

    def ties(self, callables: Sequence[Any]) -> Iterator[tuple[int, list[Route]]]:
        """The position of each callable that reaches the source, with a route to each such part."""
        alike: dict[object, list[int]] = defaultdict(list)
        for position, callable_ in enumerate(callables):
            alike[self._outline(callable_, _DEEPEST_OUTLINE)].append(position)
        groups = list(alike.values())
        tied = self._tied([callables[group[0]] for group in groups])
        found = ((position, routes) for at, routes in tied for position in groups[at])
        return iter(sorted(found, key=operator.itemgetter(0)))

    def _outline(self, obj: Any, depth: int) -> object:
        """A key shared by callables that differ only in which of the copy's parts they hold."""
        if (cls := type(obj)) in _graph.SCALARS:
            return None
        if cls not in _OUTLINED:
            return (id(cls),) if not closures.is_holder(obj) and self._copy_owns(obj) else id(obj)
        if not depth or id(obj) in self._shared:
            return id(obj)
        code = (obj.__code__, id(obj.__globals__)) if cls is types.FunctionType else cls
        layout = (len(obj.args), *obj.keywords) if cls is functools.partial else ()
        return code, layout, *[self._outline(held, depth - 1) for _, held in closures.captures(obj)]

    def _tied(self, callables: list[Any]) -> Iterator[tuple[int, list[Route]]]:
        # The callables are searched together, and then by halves if any is tied, so that a large
        # object which they all hold is searched only once.
        pending = [(0, len(callables))] if callables else []
        while pending:
            start, end = pending.pop()
            found = self._routes_from(callables[start:end])
            if end - start > 1:
                middle = (start + end) // 2
                pending += [(middle, end), (start, middle)] if any(found) else []
            elif shortest := {id(route.target): route for route in reversed(list(found))}:
                yield start, list(reversed(shortest.values()))

    def _routes_from(self, starts: Sequence[Any]) -> Iterator[Route]:
        def is_settled(obj: Any) -> bool:
            if closures.is_holder(obj):
                return id(obj) in self._shared
            return self._copy_owns(obj) or self._owns(obj)

        search, direct = Search(is_settled), (Route(start, "a direct call") for start in starts)
        # Routes that count only if the code does more than log (`read`), or only if it writes
        # (`reported`).
        read, reported = list[Route](), list[Route]()
        for route in itertools.chain(direct, search.run(starts)):
            obj, _, use = route
            if closures.is_holder(obj) or _graph.is_value(obj) or self._copy_owns(obj):
                continue
            if self._owns(obj):
                if handles.is_handle(type(obj)):
                    continue
                part, is_certain = obj, use is None or not lookups.reads_only_values(obj, use)
            elif (part := self.part_under(obj)) is not None:
                is_certain = use is None or use.end is End.ASSIGNED
            elif (part := self._leaf_behind(obj)) is not None:
                is_certain = use is None
            else:
                continue
            is_reported = use == ((), End.REPORTED, False)
            if is_certain:
                yield route._replace(target=part)
            else:
                (reported if is_reported else read).append(route._replace(target=part))
        if not search.only_logs:
            yield from read
        if search.writes:
            yield from reported

    def _leaf_behind(self, obj: Any) -> Any:
        leaves = leaves_behind(obj) if is_a(obj, Tensor) else ()
        return next((t for t in leaves if self._owns(t) and not self._copy_owns(t)), None)
