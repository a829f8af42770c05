"""Applies the drops that the memo cannot, by writing None at their paths in the finished copy."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .. import _graph
from .._errors import CloneError, where
from .._graph import is_a, is_like, modules
from .._graph.paths import Place
from .._internals import classes, forks, torch_nn
from .cloner import Context, Replica
from .index import everything_in
from .share import weights_in

# The errors that code raises when it finds None in place of a part.
_ERRORS_FROM_NONE = (AttributeError, LookupError, TypeError)


def drop_by_place(context: Context, replica: Replica) -> None:
    """Writes None for each dropped constant, and each dropped attribute that a hook refilled."""
    drops, cloner = context.selection.drops, replica.cloner
    if not drops or replica.result is None:
        return
    hooked = cloner.hooked() if cloner else []
    blanker = _Blanker(context.source, drops, cloner.memo if cloner else {}, bool(hooked))
    owners = {
        id(old): (old, new)
        for old, new in hooked
        if is_like(old, new) and not is_a(old, _graph.CONTAINERS)
    }
    constants: list[Place] = []
    attributes: dict[tuple[int, int], list[Place]] = defaultdict(list)
    for match in (match for match in drops if match.value is not None):
        if match.is_constant:
            constants.append(match)
        elif match.holders and match.holders[-1] in owners and not match.names[-1].isdigit():
            attributes[match.holders[-1], len(match.names) - 1].append(match)
    for (owner, depth), matches in attributes.items():
        blanker.blanked(*owners[owner], matches, depth)
    if constants:
        replica.result = blanker.blanked(context.source, replica.result, constants, 0)
    if not all(is_a(match.value, Tensor) for match in drops):
        for obj in everything_in(replica.result).values():
            for _, table in modules.hook_tables(obj):
                torch_nn.remove_dropped_hooks(table)


def blame_drops(drops: list[Place], error: Exception, path: str, culprit: Any) -> CloneError | None:
    """The error to raise if torch's code failed because `drop` took a part of `culprit`."""
    if not isinstance(error, _ERRORS_FROM_NONE) or classes.has_users_hook(type(culprit)):
        return None
    if not (lost := next((match for match in drops if id(culprit) in match.holders), None)):
        return None
    return _refusal(lost.path, f"{where(path, culprit)} cannot do without it ({error}), so ")


class _Blanker:
    def __init__(
        self, source: Any, drops: list[Place], memo: dict[Any, Any], is_hooked: bool
    ) -> None:
        self._source, self._memo, self._is_hooked = source, memo, is_hooked
        self._places = {match.names for match in drops}

    def blanked(self, source: Any, copy: Any, matches: list[Place], depth: int) -> Any:
        """Sets each match to None inside `copy`, which lies `depth` names along the matches' paths.

        Returns `copy`, or a new tuple if `copy` is a tuple whose items change.
        """
        if any(len(match.names) == depth for match in matches):
            return None
        by_name: dict[str, list[Place]] = defaultdict(list)
        for match in matches:
            by_name[match.names[depth]].append(match)
        olds, news = _graph.named_parts(source), _graph.named_parts(copy)
        origins = self._origins(source) if self._is_hooked else {}
        changes = {}
        for name, group in by_name.items():
            if name not in news and any(len(match.names) == depth + 1 for match in group):
                if self._is_writable(source, copy, name):
                    _add_blank(source, copy, name)
            elif (part := news.get(name)) is not None:
                group = [match for match in group if self._applies(match, depth, part, origins)]
                new = self.blanked(olds.get(name), part, group, depth + 1) if group else part
                if new is not part:
                    changes[name] = new
        items = {n: v for n, v in changes.items() if is_a(copy, tuple) and n.isdigit()}
        others = {name: value for name, value in changes.items() if name not in items}
        refused = [name for name in others if not self._is_writable(source, copy, name)]
        if type(copy) is torch.Size:
            refused += items
        if refused := refused or _graph.replace(copy, others):
            raise _refusal(by_name[refused[0]][0].path)
        return _graph.tuple_with(copy, items) if items else copy

    def _applies(self, match: Place, depth: int, part: Any, origins: dict[int, list[str]]) -> bool:
        """Whether the drop applies inside `part`, which the copy has at this step of the path."""
        before, name, rest = match.names[:depth], match.names[depth], match.names[depth + 1 :]
        if not rest and weights_in(part):
            # A hook has rebuilt these weights and may have tied them, so the drop is left for
            # `check_applied` to refuse.
            return False
        former = origins.get(id(part), []) if name.isdigit() else []
        if not former or any((*before, n, *rest) in self._places for n in former):
            return True
        # A hook has moved an item that was not selected to this place.
        if _graph.follow(part, rest) is not None:
            raise _refusal(match.path)
        return False

    def _origins(self, source: Any) -> dict[int, list[str]]:
        """The names of each part of `source`, by the `id` of that part's copy."""
        origins = defaultdict(list)
        for name, item, _ in _graph.parts(source):
            origins[id(self._memo.get(id(item), item))].append(name)
        return origins

    def _is_writable(self, source: Any, copy: Any, name: str) -> bool:
        """False if the write would change the source, whose objects a hook may put in the copy."""
        if not self._is_hooked:
            return copy is not source
        own = _graph.attributes(copy)
        registry = _graph.registry_of(copy, name) or _graph.registry_of(source, name)
        written = (copy, own, own.get(registry, own) if registry else own)
        return self._originals.keys().isdisjoint(map(id, written))

    @forks.cached_property
    def _originals(self) -> dict[int, Any]:
        objects = everything_in(self._source)
        return objects | {id(own): own for own in map(_graph.attributes, objects.values())}


def _refusal(path: str, reason: str = "") -> CloneError:
    return CloneError(f"cannot drop {path!r} alone: {reason}let drop= select what holds it.", path)


def _add_blank(source: Any, copy: Any, name: str) -> None:
    """Gives `copy` a None for an attribute of `source` that a hook has left out."""
    own = _graph.attributes(copy)
    if (registry := _graph.registry_of(source, name)) in own:
        own[registry][name] = None
    elif name in _graph.attributes(source):
        own[name] = None
    elif type(copy) is type(source):
        for slot in (slot for slot, _ in _graph.slots(source) if slot.__name__ == name):
            slot.__set__(copy, None)
