"""The weighted mean of several states: in one pass where it can be, and else as a running mean."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._graph import overlap
from .._internals import composite, loading, memory, wrappers
from .._pipeline.options import Options
from .._pipeline.share import Selection
from .._pipeline.steps import plain_clone, run_steps
from .members import Member, Stored, are_tensors, states_of
from .pairing import Problem, pair_by_name, shape_complaint
from .run import Entry, Update
from .state import ModuleState, SavedState

StateDict = Mapping[str, Any]


def state_dict_of(source: Any, is_first: bool) -> StateDict:
    """The first lends the result its keys and versions, so its own `state_dict` is asked."""
    if isinstance(source, nn.Module):
        state = ModuleState(source, {})
        # That method would gather nothing either, but it makes FSDP2 let go of what it has.
        asks = is_first and not state.managers
        return wrappers.unwrap(source).state_dict() if asks else state.saved()
    if not isinstance(source, Mapping):
        kind = type(source).__qualname__
        raise TypeError(f"sources must hold modules, state dicts or Snapshots of those, not {kind}")
    return source


def in_one_pass(sources: list[StateDict], weights: list[float], into: Any) -> Any:
    """Reads each source once, and writes the result once. None if anything needs a closer look."""
    core, first = _native.usable_core(), sources[0]
    if core is None:
        return None
    if not all(list(other) == list(first) for other in sources[1:]):
        known = SavedState(first, None)
        sources = [SavedState(other, known).values for other in sources]
        if any(other.keys() != first.keys() for other in sources):
            return None
        sources = [{key: other[key] for key in first} for other in sources]
    if into is None:
        return _into_new_tensors(core, sources, weights)
    member, problems, update = Member("", into, Stored(first)), list[Problem](), Update()
    ours, theirs = states_of(member, problems)
    pairing = pair_by_name(ours, theirs, set(), "copy", plain_clone)
    if problems or pairing.problems or not isinstance(theirs, SavedState):
        return None
    update.entries.append(Entry("", pairing))
    keys = [theirs.keys.get(name, name) for name in pairing.names] if theirs.keys else pairing.names
    lists = [list(map(source.__getitem__, keys)) for source in sources]
    return (
        into
        if update.commit(lambda _: core.write_mean(pairing.targets, lists, weights), True)
        else None
    )


def _into_new_tensors(core: Any, sources: list[StateDict], weights: list[float]) -> Any:
    first = sources[0]
    lists = [list(source.values()) for source in sources]
    keys = list(first)
    if not are_tensors(lists[0]):
        keys = [key for key in first if isinstance(first[key], Tensor)]
        lists = [list(map(source.__getitem__, keys)) for source in sources]
    # A clone has the same ties, and the state that is no tensor.
    tied = set(map(id, overlap.suspects(lists[0])))
    apart = tied or len(keys) < len(first)
    cloned = (
        {k: v for k, v in first.items() if id(v) in tied or not isinstance(v, Tensor)}
        if apart
        else {}
    )
    fresh = [key for key in keys if key not in cloned] if apart else keys
    with memory.ordinary_tensors():
        if (
            tensors := core.empty_like(list(map(first.__getitem__, fresh)) if apart else lists[0])
        ) is None:
            return None
    result = dict(zip(fresh, tensors, strict=True))
    if apart:
        result |= _detached_clone(cloned)
        tensors = [result[key] for key in keys]
    return _shaped_like(first, result) if core.write_mean(tensors, lists, weights) else None


def _detached_clone(state: StateDict, dtype: torch.dtype | None = None) -> dict[str, Any]:
    plain = {
        k: v.detach() if isinstance(v, Tensor) and v.requires_grad else v for k, v in state.items()
    }
    (replica,), _ = run_steps(plain, Options(dtype=dtype), Selection())
    return replica.result  # type: ignore[no-any-return]


def _shaped_like(first: StateDict, values: dict[str, Any]) -> dict[str, Any]:
    result = values if list(values) == list(first) else {key: values[key] for key in first}
    return loading.with_versions_of(first, result)


class RunningMean:
    """Takes sources one by one, and holds none of them. Sums are in float32 or wider."""

    def __init__(self) -> None:
        # Of the first source: its keys and versions, what is not averaged, and each other's type.
        self._keys: StateDict = {}
        self._constants: dict[str, Any] = {}
        self._types: dict[str, torch.dtype] = {}
        # The mean and the total weight so far, apart for the weights that are negative.
        self._means: dict[bool, dict[str, Tensor]] = {}
        self._totals = {False: 0.0, True: 0.0}

    def add(self, source: StateDict, weight: float) -> None:
        if is_first := not self._means:
            floats = {
                k: v
                for k, v in source.items()
                if isinstance(v, Tensor) and composite.holds_floats(v)
            }
            self._keys = loading.with_versions_of(source, dict.fromkeys(source))
            self._constants = _detached_clone({k: v for k, v in source.items() if k not in floats})
            self._types = {key: tensor.dtype for key, tensor in floats.items()}
            wide = {k: t if t.itemsize >= 4 else torch.float32 for k, t in self._types.items()}
            self._means[False] = _cast(floats, wide)
        is_negative = weight < 0
        if is_negative not in self._means:
            self._means[True] = _detached_clone(self._means[False])
        before = self._totals[is_negative]
        self._totals[is_negative] += weight
        if is_negative or not is_first:
            self._blend(
                self._means[is_negative],
                source,
                before / self._totals[is_negative] if weight else 1.0,
            )

    def _blend(self, mean: dict[str, Tensor], source: StateDict, decay: float) -> None:
        values = SavedState(source, SavedState(self._keys, None)).values
        update = Update(decay)
        update.add("", mean, Stored({k: v for k, v in values.items() if k not in self._constants}))
        for key, kept in self._constants.items():
            if key not in values:
                update.problems.append((key, "missing from the source"))
            elif isinstance(kept, Tensor) and kept.shape != getattr(values[key], "shape", ()):
                update.problems.append(
                    (key, shape_complaint([kept.shape], [getattr(values[key], "shape", ())]))
                )
        update.run()

    def result(self, into: Any) -> Any:
        mean = self._means[False]
        if True in self._means:
            # All are worked out before any is written, as some may be tied.
            a, b, other = self._totals[False], self._totals[True], self._means[True]
            update = Update()
            update.add(
                "",
                mean,
                Stored({k: t.where(t == other[k], t * a + other[k] * b) for k, t in mean.items()}),
            )
            update.run()
        if into is None:
            narrowed = {
                key: tensor for key, tensor in mean.items() if tensor.dtype != self._types[key]
            }
            return _shaped_like(self._keys, mean | _cast(narrowed, self._types) | self._constants)
        update = Update()
        update.add("", into, Stored(_shaped_like(self._keys, mean | self._constants)))
        update.run()
        return into


def _cast(tensors: dict[str, Tensor], types: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """Clones, each of its own type."""
    found: dict[str, Tensor] = {}
    for dtype in {types[key] for key in tensors}:
        group = {key: tensor for key, tensor in tensors.items() if types[key] == dtype}
        found |= _detached_clone(group, dtype if dtype.is_floating_point else None)
    return found
