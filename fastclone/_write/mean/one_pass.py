"""The mean of sources that are all at hand, by one native call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _native
from ..._graph import is_a, overlap
from ..._internals import loading, memory
from ..._pipeline.batch import one_copy
from .. import equality, kernel
from ..copies import values_cloned
from ..members import are_tensors
from .reader import Reader, State
from .totals import Totals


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
    """The keys of the tensors. None if the sources differ in any other entry."""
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
