"""The mean of sources that arrive one by one, or that the native call does not take."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..._graph import is_a
from ..._internals import loading, memory
from .. import checks, equality, steps
from ..checks import Problem
from ..copies import values_cloned
from ..lerp import wide_type
from ..listing import ModuleListing, Source
from ..mismatch import MISSING, averaging
from ..names import under
from ..operation import Operation, Verb
from .reader import Reader, State
from .totals import Totals

_DIFFERS = "it differs from source 0's, and has no mean. Leave it out with skip="


class RunningMean:
    """Takes sources one by one, and holds none of them."""

    def __init__(self, reader: Reader) -> None:
        self.count = 0
        self._reader, self._totals = reader, Totals()
        # The first source's keys, with a copy of each entry that is not averaged.
        self._constants: State = {}
        # The type of each entry that is averaged.
        self._types: dict[str, torch.dtype] = {}
        # The mean of the sources with negative weights, under True, and of the others.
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


def _has_mean(key: str, value: Any) -> bool:
    return equality.has_mean(value) and not loading.is_extra_state(key)


def _problem_with(key: str, first: Any, other: Any) -> str | None:
    """What is wrong with an entry that has no mean, and so must be equal in all sources."""
    if is_a(first, Tensor) and not loading.is_extra_state(key):
        if not is_a(other, Tensor):
            return checks.no_tensor_complaint(other)
        if not any(map(nn.parameter.is_lazy, (first, other))) and first.shape != other.shape:
            return checks.shape_complaint([first.shape], [other.shape])
    is_counted = equality.is_counter(first) and equality.is_counter(other)
    if (is_counted and not loading.is_extra_state(key)) or equality.are_equal(first, other):
        return None
    return _DIFFERS
