"""What `skip` keeps an in-place call from writing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._graph import is_a, overlap
from .._internals import wrappers
from .._select import Selector, flatten, frozen, select, selected_objects
from .listing import Listing
from .names import joined, lineage, nearest, under

# Each member's path, and the listings of its target and of its source.
Sides = list[tuple[str, Listing, Listing]]


class Skip:
    """A `skip` argument. It is resolved once, so that a swap back skips what the swap did."""

    def __init__(
        self, selector: Selector | None, paths: Iterable[str] = (), unfrozen: Iterable[str] = ()
    ) -> None:
        """The `paths` are skipped too, and need not match anything.

        `frozen` passes over the parameters named in `unfrozen`, and adds those that it finds so.
        """
        self.unfrozen = set(unfrozen)
        selectors = list(flatten(selector, "skip"))
        self.asks_frozen = any(one is frozen for one in selectors)
        self.others = [one for one in selectors if one is not frozen]
        self._paths, self._is_resolved = set(paths), not selectors

    def __bool__(self) -> bool:
        return bool(self.asks_frozen or self.others or self._paths)

    def paths(self, target: Any, source: Any, sides: Sides) -> set[str]:
        """The paths to skip.

        Paths and objects may name either side. Types and functions are applied to the target.
        """
        if not self._is_resolved:
            chosen = self._selected(target, source, sides) if self.others else set()
            if self.asks_frozen:
                for path, ours, theirs in sides:
                    found = _frozen(ours, theirs)
                    self.unfrozen.update(joined(path, n) for n in ours.parameters.keys() - found)
                    chosen |= {joined(path, name) for name in found} - self.unfrozen
            self._paths |= chosen | _tied_to(chosen, sides)
            self._is_resolved = True
        return self._paths

    def _selected(self, target: Any, source: Any, sides: Sides) -> set[str]:
        # Saved keys, the modules behind a state dict's keys and wrapped parts have paths too.
        named = [_named(path, listing) for path, *listings in sides for listing in listings]
        known: dict[str, Any] = {}
        for parts in named:
            known |= parts
        if not any(listing.modules for _, *listings in sides for listing in listings):
            for cls in (s for s in self.others if is_a(s, type) and issubclass(s, nn.Module)):
                raise ValueError(
                    f"skip={cls.__qualname__} needs a module on one side, as a state dict has no "
                    "types. Select by path instead."
                )
        chosen = {s for s in self.others if isinstance(s, str) and s in known}
        if others := [s for s in self.others if not (isinstance(s, str) and s in chosen)]:
            known = dict.fromkeys(known)
            for owner in {name.rpartition(".")[0] for name in known} - known.keys():
                known.update(dict.fromkeys(lineage(owner)))
            known.pop("", None)
            matches = select(target, others, "skip", [source, known, wrappers.unwrap(target)])
            chosen.update(wrappers.without_wrappers(match.path) for match in matches)
            # Where the path says what is meant, a tie that only the source has must not add to it.
            objects = selected_objects(m for m in matches if m.path not in known or not m.holder)
            chosen.update(n for parts in named for n, part in parts.items() if id(part) in objects)
        return chosen


def by_member(paths: set[str], members: list[str]) -> list[set[str]]:
    """For each member, the paths relative to it. An empty path stands for the whole member."""
    if members == [""]:
        return [paths]
    found: dict[str, set[str]] = {member: set() for member in members}
    for path in paths:
        # A dict is a member, and so may be those of its entries that are written in place.
        for member in filter(found.__contains__, lineage(path)):
            found[member].add(path[len(member) :].removeprefix("."))
    return [found[member] if nearest(member, paths) is None else {""} for member in members]


def _named(path: str, listing: Listing) -> dict[str, Any]:
    parts = {**listing.modules, **listing.tensors()}
    if listing.saved is not listing.values:
        parts = dict.fromkeys(listing.saved) | parts
    parts.update((name, None) for name, _ in listing.problems if name not in parts)
    return {joined(path, name): part for name, part in parts.items()} if path else parts


def _frozen(ours: Listing, theirs: Listing) -> set[str]:
    """The frozen parameters' names. A wholly frozen target, such as an average, asks the source."""
    asked = ours.parameters
    if not any(parameter.requires_grad for parameter in asked.values()):
        kept = {n: v for n, v in theirs.values.items() if isinstance(v, nn.Parameter)}
        asked = asked | (theirs.parameters or kept)
    return {name for name, parameter in asked.items() if not parameter.requires_grad}


def _tied_to(paths: set[str], sides: Sides) -> set[str]:
    """The other names that the target has for what lies under these paths."""
    tensors: dict[str, Any] = {}
    for path, ours, _ in sides:
        own = ours.tensors()
        tensors |= {joined(path, name): value for name, value in own.items()} if path else own
    overlapping = set(map(id, overlap.candidates(list(tensors.values()))))
    identities = {
        name: _identity(value)
        for name, value in (tensors.items() if overlapping else ())
        if id(value) in overlapping and is_a(value, Tensor)
    }
    ties = {identities[name] for name in under(paths, identities)}
    found = {name for name, identity in identities.items() if identity in ties}
    return found.union(*(_through_repeated_loaders(paths, path, ours) for path, ours, _ in sides))


def _identity(tensor: Tensor) -> object:
    is_solid = overlap.has_memory(tensor) and overlap.fills_its_extent(tensor)
    return overlap.extent(tensor) if is_solid else id(tensor)


def _through_repeated_loaders(paths: set[str], member: str, ours: Listing) -> Iterator[str]:
    """Skips under all paths of a repeated loader what is skipped under one of them."""
    places: dict[int, dict[str, None]] = defaultdict(dict)
    for path, module in ours.loaders:
        places[id(module)][joined(member, path)] = None
    for aliases in (aliases for aliases in places.values() if len(aliases) > 1):
        if any(nearest(alias, paths) is not None for alias in aliases):
            yield from aliases
        for path in paths:
            if (owner := nearest(path, aliases)) is not None:
                yield from (alias + path[len(owner) :] for alias in aliases)
