"""Selectors: the ways in which `share`, `drop` and `skip` name parts of an object."""

from __future__ import annotations

import difflib
import enum
import functools
import inspect
import re
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

from torch import ScriptObject, Tensor, nn

from ._adapters import script_parts as script
from ._graph import objects as _graph
from ._graph.objects import is_a
from ._internals import classes as stock
from ._internals import loading, wrappers

Selector: TypeAlias = (
    "str | type | nn.Module | Tensor | Callable[[str, Any], bool] | Iterable[Selector]"
)

# An object is searched under this many of its names. Submodules are searched under all of theirs,
# but references in every direction could give an object more paths than there is time for.
_MOST_ALIASES = 8
# Never bookkeeping, whatever its name.
_STATE = (nn.Module, Tensor, ScriptObject)
_MEMBERS = (nn.Module, Tensor, *_graph.CONTAINERS)


def frozen(path: str, obj: object) -> bool:
    """Selects the parameters that need no gradient.

    Passed itself, it also selects those of a loaded TorchScript module, which are plain Tensors.
    """
    return isinstance(obj, nn.Parameter) and not obj.requires_grad


class Match(NamedTuple):
    path: str
    names: tuple[str, ...]
    value: Any
    # The `id` of each object on the way to it, from the root on.
    holders: tuple[int, ...]

    @property
    def is_constant(self) -> bool:
        """Whether its place is what is meant: a number or `F.relu` may be in many others."""
        value = self.value
        if type(value) is types.BuiltinFunctionType:
            return value.__self__ is None or is_a(value.__self__, (type, types.ModuleType))
        if type(value) is types.FunctionType:
            return not (value.__closure__ or stock.is_users(value))
        return _graph.is_value(value) or is_a(value, enum.Enum)


def select(
    root: object, selector: Selector | None, option: str, also: Sequence[object] = ()
) -> list[Match]:
    """Raises if a path or an object matches nothing, in `root` or in what is `also` searched."""
    selectors = list(flatten(selector, option))
    if not selectors:
        return []
    enters = _worth_entering(selectors)
    places = list(_places(root, enters))
    everywhere = places + [place for other in also for place in _places(other, enters)]
    named = [place for place in everywhere if place.names]
    by_identity: dict[int, list[Match]] = {}
    for place in everywhere:
        by_identity.setdefault(id(place.value), []).append(place)
    matches: list[Match] = []
    for one in selectors:
        if isinstance(one, str):
            found = _match_path(named, one) or _match_private_path(root, one)
            matches += found or _refuse_path([root, *also], one, option)
        elif is_a(one, type):
            matches += (place for place in places if _is_instance(place.value, one))
        elif one is frozen:
            is_parameter = script.parameter_test(place.value for place in places)
            matches += (p for p in places if is_parameter(p.value) and not p.value.requires_grad)
        elif not is_a(one, (nn.Module, Tensor)) and (id(one) not in by_identity or _takes_two(one)):
            matches += (place for place in places[1:] if one(place.path, place.value))
        elif id(one) in by_identity:
            matches += by_identity[id(one)]
        else:
            alike = [place.path for place in places[1:] if type(place.value) is type(one)]
            raise ValueError(
                f"{option} names a {type(one).__qualname__} that is not part of this object."
                + _suggestion(alike[:3])
            )
    return matches


def flatten(selector: Any, option: str) -> Iterator[Any]:
    """Each path, type, object and function in it."""
    if isinstance(selector, str) or is_a(selector, Tensor) or callable(selector):
        yield selector
    elif isinstance(selector, Iterable) and not isinstance(selector, (bytes, bytearray)):
        for inner in selector:
            yield from flatten(inner, option)
    elif selector is not None:
        raise TypeError(
            f"{option} takes a path, a type, a module, a tensor, a function (path, obj) or an "
            f"iterable of these, not {type(selector).__qualname__}"
        )


def _is_instance(obj: object, cls: type) -> bool:
    # A tensor subclass counts as a Parameter by a flag that only `isinstance` reads.
    return isinstance(obj, cls) if is_a(obj, Tensor) else is_a(obj, cls)


def _takes_two(function: Any) -> bool:
    """Tells a stored `(path, obj)` function from a part that is callable, such as a tokenizer."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(p.kind in positional and p.default is p.empty for p in parameters) == 2


def _spellings(path: str) -> tuple[str, str]:
    return path, wrappers.without_wrappers(path)


def _worth_entering(selectors: list[Any]) -> Callable[[Match], bool]:
    """Spares the search a dataset that no path leads into, or that is selected by its type."""
    patterns = {one for one in selectors if isinstance(one, str)}
    classes = tuple(one for one in selectors if is_a(one, type))
    if not all(isinstance(one, str) or is_a(one, type) for one in selectors):
        return lambda _: True
    stems = {pattern.partition("*")[0] for pattern in patterns}
    above = {
        "",
        *(stem[:end] for stem in stems for end, letter in enumerate(stem) if letter == "."),
    }
    open_ended = tuple(pattern.partition("*")[0] for pattern in patterns if "*" in pattern)

    def enters(place: Match) -> bool:
        obj, paths = place.value, _spellings(place.path)
        if is_a(obj, nn.Module) and (classes or not patterns.isdisjoint(paths)):
            # What a wrapper wraps has the wrapper's path too.
            return True
        if classes and (is_a(obj, (Tensor, *_graph.CONTAINERS)) or not is_a(obj, classes)):
            return True
        return any(path in above or path.startswith(open_ended) for path in paths)

    return enters


def _match_path(places: list[Match], pattern: str) -> list[Match]:
    fits = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL).fullmatch
    return [p for p in places if fits(p.path) or fits(wrappers.without_wrappers(p.path))]


def _match_private_path(root: object, path: str) -> list[Match]:
    """A path from an error, a warning or `audit` may lead through bookkeeping, to a hook."""
    if "*" in path or path.rpartition(".")[2] in stock.MODULE_FIELDS:
        return []
    places = _places(root, _worth_entering([path]), private_path=path)
    return [place for place in places if place.names and place.path == path]


def _refuse_path(roots: list[object], pattern: str, option: str) -> NoReturn:
    paths = [place.path for root in roots for place in _places(root) if place.names]
    near = difflib.get_close_matches(pattern, paths, cutoff=0.5)
    raise ValueError(f"{option}={pattern!r} matches nothing.{_suggestion(near)}")


def _suggestion(paths: list[str]) -> str:
    return f" Did you mean {' or '.join(map(repr, paths))}?" if paths else ""


def _places(
    root: object, enters: Callable[[Match], bool] = lambda _: True, private_path: str = ""
) -> Iterator[Match]:
    """The root, then every public part under each of its names, and those along `private_path`.

    No path passes an object twice.
    """
    entries: Counter[int] = Counter()
    bookkeeping = functools.cache(stock.bookkeeping)
    stack = [(Match("", (), root, ()), False)]
    while stack:
        place, is_submodule = stack.pop()
        yield place
        obj = place.value
        if type(obj) in _graph.SCALARS or not enters(place):
            continue
        entries[id(obj)] += 1
        if entries[id(obj)] > _MOST_ALIASES and not is_submodule:
            continue
        holders = (*place.holders, id(obj))
        is_module = is_a(obj, nn.Module)
        cls: type = type(obj)
        children = _graph.attributes(obj).get(stock.SUBMODULES) if is_module else None
        for name, value, public in reversed(_graph.parts(obj)):
            if is_module and public and name.startswith("_") and not is_a(value, _STATE):
                public = name not in bookkeeping(cls)
            if (public or private_path) and id(value) not in holders:
                path = _graph.join(place.path, name)
                if public or f"{private_path}.".startswith(f"{path}."):
                    part = Match(path, (*place.names, name), value, holders)
                    stack.append((part, type(children) is dict and name in children))


def contents(obj: object, holders: Iterable[int] = ()) -> Iterator[Any]:
    """The object and all that is selected with it, short of a reference back to its `holders`."""
    seen, stack = {id(obj), *holders}, [obj]
    while stack:
        yield (part := stack.pop())
        members = {id(member): member for member in _members(part) if id(member) not in seen}
        seen.update(members)
        stack += reversed(members.values())


def _members(obj: object) -> list[Any]:
    """A module's own containers are left out: they are how it refers to what it does not own."""
    if is_a(obj, nn.Module):
        parameters, buffers, submodules = loading.registries(obj)
        held = (*parameters.values(), *buffers.values(), *_graph.attributes(obj).values())
        children = [child for _, child in submodules.items() if child is not None]
        return [value for value in held if is_a(value, Tensor)] + children
    items = _graph.values_of(obj) if is_a(obj, _graph.CONTAINERS) else ()
    return [
        item for item in items if issubclass(type(item), _MEMBERS) and not _graph.is_value(item)
    ]


def selected_objects(matches: Iterable[Match]) -> dict[int, Any]:
    """By `id`, with their contents."""
    found: dict[int, Any] = {}
    for match in matches:
        if id(match.value) not in found and not _graph.is_value(match.value):
            found.update((id(obj), obj) for obj in contents(match.value, match.holders))
    return found
