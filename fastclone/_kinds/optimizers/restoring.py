"""Rolls an optimizer back part by part, and copies one into another in the same way.

`load_state_dict` would not do. It replaces the groups and the state, which a wrapper shares with
the optimizer inside it and a captured step has the addresses of, and it leaves out whatever the
class forgot.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ... import _graph, _native
from ..._graph import ABSENT, is_a, join
from ..._restore.contents import Contents
from ..._restore.group import add_restore
from ..._restore.objects import pair_parts
from ..._restore.walk import Scope, Walk
from ..._write.checks import shape_complaint
from ..._write.listing import Source
from ..._write.plan import Plan
from .state import (
    HOOK_TABLES,
    converted_state,
    counts_on_host,
    has_torchs_loader,
    is_counter,
)

_WAY_OUT = "Pass an optimizer with the same groups, or let skip= select it"


class Stepped(NamedTuple):
    """A parameter in an optimizer's groups."""

    saved: Tensor
    live: Tensor
    # Whether the parameter's group, as the snapshot has it, keeps counters on the CPU.
    counts_on_host: bool


def restore_optimizer(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    """Queues the optimizer until the modules have been paired, which pairs its parameters."""
    walk.optimizers.append((_restore, live, saved, scope))


def _restore(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    ours, theirs = _graph.attributes(live), _graph.attributes(saved)
    inside = Scope(owns_tensors=True)
    if "param_groups" in theirs:
        if not _pair_parameters(walk, ours.get("param_groups", []), saved, scope.is_group):
            return
        first = next((p for group in ours["param_groups"] for p in group["params"]), None)
        if first is not None:
            inside = inside._replace(
                convert=functools.partial(_to_optimizers_device, ours["param_groups"], first)
            )
        states = ours.get("state"), theirs.get("state")
        if all(is_a(state, dict) for state in states) and id(states[1]) not in walk.links:
            walk.link(*states)
            _pair_states(
                walk,
                *states,
                [(g, counts_on_host(saved, g)) for g in theirs["param_groups"]],
                inside,
            )
    # Hooks stay as they are, and so does a scheduler's wrapper of `step`.
    kept = {*HOOK_TABLES, *(["step"] if callable((ours | theirs).get("step")) else [])}
    if not walk.writes_weights and hasattr(live, "param_groups"):
        kept.update(name for name, value in ours.items() if _is_model_or_trainer(live, value))
    pair_parts(walk, live, saved, inside, kept)


def _pair_parameters(walk: Walk, ours: list[Any], saved: Any, must_fit: bool) -> bool:
    """Pairs by position the parameters that no module holds. False if the groups do not fit.

    Groups that were added since the snapshot are removed.
    """
    theirs = saved.param_groups
    if theirs is None or any((group or {}).get("params") is None for group in theirs):
        what = "dropped, but needed to pair the state. Let drop= select the whole optimizer"
        walk.complain(saved, "param_groups", what)
        return False
    sizes = [[len(group["params"]) for group in side] for side in (ours, theirs)]
    unknown = (p for group in theirs for p in group["params"] if id(p) not in walk.links)
    if sizes[0][: len(theirs)] != sizes[1]:
        if not must_fit and all(parameter is None for parameter in unknown):
            return True
        walk.complain(saved, "param_groups", _groups_complaint(*sizes))
        return False
    inside = Scope(owns_tensors=True)
    for number, (group, old_group) in enumerate(zip(ours, theirs, strict=False)):
        linked = map(walk.links.get, map(id, old_group["params"]))
        if all(map(operator.is_, linked, group["params"])):
            continue
        for at, (new, old) in enumerate(zip(group["params"], old_group["params"], strict=True)):
            is_known = old is None or id(old) in walk.links
            if old is not None and new.shape != old.shape and (must_fit or not is_known):
                what = shape_complaint([new.shape], [old.shape])
                walk.complain(saved, f"param_groups.{number}.params.{at}", f"{what}. {_WAY_OUT}")
            elif not is_known:
                walk.pair_block(new, old, inside, is_weight=True)
    return True


def _groups_complaint(ours: list[int], theirs: list[int]) -> str:
    return f"groups of {ours} parameters in the target, but {theirs} in the source. {_WAY_OUT}"


def _is_model_or_trainer(optimizer: Any, value: Any) -> bool:
    """Whether `value` is the model or its trainer, which an optimizer's own restore leaves."""
    if not is_a(value, nn.Module):
        return any(is_a(part, nn.Module) for part in _graph.attributes(value).values())
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return not stepped.isdisjoint(map(id, value.parameters()))


def _to_optimizers_device(groups: list[Any], first: Tensor, _: Any, new: Tensor) -> Tensor:
    """Moves a tensor that is no parameter's state to one of the optimizer's devices if needed."""
    must_move = not new.is_cpu and all(p.device != new.device for g in groups for p in g["params"])
    return new.to(first.device) if must_move else new


def _pair_states(walk: Walk, live: Any, saved: Any, groups: list[Any], scope: Scope) -> None:
    """Pairs each parameter's state. `groups` has (saved group, keeps counters on the CPU) pairs."""
    if _pair_states_at_once(walk, live, saved, groups):
        return
    owners = {
        id(old): Stepped(old, walk.links[id(old)], on_host)
        for group, on_host in groups
        for old in group["params"]
        if old is not None
    }
    # The snapshot may have dropped a parameter, and with it the key of its state.
    has_orphans = None in saved and None not in live
    orphans = {key for key in live if is_a(key, Tensor) and id(key) not in walk.taken}

    def pair(held: Any, old: Any, scope: Scope, key: Any) -> Any:
        if (owner := owners.get(id(key))) is None:
            return (
                ABSENT if key is None and has_orphans else walk.counterpart(held, old, scope, key)
            )
        entries = held if is_a(held, dict) else {}
        if not entries.keys() >= walk.dropped_places.get(id(old), set()):
            # Without all of its entries, a parameter's state could not be stepped.
            return held
        if any(_is_misplaced(name, value, owner) for name, value in entries.items()):
            held = ABSENT
        return walk.counterpart(
            held, old, scope._replace(convert=functools.partial(_convert_state, owner)), key
        )

    walk.pair_entries(live, saved, dict(live), saved, scope, orphans if has_orphans else (), pair)


def _convert_state(owner: Stepped, name: Any, state: Tensor) -> Tensor:
    return converted_state(name, state, owner.saved, owner.live, owner.counts_on_host)


def _is_misplaced(name: Any, value: Any, owner: Stepped) -> bool:
    """Whether `value` is a counter that must move to its parameter's device for this group."""
    is_apart = is_counter(name, value, owner.live) and value.device != owner.live.device
    return is_apart and not owner.counts_on_host


def _pair_states_at_once(walk: Walk, live: Any, saved: Any, groups: list[Any]) -> bool:
    """A shortcut for the usual `state`, whose tensors differ from the snapshot's only in value."""
    core, tables = _native.load(), [list(side.values()) for side in (live, saved)]
    if core is None or walk.dropped_places or len(live) != len(saved):
        return False
    if not all(map(operator.is_, map(walk.links.get, map(id, saved)), live)):
        return False
    if {*map(type, itertools.chain(*tables))} != {dict}:
        return False
    keys = [list(itertools.chain.from_iterable(side)) for side in tables]
    if keys[0] != keys[1] or not all(map(operator.eq, *(map(len, side) for side in tables))):
        return False
    ours, theirs = (list(itertools.chain.from_iterable(map(dict.values, side))) for side in tables)
    if not core.have_same_shapes(ours, theirs):
        return False
    if not all(on_host for _, on_host in groups) and len({t.device for t in (*ours, *live)}) > 1:
        return False
    if not core.link_all(walk.links, walk.taken, tables[0] + ours, tables[1] + theirs):
        return False
    walk.write(ours, theirs, all_ordinary=True)
    return True


def copy_into_optimizer(plan: Plan, path: str, target: Any, source: Source) -> bool:
    value = source.value
    if not has_torchs_loader(target):
        return False
    if _graph.is_like(target, value):
        add_restore(plan, path, target, Contents(source))
        return True
    groups = (
        value.get("param_groups") if isinstance(value, Mapping) else vars(value).get("param_groups")
    )
    sizes = [
        [len(group["params"]) for group in side] for side in (target.param_groups, groups or ())
    ]
    if groups and sizes[0] != sizes[1]:
        plan.problems.append((join(path, "param_groups"), _groups_complaint(*sizes)))
    return False


def loaded_parts(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The dicts that a loader may edit, though not their tensors, and the other attributes."""
    own = vars(optimizer)
    tables = [own.get("state"), *own.get("param_groups", ())]
    others = [value for name, value in own.items() if name not in ("state", "param_groups")]
    return [table for table in tables if is_a(table, dict)], others
