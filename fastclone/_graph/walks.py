"""The walk over one object graph, and the walk over two side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .objects import SCALARS, Part, by_id, is_a, is_empty, join, named_parts, parts

# Stands for a part that the second graph lacks.
ABSENT: Any = object()


def reach(roots: Iterable[Any], following: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """The roots and all objects that they lead to, each once, nearest first.

    Scalars are left out.
    """
    seen = by_id(roots)
    queue = deque(seen.values())
    while queue:
        yield (obj := queue.popleft())
        for value in following(obj):
            if type(value) not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                queue.append(value)


def walk(root: Any, enters: Callable[[Any], bool] = lambda _: True) -> Iterator[tuple[str, Any]]:
    """`root` and its parts at any depth, nearest first, as (shortest path, object) pairs."""
    paths = {id(root): ""}

    def following(obj: Any) -> Iterator[Any]:
        if not enters(obj):
            return
        for name, value, _ in parts(obj):
            if type(value) not in SCALARS and id(value) not in paths:
                paths[id(value)] = join(paths[id(obj)], name)
                yield value

    return ((paths[id(obj)], obj) for obj in reach([root], following))


class Pair(NamedTuple):
    """The objects that two graphs have at the same path."""

    old: Any
    new: Any
    name: str = ""
    is_public: bool = True
    holders: Pair | None = None

    @property
    def path(self) -> str:
        names, pair = [], self
        while pair.holders is not None:
            names.append(pair.name)
            pair = pair.holders
        return ".".join(reversed(names))


def walk_pairs(
    old: Any,
    new: Any,
    enters: Callable[[Any, Any], bool] = lambda _, __: True,
    parts_of: Callable[[Any], list[Part]] = parts,
    pairs_up: Callable[[Any, Any], bool] | None = None,
) -> Iterator[Pair]:
    """Pairs each part of `old` with the part of `new` at the same path, nearest first.

    Two objects are entered together only once. Without `pairs_up`, the walk stops where `new` has
    nothing. With it, the walk covers all of `old`, and the parts of two objects that `pairs_up`
    rejects get no partner.
    """
    yield (root := Pair(old, new))
    partners: dict[int, Any] = {}
    entered: dict[tuple[int, int], Pair] = {}
    # A dict with objects for keys waits until its keys have been paired elsewhere.
    queue, keyed = deque([root]), deque[Pair]()
    while queue or keyed:
        if queue:
            old, new, _, _, _ = pair = queue.popleft()
            if (id(old), id(new)) in entered or not enters(old, new):
                continue
            entered[id(old), id(new)] = pair
            if pairs_up and not pairs_up(old, new):
                new = None
            elif issubclass(type(old), dict) and not SCALARS.issuperset(map(type, dict.keys(old))):
                keyed.append(pair)
                continue
            theirs = {name: value for name, value, _ in reversed(parts_of(new))}
        else:
            old, new, *_ = pair = keyed.popleft()
            theirs = named_parts(new) | _by_partner(old, new, partners)
        for name, value, is_public in parts_of(old):
            yield (part := Pair(value, other := theirs.get(name, ABSENT), name, is_public, pair))
            if type(value) in SCALARS or is_empty(value):
                continue
            if pairs_up or not (other is None or other is ABSENT):
                partners.setdefault(id(value), other)
                queue.append(part)


def _by_partner(old: Any, new: Any, partners: dict[int, Any]) -> dict[str, Any]:
    """The keys and values of `new`, named by the positions that their keys have in `old`."""
    items = {id(item[0]): item for item in dict.items(new)} if is_a(new, dict) else {}
    found = {}
    for position, key in enumerate(dict.keys(old)):
        if item := items.get(id(partners.get(id(key), key))):
            found[f"keys().{position}"], found[f"values().{position}"] = item
    return found


def follow(root: Any, names: Iterable[str]) -> Any:
    """The object at the end of a path, or None if there is none."""
    for name in names:
        root = named_parts(root).get(name)
    return root
