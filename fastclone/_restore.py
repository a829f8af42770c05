"""Rolls back a model, an optimizer, a scheduler or a group of them to a snapshot's contents."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _graph, _vetting
from ._adapters import optimizers
from ._graph import join
from ._holes import Filler
from ._pairing import Pair
from ._restore_optimizer import add_optimizer, group_mismatches, whole_states
from ._restore_plan import Contents, Load, Plan
from ._update import carry_out, raise_if_any


def restore(target: Any, contents: Contents) -> None:
    """Checks all that it can before the first write: a `load_state_dict` may still raise."""
    if isinstance(target, nn.Module) and isinstance(contents.value, (nn.Module, Mapping)):
        contents.update_of(target, contents.value).run()
        return
    plan = Plan(contents)
    with torch.no_grad():
        _add(plan, "", target, contents.value)
        verdict = _vetting.vet(plan.pairs)
        raise_if_any(plan.problems + verdict.problems)
        for commit in (*plan.thawed_loads(), *plan.commits):
            commit()
        if plan.pairs:
            carry_out(verdict, 0)


def _add(plan: Plan, path: str, target: Any, saved: Any) -> None:
    if target is saved:
        return
    if hasattr(target, "load_state_dict") and not isinstance(saved, Mapping):
        plan.restored.append((saved, target))
    kind, saved_kind = type(target).__qualname__, type(saved).__qualname__
    if isinstance(target, nn.Module) and isinstance(saved, (nn.Module, Mapping)):
        commit, problems = plan.contents.update_of(target, saved).prepare()
        plan.commits.append(commit)
        plan.problems += ((join(path, name), what) for name, what in problems)
    elif isinstance(target, Tensor):
        plan.pairs.append(Pair(path, target, saved, False))
    elif isinstance(target, (tuple, list)) and isinstance(saved, (tuple, list)):
        _add_sequence(plan, path, target, saved)
    elif hasattr(target, "load_state_dict") and (kind == saved_kind or isinstance(saved, dict)):
        _add_loadable(plan, path, target, saved, is_state_dict=kind != saved_kind)
    elif isinstance(target, MutableMapping) and isinstance(saved, Mapping):
        _add_members(plan, path, target, saved, plan.dropped(saved, saved), target.__setitem__)
    elif kind != saved_kind:
        plan.problems.append((path, f"{kind} in the target, {saved_kind} in the snapshot"))
    elif isinstance(target, torch.Generator):
        plan.later(target.set_state, saved.get_state())
    elif isinstance(target, types.SimpleNamespace) or dataclasses.is_dataclass(target):
        assign = functools.partial(object.__setattr__, target)
        fields = _fields(saved)
        _add_members(plan, path, _fields(target), fields, plan.dropped(saved, fields), assign)
    else:
        plan.problems.append((path, f"a {kind} cannot be restored in place"))


def _add_loadable(plan: Plan, path: str, target: Any, saved: Any, is_state_dict: bool) -> None:
    if (
        not is_state_dict
        and getattr(type(target), "load_state_dict", None) is Optimizer.load_state_dict
    ):
        add_optimizer(plan, path, target, saved)
        return
    filler, links = Filler(plan.contents.holes), {}
    if is_state_dict:
        state = filler.filled(saved, target.state_dict()) if plan.contents.holes else saved
        if optimizers.has_stock_loader(target) and "param_groups" in state:
            plan.problems += group_mismatches(path, target.param_groups, state["param_groups"])
    else:
        state, links = filler.filled(saved, target).state_dict(), _live_links(target, saved)
    if plan.contents.holes and optimizers.is_state_dict(state):
        state = {**state, "state": whole_states(state["state"], target, filler)}
    plan.loads.append(Load(path, target, state, filler, links))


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


def _add_sequence(plan: Plan, path: str, target: Any, saved: Any) -> None:
    assign = target.__setitem__ if isinstance(target, list) else None
    dropped = plan.dropped(saved, range(len(saved)))
    if assign and all(map(_graph.is_value, (*target, *saved))):
        # Such as a history of losses, which has grown since.
        kept = {n: value for n, value in enumerate(target) if n in dropped}
        plan.later(assign, slice(None), [kept.get(n, old) for n, old in enumerate(saved)])
    else:
        _add_members(plan, path, dict(enumerate(target)), dict(enumerate(saved)), dropped, assign)


def _add_members(
    plan: Plan,
    path: str,
    ours: Mapping[Any, Any],
    saved: Mapping[Any, Any],
    dropped: set[Any],
    assign: Callable[[Any, Any], None] | None,
) -> None:
    """A value, such as a step count, is put back by `assign`. A tuple has none."""
    for key in {**ours, **saved}:
        place = join(path, str(key))
        if key not in ours or key not in saved:
            plan.problems.append((place, f"not in the {'snapshot' if key in ours else 'target'}"))
            continue
        if key in dropped:
            continue
        held, old = ours[key], saved[key]
        is_replaced = _graph.is_value(held) or (isinstance(held, Tensor) and _graph.is_value(old))
        if not is_replaced or held is old:
            _add(plan, place, held, old)
        elif assign is not None:
            plan.later(assign, key, plan.contents.thaw(old))
        elif type(held) is not type(old) or held != old:
            plan.problems.append((place, "a value in a tuple cannot be restored in place"))
