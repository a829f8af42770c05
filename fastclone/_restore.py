"""Rolls back a model, an optimizer, a scheduler or a group of them to a snapshot's contents."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _graph, _vetting
from ._adapters import memory
from ._graph import join
from ._pairing import Pair, Problem, shape_complaint
from ._update import Commit, Update, carry_out, refuse


class Thaw(Protocol):
    def __call__(self, part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
        """Copies a part of a snapshot. `stand_ins` replace the objects with their `id`s."""


class Contents(NamedTuple):
    value: Any
    # Whether a None in it may stand for something that was dropped.
    has_holes: bool
    fresh: Thaw


def restore(target: Any, contents: Contents) -> None:
    """Checks all of it before the first write."""
    if isinstance(target, nn.Module) and isinstance(contents.value, (nn.Module, Mapping)):
        _update(target, contents.value, contents).run()
        return
    plan = _Plan(contents)
    with torch.no_grad():
        _add(plan, "", target, contents.value)
        verdict = _vetting.vet(plan.pairs)
        refuse(plan.problems + verdict.problems)
        for commit in (*plan.loads, *plan.commits):
            commit()
        if plan.pairs:
            carry_out(verdict, 0)


def _update(target: nn.Module, saved: Any, contents: Contents) -> Update:
    return Update(target, saved, skips_holes=contents.has_holes, fresh=contents.fresh)


@dataclasses.dataclass
class _Plan:
    """What a restore will do. Making it writes nothing."""

    contents: Contents
    # Calls of `load_state_dict`. These cannot be checked ahead, so they go first.
    loads: list[Commit] = dataclasses.field(default_factory=list)
    commits: list[Commit] = dataclasses.field(default_factory=list)
    # Tensors outside any module.
    pairs: list[Pair] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.commits.append(functools.partial(action, *arguments))

    def was_dropped(self, saved: Any) -> bool:
        return saved is None and self.contents.has_holes


def _add(plan: _Plan, path: str, target: Any, saved: Any) -> None:
    if target is saved or plan.was_dropped(saved):
        return
    kind, saved_kind = type(target).__qualname__, type(saved).__qualname__
    if isinstance(target, nn.Module) and isinstance(saved, (nn.Module, Mapping)):
        commit, problems = _update(target, saved, plan.contents).prepare()
        plan.commits.append(commit)
        plan.problems += ((join(path, name), what) for name, what in problems)
    elif isinstance(target, Tensor):
        plan.pairs.append(Pair(path, target, saved, False))
    elif isinstance(target, (tuple, list)) and isinstance(saved, (tuple, list)):
        _add_sequence(plan, path, target, saved)
    elif hasattr(target, "load_state_dict") and (kind == saved_kind or isinstance(saved, dict)):
        _add_loadable(plan, path, target, saved, is_state_dict=kind != saved_kind)
    elif isinstance(target, MutableMapping) and isinstance(saved, Mapping):
        _add_members(plan, path, target, saved, target.__setitem__)
    elif kind != saved_kind:
        plan.problems.append((path, f"{kind} in the target, {saved_kind} in the snapshot"))
    elif isinstance(target, torch.Generator):
        plan.later(target.set_state, saved.get_state())
    elif isinstance(target, types.SimpleNamespace) or dataclasses.is_dataclass(target):
        assign = functools.partial(object.__setattr__, target)
        _add_members(plan, path, _fields(target), _fields(saved), assign)
    else:
        plan.problems.append((path, f"a {kind} cannot be restored in place"))


def _add_loadable(plan: _Plan, path: str, target: Any, saved: Any, is_state_dict: bool) -> None:
    if is_state_dict:
        state = plan.contents.fresh(saved)
    elif getattr(type(target), "load_state_dict", None) is Optimizer.load_state_dict:
        _add_optimizer(plan, path, target, saved)
        return
    else:
        state = plan.contents.fresh(saved.state_dict(), stand_ins=_live_links(target, saved))
    plan.loads.append(functools.partial(target.load_state_dict, state))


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


def _add_sequence(plan: _Plan, path: str, target: Any, saved: Any) -> None:
    assign = target.__setitem__ if isinstance(target, list) else None
    if assign and all(map(_graph.is_value, (*target, *saved))):
        # Such as a history of losses, which has grown since.
        plan.later(assign, slice(None), saved)
    else:
        _add_members(plan, path, dict(enumerate(target)), dict(enumerate(saved)), assign)


def _add_members(
    plan: _Plan,
    path: str,
    ours: Mapping[Any, Any],
    saved: Mapping[Any, Any],
    assign: Callable[[Any, Any], None] | None,
) -> None:
    """A value, such as a step count, is put back by `assign`. A tuple has none."""
    for key in {**ours, **saved}:
        place = join(path, str(key))
        if key not in ours or key not in saved:
            plan.problems.append((place, f"not in the {'snapshot' if key in ours else 'target'}"))
            continue
        held, old = ours[key], saved[key]
        is_replaced = _graph.is_value(held) or (isinstance(held, Tensor) and _graph.is_value(old))
        if not is_replaced or held is old or plan.was_dropped(old):
            _add(plan, place, held, old)
        elif assign is not None:
            plan.later(assign, key, plan.contents.fresh(old))
        elif type(held) is not type(old) or held != old:
            plan.problems.append((place, "a value in a tuple cannot be restored in place"))


def _add_optimizer(plan: _Plan, path: str, target: Any, saved: Any) -> None:
    """Unlike `load_state_dict`, keeps the tensors that a captured step has the addresses of."""
    if problems := _optimizer_mismatches(path, target, saved):
        plan.problems += problems
        return
    parameters: list[tuple[Tensor, Tensor | None]] = []
    groups = zip(target.param_groups, saved.param_groups, strict=True)
    for number, (group, old) in enumerate(groups):
        parameters += zip(group["params"], old["params"], strict=True)
        settings = {name: value for name, value in old.items() if name != "params"}
        rest = _pair_entries(plan, join(path, f"param_groups.{number}"), group, settings)
        _refill_later(plan, group, ["params", *settings], plan.contents.fresh(rest))
    _add_optimizer_state(plan, join(path, "state"), target.state, saved.state, parameters)


def _add_optimizer_state(
    plan: _Plan, path: str, ours: Any, saved: Any, parameters: list[tuple[Tensor, Any]]
) -> None:
    """`parameters` pairs the target's with the snapshot's, which are None where dropped."""
    stepped = {
        n: pair for n, pair in enumerate(parameters) if pair[1] is not None and pair[1] in saved
    }
    rests = {
        n: _pair_entries(plan, join(path, str(n)), ours.get(new, {}), saved[old])
        for n, (new, old) in stepped.items()
    }
    # Some optimizers also keep state of their own, under a name.
    named = {key: value for key, value in saved.items() if isinstance(key, str)}
    states, rests = plan.contents.fresh((named, rests))
    for n, (new, old) in stepped.items():
        states[new] = ours.get(new, {})
        rest = {name: _suited(name, value, old, new) for name, value in rests[n].items()}
        _refill_later(plan, states[new], list(saved[old]), rest)
    dropped = [new for new, old in parameters if old is None and new in ours]
    _refill_later(plan, ours, [*states, *dropped], states)


def _optimizer_mismatches(path: str, target: Any, saved: Any) -> list[Problem]:
    ours, theirs = ([group["params"] for group in side.param_groups] for side in (target, saved))
    sizes = [list(map(len, side)) for side in (ours, theirs)]
    if sizes[0] != sizes[1]:
        what = f"groups of {sizes[0]} parameters in the target, but {sizes[1]} in the snapshot"
        return [(join(path, "param_groups"), what)]
    return [
        (join(path, f"param_groups.{group}.params.{n}"), shape_complaint([new.shape], [old.shape]))
        for group, sides in enumerate(zip(ours, theirs, strict=True))
        for n, (new, old) in enumerate(zip(*sides, strict=True))
        if old is not None and new.shape != old.shape
    ]


def _pair_entries(
    plan: _Plan, path: str, ours: dict[str, Any], saved: dict[str, Any]
) -> dict[str, Any]:
    """Pairs each saved tensor with ours of that name and shape. Returns the other saved entries."""
    rest = {}
    for name, value in saved.items():
        held = ours.get(name)
        if isinstance(held, Tensor) and isinstance(value, Tensor) and held.shape == value.shape:
            plan.pairs.append(Pair(join(path, name), held, value, False))
        else:
            rest[name] = value
    return rest


def _suited(name: str, state: Any, old: Tensor, new: Tensor) -> Any:
    """State made for the parameter `old`, in the type and on the device that `new` needs."""
    if not isinstance(state, Tensor):
        return state
    if name == "step" or (state.dim() == 0 and old.dim() > 0):
        return state
    with memory.ordinary_tensors():
        return state.to(new.device, new.dtype if state.dtype == old.dtype else state.dtype)


def _refill_later(plan: _Plan, mapping: dict[Any, Any], keys: list[Any], new: Any) -> None:
    """It will hold just `keys`, with the values in `new` or else those that it has now."""
    entries = {key: new[key] if key in new else mapping[key] for key in keys}
    plan.later(mapping.clear)
    plan.later(mapping.update, entries)
