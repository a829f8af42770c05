"""Whether a saved optimizer's groups and state fit a live one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ... import _graph, _native
from ..._graph import join
from ..._restore.plan import is_same_kind
from ..._update.pairing import Problem, shape_complaint
from .state import counts_on_host

_device_of = operator.attrgetter("device")


class Stepped(NamedTuple):
    """A parameter in an optimizer's groups."""

    saved: Tensor
    live: Tensor
    # The snapshot's.
    group: dict[str, Any]


def like_states(
    live: dict[Any, Any], saved: dict[Any, Any], owners: list[Any]
) -> tuple[list[Tensor], list[Tensor]] | None:
    """Each side's tensors, if that is all that the states of these parameters differ in."""
    _, parameters, groups = zip(*owners, strict=True)
    if len(live) != len(saved) or not all(map(operator.is_, live, parameters)):
        return None
    sides = live.values(), saved.values()
    if {*map(type, itertools.chain(*sides))} != {dict}:
        return None
    if not all(map(operator.eq, *(map(tuple, side) for side in sides))):
        return None
    ours, theirs = (list(itertools.chain.from_iterable(map(dict.values, side))) for side in sides)
    if {*map(type, ours), *map(type, theirs)} != {Tensor}:
        return None
    pairs = zip(ours, theirs, strict=True)
    if not (_are_surely_alike(ours, theirs) or all(a.shape == b.shape for a, b in pairs)):
        return None
    if all(map(counts_on_host, _graph.by_id(groups).values())):
        return ours, theirs
    return (ours, theirs) if len({*map(_device_of, (*ours, *parameters))}) == 1 else None


def _are_surely_alike(ours: Iterable[Any], theirs: Iterable[Any]) -> bool:
    """In shape. Asking each of thousands of tensors from Python would be a sixth of a restore."""
    core = _native.load()
    return core is not None and core.have_same_shapes(list(ours), list(theirs))


def group_mismatches(path: str, ours: Collection[Any], saved: Collection[Any]) -> list[Problem]:
    sizes = [[len(group["params"]) for group in side] for side in (ours, saved)]
    what = f"groups of {sizes[0]} parameters in the target, but {sizes[1]} in the snapshot"
    way_out = "Restore into an optimizer with the same groups, or let drop= select it"
    return [] if sizes[0] == sizes[1] else [(join(path, "param_groups"), f"{what}. {way_out}")]


def misfit(live: Any, saved: Any) -> str | None:
    """Why one's state does not suit the other, or an optimizer inside it."""
    if not is_same_kind(live, saved):
        return f"it is now a {type(live).__qualname__}, not a {type(saved).__qualname__}"
    ours, theirs = _graph.attributes(live), _graph.attributes(saved)
    if groups := theirs.get("param_groups"):
        has_changed = mismatches("", ours.get("param_groups", []), groups)
        return "its parameter groups have changed" if has_changed else None
    inner = (name for name in ours if isinstance(theirs.get(name), Optimizer))
    return next(filter(None, (misfit(ours[name], theirs[name]) for name in inner)), None)


def mismatches(path: str, ours: Any, saved: Any) -> list[Problem]:
    if saved is None or any((group or {}).get("params") is None for group in saved):
        what = "dropped, but needed to pair the state. Let drop= select the whole optimizer"
        return [(join(path, "param_groups"), what)]
    return group_mismatches(path, ours, saved) or [
        (join(path, f"param_groups.{group}.params.{n}"), shape_complaint([new.shape], [old.shape]))
        for group, (live, kept) in enumerate(zip(ours, saved, strict=True))
        if not _are_surely_alike(live["params"], kept["params"])
        for n, (new, old) in enumerate(zip(live["params"], kept["params"], strict=True))
        if old is not None and new.shape != old.shape
    ]
