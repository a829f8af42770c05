"""What `skip` keeps an in-place call from writing."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._graph import is_a, join, overlap
from .._internals import wrappers
from .._select import Selector, flatten, frozen, select, selected_objects
from .state import State, lineage, under

# Each member's path, and the state of its target and of its source.
Sides = list[tuple[str, State, State]]


class Skip:
    """A `skip` argument. It is resolved once, so that a swap back skips what the swap did."""

    def __init__(self, selector: Selector | None, paths: set[str] | None = None) -> None:
        selectors = list(flatten(selector, "skip"))
        self.asks_frozen = any(one is frozen for one in selectors)
        self._others = [one for one in selectors if one is not frozen]
        self._paths = paths

    def __bool__(self) -> bool:
        return bool(self.asks_frozen or self._others or self._paths)

    def paths(self, target: Any, source: Any, sides: Sides) -> set[str]:
        """Paths and objects may be of either side. Types and functions are asked of the target."""
        if self._paths is None:
            chosen = self._selected(target, source, sides) if self._others else set()
            for path, ours, theirs in sides if self.asks_frozen else ():
                chosen.update(join(path, name) for name in _frozen(ours, theirs))
            self._paths = chosen | _tied_to(chosen, sides)
        return self._paths

    def _selected(self, target: Any, source: Any, sides: Sides) -> set[str]:
        # Outside state, the modules behind a state dict's keys and wrapped parts have paths too.
        named = [_named(path, state) for path, *states in sides for state in states]
        chosen = {
            s for s in self._others if isinstance(s, str) and any(s in parts for parts in named)
        }
        if others := [s for s in self._others if not (isinstance(s, str) and s in chosen)]:
            known = dict.fromkeys(name for parts in named for name in parts)
            for owner in {name.rpartition(".")[0] for name in known} - known.keys():
                known.update(dict.fromkeys(lineage(owner)))
            known.pop("", None)
            matches = select(target, others, "skip", [source, known, wrappers.unwrap(target)])
            chosen.update(wrappers.without_wrappers(match.path) for match in matches)
            # Where the path says what is meant, a tie that only the source has must not add to it.
            objects = selected_objects(m for m in matches if m.path not in known or not m.holder)
            chosen.update(n for parts in named for n, part in parts.items() if id(part) in objects)
        return chosen


def within(path: str, paths: set[str]) -> set[str]:
    """These paths as the member at `path` spells them. The empty one stands for all of it."""
    if not path or not paths.isdisjoint(lineage(path)):
        return {""} if path else paths
    return {other[len(path) + 1 :] for other in paths if other.startswith(f"{path}.")}


def _named(path: str, state: State) -> dict[str, Any]:
    parts = {**state.modules, **state.values}
    return {join(path, name).rstrip("."): part for name, part in parts.items()} if path else parts


def _frozen(ours: State, theirs: State) -> set[str]:
    """A target that is frozen throughout, as an average is, cannot tell what is being trained."""
    asked = ours.parameters
    if not any(parameter.requires_grad for parameter in asked.values()):
        kept = {n: v for n, v in theirs.values.items() if isinstance(v, nn.Parameter)}
        asked = asked | (theirs.parameters or kept)
    return {name for name, parameter in asked.items() if not parameter.requires_grad}


def _tied_to(paths: set[str], sides: Sides) -> set[str]:
    """The other names that the target has for what lies under these paths."""
    identities: dict[str, object] = {}
    for path, ours, _ in sides:
        tensors = (
            {name: v for name, v in ours.values.items() if name not in ours.outside}
            if ours.outside
            else ours.values
        )
        suspects = set(map(id, overlap.suspects(list(tensors.values()))))
        for name in (
            (n for n, tensor in tensors.items() if id(tensor) in suspects) if suspects else ()
        ):
            tensor = tensors[name]
            is_solid = (
                is_a(tensor, Tensor)
                and overlap.has_memory(tensor)
                and overlap.fills_its_extent(tensor)
            )
            if is_a(tensor, Tensor):
                identities[join(path, name)] = overlap.extent(tensor) if is_solid else id(tensor)
        for name, owner in ours.outside.items():
            identities[join(path, name)] = id(ours.modules[owner]), name.rpartition(".")[2]
    ties = {identities[name] for name in under(paths, identities)}
    return {name for name, identity in identities.items() if identity in ties}
