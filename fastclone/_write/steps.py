"""The steps of an in-place call, in order: list, pair, check, write."""

from __future__ import annotations

from typing import Any

from torch import nn

from .. import _graph
from .._errors import warn_caller
from .._internals.dynamo import untraced
from . import at_once, by_position, loads
from .by_name import ByName
from .checks import Problem
from .items import add_item
from .listing import Listing, Source
from .members import Member, is_item, listings_of, members
from .names import joined
from .operation import COPY, Operation, Verb
from .plan import Plan
from .skip import Skip, by_member

NO_SKIP = Skip(None)
# Each member's listings, and the names in it that are skipped.
_Resolved = tuple[list[tuple[Listing, Listing] | None], list[set[str]]]


@untraced
def write(target: Any, source: Source, operation: Operation = COPY, skip: Skip = NO_SKIP) -> None:
    """Writes `source` into `target`. Both must have been through `members.listed`."""
    if skip or not (isinstance(target, nn.Module) and isinstance(source.value, nn.Module)):
        return plan_for(target, source, operation, skip).run()
    found = by_position.pair_by_position(target, source.value, operation)
    if not (found and at_once.modules_written(found, operation)):
        plan = Plan(operation, all_ordinary=True)
        add_members(plan, [Member("", target, source, positions=found)])
        plan.run()


def plan_for(target: Any, source: Source, operation: Operation, skip: Skip = NO_SKIP) -> Plan:
    plan = Plan(operation, all_ordinary=True)
    add(plan, "", target, source, skip)
    if plan.spared:
        _warn_if_all_skipped(plan, skip)
    return plan


def add(plan: Plan, path: str, target: Any, source: Source, skip: Skip = NO_SKIP) -> None:
    if isinstance(target, nn.Module) and isinstance(source.value, nn.Module):
        found = [Member(path, target, source)]
    else:
        found = list(members(path, target, source, plan.problems))
    add_members(plan, found, _resolved(plan, skip, target, source, found) if skip else None)


def add_members(plan: Plan, found: list[Member], resolved: _Resolved | None = None) -> None:
    sides = (side for member in found for side in (member.target, member.source.value))
    plan.roots += (side for side in sides if isinstance(side, nn.Module))
    listed, skipped = resolved or ([None] * len(found), [set()] * len(found))
    group = {id(m.source.value): m.target for m in found if type(m.source.value) is type(m.target)}
    loading: list[loads.Load] = []
    for member, listings, names in zip(found, listed, skipped, strict=True):
        if not is_item(member.target):
            loading += _add_member(plan, member, listings, names)
        elif plan.operation.verb is not Verb.COPY:
            kind = type(member.target).__qualname__
            raise TypeError(
                f"a target cannot be a {kind}, except in copy_into. Pass its state_dict()"
            )
        elif "" not in names:
            add_item(plan, member.path, member.target, member.source, group)
    if loading:
        loads.prepare(plan, loading)


def _add_member(
    plan: Plan, member: Member, listings: tuple[Listing, Listing] | None, skipped: set[str]
) -> list[loads.Load]:
    target, source, operation = member.target, member.source, plan.operation
    parts = [("", member)]
    if listings is None and isinstance(target, nn.Module) and isinstance(source.value, nn.Module):
        found = member.positions or by_position.pair_by_position(target, source.value, operation)
        if found is not None:
            by_position.add_positions(plan, member.path, target, found)
            if not found.others:
                return []
            parts = [
                (".".join(names), Member(member.path, ours, source._replace(value=theirs)))
                for names, ours, theirs in found.others
            ]
    by_name, roles = ByName(plan, member.path, source), by_position.roles_for(operation)
    for prefix, part in parts:
        by_name.add(*(listings or listings_of(part, roles, plan.problems, prefix)), skipped)
    by_name.finish()
    return by_name.loads


def _resolved(
    plan: Plan, skip: Skip, target: Any, source: Source, found: list[Member]
) -> _Resolved:
    roles, problems = by_position.roles_for(plan.operation), list[Problem]()
    listed = [None if is_item(m.target) else listings_of(m, roles, problems) for m in found]
    plan.problems += problems
    sides = [(member.path, *both) for member, both in zip(found, listed, strict=True) if both]
    skipped = by_member(skip.paths(target, source.value, sides), [member.path for member in found])
    stems = tuple(m.path and f"{m.path}." for m in found if is_item(m.target))
    inside = [one for one in skip.others if isinstance(one, str) and one.startswith(stems)]
    for member, names in zip(found, skipped, strict=True):
        # A glob or a type that is meant for the model also finds its parameters in the optimizer.
        parts = ((n, _graph.follow(member.target, n.split("."))) for n in sorted(names) if n)
        own = (n for n, part in parts if not isinstance(part, (nn.Module, nn.Parameter)))
        inside += (joined(member.path, name) for name in own) if is_item(member.target) else ()
    for path in inside:
        raise ValueError(
            f"skip={path!r} selects part of an object that loads its whole state at once. Select "
            "all of it, or pass its state_dict() on both sides."
        )
    return listed, skipped


def _warn_if_all_skipped(plan: Plan, skip: Skip) -> None:
    if plan.calls:
        return
    operation = plan.operation
    if not (plan.all_pairs() or plan.last):
        warn_caller("skip= selects everything, so nothing is written.")
    elif not plan.weights and (
        (skip.asks_frozen and any(isinstance(value, nn.Parameter) for value, _ in plan.spared))
        or (operation.averages and not operation.changes_buffers)
    ):
        warn_caller("skip= selects every parameter, so none is written.")
