"""Finds how each member of a group is restored: a model, an optimizer, a step count."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _graph
from .._errors import warn_caller
from .._graph import ABSENT, interface, is_a, join
from .._internals import torch_nn
from .._update.members import are_tensors, listed
from .._update.skip import Skip
from .._update.state import ModuleState, lineage
from .plan import Contents, Plan, can_load, is_same_kind


def restore_group(
    target: Any, contents: Contents, skip: Skip | None = None, non_blocking: bool = False
) -> None:
    """Checks all that it can before the first write: a `load_state_dict` may still raise."""
    plan = Plan(contents, skip, _add)
    with torch.no_grad():
        _add(plan, "", target, contents.value)
        plan.finish()
    plan.update.run(non_blocking)


def _add(plan: Plan, path: str, target: Any, saved: Any) -> None:
    if target is saved and id(saved) in plan.contents.global_state:
        target, saved = plan.contents.global_state[id(saved)]
    if target is saved or (id(saved) in plan.restored and plan.restored[id(saved)][1] is target):
        return
    if hasattr(target, "load_state_dict") and not isinstance(saved, Mapping):
        plan.restored[id(saved)] = saved, target
    adapter = interface.restore.find(type(target))
    if isinstance(target, nn.Module) and isinstance(saved, (nn.Module, Mapping)):
        _add_module(plan, path, target, saved)
    elif _are_other_forms(target, saved):
        plan.add_state(path, listed(target, "target"), saved)
    elif isinstance(target, Tensor):
        plan.add_tensor(path, target, saved)
    elif isinstance(target, (tuple, list)) and isinstance(saved, (tuple, list)):
        _add_sequence(plan, path, target, saved)
    elif adapter and adapter(plan, path, target, saved):
        return
    elif can_load(target, saved):
        plan.loads.append(plan.load_of(path, target, saved))
    elif isinstance(target, MutableMapping) and isinstance(saved, Mapping):
        _add_members(plan, path, target, saved, plan.dropped(saved, saved), target.__setitem__)
    elif not is_same_kind(target, saved):
        plan.problems.append((path, _other_kind(target, saved)))
    elif isinstance(target, types.SimpleNamespace) or dataclasses.is_dataclass(target):
        assign = functools.partial(object.__setattr__, target)
        ours, theirs = _graph.named_parts(target), _graph.named_parts(saved)
        _add_members(plan, path, ours, theirs, plan.dropped(saved, theirs), assign)
    else:
        kind = type(target).__qualname__
        way_out = "Let drop= select it, or take it from the snapshot's .clone()"
        plan.problems.append((path, f"a {kind} cannot be restored in place. {way_out}"))


def _are_other_forms(target: Any, saved: Any) -> bool:
    """Such as a state dict and a module, or a module and a list of its weights."""
    sides = (target, saved)
    if isinstance(target, Iterator) or (
        isinstance(target, Mapping) and isinstance(saved, nn.Module)
    ):
        return True
    is_listed = any(isinstance(s, (list, tuple)) and s and are_tensors(s) for s in sides)
    return is_listed and any(isinstance(side, nn.Module) for side in sides)


def _add_module(plan: Plan, path: str, target: nn.Module, saved: Any) -> None:
    skipped = plan.add_state(path, target, saved)
    if isinstance(saved, nn.Module):
        for name, live, old in _held_members(target, saved, plan.contents):
            if not skipped.isdisjoint(lineage(name)):
                continue
            # Its weights are still wanted after gradual unfreezing, or a change of optimizer.
            if (adapter := interface.misfit.find(type(old))) and (why := adapter(live, old)):
                warn_caller(
                    f"{join(path, name)!r} is not restored, since {why}. If that is meant, use "
                    f"copy_into(model, snapshot, skip={name!r})."
                )
            else:
                _add(plan, join(path, name), live, old)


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
            plan.later(assign, key, plan.contents.copy_out(old))
        elif type(held) is not type(old) or held != old:
            what = "a value in a tuple cannot be restored in place. Use a list or a dict"
            plan.problems.append((place, what))


def _other_kind(target: Any, saved: Any) -> str:
    what = f"{type(target).__qualname__} in the target, {type(saved).__qualname__} in the snapshot"
    if isinstance(saved, (tuple, list)):
        return (
            f"{what}. Pass the whole group that the snapshot was taken of, or restore one member "
            "with Snapshot(snapshot.clone()[position]).restore(member)"
        )
    if isinstance(target, (tuple, list)):
        return f"{what}. Pass only the member that the snapshot was taken of"
    return f"{what}. Restore into a {type(saved).__qualname__}, or let drop= select it"


def _held_members(
    target: nn.Module, saved: nn.Module, contents: Contents
) -> Iterator[tuple[str, Any, Any]]:
    """The optimizers and schedulers that both modules hold as attributes, as RL cloners do."""
    if contents.holders is None:
        return
    if id(saved) not in contents.holders:
        contents.holders[id(saved)] = [
            (path, name)
            for path, module in ModuleState(saved, contents.dropped_places).modules.items()
            for name in vars(module).keys() - torch_nn.MODULE_FIELDS
            if type(value := vars(module)[name]) not in _graph.SCALARS
            if any(_is_member(obj) for _, obj in _graph.walk(value, _may_hold_member))
        ]
    if places := sorted(contents.holders[id(saved)]):
        ours, theirs = (
            ModuleState(target, {}).modules,
            ModuleState(saved, contents.dropped_places).modules,
        )
        for path, name in (place for place in places if place[0] in ours):
            sides = vars(theirs[path])[name], vars(ours[path]).get(name)
            for pair in _graph.walk_pairs(*sides, lambda old, _: _may_hold_member(old)):
                if pair.new is not None and pair.new is not ABSENT and _is_member(pair.old):
                    yield ".".join(filter(None, (path, name, pair.path))), pair.new, pair.old


def _is_member(obj: Any) -> bool:
    if type(obj) is Tensor:
        # Such as SAC's temperature, which an optimizer steps though it is no parameter.
        return obj.requires_grad and obj.is_leaf
    adapter = interface.follows_module.find(type(obj))
    return adapter is not None and adapter(obj)


def _may_hold_member(obj: Any) -> bool:
    return not (is_a(obj, (nn.Module, Tensor)) or _is_member(obj))
