"""Rolls back a model, an optimizer, a scheduler or a group of them to a snapshot's contents."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import _graph, _vetting
from ._graph import join
from ._pairing import Pair, Problem, shape_complaint
from ._update import Commit, Update, carry_out, refuse


class Contents(NamedTuple):
    value: Any
    # Whether a None in it may stand for something that was dropped.
    has_holes: bool
    # Copies a part of it, onto the devices that the original had.
    fresh: Callable[[Any], Any]


def restore(target: Any, contents: Contents) -> None:
    """Checks all of it before the first write."""
    if isinstance(target, nn.Module) and isinstance(contents.value, nn.Module):
        _update(target, contents.value, contents).run()
        return
    plan = _Plan(contents)
    with torch.no_grad():
        plan.add("", target, contents.value)
        verdict = _vetting.vet(plan.pairs, 0, False)
        refuse(plan.problems + verdict.problems)
        for commit in plan.commits:
            commit()
        if plan.pairs:
            carry_out(verdict, 0)


def _update(target: nn.Module, saved: Any, contents: Contents) -> Update:
    return Update(target, saved, skips_holes=contents.has_holes, fresh=contents.fresh)


class _Plan:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.commits: list[Commit] = []
        # Tensors outside any module.
        self.pairs: list[Pair] = []
        self.problems: list[Problem] = []

    def add(self, path: str, target: Any, saved: Any) -> None:
        if target is saved or (saved is None and self._contents.has_holes):
            return
        if isinstance(target, nn.Module) and isinstance(saved, (nn.Module, Mapping)):
            commit, problems = _update(target, saved, self._contents).prepare()
            self.commits.append(commit)
            self.problems += ((join(path, name), what) for name, what in problems)
        elif isinstance(target, Tensor):
            self.pairs.append(Pair(path, target, saved, False))
        elif isinstance(target, (tuple, list)) and isinstance(saved, (tuple, list)):
            self._add_members(path, dict(enumerate(target)), dict(enumerate(saved)))
        elif type(target).__qualname__ != type(saved).__qualname__:
            kinds = f"{type(target).__qualname__} in the target, {type(saved).__qualname__}"
            self.problems.append((path, f"{kinds} in the snapshot"))
        elif isinstance(target, torch.optim.Optimizer) and _has_torchs_state_dict(target):
            self._add_optimizer(path, target, saved)
        elif hasattr(target, "load_state_dict"):
            state = self._contents.fresh(saved.state_dict())
            self.commits.append(functools.partial(target.load_state_dict, state))
        elif isinstance(target, torch.Generator):
            self.commits.append(functools.partial(_set_generator, target, saved))
        elif isinstance(target, dict):
            self._add_members(path, target, saved, holder=target)
        elif isinstance(target, types.SimpleNamespace) or dataclasses.is_dataclass(target):
            own = _graph.attributes(target)
            self._add_members(path, own, _graph.attributes(saved), holder=own)
        else:
            self.problems.append(
                (path, f"a {type(target).__qualname__} cannot be restored in place")
            )

    def _add_members(
        self, path: str, ours: dict[Any, Any], saved: dict[Any, Any], holder: Any = None
    ) -> None:
        """A step count in a dict is put back. In a tuple, it cannot be."""
        for key in {**ours, **saved}:
            place = join(path, str(key))
            if key not in ours or key not in saved:
                self.problems.append(
                    (place, f"not in the {'snapshot' if key in ours else 'target'}")
                )
            elif not _graph.is_value(ours[key]):
                self.add(place, ours[key], saved[key])
            elif holder is not None and not (saved[key] is None and self._contents.has_holes):
                value = self._contents.fresh(saved[key])
                self.commits.append(functools.partial(holder.__setitem__, key, value))
            elif ours[key] != saved[key] and saved[key] is not None:
                self.problems.append((place, "a value in a tuple cannot be restored in place"))

    def _add_optimizer(self, path: str, target: Any, saved: Any) -> None:
        """Unlike `load_state_dict`, keeps the tensors that a captured step has the addresses of."""
        sizes = [[len(g["params"]) for g in side.param_groups] for side in (target, saved)]
        if sizes[0] != sizes[1]:
            what = f"groups of {sizes[0]} parameters in the target, but {sizes[1]} in the snapshot"
            self.problems.append((join(path, "param_groups"), what))
            return
        states: dict[Tensor, Any] = {}
        groups = zip(target.param_groups, saved.param_groups, strict=True)
        for number, (group, old_group) in enumerate(groups):
            place = join(path, f"param_groups.{number}")
            settings = self._merge(place, group, {**old_group, "params": None})
            self.commits.append(
                functools.partial(_refill, group, {**settings, "params": group["params"]})
            )
            for position, (new, old) in enumerate(
                zip(group["params"], old_group["params"], strict=True)
            ):
                name = f"{place}.params.{position}"
                if old is not None and new.shape != old.shape:
                    self.problems.append((name, shape_complaint([new.shape], [old.shape])))
                elif old is None and new in target.state:
                    states[new] = target.state[new]
                elif old is not None and old in saved.state:
                    states[new] = self._merge(name, target.state.get(new, {}), saved.state[old])
        self.commits.append(functools.partial(_refill, target.state, states))

    def _merge(self, path: str, ours: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """The saved entries, in our own tensors wherever we have one of that shape."""
        merged = {}
        for name, value in saved.items():
            held = ours.get(name)
            if isinstance(held, Tensor) and isinstance(value, Tensor) and held.shape == value.shape:
                self.pairs.append(Pair(join(path, name), held, value, False))
                merged[name] = held
            else:
                merged[name] = value if _graph.is_value(value) else self._contents.fresh(value)
        return merged


def _has_torchs_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict


def _set_generator(target: torch.Generator, saved: torch.Generator) -> None:
    target.set_state(saved.get_state())


def _refill(mapping: dict[Any, Any], entries: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(entries)
