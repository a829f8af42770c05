"""The weighted mean of several states: in one pass where it can be, and else as a running mean."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._errors import CloneError
from .._graph import is_a, overlap, walk
from .._internals import composite, loading, memory, wrappers
from .._pipeline.batch import one_copy
from .._pipeline.steps import plain_clone
from .copies import values_cloned
from .members import Member, Stored, are_tensors, states_of
from .pairing import pair_by_name
from .run import Entry, Update
from .skip import Skip
from .state import ModuleState, SavedState

StateDict = Mapping[str, Any]


class Reader:
    """Gives each source in turn as a state dict."""

    def __init__(self) -> None:
        # The names of what snapshots have dropped, which is left alone in `into`.
        self.dropped: set[str] = set()
        # The first source's.
        self._keys: set[str] | None = None

    def read(self, source: Stored) -> StateDict:
        given = source.value
        if isinstance(given, nn.Module):
            state = self._state_dict(ModuleState(given, source.dropped_places))
        elif isinstance(given, Mapping):
            state = given
            self.dropped.update(source.dropped_places.get(id(state), ()))
            if self._keys is None:
                _refuse_checkpoint(state)
        else:
            kind = type(given).__qualname__
            raise TypeError(f"sources must hold modules, state dicts or Snapshots, not {kind}")
        if self._keys is None:
            self._keys = set(state)
        return state

    def _state_dict(self, state: ModuleState) -> StateDict:
        """A module's own method is slow, but only it knows its versions and what hooks rename."""
        self.dropped |= state.dropped
        saved = state.saved()
        # It would also make FSDP2 let go of what it has gathered.
        will_do = state.managers or saved.keys() == self._keys
        return saved if will_do else wrappers.unwrap(state.root).state_dict()


def _refuse_checkpoint(state: StateDict) -> None:
    """Weights that lie any deeper would pass for extra state, and come from the first source."""
    for key, value in () if are_tensors(state.values()) else state.items():
        # A quantized module saves its packed weights in a tuple.
        if isinstance(value, (Tensor, tuple)) or loading.is_extra_state(key):
            continue
        if any(is_a(part, Tensor) or overlap.is_array(part) for _, part in walk(value)):
            raise TypeError(
                f"sources must hold state dicts of tensors, but {key!r} is a "
                f"{type(value).__qualname__}. From a checkpoint, pass the model's state dict alone"
            )


def in_one_pass(sources: list[StateDict], shares: list[float], into: Any, dropped: set[str]) -> Any:
    """Reads each source once, and writes the result once. None if anything needs a closer look."""
    core, first = _native.usable_core(), sources[0]
    if core is None or _has_tensor_as_extra_state(first):
        return None
    keys = list(first)
    if any(list(other) != keys for other in sources[1:]):
        known = SavedState(first, None)
        sources = [SavedState(other, known).values for other in sources]
        if any(other.keys() != first.keys() for other in sources):
            return None
        sources = [{key: other[key] for key in keys} for other in sources]
    if into is None:
        with one_copy():
            result = _into_new_tensors(core, sources, shares)
        return None if result is None else loading.with_versions_of(first, result)
    ours, theirs = states_of(Member("", into, Stored(first)), [])
    pairing = pair_by_name(ours, theirs, dropped, "copy", plain_clone)
    if pairing.problems:
        return None
    assert isinstance(theirs, SavedState)
    keys = [theirs.keys.get(name, name) for name in pairing.names] if theirs.keys else pairing.names
    update, lists = Update(), _entries(sources, keys)
    update.entries.append(Entry("", pairing))
    is_written = update.commit(lambda _: core.write_mean(pairing.targets, lists, shares), True)
    return into if is_written else None


def _has_tensor_as_extra_state(state: StateDict) -> bool:
    # One search is several times as fast as asking of each key.
    keys = state if loading.EXTRA_STATE in "".join(map(str, state)) else ()
    return any(loading.is_extra_state(key) and isinstance(state[key], Tensor) for key in keys)


def _entries(sources: list[StateDict], keys: list[str]) -> list[list[Any]]:
    return [list(map(source.__getitem__, keys)) for source in sources]


def _into_new_tensors(
    core: Any, sources: list[StateDict], shares: list[float]
) -> dict[str, Any] | None:
    """The sources have the same keys in the same order."""
    first, lists = sources[0], [list(source.values()) for source in sources]
    keys = list(first)
    if not are_tensors(lists[0]):
        keys = [key for key in keys if isinstance(first[key], Tensor)]
        lists = _entries(sources, keys)
    # A clone has the same ties, and the state that is no tensor.
    tied = set(map(id, overlap.suspects(lists[0])))
    needs_clone = tied or len(keys) < len(first)
    fresh = [key for key in keys if id(first[key]) not in tied] if tied else keys
    with memory.ordinary_tensors():
        targets = core.empty_like([first[key] for key in fresh] if tied else lists[0])
    if targets is None:
        return None
    result = dict(zip(fresh, targets, strict=True))
    if needs_clone:
        result |= values_cloned({key: value for key, value in first.items() if key not in result})
        result, targets = {key: result[key] for key in first}, [result[key] for key in keys]
    return result if core.write_mean(targets, lists, shares) else None


class RunningMean:
    """Takes sources one by one, and holds none of them."""

    def __init__(self, into: Any) -> None:
        self.count = 0
        self._into = into
        # The first source's keys and versions, with a copy of each entry that is not averaged.
        self._first: dict[str, Any] = {}
        # The type of each that is.
        self._types: dict[str, torch.dtype] = {}
        # By whether weights are negative, since their total could otherwise pass through zero.
        # A mean has every key, so that an update checks them all.
        self._means: dict[bool, dict[str, Any]] = {}
        self._totals = {False: 0.0, True: 0.0}

    def add(self, source: StateDict, weight: float) -> None:
        is_negative = weight < 0
        if not self.count:
            self._start(source)
        if is_negative not in self._means:
            self._means[True] = values_cloned(self._means[False])
        before = self._totals[is_negative]
        self._totals[is_negative] += weight
        if self.count or is_negative:
            decay = before / self._totals[is_negative] if weight else 1.0
            try:
                _write(Update(decay), self._means[is_negative], _without_extra_state(source))
            except CloneError as error:
                what = f"cannot average source {self.count}, with source 0 as its target: {error}"
                raise CloneError(what, error.path) from None
        self.count += 1

    def _start(self, source: StateDict) -> None:
        values = _without_extra_state(source)
        self._types = {
            key: value.dtype
            for key, value in values.items()
            if isinstance(value, Tensor) and composite.holds_floats(value)
        }
        constants = {key: None if key in self._types else value for key, value in source.items()}
        devices = _moves_towards(self._into, values)
        self._first = loading.with_versions_of(source, _converted(constants, {}, devices))
        narrow = (key for key, dtype in self._types.items() if dtype.itemsize < 4)
        self._means[False] = _converted(values, dict.fromkeys(narrow, torch.float32), devices)

    def result(self, dropped: set[str]) -> Any:
        mean = {key: self._means[False][key] for key in self._types}
        if True in self._means:
            # All are worked out before any is written, as some may be tied.
            _write(Update(), mean, {key: self._with_negatives(key) for key in mean})
        self._first.update(mean)
        if self._into is not None:
            _write(Update(skip=Skip(None, dropped)), self._into, self._first)
            return self._into
        widened = {key: tensor for key, tensor in mean.items() if tensor.dtype != self._types[key]}
        self._first.update(_converted(widened, self._types, {}))
        return self._first

    def _with_negatives(self, key: str) -> Tensor:
        a, b = self._means[False][key], self._means[True][key]
        mixed: Tensor = a * self._totals[False] + b * self._totals[True]
        return torch.where(a == b, a, mixed) if a.layout == torch.strided else mixed


def _write(update: Update, target: Any, source: StateDict) -> None:
    update.add("", target, Stored(source))
    update.run()


def _without_extra_state(state: StateDict) -> StateDict:
    """With None for that and for packed weights, which may not fit into the first source's."""
    return {
        key: None if loading.is_extra_state(key) or getattr(value, "is_quantized", False) else value
        for key, value in state.items()
    }


def _has_memory(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_tensor and not value.is_meta and memory.is_strided(value)


def _moves_towards(into: Any, source: StateDict) -> dict[str, torch.device]:
    """For the entries that are better summed where most of `into` is, that device.

    Those on the host stay: their sum would take a model's worth of a GPU's memory.
    """
    away = {key: v.device for key, v in source.items() if _has_memory(v) and not v.is_cpu}
    if into is None or not away:
        return {}
    is_module = isinstance(into, nn.Module)
    nbytes = Counter[torch.device]()
    for tensor in filter(
        _has_memory, (ModuleState(into, {}).values if is_module else into).values()
    ):
        nbytes[tensor.device] += tensor.nbytes
    if not nbytes:
        return {}
    home = max(nbytes, key=nbytes.__getitem__)
    # By device and not by name, so that no tie is split.
    return {key: home for key, now in away.items() if home.type == "cpu" or now not in nbytes}


def _converted(
    state: StateDict, types: dict[str, torch.dtype], devices: dict[str, torch.device]
) -> dict[str, Any]:
    """A clone, in which each entry that `types` or `devices` names has that type or device."""
    groups: dict[tuple[Any, Any], dict[str, Any]] = defaultdict(dict)
    for key, value in state.items():
        groups[types.get(key), devices.get(key)][key] = value
    result = dict.fromkeys(state)
    for (dtype, device), group in groups.items():
        result |= values_cloned(group, dtype, device)
    return result
