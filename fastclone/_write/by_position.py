"""The shortcut for the parts of two modules that have the same names in the same order."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _native
from .._graph import modules
from .._internals import loading, wrappers
from . import caches
from .listing import ModuleListing, caches_of, refuse_if_hidden
from .names import joined
from .operation import Operation
from .plan import Pairs, Plan
from .roles import Role, managers_of, native_rules
from .trees import Tree, uniform_trees

_Sides = tuple[list[Any], list[Any]]


class Positions(NamedTuple):
    """What the native walk finds in two modules. Of two lists, the first is the target's."""

    parameters: _Sides
    # The persistent buffers only.
    buffers: _Sides
    # (names that lead there, target, source) for each pair of modules that the walk did not enter.
    others: list[tuple[list[str], Any, Any]]
    # The modules that have non-persistent buffers, and those that must be told before a write.
    caching: _Sides
    managers: _Sides
    # False if a tensor is a subclass, or has an attribute that may make it refused.
    all_ordinary: bool
    # Only for a restore: all modules that the walk entered; the modules and tensors that differ in
    # more than their values; and the targets that differ only in having a gradient.
    modules: _Sides
    differing: _Sides
    with_gradients: list[Tensor]


def roles_for(operation: Operation) -> tuple[int, int]:
    """The roles that matter in the target's modules, and those that matter in the source's."""
    both = Role.SAVES | Role.LOADS
    return (both, both) if operation.swaps else (Role.LOADS, Role.SAVES)


def pair_by_position(
    target: nn.Module, source: nn.Module, operation: Operation
) -> Positions | None:
    """Pairs two modules as far as they are alike. None if they must be paired wholly by name."""
    sides, roles = [target, source], roles_for(operation)
    for side, root in enumerate(sides):
        *outer, sides[side] = wrappers.layers_of(root)
        if outer and any(loading.instance_saves(w) or loading.instance_loads(w) for w in outer):
            return None
        if roles[side] & Role.LOADS and loading.takes_over_loading(sides[side]):
            return None
    if core := _native.usable_core():
        found = Positions(*core.pair_by_position(*sides, native_rules(), *roles, None))
    elif (trees := uniform_trees(sides, roles)) is not None:
        found = _positions_in(*trees)
        # Trees are listed level by level, and a 16-bit average's noise depends on the order.
        targets = found.parameters[0] + found.buffers[0] if operation.averages else []
        if min(map(operator.attrgetter("itemsize"), targets), default=4) < 4:
            return None
    else:
        return None
    for managers, root in zip(found.managers, sides, strict=True):
        managers += managers_of(root)
    return found


def _positions_in(ours: Tree, theirs: Tree) -> Positions:
    sides = zip(ours, theirs, strict=True)
    parameters, buffers, caching = sides
    tensors = [*itertools.chain(*parameters, *buffers)]
    are_exact = {Tensor, nn.Parameter}.issuperset(map(type, tensors))
    are_ordinary = are_exact and not (any(map(vars, tensors)) and modules.may_refuse_any(tensors))
    return Positions(
        parameters, buffers, [], caching, ([], []), are_ordinary, ([], []), ([], []), []
    )


def cache_pairs(found: Positions, operation: Operation) -> _Sides:
    targets: list[Any] = []
    sources: list[Any] = []
    if not operation.writes_caches or operation.buffers == "keep":
        return targets, sources
    for target, source in zip(*found.caching, strict=True):
        theirs = caches_of(source)
        names = caches_of(target).items()
        fit = [
            (t, theirs[n]) for n, t in names if n in theirs and caches.have_one_shape(t, theirs[n])
        ]
        if fit and caches.have_same_numbers(target, source):
            targets += (old for old, _ in fit)
            sources += (new for _, new in fit)
    return targets, sources


def add_positions(plan: Plan, path: str, root: nn.Module, found: Positions) -> None:
    """Adds the pairs to the plan, with a function that finds their names if an error needs them."""
    shards = modules.real_parameters(itertools.chain(*found.managers))
    plan.managers += found.managers[0] + found.managers[1] * plan.operation.swaps
    plan.all_ordinary &= found.all_ordinary and not shards
    cached = cache_pairs(found, plan.operation)
    tiers = [
        (plan.weights, found.parameters),
        (plan.buffers, found.buffers),
        (plan.buffers, cached),
    ]
    for pairs, sides in tiers[: 1 if plan.operation.buffers == "keep" else None]:
        targets, sources = ([shards.get(id(t), t) for t in s] for s in sides) if shards else sides
        if not targets:
            continue
        names = functools.partial(_names_of, path, root, targets)
        if not found.all_ordinary and modules.may_refuse_any(targets + sources):
            for name, *tensors in zip(names(), targets, sources, strict=True):
                for tensor in tensors:
                    refuse_if_hidden(name, tensor)
        pairs.append(Pairs(targets, sources, names, is_optional=sides is cached))


def _names_of(path: str, root: nn.Module, tensors: list[Tensor]) -> Iterator[str]:
    names: dict[int, deque[str]] = defaultdict(deque)
    for name, tensor in ModuleListing(root).tensors().items():
        names[id(tensor)].append(name)
    for number, tensor in enumerate(tensors):
        left = names[id(tensor)]
        yield joined(path, left.popleft() if left else str(number))
