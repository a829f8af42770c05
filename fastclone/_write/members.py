"""Splits the two sides of an in-place call into members that are paired one with one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import wrong_type
from .._graph import join, overlap
from .._internals import loading
from .._internals.handles import Opaque
from .by_position import Positions
from .checks import Problem
from .listing import DictListing, Listing, ModuleListing, Source, TensorListing
from .roles import Role

# The limit on nesting, without which a group that holds itself would never end.
DEEPEST = 10_000


class Member(NamedTuple):
    """Each side is a module, a state dict, a list of tensors, or an object with a state dict."""

    path: str
    target: Any
    source: Source
    # The keys of a dict that are members of their own.
    nested: frozenset[str] = frozenset()
    # Set if the two sides are modules that have been paired by position already.
    positions: Positions | None = None


def is_item(obj: Any) -> bool:
    """Whether `obj` saves and loads a state dict, as an optimizer does, but is not a module."""
    methods = (getattr(obj, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(obj, (nn.Module, Tensor, Mapping, type)) and all(map(callable, methods))


def listed(side: Any, role: str, opened: Callable[[Any], Any] = lambda item: item) -> Any:
    """`side` with each iterable, such as a generator, made a list, and each item `opened`."""
    result = [side]
    pending = [(result, 0)]
    while pending:
        items, depth = pending.pop()
        _check_depth(depth)
        for at, item in enumerate(items):
            if isinstance(item, (nn.Module, Tensor, Mapping, Source, Opaque)) or is_item(item):
                items[at] = opened(item)
            elif _is_group(item):
                items[at] = inner = list(item)
                pending += [] if are_tensors(inner) else [(inner, depth + 1)]
            else:
                wanted = f"{role} must be a module, a state dict, a tensor, or a sequence of these"
                if isinstance(item, str) and len(items) == 2 and are_tensors(items[1:]):
                    raise TypeError(f"{wanted}, not pairs of names and tensors. Pass dict(pairs)")
                raise wrong_type(wanted, item)
    return result[0]


def _is_group(item: Any) -> bool:
    if overlap.is_array(item):
        return bool(item.dtype.hasobject)
    return isinstance(item, Iterable) and not isinstance(item, (str, bytes, Set))


def _check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise ValueError(f"a group is nested more than {DEEPEST:,} deep, or holds itself")


def are_tensors(items: Iterable[Any]) -> bool:
    return all(issubclass(cls, Tensor) for cls in set(map(type, items)))


def members(path: str, target: Any, source: Source, problems: list[Problem]) -> Iterator[Member]:
    pending = [(path, target, source, 0)]
    while pending:
        path, target, source, depth = pending.pop()
        _check_depth(depth)
        source = source.value if isinstance(source.value, Source) else source
        target, value = _in_like_forms(target, source.value)
        lists = [side for side in (target, value) if _is_list(side)]
        keys: list[Any] = []
        if is_item(target):
            yield Member(path, target, source)
        elif _is_dict(target) and is_item(value):
            saved = source.save(value, "")
            pending.append((path, target, source._replace(value=saved), depth + 1))
        elif not issubclass(type(value), (nn.Module, Mapping, list, tuple, Listing)):
            problems.append(unlike_members(path, target, value))
        elif all(map(are_tensors, lists)):
            keys = _nested_keys(target, value)
            yield Member(path, target, source._replace(value=value), frozenset(map(str, keys)))
        elif len(lists) == 2 and len(target) == len(value):
            dropped = source.dropped_places.get(id(value), ())
            keys = [at for at in range(len(target)) if str(at) not in dropped]
        else:
            problems.append(unlike_members(path, target, value))
        pending += (
            (join(path, str(key)), target[key], source._replace(value=value[key]), depth + 1)
            for key in reversed(keys)
        )


def _in_like_forms(*sides: Any) -> Iterable[Any]:
    if any(isinstance(side, Tensor) for side in sides):
        return ([side] if isinstance(side, Tensor) else side for side in sides)
    if any(_is_list(side) and not are_tensors(side) for side in sides):
        return (list(side) if isinstance(side, nn.ModuleList) else side for side in sides)
    return sides


def _is_list(side: Any) -> bool:
    return isinstance(side, (list, tuple)) and not isinstance(side, nn.Module)


def _is_dict(side: Any) -> bool:
    return isinstance(side, Mapping) and not isinstance(side, nn.Module)


def unlike_members(path: str, *sides: Any) -> Problem:
    kinds = (f"a group of {len(s)}" if _is_list(s) else type(s).__qualname__ for s in sides)
    what = "{} in the target, but {} in the source".format(*kinds)
    return path, f"{what}. Pass the same members on both sides, in the same order"


def _nested_keys(target: Any, source: Any) -> list[Any]:
    if not (_is_dict(target) and _is_dict(source)) or are_tensors(target.values()):
        return []
    return [
        key
        for key, value in target.items()
        if _is_member(value) and source.get(key) is not None and not loading.is_extra_state(key)
    ]


def _is_member(value: Any) -> bool:
    """Whether a dict's entry is written in place. Numbers and packed weights are replaced."""
    if _is_list(value):
        weights = (isinstance(v, Tensor) and not v.is_quantized for v in value)
        parts = (isinstance(v, nn.Module) or is_item(v) for v in value)
        return bool(value) and (all(weights) or any(parts))
    return isinstance(value, (nn.Module, Mapping)) or is_item(value)


def listings_of(
    member: Member, roles: tuple[int, int], problems: list[Problem], prefix: str = ""
) -> tuple[Listing, Listing]:
    """Both sides under the same names, which for modules begin with `prefix`."""
    target, source = member.target, member.source
    value, dropped_places = source.value, source.dropped_places
    by_position = _is_list(target) or _is_list(value)
    wanted = Role.LOADS if by_position else Role.LOADS | Role.SAVES
    ours: Listing | None = None
    theirs: Listing | None = None
    if isinstance(target, nn.Module):
        ours = ModuleListing(target, prefix, roles[0] & wanted).run_savers()
    if isinstance(value, nn.Module):
        theirs = ModuleListing(value, prefix, roles[1] & wanted, dropped_places)
        theirs.run_savers(source.save)
    elif isinstance(value, Listing):
        theirs = value
    if by_position:
        return _by_position(member, ours, theirs, problems)
    if ours is None:
        ours = DictListing(target, theirs or DictListing(value, None))
        ours.parameters = _parameters_among(ours.values, theirs)
    if theirs is None:
        theirs = DictListing(value, ours, dropped_places.get(id(value), ()), is_source=True)
        theirs.dropped |= member.nested
    return ours, theirs


def _parameters_among(entries: dict[str, Any], module: Listing | None) -> dict[str, Any]:
    """The entries that count as parameters: all tensors, unless a module tells them from buffers.

    A key that a saver has made counts too, if the saver has hidden a parameter.
    """
    if module is None:
        return {
            name: value
            for name, value in entries.items()
            if isinstance(value, Tensor)
            if not (name.endswith(loading.EXTRA_STATE) and loading.is_extra_state(name))
        }
    names = list(module.parameters)
    if not module.parameters.keys() <= module.saved.keys():
        made = module.saved.keys() - module.values.keys()
        names += (name for name in made if not loading.is_extra_state(name))
    return {name: entries[name] for name in names if isinstance(entries.get(name), Tensor)}


def _by_position(
    member: Member, ours: Listing | None, theirs: Listing | None, problems: list[Problem]
) -> tuple[Listing, Listing]:
    """Lists both sides by position.

    A module stands for its `parameters()`, and names both sides.
    """
    target, source = member.target, member.source.value
    sides = _in_order(target, ours), _in_order(source, theirs)
    if len(sides[0]) != len(sides[1]):
        what = f"{len(sides[0])} tensors in the target, but {len(sides[1])} in the source"
        advice = "A list is matched by position with a module's parameters(), a state dict by name"
        problems.append((member.path, f"{what}. {advice}"))
        sides = {}, {}
    names = list(map(str, sides[_is_list(target)]))
    values = [dict(zip(names, side.values(), strict=True)) for side in sides]
    return TensorListing(target, values[0], ours), TensorListing(source, values[1], theirs)


def _in_order(side: Any, listing: Listing | None) -> Mapping[Any, Any]:
    if listing is None:
        return side if isinstance(side, Mapping) else dict(enumerate(side))
    if len(set(map(id, listing.parameters.values()))) == len(listing.parameters):
        return listing.parameters
    first = {id(tensor): name for name, tensor in reversed(listing.parameters.items())}
    return {name: t for name, t in listing.parameters.items() if first[id(t)] is name}
