"""Restores anything but a module: its items, its attributes and its slots."""

from __future__ import annotations

import copy
import functools
from collections.abc import Set
from typing import Any

from torch import Tensor

from .. import _graph
from .._graph import ABSENT, is_a, modules
from .._graph.kind import kind_of
from .._internals import autograd, classes, handles, memory
from .._write import tables
from .walk import Matcher, Scope, Walk


def enter_object(walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
    cls = type(saved)
    if issubclass(cls, Tensor):
        enter_tensor(walk, live, saved, scope)
    elif restore := kind_of(cls).restore:
        restore(walk, live, saved, scope)
    elif access := kind_of(cls).inner_state:
        _set_inner_state(walk, live, saved, *access(saved))
    else:
        pair_parts(walk, live, saved, scope._replace(is_group=False))


def pair_parts(
    walk: Walk,
    live: Any,
    saved: Any,
    scope: Scope,
    kept: Set[str] = frozenset(),
    pair: Matcher | None = None,
) -> None:
    if is_a(saved, dict) and not _graph.SCALARS.issuperset(map(type, dict.keys(saved))):
        walk.keyed.append((functools.partial(Walk.pair_items, pair=pair), live, saved, scope))
    elif is_a(saved, tables.MUTABLE):
        walk.pair_items(live, saved, scope, pair)
    if type(saved) not in (dict, list, set) and _graph.attributes(live) is not live:
        pair_attributes(walk, live, saved, scope, kept, pair)


def pair_attributes(
    walk: Walk, live: Any, saved: Any, scope: Scope, kept: Set[str], pair: Matcher | None = None
) -> None:
    """Pairs the attributes and slots of two objects. The names in `kept` stay as they are."""
    ours, theirs = _graph.attributes(live), _graph.attributes(saved)
    if (ours or theirs) and not _is_shared_by_instances(live, ours):
        # An attribute that a hook leaves out may have been None in the snapshot, as a trainer is
        # before `fit`.
        left_out = modules.left_out(live)
        kept = kept | {name for name in left_out if _holds_no_state(theirs.get(name))}
        walk.pair_entries(ours, saved, ours.copy(), theirs, scope, kept, pair)
    filled, dropped = dict(_graph.slots(live)), walk.dropped_places.get(id(saved), ())
    for theirs_slot, old in _graph.slots(saved):
        # A notebook may have made the class anew.
        slot = classes.class_attribute(type(live), theirs_slot.__name__)
        if slot.__name__ not in dropped:
            held = filled.pop(slot, ABSENT)
            wanted = (pair or walk.counterpart)(held, old, scope, slot.__name__)
            walk.assign(functools.partial(slot.__set__, live), held, wanted)
    for slot in filled:
        if slot.__name__ not in dropped:
            walk.plan.later(slot.__delete__, live)


def _holds_no_state(value: Any) -> bool:
    return value is None or handles.is_handle(type(value))


def _is_shared_by_instances(obj: Any, attributes: dict[str, Any]) -> bool:
    """Whether all instances share this one `__dict__`, which is then a library's global state."""
    bases = (base for base in type(obj).__mro__ if not classes.is_library(base.__module__))
    return any(attributes is value for base in bases for value in vars(base).values())


def enter_tensor(walk: Walk, live: Tensor, saved: Tensor, scope: Scope) -> None:
    """Restores a tensor's gradient and attributes. Its values are in the plan already."""
    if not memory.is_wrapper(live):
        pair_attributes(walk, live, saved, Scope(), frozenset())
    if not autograd.is_leaf(live) and autograd.is_leaf(saved) and not autograd.is_view(live):
        # The live tensor's history would lead a backward pass into the steps that are being undone.
        walk.plan.later(live.detach_)
    held, old = autograd.gradient(live), autograd.gradient(saved)
    if held is not old and "grad" not in walk.dropped_places.get(id(saved), ()):
        inside = Scope(owns_tensors=True, convert=functools.partial(_convert_gradient, live, saved))
        wanted = walk.counterpart(held, old, inside)
        walk.assign(functools.partial(setattr, live, "grad"), held, wanted)


def _convert_gradient(live: Tensor, saved: Tensor, _: Any, gradient: Tensor) -> Tensor:
    return gradient.to(live.device, live.dtype if gradient.dtype == saved.dtype else None)


def _set_inner_state(walk: Walk, live: Any, saved: Any, state: Any, set_state: Any) -> None:
    try:
        set_state(copy.deepcopy(live), state)
    except (RuntimeError, TypeError, ValueError) as error:
        walk.complain(saved, "", f"it cannot take the snapshot's state ({error})")
    walk.plan.later(set_state, live, state)
