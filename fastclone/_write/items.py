"""Writes an object that is no module but has a state dict: an optimizer, a scheduler, a scaler."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import note_failed_loader
from .._graph import DroppedPlaces, item_name, tuple_like
from .._graph.kind import kind_of
from .listing import Source
from .members import is_item, unlike_members
from .plan import Plan

_LACKING: Any = object()


def add_item(plan: Plan, path: str, target: Any, source: Source, group: dict[int, Any]) -> None:
    """Adds the write of one item. `group` maps each source member's `id` to its target.

    The item's state may refer to those members.
    """
    value = source.value
    if value is target:
        return
    if not (is_item(value) or isinstance(value, Mapping)):
        plan.problems.append(unlike_members(path, target, value))
        return
    if not kind_of(type(target)).write_item(plan, path, target, source):
        add_load(plan, path, target, source, group)


def add_load(plan: Plan, path: str, target: Any, source: Source, group: dict[int, Any]) -> None:
    """Has the target's own `load_state_dict` take a copy of the source's state."""
    value, dropped_places = source.value, source.dropped_places
    saved = value if isinstance(value, Mapping) else value.state_dict()
    state = source.copy_around(saved, group)
    if dropped_places:
        own = dropped_places.get(id(value), set())
        state = _filled(saved, state, target.state_dict(), {**dropped_places, id(saved): own})

    def load() -> None:
        try:
            target.load_state_dict(state)
        except Exception as error:
            note_failed_loader(error, path, target)
            raise

    plan.guarded.append(target)
    plan.calls.append(load)


def _filled(saved: Any, copy: Any, live: Any, dropped_places: DroppedPlaces) -> Any:
    """The copy of `saved`, with the live value in each place that was dropped from it.

    A dict that lacks a dropped entry and has no live counterpart is left out, since half of a
    parameter's state cannot be stepped.
    """
    if type(copy) is not type(saved) or not isinstance(saved, (dict, list, tuple)):
        return copy
    dropped, is_dict = dropped_places.get(id(saved), ()), isinstance(saved, dict)
    entries, held = _entries(copy), _entries(live)
    for position, (key, part) in enumerate(
        zip(list(entries), _entries(saved).values(), strict=True)
    ):
        if item_name(position, key) not in dropped:
            entries[key] = _filled(part, entries[key], held.get(key), dropped_places)
        elif is_dict and not isinstance(live, dict):
            return _LACKING
        else:
            entries[key] = held.get(key, _LACKING if is_dict else None)
    if is_dict:
        copy.clear()
        copy.update((key, value) for key, value in entries.items() if value is not _LACKING)
        return copy
    items = [None if value is _LACKING else value for value in entries.values()]
    return items if isinstance(saved, list) else tuple_like(copy, items)


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, (list, tuple)):
        return dict(enumerate(container))
    return dict(container) if isinstance(container, dict) else {}
