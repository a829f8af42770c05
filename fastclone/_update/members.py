"""Splits the two sides of an in-place call into members that are paired one with one."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._graph import DroppedPlaces, join
from .._internals import loading, wrappers
from .._internals.handles import Opaque
from .._pipeline.steps import plain_clone
from .pairing import Problem
from .state import ListedState, ModuleState, SavedState, State


class Stored(NamedTuple):
    """A source, with what a snapshot knows of it."""

    value: Any
    # What was dropped from it, and is left alone in the target.
    dropped_places: DroppedPlaces = types.MappingProxyType({})
    # Copies a part that the target is to keep, such as extra state.
    copy_out: Callable[[Any], Any] = plain_clone


class Member(NamedTuple):
    """Each side is a module, a state dict or a list of tensors."""

    path: str
    target: Any
    source: Stored
    # The keys of a dict that are members of their own.
    nested: frozenset[str] = frozenset()


def listed(side: Any, role: str) -> Any:
    """With a list in place of each iterable, which may be a generator."""
    if isinstance(side, (nn.Module, Tensor, Mapping, Stored, Opaque)):
        return side
    if not isinstance(side, Iterable) or isinstance(side, (str, bytes, Set)):
        raise TypeError(
            f"{role} must be a module, a state dict, a tensor, or a sequence of these, "
            f"not {type(side).__qualname__}"
        )
    items = list(side)
    return items if are_tensors(items) else [listed(item, role) for item in items]


def are_tensors(items: Iterable[Any]) -> bool:
    return all(issubclass(cls, Tensor) for cls in set(map(type, items)))


def members(path: str, target: Any, stored: Stored, problems: list[Problem]) -> Iterator[Member]:
    stored = stored.value if isinstance(stored.value, Stored) else stored
    source: Any = stored.value
    if isinstance(target, Tensor) or isinstance(source, Tensor):
        target, source = ([s] if isinstance(s, Tensor) else s for s in (target, source))
    elif _is_group(target) or _is_group(source):
        target, source = (list(s) if isinstance(s, nn.ModuleList) else s for s in (target, source))
    lists = [side for side in (target, source) if isinstance(side, (list, tuple))]
    if not issubclass(type(source), (nn.Module, Mapping, list, tuple)):
        problems.append((path, f"the source has a {type(source).__qualname__}"))
    elif all(map(are_tensors, lists)):
        keys = _nested_keys(target, source)
        yield Member(path, target, stored._replace(value=source), frozenset(map(str, keys)))
        for key in keys:
            part = stored._replace(value=source[key])
            yield from members(join(path, str(key)), target[key], part, problems)
    elif len(lists) == 2 and len(target) == len(source):
        dropped = stored.dropped_places.get(id(source), ())
        for at, (ours, theirs) in enumerate(zip(target, source, strict=True)):
            if str(at) not in dropped:
                yield from members(
                    join(path, str(at)), ours, stored._replace(value=theirs), problems
                )
    else:
        what = f"{_kind(target)} in the target, but {_kind(source)} in the source"
        problems.append((path, f"{what}. Pass the same members on both sides"))


def _is_group(side: Any) -> bool:
    return isinstance(side, (list, tuple)) and not are_tensors(side)


def _kind(side: Any) -> str:
    is_listed = isinstance(side, (list, tuple))
    return f"a group of {len(side)}" if is_listed else f"one {type(side).__qualname__}"


def _nested_keys(target: Any, source: Any) -> list[Any]:
    are_dicts = isinstance(target, Mapping) and isinstance(source, Mapping)
    if not are_dicts or are_tensors(target.values()):
        return []
    return [
        key
        for key, value in target.items()
        if _is_member(value) and source.get(key) is not None and not loading.is_extra_state(key)
    ]


def _is_member(value: Any) -> bool:
    """Whether a dict's entry is written in place. Numbers and packed weights are replaced."""
    if isinstance(value, (list, tuple)):
        weights = (isinstance(v, Tensor) and not v.is_quantized for v in value)
        return bool(value) and (all(weights) or any(isinstance(v, nn.Module) for v in value))
    return isinstance(value, (nn.Module, Mapping))


def states_of(member: Member, problems: list[Problem]) -> tuple[State, State]:
    """Both sides, under the same names."""
    target, (source, dropped_places, _) = member.target, member.source
    dropped = dropped_places.get(id(source), ())
    ours: State | None = ModuleState(target, {}) if isinstance(target, nn.Module) else None
    theirs: State | None = (
        ModuleState(source, dropped_places) if isinstance(source, nn.Module) else None
    )
    if isinstance(target, (list, tuple)) or isinstance(source, (list, tuple)):
        return _by_position(member, ours, theirs, problems)
    if ours is None:
        ours = SavedState(target, theirs or SavedState(source, None))
        _add_what_only_a_state_dict_shows(ours, theirs)
        # Two state dicts cannot tell a parameter from a buffer.
        tensors = {name: v for name, v in ours.values.items() if isinstance(v, Tensor)}
        ours.parameters = (
            {n: tensors[n] for n in theirs.parameters if n in tensors} if theirs else tensors
        )
    theirs = theirs or SavedState(source, ours, dropped)
    theirs.dropped |= member.nested
    return ours, theirs


def _add_what_only_a_state_dict_shows(ours: State, theirs: State | None) -> None:
    if theirs and (unknown := ours.values.keys() - theirs.values.keys()):
        saved = wrappers.unwrap(theirs.root).state_dict()
        theirs.values.update((name, saved[name]) for name in unknown if name in saved)


def _by_position(
    member: Member, ours: State | None, theirs: State | None, problems: list[Problem]
) -> tuple[State, State]:
    """A module stands for its `parameters()`, and lends their names to the other side."""
    target, source = member.target, member.source.value
    sides = _in_order(target, ours), _in_order(source, theirs)
    if len(sides[0]) != len(sides[1]):
        what = f"{len(sides[0])} tensors in the target, but {len(sides[1])} in the source"
        problems.append((member.path, what))
        sides = {}, {}
    names = list(map(str, sides[isinstance(target, (list, tuple))]))
    values = [dict(zip(names, side.values(), strict=True)) for side in sides]
    return (
        ListedState(target, values[0], ours.managers if ours else []),
        ListedState(source, values[1], theirs.managers if theirs else []),
    )


def _in_order(side: Any, state: State | None) -> Mapping[Any, Any]:
    if state is None:
        return side if isinstance(side, Mapping) else dict(enumerate(side))
    if len(set(map(id, state.parameters.values()))) == len(state.parameters):
        return state.parameters
    first = {id(tensor): name for name, tensor in reversed(state.parameters.items())}
    return {name: t for name, t in state.parameters.items() if first[id(t)] is name}
