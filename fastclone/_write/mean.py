"""The weighted mean of several states: in one pass where it can be, and else as a running mean.

Both take the same steps, so sources in a list and sources from a generator give the same bits.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import wrong_type
from .._graph import is_a, overlap, walk
from .._internals import loading, memory, wrappers
from .._pipeline.batch import one_copy
from . import checks, equality, kernel, steps
from .checks import Problem
from .copies import values_cloned
from .lerp import wide_type
from .listing import DictListing, Listing, ModuleListing, Source
from .members import are_tensors
from .mismatch import AVERAGING_INTO, MISSING, averaging, raise_if_any
from .names import nearest, under
from .operation import COPY, Operation, Verb
from .plan import Plan
from .roles import Role
from .skip import Skip

State = dict[str, Any]

_DIFFERS = "it differs from source 0's, and has no mean. Leave it out with skip="


class Totals:
    """The weights so far. Negative ones have their own, or the total could pass through zero."""

    def __init__(self) -> None:
        self.by_sign = {False: 0.0, True: 0.0}

    def step_for(self, weight: float) -> float:
        """How far a source moves the running mean of those with its sign. The first replaces it."""
        before = self.by_sign[weight < 0]
        self.by_sign[weight < 0] += weight
        if not (before and weight):
            return float(bool(weight))
        return min(weight / self.by_sign[weight < 0], math.nextafter(1, 0))


class Reader:
    """Gives each source in turn under the first one's keys, and writes their mean."""

    def __init__(self, into: Any, skip: Skip) -> None:
        self.into, self._skip = into, skip
        self._is_first = True
        self._leases: list[object] = []
        # The first source's keys, with None for values, and the formats of its modules.
        self._first = Listing(None)
        self.keys: list[str] = []
        # If so, `dict.values` gives each source's entries in the same order.
        self.have_same_keys = True
        # The paths that are skipped, the first source's keys under them, and what was dropped.
        self.skipped_paths: set[str] = set()
        self.skipped: set[str] = set()
        self._dropped: set[str] = set()
        # The tensors that a saver has left out, which are still written into a module.
        self.omitted: set[str] = set()

    def read(self, source: Source) -> State:
        given, listing = source.value, None
        self._leases.append(source.lease)
        if isinstance(given, nn.Module):
            saved, listing = self._read_module(source)
        elif isinstance(given, Mapping):
            saved = given
            self._dropped.update(source.dropped_places.get(id(given), ()))
        else:
            wanted = "sources must hold modules, state dicts or Snapshots"
            raise wrong_type(wanted, given, "Pass each as a dict of tensors, by their names")
        if listing is not None and self.omitted:
            saved = {
                **saved,
                **{n: listing.values[n] for n in self.omitted & listing.values.keys()},
            }
        state = self._start(given, saved, listing) if self._is_first else self._respelled(saved)
        if listing is not None:
            raise_if_any([p for p in listing.problems if nearest(p[0], self.skipped_paths) is None])
        return state

    def _respelled(self, saved: Mapping[str, Any]) -> State:
        # An OrderedDict's own iterators are several times as slow as those of the dict under it.
        if type(saved) in (dict, OrderedDict) and list(dict.keys(saved)) == self.keys:  # type: ignore[arg-type]
            return saved  # type: ignore[return-value]
        listing = DictListing(saved, self._first)
        # It may be the first source that has a wrapper's prefix.
        if not listing.values.keys() <= self._first.values.keys():
            listing.rename(DictListing(self._first.values, listing).keys)
        if listing.values.keys() == self._first.values.keys():
            return {key: listing.values[key] for key in self.keys}
        self.have_same_keys = False
        return listing.values

    def _read_module(self, source: Source) -> tuple[Mapping[str, Any], ModuleListing]:
        module = wrappers.unwrap(source.value)
        listing = ModuleListing(module, "", Role.SAVES, source.dropped_places)
        self._dropped |= listing.dropped
        unreadable = checks.unreadable(listing.values, module)
        listing.problems += unreadable
        if listing.savers:
            raise_if_any(unreadable)
            return source.save(module, ""), listing
        # Its own method is slow, and would make FSDP2 let go of what it has gathered. But only
        # that gives the keys as they are saved, with their formats.
        will_do = listing.managers or listing.values.keys() == self._first.values.keys()
        return listing.values if will_do else module.state_dict(), listing

    def _start(self, given: Any, saved: Mapping[str, Any], listing: ModuleListing | None) -> State:
        self._is_first, state = False, dict(saved)
        if listing is None:
            _refuse_checkpoint(saved)
        elif listing.savers and isinstance(self.into, nn.Module):
            self.omitted = listing.values.keys() - DictListing(saved, listing).values.keys()
            state.update((name, listing.values[name]) for name in self.omitted)
        self._first.values = self._first.saved = dict.fromkeys(state)
        self.keys = list(state)
        self._metadata = loading.metadata_of(saved)
        if self._skip:
            self.skipped = self._skipped_keys(given, state, listing)
        return state

    def _skipped_keys(self, given: Any, state: State, listing: Listing | None) -> set[str]:
        """`into` is the target of the selectors, or else the first source."""
        target = given if self.into is None else self.into
        if isinstance(target, nn.Module):
            ours: Listing = ModuleListing(target)
        else:
            ours = DictListing(target, listing)
        theirs = DictListing(state, ours)
        theirs.parameters = listing.parameters if listing else {}
        self.skipped_paths = paths = self._skip.paths(target, given, [("", ours, theirs)])
        return {theirs.keys.get(name, name) for name in under(paths, theirs.values)}

    def result_of(self, mean: State) -> State:
        return loading.with_metadata(mean, self._metadata)

    def plan_into(self, mean: State) -> Plan:
        """The plan that writes a mean, or a source in its place, into `into`."""
        saved = {key: value for key, value in mean.items() if key not in self.omitted}
        source: Any = self.result_of(saved)
        if self.omitted:
            source = DictListing(source, ModuleListing(self.into))
            source.values = source.saved | {key: mean[key] for key in self.omitted & mean.keys()}
        skip = Skip(None, self._dropped | self.skipped_paths)
        return steps.plan_for(self.into, Source(source), COPY._replace(terms=AVERAGING_INTO), skip)


def _refuse_checkpoint(state: Mapping[str, Any]) -> None:
    """Weights that lie any deeper would pass for extra state, which has no mean."""
    for key, value in () if are_tensors(state.values()) else state.items():
        # A quantized module saves its packed weights in a tuple.
        if isinstance(value, (Tensor, tuple)) or loading.is_extra_state(key):
            continue
        if any(is_a(part, Tensor) or overlap.is_array(part) for _, part in walk(value)):
            wanted = f"sources must hold state dicts of tensors, so {key!r} must be a tensor"
            raise wrong_type(wanted, value, "From a checkpoint, pass the model's state dict alone")


def _has_mean(key: str, value: Any) -> bool:
    return equality.has_mean(value) and not loading.is_extra_state(key)


def _problem_with(key: str, first: Any, other: Any) -> str | None:
    """For an entry that has no mean."""
    if is_a(first, Tensor) and not loading.is_extra_state(key):
        if not is_a(other, Tensor):
            return checks.no_tensor_complaint(other)
        if not any(map(nn.parameter.is_lazy, (first, other))) and first.shape != other.shape:
            return checks.shape_complaint([first.shape], [other.shape])
    is_counted = equality.is_counter(first) and equality.is_counter(other)
    if (is_counted and not loading.is_extra_state(key)) or equality.are_equal(first, other):
        return None
    return _DIFFERS


def in_one_pass(reader: Reader, sources: list[State], shares: list[float]) -> Any:
    """Reads each source once, and writes the result once. None if anything needs a closer look."""
    core, first = _native.usable_core(), sources[0]
    if core is None or not reader.have_same_keys:
        return None
    if (keys := _keys_for_one_pass(sources, reader.skipped)) is None:
        return None
    # As `MeanSteps` in csrc/cpu/kernels.h wants them: positive weights, negative ones, then zeros.
    order = sorted(range(len(sources)), key=lambda n: (shares[n] == 0, shares[n] < 0))
    totals = Totals()
    recipe = [totals.step_for(shares[n]) for n in order if shares[n]]
    leader = order.index(next(n for n, share in enumerate(shares) if share))
    positives = sum(share > 0 for share in shares)

    def write(
        targets: list[Tensor], keys: list[str], prepare: Any = lambda: None, are_new: bool = False
    ) -> bool:
        is_whole = keys == reader.keys
        rows = (sources[n] for n in order)
        lists = [list(dict.values(r)) if is_whole else list(map(r.__getitem__, keys)) for r in rows]
        numbers = kernel.Mean(recipe, positives, (*totals.by_sign.values(),))
        mean = kernel.planned(core.Mean, (targets, lists, *numbers, leader, are_new))
        unaveraged = ([row[at] for row in lists] for at in mean.unaveraged)
        if not mean.is_simple or not all(equality.are_equal(r[:-1], r[1:]) for r in unaveraged):
            return False
        prepare()
        kernel.run_natively(mean, numbers)
        return True

    if reader.into is None:
        with one_copy():
            tied = set(map(id, overlap.candidates(list(first.values()))))
            result = _new_tensors(core, first, keys, tied)
            if result is None:
                return None
            made = result.values() if len(keys) == len(result) else map(result.__getitem__, keys)
            # The result's ties must be checked against those of the other sources.
            return reader.result_of(result) if write(list(made), keys, are_new=not tied) else None
    plan = reader.plan_into(first)
    if plan.problems or plan.calls or plan.last or plan.copies:
        return None
    key_of, pairs = dict(zip(map(id, first.values()), first, strict=True)), plan.all_pairs()
    targets = [target for some in pairs for target in some.targets]
    paired = [key_of.get(id(source), "") for some in pairs for source in some.sources]
    spared = [value for value, _ in plan.spared if is_a(value, Tensor)]
    may_reach_skipped = spared and set(map(id, targets)) & {
        *map(id, overlap.candidates(targets + spared))
    }
    if len(paired) < len(keys) or set(paired) != set(keys) or may_reach_skipped:
        return None

    def prepare() -> None:
        plan.tell_managers()
        torch.clear_autocast_cache()

    return reader.into if write(targets, paired, prepare) else None


def _keys_for_one_pass(sources: list[State], skipped: set[str]) -> list[str] | None:
    """Those of the tensors, if the sources agree in all else."""
    first = sources[0]
    keys = list(first)
    if not skipped and are_tensors(first.values()) and not loading.may_have_extra_state(keys):
        return keys
    tensors = [k for k in keys if is_a(first[k], Tensor) and not loading.is_extra_state(k)]
    rest = first.keys() - {*tensors} - skipped
    if all(equality.are_equal(first[key], other[key]) for key in rest for other in sources[1:]):
        return [key for key in tensors if key not in skipped]
    return None


def _new_tensors(core: Any, first: State, keys: list[str], tied: set[int]) -> State | None:
    """A state like `first`, in which the tensors with these keys are yet to be written."""
    # A clone has the same ties.
    values = list(first.values())
    fresh = [key for key in keys if id(first[key]) not in tied] if tied else keys
    with memory.ordinary_tensors():
        tensors = core.empty_like(values if len(fresh) == len(first) else [first[k] for k in fresh])
    if tensors is None:
        return None
    result = dict(zip(fresh, tensors, strict=True))
    if len(result) == len(first):
        return result
    result |= values_cloned({key: value for key, value in first.items() if key not in result})
    return {key: result[key] for key in first}


class RunningMean:
    """Takes sources one by one, and holds none of them."""

    def __init__(self, reader: Reader) -> None:
        self.count = 0
        self._reader, self._totals = reader, Totals()
        # The first source's keys, with a copy of each entry that is not averaged.
        self._constants: State = {}
        # The type of each that is.
        self._types: dict[str, torch.dtype] = {}
        # By whether the weights are negative.
        self._means: dict[bool, State] = {}

    def add(self, source: State, weight: float) -> None:
        is_negative, is_leader = weight < 0, weight and not any(self._totals.by_sign.values())
        if not self.count:
            self._start(source)
        if is_negative not in self._means:
            self._means[True] = values_cloned(self._means[False])
        step = self._totals.step_for(weight)
        if self.count or is_negative:
            self._add(source, self._means[is_negative], step, bool(is_leader))
        self.count += 1

    def _start(self, source: State) -> None:
        skipped = self._reader.skipped
        self._types = {
            k: v.dtype for k, v in source.items() if k not in skipped and _has_mean(k, v)
        }
        devices = _moves_towards(self._reader.into, source)
        constants = {key: None if key in self._types else value for key, value in source.items()}
        self._constants = _converted(constants, {}, devices)
        wide = {key: wide_type(dtype) for key, dtype in self._types.items()}
        narrow = {key: dtype for key, dtype in wide.items() if dtype != self._types[key]}
        self._means[False] = _converted({key: source[key] for key in wide}, narrow, devices)

    def _add(self, source: State, means: State, step: float, is_leader: bool) -> None:
        reader = self._reader
        for key in reader.omitted - source.keys():
            # Only modules have it, so it is left as it is.
            for table in (self._constants, self._types, *self._means.values()):
                table.pop(key, None)
        others = self._constants.keys() - means.keys()
        unwanted = others | under(reader.skipped_paths, source)
        averaged = {key: value for key, value in source.items() if key not in unwanted}
        operation = Operation(Verb.LERP, step, terms=averaging(self.count))
        plan = steps.plan_for(means, Source(averaged), operation)
        compared = [key for key in self._constants if key in others and key not in reader.skipped]
        plan.problems += self._mismatches(compared, source)
        plan.run()
        counters = (key for key in compared if is_leader and equality.is_counter(source[key]))
        self._constants.update(values_cloned({key: source[key] for key in counters}))

    def _mismatches(self, keys: list[str], source: State) -> list[Problem]:
        first = self._constants
        found = (
            (key, _problem_with(key, first[key], source[key]) if key in source else MISSING)
            for key in keys
        )
        return [(str(key), what) for key, what in found if what]

    def result(self) -> Any:
        mean, reader = self._means[False], self._reader
        if True in self._means:
            # All are worked out before any is written, as some may be tied.
            steps.write(mean, Source({key: self._with_negatives(key) for key in mean}))
        if reader.into is not None:
            reader.plan_into(self._constants | mean).run()
            return reader.into
        widened = {key: tensor for key, tensor in mean.items() if tensor.dtype != self._types[key]}
        return reader.result_of(self._constants | mean | _converted(widened, self._types, {}))

    def _with_negatives(self, key: str) -> Tensor:
        a, b, totals = self._means[False][key], self._means[True][key], self._totals.by_sign
        mixed: Tensor = a * totals[False] + b * totals[True]
        return torch.where(a == b, a, mixed) if a.layout == torch.strided else mixed


def _has_memory(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_tensor and not value.is_meta and memory.is_strided(value)


def _moves_towards(into: Any, source: State) -> dict[str, torch.device]:
    """For the entries that are better summed where most of `into` is, that device.

    Those on the host stay: their sum would take a model's worth of a GPU's memory.
    """
    away = {key: v.device for key, v in source.items() if _has_memory(v) and not v.is_cpu}
    if into is None or not away:
        return {}
    is_module = isinstance(into, nn.Module)
    nbytes = Counter[torch.device]()
    for tensor in filter(_has_memory, (ModuleListing(into).values if is_module else into).values()):
        nbytes[tensor.device] += tensor.nbytes
    if not nbytes:
        return {}
    home = max(nbytes, key=nbytes.__getitem__)
    # By device and not by name, so that no tie is split.
    return {key: home for key, now in away.items() if home.type == "cpu" or now not in nbytes}


def _converted(
    state: State, types: dict[str, torch.dtype], devices: dict[str, torch.device]
) -> dict[str, Any]:
    """A clone, in which each entry that `types` or `devices` names has that type or device."""
    groups: dict[tuple[Any, Any], dict[str, Any]] = defaultdict(dict)
    for key, value in state.items():
        groups[types.get(key), devices.get(key)][key] = value
    result = dict.fromkeys(state)
    for (dtype, device), group in groups.items():
        result |= values_cloned(group, dtype, device)
    return result
