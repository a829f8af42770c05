"""Plans the rollback of an optimizer's groups and of each parameter's state."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ._adapters import memory, optimizers
from ._graph import join
from ._holes import Filler
from ._pairing import Pair, Problem, shape_complaint
from ._restore_plan import Plan


def add_optimizer(plan: Plan, path: str, target: Any, saved: Any) -> None:
    """Unlike `load_state_dict`, keeps the tensors that a captured step has the addresses of."""
    if saved.param_groups is None or any(
        (g or {}).get("params") is None for g in saved.param_groups
    ):
        plan.problems.append((join(path, "param_groups"), "dropped, but needed to pair the state"))
        return
    if problems := _optimizer_mismatches(path, target, saved):
        plan.problems += problems
        return
    parameters: list[tuple[Tensor, Tensor | None]] = []
    groups = zip(target.param_groups, saved.param_groups, strict=True)
    for number, (group, old) in enumerate(groups):
        parameters += zip(group["params"], old["params"], strict=True)
        rest = _pair_entries(plan, join(path, f"param_groups.{number}"), group, old, "params")
        _refill_later(plan, group, list(old), plan.contents.thaw(rest))
    if saved.state is not None:
        _add_optimizer_state(plan, join(path, "state"), target.state, saved.state, parameters)


def _add_optimizer_state(
    plan: Plan, path: str, ours: Any, saved: Any, parameters: list[tuple[Tensor, Any]]
) -> None:
    """`parameters` pairs the target's with the snapshot's, which are None where dropped."""
    stepped, untouched = {}, []
    for n, (new, old) in enumerate(parameters):
        if old is not None and old not in saved:
            continue
        # Without all of its entries, a parameter's state could not be stepped.
        entries = None if old is None else saved[old]
        if entries is not None and plan.dropped(entries, entries) <= ours.get(new, {}).keys():
            stepped[n] = new, old
        elif new in ours:
            untouched.append(new)
    rests = {
        n: _pair_entries(plan, join(path, str(n)), ours.get(new, {}), saved[old])
        for n, (new, old) in stepped.items()
    }
    # Some optimizers also keep state of their own, under a name.
    lost = {key for key in plan.dropped(saved, saved) if isinstance(key, str)}
    named = {key: saved[key] for key in saved if isinstance(key, str) and key not in lost}
    states, rests = plan.contents.thaw((named, rests))
    for n, (new, old) in stepped.items():
        states[new] = ours.get(new, {})
        rest = {name: _suited(name, value, old, new) for name, value in rests[n].items()}
        _refill_later(plan, states[new], list(saved[old]), rest)
    _refill_later(plan, ours, [*states, *untouched, *lost], states)


def group_mismatches(path: str, ours: list[Any], saved: list[Any]) -> list[Problem]:
    sizes = [[len(group["params"]) for group in side] for side in (ours, saved)]
    what = f"groups of {sizes[0]} parameters in the target, but {sizes[1]} in the snapshot"
    return [] if sizes[0] == sizes[1] else [(join(path, "param_groups"), what)]


def _optimizer_mismatches(path: str, target: Any, saved: Any) -> list[Problem]:
    if problems := group_mismatches(path, target.param_groups, saved.param_groups):
        return problems
    ours, theirs = ([group["params"] for group in side.param_groups] for side in (target, saved))
    return [
        (join(path, f"param_groups.{group}.params.{n}"), shape_complaint([new.shape], [old.shape]))
        for group, sides in enumerate(zip(ours, theirs, strict=True))
        for n, (new, old) in enumerate(zip(*sides, strict=True))
        if old is not None and new.shape != old.shape
    ]


def _pair_entries(
    plan: Plan, path: str, ours: dict[str, Any], saved: dict[str, Any], *skipped: str
) -> dict[str, Any]:
    """Pairs each saved tensor with ours of that name and shape. Returns the other saved entries.

    What was dropped is in neither.
    """
    rest, filler = {}, Filler(plan.contents.holes)
    left_out = plan.dropped(saved, saved).union(skipped)
    for name in (name for name in saved if name not in left_out):
        held = ours.get(name)
        value = filler.filled(saved[name], held)
        if isinstance(held, Tensor) and isinstance(value, Tensor) and held.shape == value.shape:
            plan.pairs.append(Pair(join(path, name), held, value, False))
        else:
            rest[name] = value
    return rest


def _suited(name: str, state: Any, old: Tensor, new: Tensor) -> Any:
    """State made for the parameter `old`, in the type and on the device that `new` needs."""
    if not isinstance(state, Tensor):
        return state
    if optimizers.is_counter(name, state) or (state.dim() == 0 and old.dim() > 0):
        return state
    with memory.ordinary_tensors():
        return state.to(new.device, new.dtype if state.dtype == old.dtype else state.dtype)


def _refill_later(plan: Plan, mapping: dict[Any, Any], keys: list[Any], new: Any) -> None:
    """It will hold just `keys`, with the values in `new` or else those that it has now."""
    values = {**mapping, **new}
    entries = {key: values[key] for key in keys if key in values}
    plan.later(mapping.clear)
    plan.later(mapping.update, entries)


def whole_states(saved: dict[Any, Any], optimizer: Any, filler: Filler) -> dict[Any, Any]:
    """A parameter whose entries are not all to be had keeps the state that it has, if any."""
    lacking = {key for key, entries in saved.items() if entries is None or filler.has_hole(entries)}
    live = optimizer.state_dict()["state"] if lacking else {}
    states = {key: saved[key] for key in saved if key not in lacking}
    return states | {key: live[key] for key in lacking if key in live}
