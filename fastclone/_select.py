"""Selectors: the ways in which `share`, `drop` and `skip` name parts of an object."""

from __future__ import annotations

import difflib
import enum
import re
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from . import _graph
from ._adapters import loading, script, stock, wrappers
from ._graph import is_a

Selector: TypeAlias = (
    "str | type | nn.Module | Tensor | Callable[[str, Any], bool] | Iterable[Selector]"
)

# An object is searched under this many of its names. Submodules are searched under all of theirs,
# but references in every direction could give an object more paths than there is time for.
_MOST_ALIASES = 8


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
    root: object, selector: Selector | None, option: str, also: Iterable[object] = ()
) -> list[Match]:
    """Raises if a path or an object matches nothing, in `root` or in what is `also` searched."""
    selectors = list(_flatten(selector, option))
    if not selectors:
        return []
    places = list(_places(root))
    everywhere = places + [place for other in also for place in _places(other)]
    by_identity: dict[int, list[Match]] = {}
    for place in everywhere:
        by_identity.setdefault(id(place.value), []).append(place)
    matches: list[Match] = []
    for one in selectors:
        if isinstance(one, str):
            named = [place for place in everywhere if place.names]
            matches += _match_path(root, named, one, option)
        elif is_a(one, type):
            matches += (place for place in places if _is_instance(place.value, one))
        elif one is frozen:
            is_parameter = script.parameter_test(place.value for place in places)
            matches += (p for p in places if is_parameter(p.value) and not p.value.requires_grad)
        elif not is_a(one, (nn.Module, Tensor)):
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


def _flatten(selector: Any, option: str) -> Iterator[Any]:
    if isinstance(selector, str) or is_a(selector, Tensor) or callable(selector):
        yield selector
    elif isinstance(selector, Iterable) and not isinstance(selector, (bytes, bytearray)):
        for inner in selector:
            yield from _flatten(inner, option)
    elif selector is not None:
        raise TypeError(
            f"{option} takes a path, a type, a module, a tensor, a function (path, obj) or an "
            f"iterable of these, not {type(selector).__qualname__}"
        )


def _is_instance(obj: object, cls: type) -> bool:
    # A tensor subclass counts as a Parameter by a flag that only `isinstance` reads.
    return isinstance(obj, cls) if is_a(obj, Tensor) else is_a(obj, cls)


def _match_path(root: object, places: list[Match], pattern: str, option: str) -> list[Match]:
    fits = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL).fullmatch
    found = [p for p in places if fits(p.path) or fits(wrappers.without_wrappers(p.path))]
    if not found and "*" not in pattern and pattern.rpartition(".")[2] not in stock.MODULE_FIELDS:
        # A path from an error, a warning or `audit` may lead through bookkeeping, to a hook.
        found = [p for p in _places(root, private_path=pattern) if p.names and p.path == pattern]
    if not found:
        near = difflib.get_close_matches(pattern, [place.path for place in places], cutoff=0.5)
        raise ValueError(f"{option}={pattern!r} matches nothing.{_suggestion(near)}")
    return found


def _suggestion(paths: list[str]) -> str:
    return f" Did you mean {' or '.join(map(repr, paths))}?" if paths else ""


def _places(root: object, private_path: str = "") -> Iterator[Match]:
    """The root, then every public part under each of its names, and those along `private_path`.

    No path passes an object twice.
    """
    entries: Counter[int] = Counter()
    stack = [(Match("", (), root, ()), False)]
    while stack:
        place, is_submodule = stack.pop()
        yield place
        obj = place.value
        if type(obj) in _graph.SCALARS:
            continue
        entries[id(obj)] += 1
        if entries[id(obj)] > _MOST_ALIASES and not is_submodule:
            continue
        holders = (*place.holders, id(obj))
        children = _graph.attributes(obj).get(stock.SUBMODULES) if is_a(obj, nn.Module) else None
        for name, value, public in reversed(_graph.parts(obj)):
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
    items = (part.value for part in _graph.parts(obj)) if is_a(obj, _graph.CONTAINERS) else ()
    wanted = (nn.Module, Tensor, *_graph.CONTAINERS)
    return [item for item in items if is_a(item, wanted) and not _graph.is_value(item)]


def selected_objects(matches: Iterable[Match]) -> dict[int, Any]:
    """By `id`, with their contents."""
    found: dict[int, Any] = {}
    for match in matches:
        if id(match.value) not in found and not _graph.is_value(match.value):
            found.update((id(obj), obj) for obj in contents(match.value, match.holders))
    return found
