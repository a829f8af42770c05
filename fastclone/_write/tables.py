"""Reads and refills the builtin containers, past any methods that a subclass overrides."""

from __future__ import annotations

import operator
from collections import OrderedDict, deque
from collections.abc import Collection
from typing import Any

MUTABLE = (OrderedDict, dict, list, deque, set)


def _base_of(container: Any) -> Any:
    cls = type(container)
    return cls if cls in MUTABLE else next(base for base in MUTABLE if issubclass(cls, base))


def contents_of(container: Any) -> Any:
    """A dict of the container's entries, or a list of its items."""
    base = _base_of(container)
    if type(container) is dict:
        return container.copy()
    return dict(base.items(container)) if issubclass(base, dict) else list(base.__iter__(container))


def contents_by_id(objects: list[Any]) -> dict[int, Any]:
    """`contents_of` each one that is a mutable container."""
    if set(map(type, objects)) == {dict}:
        return dict(zip(map(id, objects), map(dict.copy, objects), strict=True))
    return {id(obj): contents_of(obj) for obj in objects if issubclass(type(obj), MUTABLE)}


def holds(container: Any, contents: Any) -> bool:
    """Whether `container` has the very objects of `contents`, in the same order."""
    now = contents_of(container)
    if type(now) is dict:
        return _are_same_keys(now, contents) and all(
            map(operator.is_, now.values(), contents.values())
        )
    if isinstance(container, set):
        return set(map(id, now)) == set(map(id, contents))
    return len(now) == len(contents) and all(map(operator.is_, now, contents))


def _are_same_keys(ours: Collection[Any], theirs: Collection[Any]) -> bool:
    """Whether the keys match in order. A key may be a tensor, whose `==` compares elements."""
    return len(ours) == len(theirs) and (
        all(map(operator.is_, ours, theirs))
        or all(a is b or (hash(a) == hash(b) and a == b) for a, b in zip(ours, theirs, strict=True))
    )


def refill(container: Any, contents: Any) -> None:
    """Makes `container` hold `contents`. It is not written if it holds them already."""
    if holds(container, contents):
        return
    base = _base_of(container)
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, contents)
        return
    # The dict is emptied only if its order must change, since another thread may be reading it.
    if not _are_same_keys(list(base.__iter__(container)), contents):
        base.clear(container)
    for key, value in contents.items():
        base.__setitem__(container, key, value)
