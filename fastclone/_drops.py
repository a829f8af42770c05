"""The drops that the memo cannot make, which are written into the finished copy by their place."""

from __future__ import annotations

from typing import Any

from . import _forks, _graph
from ._adapters import stock
from ._errors import CloneError
from ._graph import is_a
from ._index import everything_in
from ._ownership import is_like
from ._select import Match
from ._selection import has_weights


def finish(
    drops: list[Match], source: Any, copy: Any, hooked: list[tuple[Any, Any]], memo: dict[Any, Any]
) -> Any:
    """`copy`, with None for each constant, and each attribute that its object's hook has reset.

    `hooked` has each object whose class's own hook has run, and what came of it.
    """
    blanker = _Blanker(source, drops, memo, is_hooked=bool(hooked))
    owners = {
        id(old): (old, new)
        for old, new in hooked
        if is_like(old, new) and not is_a(old, _graph.CONTAINERS)
    }
    for match in (match for match in drops if match.value is not None):
        if match.is_constant:
            copy = blanker.blanked(source, copy, match, 0)
        elif match.holders[-1] in owners and not match.names[-1].isdigit():
            blanker.blanked(*owners[match.holders[-1]], match, len(match.names) - 1)
    for match in drops:
        _remove_dropped_hooks(copy, match.names)
    return copy


class _Blanker:
    def __init__(
        self, source: Any, drops: list[Match], memo: dict[Any, Any], is_hooked: bool
    ) -> None:
        self._source, self._memo, self._is_hooked = source, memo, is_hooked
        self._places = {match.names for match in drops}

    def blanked(self, source: Any, copy: Any, match: Match, depth: int) -> Any:
        """`copy`, which lies `depth` names along the path, with None at the end of it.

        A tuple on the way is made anew.
        """
        if depth == len(match.names) or copy is None:
            return None
        name, *rest = match.names[depth:]
        part = _graph.follow(copy, [name])
        if part is None:
            if not rest and self._is_writable(source, copy, name):
                _add_blank(source, copy, name)
            return copy
        if not rest and has_weights(part):
            # The hook that made them may have tied them, so `Selection.check_applied` refuses.
            return copy
        if self._is_kept_item(source, part, match, depth):
            if _graph.follow(part, rest) is None:
                return copy
            raise _refusal(match.path)
        new = self.blanked(_graph.follow(source, [name]), part, match, depth + 1)
        if new is part:
            return copy
        if is_a(copy, tuple) and name.isdigit():
            items = [new if str(i) == name else item for i, item in enumerate(copy)]
            return _graph.tuple_like(copy, items)
        if not (self._is_writable(source, copy, name) and _graph.replace(copy, name, new)):
            raise _refusal(match.path)
        return copy

    def _is_writable(self, source: Any, copy: Any, name: str) -> bool:
        """A hook may have given the copy the source's own objects, or the dicts inside them."""
        if not self._is_hooked:
            return copy is not source
        own = _graph.attributes(copy)
        registry = _graph.registry_of(copy, name) or _graph.registry_of(source, name)
        written = (copy, own, own.get(registry, own) if registry else own)
        return self._originals.keys().isdisjoint(map(id, written))

    def _is_kept_item(self, source: Any, part: Any, match: Match, depth: int) -> bool:
        """Whether `part` is an item that was not selected, which a hook has moved to this place."""
        if not (self._is_hooked and match.names[depth].isdigit()):
            return False
        places = {
            (*match.names[:depth], name, *match.names[depth + 1 :])
            for name, item, _ in _graph.parts(source)
            if self._memo.get(id(item), item) is part
        }
        return bool(places) and places.isdisjoint(self._places)

    @_forks.cached_property
    def _originals(self) -> dict[int, Any]:
        objects = everything_in(self._source)
        return objects | {id(own): own for own in map(_graph.attributes, objects.values())}


def _refusal(path: str) -> CloneError:
    return CloneError(f"cannot drop {path!r} alone: let drop= select what holds it.", path)


def _add_blank(source: Any, copy: Any, name: str) -> None:
    """Gives `copy` a None for an attribute of `source` that a hook has left out."""
    own = _graph.attributes(copy)
    if any(part.name == name for part in _graph.parts(copy)):
        return
    if (registry := _graph.registry_of(source, name)) in own:
        own[registry][name] = None
    elif name in _graph.attributes(source):
        own[name] = None
    elif type(copy) is type(source):
        for slot in (slot for slot, _ in _graph.slots(source) if slot.__name__ == name):
            slot.__set__(copy, None)


def _remove_dropped_hooks(copy: Any, names: tuple[str, ...]) -> None:
    """Takes each None out of the hook tables along a path, as torch would call it."""
    for depth, name in enumerate(names, 1):
        if name in stock.HOOK_TABLES and (table := _graph.follow(copy, names[:depth])):
            for key in [key for key, hook in table.items() if hook is None]:
                del table[key]
