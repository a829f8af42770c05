"""Rolls back a model, an optimizer, a scheduler or a group of them to a snapshot's contents."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _graph, _vetting
from ._adapters import memory, optimizers
from ._graph import item_name, join
from ._holes import Filler
from ._pairing import Pair, Problem, shape_complaint
from ._update import Commit, Update, carry_out, raise_if_any


class Thaw(Protocol):
    def __call__(self, part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
        """Copies a part of a snapshot. `stand_ins` replace the objects with their `id`s."""


class Contents(NamedTuple):
    value: Any
    # Where a None in it stands for something that was dropped.
    holes: _graph.Holes
    thaw: Thaw

    def update_of(self, target: nn.Module, saved: Any, **settings: Any) -> Update:
        """The update of a module from `saved`, which is `value` or a part of it."""
        return Update(target, saved, holes=self.holes, thaw=self.thaw, **settings)


def restore(target: Any, contents: Contents) -> None:
    """Checks all that it can before the first write: a `load_state_dict` may still raise."""
    if isinstance(target, nn.Module) and isinstance(contents.value, (nn.Module, Mapping)):
        contents.update_of(target, contents.value).run()
        return
    plan = _Plan(contents)
    with torch.no_grad():
        _add(plan, "", target, contents.value)
        verdict = _vetting.vet(plan.pairs)
        raise_if_any(plan.problems + verdict.problems)
        for commit in (*plan.thawed_loads(), *plan.commits):
            commit()
        if plan.pairs:
            carry_out(verdict, 0)


class _Load(NamedTuple):
    target: Any
    # Still made of the snapshot's own objects.
    state: Any
    stand_ins: dict[int, Any]


@dataclasses.dataclass
class _Plan:
    """What a restore will do. Making it writes nothing."""

    contents: Contents
    # Calls of `load_state_dict`. These may refuse, so they go first.
    loads: list[_Load] = dataclasses.field(default_factory=list)
    commits: list[Commit] = dataclasses.field(default_factory=list)
    # Tensors outside any module.
    pairs: list[Pair] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # Each of the snapshot's objects that is restored, with its target.
    restored: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def thawed_loads(self) -> list[Commit]:
        """A state may reach other members of the group, which must stay the real ones."""
        live = dict(_counterparts(self.restored)) if self.loads else {}
        thaw = self.contents.thaw
        return [
            functools.partial(target.load_state_dict, thaw(state, stand_ins=live | stand_ins))
            for target, state, stand_ins in self.loads
        ]

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.commits.append(functools.partial(action, *arguments))

    def dropped(self, holder: object, keys: Iterable[Any]) -> set[Any]:
        """Those of a holder's keys, indices or attributes whose values were dropped."""
        holes = self.contents.holes.get(id(holder), ())
        return {key for n, key in enumerate(keys) if item_name(n, key) in holes}


def _add(plan: _Plan, path: str, target: Any, saved: Any) -> None:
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


def _add_loadable(plan: _Plan, path: str, target: Any, saved: Any, is_state_dict: bool) -> None:
    if (
        not is_state_dict
        and getattr(type(target), "load_state_dict", None) is Optimizer.load_state_dict
    ):
        _add_optimizer(plan, path, target, saved)
        return
    filler, links = Filler(plan.contents.holes), {}
    if is_state_dict:
        state = filler.filled(saved, target.state_dict()) if plan.contents.holes else saved
        if optimizers.has_stock_loader(target) and "param_groups" in state:
            plan.problems += _group_mismatches(path, target.param_groups, state["param_groups"])
    else:
        whole = filler.filled(saved, target)
        state, links = whole.state_dict(), _live_links(target, saved) | _live_links(target, whole)
    if plan.contents.holes and optimizers.is_state_dict(state):
        state = {**state, "state": _whole_states(state["state"], target, filler)}
    plan.loads.append(_Load(target, state, filler.borrowed | links))


def _whole_states(saved: dict[Any, Any], optimizer: Any, filler: Filler) -> dict[Any, Any]:
    """A parameter whose entries are not all to be had keeps the state that it has, if any."""
    lacking = {key for key, entries in saved.items() if entries is None or filler.has_hole(entries)}
    live = optimizer.state_dict()["state"] if lacking else {}
    states = {key: saved[key] for key in saved if key not in lacking}
    return states | {key: live[key] for key in lacking if key in live}


def _counterparts(restored: list[tuple[Any, Any]]) -> Iterator[tuple[int, Any]]:
    for saved, target in restored:
        yield id(saved), target
        if isinstance(saved, nn.Module) and isinstance(target, nn.Module):
            ours = dict(target.named_modules())
            yield from ((id(m), ours[name]) for name, m in saved.named_modules() if name in ours)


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
    dropped = plan.dropped(saved, range(len(saved)))
    if assign and all(map(_graph.is_value, (*target, *saved))):
        # Such as a history of losses, which has grown since.
        kept = {n: value for n, value in enumerate(target) if n in dropped}
        plan.later(assign, slice(None), [kept.get(n, old) for n, old in enumerate(saved)])
    else:
        _add_members(plan, path, dict(enumerate(target)), dict(enumerate(saved)), dropped, assign)


def _add_members(
    plan: _Plan,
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


def _add_optimizer(plan: _Plan, path: str, target: Any, saved: Any) -> None:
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
    plan: _Plan, path: str, ours: Any, saved: Any, parameters: list[tuple[Tensor, Any]]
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


def _group_mismatches(path: str, ours: list[Any], saved: list[Any]) -> list[Problem]:
    sizes = [[len(group["params"]) for group in side] for side in (ours, saved)]
    what = f"groups of {sizes[0]} parameters in the target, but {sizes[1]} in the snapshot"
    return [] if sizes[0] == sizes[1] else [(join(path, "param_groups"), what)]


def _optimizer_mismatches(path: str, target: Any, saved: Any) -> list[Problem]:
    if problems := _group_mismatches(path, target.param_groups, saved.param_groups):
        return problems
    ours, theirs = ([group["params"] for group in side.param_groups] for side in (target, saved))
    return [
        (join(path, f"param_groups.{group}.params.{n}"), shape_complaint([new.shape], [old.shape]))
        for group, sides in enumerate(zip(ours, theirs, strict=True))
        for n, (new, old) in enumerate(zip(*sides, strict=True))
        if old is not None and new.shape != old.shape
    ]


def _pair_entries(
    plan: _Plan, path: str, ours: dict[str, Any], saved: dict[str, Any], *skipped: str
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


def _refill_later(plan: _Plan, mapping: dict[Any, Any], keys: list[Any], new: Any) -> None:
    """It will hold just `keys`, with the values in `new` or else those that it has now."""
    values = {**mapping, **new}
    entries = {key: values[key] for key in keys if key in values}
    plan.later(mapping.clear)
    plan.later(mapping.update, entries)
