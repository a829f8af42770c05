"""The drops that the memo cannot make, which are written into the finished copy by their place."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

from torch import Tensor, nn

from . import _graph
from ._adapters import stock
from ._errors import CloneError
from ._graph import is_a
from ._index import everything_in
from ._select import Match, contents


def finish(
    drops: list[Match], source: Any, copy: Any, hooked: set[int], memo: dict[Any, Any]
) -> Any:
    """`copy`, with None for each constant, and for each part that a hook has left out or reset.

    `hooked` has the `id` of each object whose class's own hook has run.
    """
    blanker = _Blanker(source, memo, is_hooked=bool(hooked))
    for match in drops:
        if match.value is not None and (match.is_constant or _may_be_reset(source, match, hooked)):
            copy = blanker.blanked(source, copy, match.names, match.path)
    for match in drops:
        _remove_dropped_hooks(copy, match.names)
    return copy


def _may_be_reset(source: Any, match: Match, hooked: set[int]) -> bool:
    if hooked.isdisjoint(match.holders):
        return False
    # A set's members have other positions in its copy.
    holders = (_graph.follow(source, match.names[:end]) for end in range(len(match.names)))
    return not any(is_a(holder, (set, frozenset)) for holder in holders)


class _Blanker:
    def __init__(self, source: Any, memo: dict[Any, Any], is_hooked: bool) -> None:
        self._source, self._memo, self._is_hooked = source, memo, is_hooked

    def blanked(self, source: Any, copy: Any, names: tuple[str, ...], path: str) -> Any:
        """`copy` with None at the end of `names`. A tuple on the way is made anew."""
        if not names or copy is None:
            return None
        name, is_last = names[0], len(names) == 1
        original, part = _graph.follow(source, [name]), _graph.follow(copy, [name])
        if part is None:
            if is_last and self._is_writable(source, copy, name):
                _add_blank(source, copy, name)
            return copy
        if is_last and _has_weights(part):
            # The hook that made them may have tied them, so `Selection.check_applied` refuses.
            return copy
        if name.isdigit() and self._has_moved(source, copy, original, part):
            if _graph.follow(part, names[1:]) is None:
                return copy
            raise _refusal(path)
        new = self.blanked(original, part, names[1:], path)
        if new is part:
            return copy
        if is_a(copy, tuple) and name.isdigit():
            items = [new if str(i) == name else item for i, item in enumerate(copy)]
            return _graph.tuple_like(copy, items)
        if not (self._is_writable(source, copy, name) and _graph.replace(copy, name, new)):
            raise _refusal(path)
        return copy

    def _is_writable(self, source: Any, copy: Any, name: str) -> bool:
        """A hook may have given the copy the source's own objects, or the dicts inside them."""
        if not self._is_hooked:
            return copy is not source
        own = _graph.attributes(copy)
        registry = _graph.registry_of(copy, name) or _graph.registry_of(source, name)
        written = (copy, own, own.get(registry, own) if registry else own)
        return self._originals.keys().isdisjoint(map(id, written))

    def _has_moved(self, source: Any, copy: Any, original: Any, part: Any) -> bool:
        """Whether a hook has filtered or reordered a sequence, so that `part` is another item."""
        sequences = list, tuple, deque
        if not (self._is_hooked and is_a(source, sequences) and is_a(copy, sequences)):
            return False
        if part is self._memo.get(id(original), original):
            return False
        items = [item.value for item in _graph.parts(source)]
        others = (self._memo.get(id(item)) for item in items if item is not original)
        return len(items) != len(_graph.parts(copy)) or any(part is other for other in others)

    @functools.cached_property
    def _originals(self) -> dict[int, Any]:
        objects = everything_in(self._source)
        return objects | {id(own): own for own in map(_graph.attributes, objects.values())}


def _refusal(path: str) -> CloneError:
    return CloneError(f"cannot drop {path!r} alone: let drop= select what holds it.", path)


def _has_weights(obj: Any) -> bool:
    return any(is_a(part, Tensor) and isinstance(part, nn.Parameter) for part in contents(obj))


def _add_blank(source: Any, copy: Any, name: str) -> None:
    """Gives `copy` a None for an attribute or a key of `source` that a hook has left out."""
    own = _graph.attributes(copy)
    if any(part.name == name for part in _graph.parts(copy)):
        return
    if (registry := _graph.registry_of(source, name)) in own:
        own[registry][name] = None
    elif name in _graph.attributes(source):
        own[name] = None
    elif is_a(source, dict) and is_a(copy, dict):
        for key in _graph.keys_named(source, name):
            copy[key] = None
    elif type(copy) is type(source):
        for slot in (slot for slot, _ in _graph.slots(source) if slot.__name__ == name):
            slot.__set__(copy, None)


def _remove_dropped_hooks(copy: Any, names: tuple[str, ...]) -> None:
    """Takes each None out of the hook tables along a path, as torch would call it."""
    for depth, name in enumerate(names, 1):
        if name in stock.HOOK_TABLES and (table := _graph.follow(copy, names[:depth])):
            for key in [key for key, hook in table.items() if hook is None]:
                del table[key]
