"""Rolls back a model, an optimizer, a scheduler or a group of them to a snapshot's contents."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._adapters import generators as _generators
from .._adapters.optimizers import state as optimizers
from .._adapters.optimizers.rollback import (
    Rollback,
    group_mismatches,
    is_restored_by_parts,
    prefers_its_loader,
)
from .._graph import objects as _graph
from .._graph.objects import is_a, join
from .._internals import classes as stock
from .._select import Selector
from .._update.state import ModuleState, lineage
from .dropped import Filler
from .plan import Contents, Load, Plan


def restore(target: Any, contents: Contents, skip: Selector | None = None) -> None:
    """Checks all that it can before the first write: a `load_state_dict` may still raise."""
    plan = Plan(target, contents, skip)
    with torch.no_grad():
        _Planner(plan).add_all(target, contents.value)
    plan.update.run()


class _Planner:
    """Finds how each member of a group is restored."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rollback = Rollback(plan, self._add)
        # Optimizers with loaders of their own, which a wrapper may yet turn out to hold.
        self._undecided: list[tuple[str, Any, Any]] = []

    def add_all(self, target: Any, saved: Any) -> None:
        self._add("", target, saved)
        for path, live, old in self._undecided:
            if id(old) not in self._rollback.links:
                self._add_loadable(path, live, old, is_state_dict=False)
        self._rollback.finish()
        self._plan.thaw_loads()

    def _add(self, path: str, target: Any, saved: Any) -> None:
        plan = self._plan
        if target is saved or plan.restored.get(id(saved), (None, None))[1] is target is not None:
            return
        if hasattr(target, "load_state_dict") and not isinstance(saved, Mapping):
            plan.restored[id(saved)] = saved, target
        kind, saved_kind = type(target).__qualname__, type(saved).__qualname__
        if isinstance(target, nn.Module) and isinstance(saved, (nn.Module, Mapping)):
            self._add_module(path, target, saved)
        elif isinstance(target, Tensor):
            plan.update.add_tensor(path, target, saved)
        elif isinstance(target, (tuple, list)) and isinstance(saved, (tuple, list)):
            self._add_sequence(path, target, saved)
        elif kind == saved_kind and is_restored_by_parts(target):
            if prefers_its_loader(target):
                self._undecided.append((path, target, saved))
            else:
                self._rollback.add(path, target, saved)
        elif hasattr(target, "load_state_dict") and (kind == saved_kind or isinstance(saved, dict)):
            self._add_loadable(path, target, saved, is_state_dict=kind != saved_kind)
        elif isinstance(target, MutableMapping) and isinstance(saved, Mapping):
            self._add_members(path, target, saved, plan.dropped(saved, saved), target.__setitem__)
        elif kind != saved_kind:
            plan.problems.append((path, _other_kind(target, saved)))
        elif _generators.is_generator(target):
            self._add_generator(path, target, saved)
        elif isinstance(target, types.SimpleNamespace) or dataclasses.is_dataclass(target):
            assign = functools.partial(object.__setattr__, target)
            fields = _fields(saved)
            self._add_members(path, _fields(target), fields, plan.dropped(saved, fields), assign)
        else:
            way_out = "Let drop= select it, or take it from the snapshot's .clone()"
            plan.problems.append((path, f"a {kind} cannot be restored in place. {way_out}"))

    def _add_module(self, path: str, target: nn.Module, saved: Any) -> None:
        skipped = self._plan.update.add_module(path, target, saved).skipped
        if isinstance(saved, nn.Module):
            for name, live, old in _held_members(target, saved, self._plan.contents):
                if skipped.isdisjoint(lineage(name)):
                    self._add(join(path, name), live, old)

    def _add_generator(self, path: str, target: Any, saved: Any) -> None:
        try:
            self._plan.later(_generators.rewind(target, saved))
        except (RuntimeError, TypeError, ValueError) as error:
            self._plan.problems.append((path, f"it cannot take the snapshot's state ({error})"))

    def _add_loadable(self, path: str, target: Any, saved: Any, is_state_dict: bool) -> None:
        plan = self._plan
        filler, links = Filler(plan.contents.holes), {}
        if is_state_dict:
            state = filler.filled(saved, target.state_dict()) if plan.contents.holes else saved
            if optimizers.has_stock_loader(target) and "param_groups" in state:
                plan.problems += group_mismatches(path, target.param_groups, state["param_groups"])
        else:
            state, links = filler.filled(saved, target).state_dict(), _live_links(target, saved)
        if plan.contents.holes and optimizers.is_state_dict(state):
            state = {**state, "state": _whole_states(state["state"], target, filler)}
        plan.loads.append(Load(path, target, state, filler, links))

    def _add_sequence(self, path: str, target: Any, saved: Any) -> None:
        assign = target.__setitem__ if isinstance(target, list) else None
        dropped = self._plan.dropped(saved, range(len(saved)))
        if assign and all(map(_graph.is_value, (*target, *saved))):
            # Such as a history of losses, which has grown since.
            kept = {n: value for n, value in enumerate(target) if n in dropped}
            self._plan.later(assign, slice(None), [kept.get(n, old) for n, old in enumerate(saved)])
        else:
            self._add_members(
                path, dict(enumerate(target)), dict(enumerate(saved)), dropped, assign
            )

    def _add_members(
        self,
        path: str,
        ours: Mapping[Any, Any],
        saved: Mapping[Any, Any],
        dropped: set[Any],
        assign: Callable[[Any, Any], None] | None,
    ) -> None:
        """A value, such as a step count, is put back by `assign`. A tuple has none."""
        plan = self._plan
        for key in {**ours, **saved}:
            place = join(path, str(key))
            if key not in ours or key not in saved:
                plan.problems.append(
                    (place, f"not in the {'snapshot' if key in ours else 'target'}")
                )
                continue
            if key in dropped:
                continue
            held, old = ours[key], saved[key]
            is_replaced = _graph.is_value(held) or (
                isinstance(held, Tensor) and _graph.is_value(old)
            )
            if not is_replaced or held is old:
                self._add(place, held, old)
            elif assign is not None:
                plan.later(assign, key, plan.contents.thaw(old))
            elif type(held) is not type(old) or held != old:
                what = "a value in a tuple cannot be restored in place. Use a list or a dict"
                plan.problems.append((place, what))


def _other_kind(target: Any, saved: Any) -> str:
    what = f"{type(target).__qualname__} in the target, {type(saved).__qualname__} in the snapshot"
    if isinstance(saved, (tuple, list)):
        return (
            f"{what}. Pass the whole group that the snapshot was taken of, or restore one member "
            "with copy_into(member, snapshot.clone()[position])"
        )
    if isinstance(target, (tuple, list)):
        return f"{what}. Pass only the member that the snapshot was taken of"
    return f"{what}. Restore into a {type(saved).__qualname__}, or let drop= select it"


def _held_members(
    target: nn.Module, saved: nn.Module, contents: Contents
) -> Iterator[tuple[str, Any, Any]]:
    """The optimizers and schedulers that both modules hold as attributes, as RL policies do."""
    if contents.holders is None:
        return
    if id(saved) not in contents.holders:
        contents.holders[id(saved)] = [
            (path, name)
            for path, module in ModuleState(saved, contents.holes).modules.items()
            for name in vars(module).keys() - stock.MODULE_FIELDS
            if type(value := vars(module)[name]) not in _graph.SCALARS
            if any(_is_member(obj) for _, obj in _graph.walk(value, _may_hold_member))
        ]
    if places := sorted(contents.holders[id(saved)]):
        ours, theirs = ModuleState(target, {}).modules, ModuleState(saved, contents.holes).modules
        for path, name in (place for place in places if place[0] in ours):
            sides = vars(theirs[path])[name], vars(ours[path]).get(name)
            for rest, old, live in _graph.walk_pairs(*sides, lambda old, _: _may_hold_member(old)):
                if live is not None and _is_member(old):
                    yield join(join(path, name), rest).rstrip("."), live, old


def _is_member(obj: Any) -> bool:
    return isinstance(obj, Optimizer) or (
        optimizers.steps_an_optimizer(obj)
        and (is_restored_by_parts(obj) or hasattr(obj, "load_state_dict"))
    )


def _may_hold_member(obj: Any) -> bool:
    return not (is_a(obj, (nn.Module, Tensor)) or _is_member(obj))


def _whole_states(saved: dict[Any, Any], optimizer: Any, filler: Filler) -> dict[Any, Any]:
    """A parameter whose entries are not all to be had keeps the state that it has, if any."""
    lacking = {key for key, entries in saved.items() if entries is None or filler.has_hole(entries)}
    live = optimizer.state_dict()["state"] if lacking else {}
    states = {key: saved[key] for key in saved if key not in lacking}
    return states | {key: live[key] for key in lacking if key in live}


def _fields(record: object) -> dict[str, Any]:
    return {**_graph.attributes(record), **{s.__name__: v for s, v in _graph.slots(record)}}


def _live_links(target: object, saved: object) -> dict[int, Any]:
    """A scheduler's state may reach its optimizer or model, which must stay the real ones."""
    ours = _fields(target)
    links = {
        id(value): ours[name]
        for name, value in _fields(saved).items()
        if name in ours and isinstance(value, (Optimizer, nn.Module))
    }
    return {**links, id(saved): target}
