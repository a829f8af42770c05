"""The entry point of a restore, and the rules for the group that the caller passes."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _graph
from .._graph import ABSENT, is_a
from .._graph.kind import kind_of
from .._internals import classes, wrappers
from .._write import steps, tables, writes
from .._write.checks import shape_complaint
from .._write.listing import Source
from .._write.members import Member, are_tensors, is_item, listed
from .._write.mismatch import RESTORING
from .._write.operation import COPY
from .._write.plan import Plan
from .contents import Contents
from .modules import enter_module, keep_modes, other_class
from .objects import enter_object, pair_parts
from .pending import PendingTuple
from .walk import Scope, Walk, stays

_GROUP = Scope(is_group=True, takes_tensors=True)
# When the target is the run that the snapshot was taken of, a member that has other memory now may
# be the caller's next batch, so it is not written in place.
_SAME_GROUP = Scope(is_group=True)


def restore(target: Any, contents: Contents) -> None:
    plan = Plan(COPY._replace(terms=RESTORING), all_ordinary=True)
    add_restore(plan, "", target, contents)
    plan.run()


def add_restore(plan: Plan, path: str, target: Any, contents: Contents) -> None:
    walk, source = Walk(plan, path, contents, _enter), contents.source
    walk.is_same_run = any(map(contents.originals.is_member, members_of(target, nn.Module)))
    with torch.no_grad():
        _member(walk, target, source.value, None, "", False)
        for part, copy in contents.global_state.values():
            walk.counterpart(part, copy, Scope())
        walk.run()
        walk.finish()
        for holder, name, live, saved in walk.other_forms:
            steps.add(plan, walk.path_of(holder, name), live, source._replace(value=saved))
        if walk.loaders and not plan.problems:
            plan.rehearsals.append(_rehearsal(walk.loaders, source))
    if walk.with_modes:
        plan.later(keep_modes, walk.with_modes, walk.taken)
    if writes.counts_updates():
        plan.later(writes.set_counts, plan.all_pairs(), contents.originals.update_counts)
    walk.close()


def _rehearsal(loaders: list[tuple[Any, Any]], source: Source) -> Plan:
    """A plan that runs loaders on the saved state, so that they refresh what no snapshot holds."""
    plan = Plan(COPY._replace(writes_caches=False))
    steps.add_members(plan, [Member("", live, source._replace(value=old)) for live, old in loaders])
    return plan


def is_record(cls: type) -> bool:
    """Whether instances of `cls` only group their members, as a tuple or a dataclass does."""
    if issubclass(cls, nn.Module):
        return False
    return issubclass(cls, (tuple, list, dict, types.SimpleNamespace)) or dataclasses.is_dataclass(
        cls
    )


def members_of(group: Any, wanted: type) -> list[Any]:
    """The instances of `wanted` in the group, at any depth of records."""

    def members(obj: Any) -> list[Any]:
        values = _graph.values_of(obj) if is_record(type(obj)) else []
        found = {c for c in set(map(type, values)) if is_record(c) or issubclass(c, wanted)}
        return [value for value in values if type(value) in found] if found else []

    return [obj for obj in _graph.reach([group], members) if is_a(obj, wanted)]


def _enter(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    cls = type(saved)
    if issubclass(cls, nn.Module):
        return enter_module(walk, live, saved, scope)
    if scope.is_group and is_item(live) and _has_own_loader(cls):
        walk.loaders.append((live, saved))
    if scope.is_group and is_record(cls) and not kind_of(cls).restore:
        _enter_record(walk, live, saved)
    else:
        enter_object(walk, live, saved, scope)


def _has_own_loader(cls: type) -> bool:
    """Whether `cls` has a loader that may refresh what no snapshot holds.

    A kind's restore needs none.
    """
    return classes.has_foreign_hook(cls, "load_state_dict") and not kind_of(cls).restore


def _member(walk: Walk, live: Any, saved: Any, holder: Any, name: str, can_assign: bool) -> Any:
    """Pairs a member of the group.

    No copy may replace one, as the caller has other names for it.
    """
    if _are_other_forms(live, saved):
        walk.other_forms.append((holder, name, listed(live, "target"), saved))
        return live
    are_sequences = is_a(live, (tuple, list)) and is_a(saved, (tuple, list))
    has_tuple = are_sequences and (is_a(live, tuple) or is_a(saved, tuple))
    if has_tuple and not (can_assign and _has_no_members(live, saved)):
        _pair_sequences(walk, live, saved, holder, name)
        return live
    wanted = walk.counterpart(
        live, saved, _SAME_GROUP if can_assign and walk.is_same_run else _GROUP
    )
    if wanted is live or (type(wanted) is PendingTuple and wanted.is_unchanged()):
        return live
    is_filled = live is None or saved is None
    if not can_assign or (not is_filled and (_is_member(live) or _is_member(saved))):
        walk.complain(holder, name, _why_not(live, saved))
    return wanted


def _has_no_members(live: Any, saved: Any) -> bool:
    found = _graph.reach([live, saved], lambda obj: obj if is_a(obj, (tuple, list)) else ())
    return not any(map(_is_member, found))


def _is_member(obj: Any) -> bool:
    return is_a(obj, nn.Module) or (obj is not ABSENT and is_item(obj) and not stays(obj))


def _why_not(live: Any, saved: Any) -> str:
    if live is ABSENT:
        return "not in the target"
    if _graph.is_value(live) and _graph.is_value(saved) and not is_a(live, type):
        return "a value in a tuple cannot be restored in place. Use a list or a dict"
    if is_a(live, Tensor) and is_a(saved, Tensor) and live.shape != saved.shape:
        return shape_complaint([live.shape], [saved.shape])
    if not _graph.is_like(wrappers.unwrap(live), wrappers.unwrap(saved)):
        return other_class(wrappers.unwrap(live), wrappers.unwrap(saved))
    way_out = "Let drop= select it, or take it from the snapshot's .clone()"
    return f"this {type(live).__qualname__} cannot be restored in place. {way_out}"


def _pair_sequences(walk: Walk, live: Any, saved: Any, holder: Any, name: str) -> None:
    """Pairs two sequences by position, where one is a tuple and so cannot be refilled."""
    dropped = walk.dropped_places.get(id(saved), ())
    for position in range(max(len(live), len(saved))):
        place = (
            (saved, str(position))
            if not _graph.is_value(saved)
            else (holder, _graph.join(name, str(position)))
        )
        if position >= len(saved):
            walk.complain(*place, "not in the snapshot")
        elif position >= len(live):
            walk.complain(*place, "not in the target")
        elif str(position) not in dropped and not stays(saved[position]):
            _member(walk, live[position], saved[position], *place, False)


def _enter_record(walk: Walk, live: Any, saved: Any) -> None:
    ours, theirs = _graph.named_parts(live), _graph.named_parts(saved)
    dropped = walk.dropped_places.get(id(saved), ())
    # A state dict or a list of weights must fit as for any write.
    is_weights = saved is walk.contents.source.value and bool(theirs) and are_tensors(_items(saved))
    for name, held in ours.items():
        is_wanted = _is_member(held) or (is_weights and is_a(held, Tensor))
        if is_wanted and name not in theirs and name not in dropped:
            walk.complain(saved, name, "not in the snapshot")

    def pair(held: Any, old: Any, scope: Scope, key: Any) -> Any:
        return _member(walk, held, old, saved, str(key), not is_weights)

    pair_parts(walk, live, saved, _GROUP, pair=pair)


def _items(record: Any) -> list[Any]:
    contents = tables.contents_of(record) if is_a(record, tables.MUTABLE) else [None]
    return list(contents.values() if type(contents) is dict else contents) or [None]


def _are_other_forms(live: Any, saved: Any) -> bool:
    """Whether the two sides are one state in two forms, such as a module and its state dict."""
    if live is ABSENT or _graph.is_like(live, saved):
        return False
    sides = (live, saved)
    has_module = any(is_a(side, nn.Module) for side in sides)
    is_dict = [isinstance(side, Mapping) and not is_a(side, nn.Module) for side in sides]
    is_listed = any(is_a(side, (list, tuple)) and side and are_tensors(side) for side in sides)
    return bool(
        (isinstance(live, Iterator) and (has_module or is_listed))
        or (has_module and (is_listed or any(is_dict)))
        or (is_dict[1] and (is_dict[0] or is_item(live)))
    )
