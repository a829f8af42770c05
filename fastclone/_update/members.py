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


def _kind(side: Any) -> str:
    is_group = isinstance(side, (list, tuple))
    return f"a group of {len(side)}" if is_group else f"one {type(side).__qualname__}"


def _nested_keys(target: Any, source: Any) -> list[Any]:
    if not (isinstance(target, Mapping) and isinstance(source, Mapping)) or are_tensors(
        target.values()
    ):
        return []
    return [
        key
        for key, value in target.items()
        if isinstance(value, (nn.Module, Mapping)) and key in source and source[key] is not None
        if not str(key).endswith(loading.EXTRA_STATE)
    ]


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
    roots, names, tensors = (member.target, member.source.value), None, []
    for root, state in zip(roots, (ours, theirs), strict=True):
        if state:
            first = {id(tensor): name for name, tensor in reversed(state.parameters.items())}
            root = {name: t for name, t in state.parameters.items() if first[id(t)] is name}
        names = names or (list(map(str, root)) if isinstance(root, Mapping) else None)
        tensors.append(list(root.values()) if isinstance(root, Mapping) else root)
    if len(tensors[0]) != len(tensors[1]):
        what = f"{len(tensors[0])} tensors in the target, but {len(tensors[1])} in the source"
        problems.append((member.path, what))
        tensors = [[], []]
    names = names or list(map(str, range(len(tensors[0]))))
    sides = zip(roots, tensors, (ours, theirs), strict=True)
    ours, theirs = (
        ListedState(r, dict(zip(names, t, strict=False)), s.managers if s else [])
        for r, t, s in sides
    )
    return ours, theirs
