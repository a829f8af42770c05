"""Selectors: the ways in which `share`, `drop` and `skip` name parts of an object."""

from __future__ import annotations

import difflib
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

from torch import Tensor, nn

from . import _graph
from ._errors import set_note, where
from ._graph import is_a, join, modules, paths
from ._graph.paths import Place
from ._internals import torch_nn, wrappers

Selector: TypeAlias = (
    "str | type | nn.Module | Tensor | Callable[[str, Any], bool] | Iterable[Selector]"
)

_MEMBERS = (nn.Module, Tensor, *_graph.CONTAINERS)


def frozen(path: str, obj: object) -> bool:
    """Selects the parameters that need no gradient. Pass it to `share=`, `drop=` or `skip=`.

    Passed itself, it also selects those of a loaded TorchScript module, which are plain Tensors.

    Args:
        path: where `obj` lies, as `named_parameters()` spells it.
        obj: any part of the object that is being searched.

    Examples:
        >>> model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
        >>> copy = fastclone.clone(model, share=fastclone.frozen)
        >>> copy[0].weight is model[0].weight, copy[1].weight is model[1].weight
        (True, False)
    """
    return isinstance(obj, nn.Parameter) and not obj.requires_grad


def flatten(selector: Any, option: str) -> Iterator[Any]:
    """Each path, type, object and function in `selector`."""
    if isinstance(selector, str) or is_a(selector, Tensor) or callable(selector):
        yield selector
    elif isinstance(selector, Iterable) and not isinstance(selector, (bytes, bytearray)):
        for inner in selector:
            yield from flatten(inner, option)
    elif selector is not None:
        hint = f". For a position, pass {str(selector)!r}" if type(selector) is int else ""
        raise TypeError(
            f"{option} takes a path, a type, a module, a tensor, a function (path, obj) or an "
            f"iterable of these, not {type(selector).__qualname__}{hint}"
        )


def select(
    root: object, selector: Selector | None, option: str, also: Sequence[object] = ()
) -> list[Place]:
    """The places that `selector` matches in `root`.

    Raises if a path or an object matches nothing, either in `root` or in what is `also` searched.
    """
    selectors = list(flatten(selector, option))
    if not selectors:
        return []
    patterns = paths.Patterns(one for one in selectors if isinstance(one, str))
    kinds = tuple(one for one in selectors if is_a(one, type))
    others = [one for one in selectors if not isinstance(one, str) and not is_a(one, type)]
    enters = None if others else _worth_entering(patterns, kinds)
    may_ask = any(one is not frozen and not is_a(one, (nn.Module, Tensor)) for one in others)
    wants_scalars = may_ask or any(issubclass(cls, kinds) for cls in _graph.SCALARS)
    endings = ("",) if wants_scalars else patterns.endings
    own = paths.places(root, enters, endings)
    everywhere = own + [place for other in also for place in paths.places(other, enters, endings)]
    matches = [place for place in own if _is_instance(place.value, kinds)] if kinds else []
    for pattern, found in patterns.match(everywhere).items():
        matches += found or _private_place(root, pattern) or _refuse([root, *also], pattern, option)
    by_identity: dict[int, list[Place]] = {id(one): [] for one in others if one is not frozen}
    if by_identity:
        for place in everywhere:
            if id(place.value) in by_identity:
                by_identity[id(place.value)].append(place)
    for one in others:
        if one is frozen:
            matches += _frozen_places(own)
        elif not is_a(one, (nn.Module, Tensor)) and not by_identity[id(one)]:
            matches += (place for place in own[1:] if _ask(one, place, option))
        elif not by_identity[id(one)]:
            alike = [place.path for place in own[1:] if type(place.value) is type(one)]
            what = f"{option} names a {type(one).__qualname__} that is not part of this object."
            raise ValueError(what + _suggestion(alike[:3]))
        else:
            chosen = _chosen_by(one, own) if type(one) is types.FunctionType else None
            matches += by_identity[id(one)] if chosen is None else chosen
    return matches


def _ask(function: Any, place: Place, option: str) -> Any:
    try:
        return function(place.path, place.value)
    except Exception as error:
        asked = f"while asking the function in {option}= about {where(place.path, place.value)}"
        set_note(error, f"{asked}. It is called with (path, obj) for every part, not only tensors.")
        raise


def _chosen_by(function: Any, places: list[Place]) -> list[Place] | None:
    """The places chosen by a function that the object holds. None unless it is a predicate."""
    chosen = []
    for place in places[1:]:
        try:
            answer = function(place.path, place.value)
        except TypeError as error:
            # If the traceback has no frame of the function's, the call itself did not fit its
            # signature.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            return None
        if type(answer) is not bool:
            return None
        chosen += [place] * answer
    return chosen


def _frozen_places(places: list[Place]) -> list[Place]:
    found = [p for p in places if issubclass(type(p.value), Tensor) and not p.value.requires_grad]
    plain = [place for place in found if type(place.value) is not nn.Parameter]
    is_parameter = modules.parameter_test(p.holder.value for p in plain if p.holder)
    return [p for p in found if type(p.value) is nn.Parameter or is_parameter(p.value)]


def _is_instance(obj: object, kinds: tuple[type, ...]) -> bool:
    # A tensor subclass counts as a Parameter by a flag that only `isinstance` reads.
    cls = type(obj)
    return issubclass(cls, kinds) or (issubclass(cls, Tensor) and isinstance(obj, kinds))


def _worth_entering(
    patterns: paths.Patterns, kinds: tuple[type, ...]
) -> Callable[[str, Any], bool] | None:
    """A test that skips a dataset which no path leads into, or which is selected by its type."""

    def enters(path: str, obj: Any) -> bool:
        if kinds and (is_a(obj, _MEMBERS) or not is_a(obj, kinds)):
            return True
        # A wrapped module can be named by its wrapper's path too.
        return patterns.lead_below(path, or_to=wrappers.wraps_a_module(type(obj)))

    return None if patterns.lead_everywhere else enters


def _private_place(root: object, path: str) -> list[Place]:
    """The place at a path through private fields, as an error or `audit` gives for a hook."""
    if "*" in path or path.rpartition(".")[2] in torch_nn.MODULE_FIELDS:
        return []

    def on_the_way(place: Place) -> Iterator[Place]:
        for name, value, _ in _graph.parts(place.value):
            if f"{path}.".startswith(f"{join(place.path, name)}."):
                yield Place(join(place.path, name), value, name, place)

    places = _graph.reach([Place("", root, "", None)], on_the_way)
    return [place for place in places if place.holder and place.path == path]


def _refuse(roots: list[object], pattern: str, option: str) -> NoReturn:
    known = [place.path for root in roots for place in paths.places(root)[1:]]
    near = difflib.get_close_matches(pattern, known, cutoff=0.5)
    if any(path.endswith(f".{pattern}") for path in known):
        near = [f"*.{pattern}", *near[:2]]
    if pattern == frozen.__name__:
        hint = " For the parameters that need no gradient, pass fastclone.frozen."
    else:
        hint = _suggestion(near) or " Spell a path as named_parameters() does, or with a *."
    raise ValueError(f"{option}={pattern!r} matches nothing.{hint}")


def _suggestion(near: list[str]) -> str:
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def contents(obj: object, holders: Container[int] = ()) -> Iterator[Any]:
    """The object and all that is selected with it, short of a reference back to its `holders`."""
    return _graph.reach([obj], lambda part: (m for m in _members(part) if id(m) not in holders))


def _members(obj: object) -> list[Any]:
    """The parts selected with `obj`.

    A module's containers are not, as they refer to others' parts.
    """
    if is_a(obj, nn.Module):
        parameters, buffers, submodules = modules.registries(obj)
        held = (*parameters.values(), *buffers.values(), *_graph.attributes(obj).values())
        children = [child for _, child in submodules.items() if child is not None]
        return [value for value in held if issubclass(type(value), Tensor)] + children
    items = _graph.values_of(obj) if is_a(obj, _graph.CONTAINERS) else ()
    return [
        item for item in items if issubclass(type(item), _MEMBERS) and not _graph.is_value(item)
    ]


def selected_objects(matches: Iterable[Place]) -> dict[int, Any]:
    """The matched objects and their contents, by `id`."""
    found: dict[int, Any] = {}
    for match in matches:
        if issubclass(type(value := match.value), Tensor):
            found[id(value)] = value
        elif id(value) not in found and not _graph.is_value(value):
            found.update(_graph.by_id(contents(value, match.holders)))
    return found
