"""What `skip` keeps an in-place call from writing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from .._graph import is_a, overlap
from .._internals import wrappers
from .._select import frozen, select, selected_objects
from .state import ModuleState, State, lineage


def skipped_paths(ours: ModuleState, theirs: State, selectors: list[Any]) -> set[str]:
    """Paths and objects may belong to either side. Types and functions are asked of the target."""
    chosen = _frozen(ours, theirs) if any(one is frozen for one in selectors) else set()
    if others := [one for one in selectors if one is not frozen]:
        chosen |= _selected(ours, theirs, others)
    ties = {_identity(ours, name) for name in under(chosen, ours.values)}
    return chosen | {name for name in ours.values if ties and _identity(ours, name) in ties}


def under(paths: set[str], names: Iterable[str]) -> Iterator[str]:
    return (name for name in names if not paths.isdisjoint(lineage(name)))


def _frozen(ours: ModuleState, theirs: State) -> set[str]:
    """A target that is frozen throughout, as an average is, cannot tell what is being trained."""
    asked = ours.parameters
    if not any(parameter.requires_grad for parameter in asked.values()):
        kept = {n: v for n, v in theirs.values.items() if isinstance(v, nn.Parameter)}
        asked = asked | (theirs.parameters or kept)
    return {name for name, parameter in asked.items() if not parameter.requires_grad}


def _selected(ours: ModuleState, theirs: State, selectors: list[Any]) -> set[str]:
    names = {**ours.values, **theirs.values}
    # Outside state, the modules behind a state dict's keys and wrapped parts have paths too.
    paths = dict.fromkeys(path for name in names for path in lineage(name) if path)
    also = [theirs.root, theirs.values, paths, wrappers.unwrap(ours.root)]
    matches = select(ours.root, selectors, "skip", also)
    chosen = {wrappers.without_wrappers(match.path) for match in matches}
    # Where the path says what is meant, a tie that only the source has must not add to it.
    objects = selected_objects(m for m in matches if m.path not in paths)
    for side in (ours, theirs):
        parts = (*side.modules.items(), *side.values.items())
        chosen.update(name for name, part in parts if id(part) in objects)
    return chosen


def _identity(state: ModuleState, name: str) -> object:
    """Equal for the names of a tie, be it of objects or of memory."""
    if name in state.outside:
        return id(state.modules[state.outside[name]]), name.rpartition(".")[2]
    value = state.values[name]
    is_solid = is_a(value, Tensor) and overlap.has_memory(value) and overlap.fills_its_extent(value)
    return overlap.extent(value) if is_solid else id(value)
