"""Pairs the tensors of a target with a source's by name, and notes the names that do not match."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Set
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._graph import is_a, overlap
from .._internals import composite, loading
from . import caches, checks, equality
from .checks import Problem
from .listing import CopyOut, DictListing, Listing, ModuleListing
from .mismatch import MISSING, UNEXPECTED, UNEXPECTED_GROUP
from .names import joined
from .operation import Verb
from .plan import Pairs, Plan

_UNLOADABLE = "it differs, and its module saves this state but cannot load it; skip= leaves it out"


class Keys:
    """The names of one member that do not match. Its loaders and hooks may edit the two lists."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        # The unexpected names that hold a dict or a module, as in a whole checkpoint.
        self.groups: set[str] = set()
        # The names that are no problem, even if they end up in a list.
        self.excused: set[str] = set()
        # For each key that a saver has made: whether the target saves the same value for it.
        self.made_by_savers: dict[str, Callable[[], bool]] = {}

    def problems(self) -> list[Problem]:
        found = [(name, MISSING) for name in self.missing]
        for name in itertools.filterfalse(self.excused.__contains__, self.unexpected):
            if name not in self.made_by_savers:
                found.append((name, UNEXPECTED_GROUP if name in self.groups else UNEXPECTED))
            elif not self.made_by_savers[name]():
                found.append((name, _UNLOADABLE))
        return [(joined(self.path, name), what) for name, what in found if name not in self.excused]


class Pairing(NamedTuple):
    """The names of the pairs of each sort, and both sides' tensors by name."""

    weights: list[str]
    buffers: list[str]
    caches: list[str]
    copies: list[str]
    targets: dict[str, Any]
    sources: dict[str, Any]

    def add_to(self, plan: Plan, path: str, are_told_apart: bool = True) -> None:
        lists = plan.weights, plan.buffers, plan.buffers, plan.copies
        for pairs, names in zip(lists, self[:4], strict=True):
            if names:
                targets, sources = (list(map(side.__getitem__, names)) for side in self[4:])
                spelled = functools.partial(map, functools.partial(joined, path), names)
                pairs.append(Pairs(targets, sources, spelled, names is self.caches, are_told_apart))


def offered_by(theirs: Listing, ours: Listing, plan: Plan) -> dict[str, Any]:
    """What the source saves, and the tensors that its savers leave out."""
    if theirs.saved is theirs.values:
        return theirs.values
    takes_tensors = plan.operation.verb is not Verb.COPY and isinstance(ours, ModuleListing)
    return theirs.saved | theirs.values if takes_tensors else theirs.values | theirs.saved


def pair_by_name(
    plan: Plan, keys: Keys, ours: Listing, theirs: Listing, ignored: Set[str], copy_out: CopyOut
) -> Pairing:
    """Names that are `ignored` are neither written nor missed, on either side."""
    targets, sources = ours.values, offered_by(theirs, ours, plan)
    cached: list[str] = []
    if ours.caches or theirs.caches:
        targets, sources, cached = _with_caches(ours, theirs, sources, ignored)
    names = _without(list(targets), ignored)
    paired = list(filter(sources.__contains__, names))
    if len(paired) < len(names):
        absent = [name for name in names if name not in sources]
        keys.missing += _owed(targets, absent, paired) if _is_dict(theirs) else absent
    if len(paired) < len(sources) and (extra := sources.keys() - targets.keys() - ignored):
        absent = [name for name in theirs.saved if name in extra]
        keys.unexpected += _owed(sources, absent, paired) if _is_dict(ours) else absent
        groups = (name for name in absent if isinstance(sources.get(name), (Mapping, nn.Module)))
        keys.groups.update(itertools.filterfalse(loading.is_extra_state, groups))
    copies: list[str] = []
    if isinstance(ours, DictListing) and len(ours.parameters) < len(targets):
        others = [name for name in paired if name not in ours.parameters]
        copies = list(filter(loading.is_extra_state, others))
        replaced = {n for n in others if _is_replaced(n, targets[n], sources[n])}
        for name in filter(replaced.__contains__, others):
            _replace_entry(plan, joined(keys.path, name), ours, name, sources[name], copy_out)
        paired, copies = _without(paired, replaced.union(copies)), _without(copies, replaced)
    paired = _without(paired, set(cached))
    weights = list(filter(ours.parameters.__contains__, paired))
    buffers = [n for n in paired if n not in ours.parameters] if len(weights) < len(paired) else []
    cached = cached if plan.operation.writes_caches else []
    return Pairing(weights, buffers, cached, copies, targets, sources)


def _without(names: list[str], others: Set[str]) -> list[str]:
    return list(itertools.filterfalse(others.__contains__, names)) if others else names


def _is_dict(listing: Listing) -> bool:
    return isinstance(listing, DictListing)


def _with_caches(
    ours: Listing, theirs: Listing, sources: dict[str, Any], ignored: Set[str]
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Adds the non-persistent buffers to both sides, and lists those that need not be written."""
    wanted = ours.values.keys() | ours.caches.keys() if ours.caches else ours.values.keys()
    sources = sources | {n: t for n, (t, _) in theirs.caches.items() if n in wanted}
    targets = ours.values | {n: t for n, (t, _) in ours.caches.items() if n in sources}
    optional: list[str] = []
    agree = functools.cache(lambda path: _have_same_numbers(ours, theirs, path))
    for name, (old, path) in ours.caches.items():
        if name in ignored or name not in sources or not theirs.modules:
            continue
        if caches.have_one_shape(old, sources[name]) and agree(path):
            optional.append(name)
        else:
            del targets[name], sources[name]
    return targets, sources, optional


def _have_same_numbers(ours: Listing, theirs: Listing, path: str) -> bool:
    source = theirs.modules.get(path)
    return source is not None and caches.have_same_numbers(ours.modules[path], source)


def _owed(values: dict[str, Any], absent: list[str], paired: Iterable[str]) -> list[str]:
    """The `absent` names that are really missing: a state dict needs only one name of a tie."""
    tensors = [values[name] for name in paired if is_a(values[name], Tensor)]
    return overlap.uncovered({name: values[name] for name in absent}, tensors)


def _is_replaced(name: str, old: Any, new: Any) -> bool:
    """Whether a state dict's entry must be replaced, as the new value cannot be written into it."""
    # Copied in place, a quantized tensor would share the scales of its source.
    if not is_a(old, Tensor) or old.is_quantized:
        return True
    is_alike = is_a(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype)
    return loading.is_extra_state(name) and not is_alike


def _replace_entry(
    plan: Plan, path: str, ours: DictListing, name: str, new: Any, copy_out: CopyOut
) -> None:
    if not isinstance(ours.root, MutableMapping):
        plan.problems.append((path, "no tensor, and the target is read-only"))
    elif plan.operation.averages and differs_packed(name, ours.values[name], new):
        plan.problems.append((path, checks.NO_MEAN))
    else:
        plan.later(ours.root.__setitem__, ours.keys.get(name, name), copy_out(new))


def differs_packed(name: str, old: Any, new: Any) -> bool:
    """Whether an entry holds packed or quantized weights, which are not the same on both sides."""
    if loading.is_extra_state(name):
        return False
    is_packed = new.is_quantized if is_a(new, Tensor) else bool(composite.packed_tensors(new))
    return is_packed and not equality.are_equal(old, new)
