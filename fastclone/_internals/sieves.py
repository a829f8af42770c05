"""Quick checks of many tensors at once, for when there is no native module.

Each check maps C functions over all tensors, so that no Python code runs for each tensor.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_C: Any = torch._C
_EXACT = frozenset({Tensor, nn.Parameter})
_DEVICE_TYPES = ("cpu", "cuda", "xpu")
_raw_keys = _C.DispatchKeySet.raw_repr
_nbytes = operator.attrgetter("nbytes")


def are_operators_observed() -> bool:
    """Whether a mode or the tracer expects to see each operator."""
    return bool(
        _C._len_torch_dispatch_stack() or _C._len_torch_function_stack() or _C._is_tracing()
    )


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor has its device's usual dispatch keys. An inference tensor does not."""
    if tensor.device.type not in _DEVICE_TYPES:
        return False
    with torch.inference_mode(False):
        usual = torch.empty(0, device=tensor.device)
    return bool(_C._dispatch_keys(tensor) == _C._dispatch_keys(usual))


def whole_storages(tensors: Sequence[Any]) -> list[Any]:
    """For each tensor, its storage if it is exact, ordinary and fills that storage, else None."""
    if are_operators_observed():
        return [None] * len(tensors)
    if not _EXACT.issuperset(map(type, tensors)):
        return _storages_of_chosen(tensors, [type(t) in _EXACT for t in tensors])
    keys = list(map(_raw_keys, map(_C._dispatch_keys, tensors)))
    verdicts = {key: _is_ordinary(t) for key, t in dict(zip(keys, tensors, strict=True)).items()}
    if not all(verdicts.values()):
        return _storages_of_chosen(tensors, list(map(verdicts.__getitem__, keys)))
    storages = list(map(Tensor.untyped_storage, tensors))
    fill = map(operator.eq, map(_nbytes, tensors), map(torch.UntypedStorage.nbytes, storages))
    begin = map(operator.not_, map(Tensor.storage_offset, tensors))
    are_whole = list(
        map(operator.and_, map(operator.and_, fill, begin), map(Tensor.is_contiguous, tensors))
    )
    if all(are_whole):
        return storages
    return [
        storage if is_whole else None for storage, is_whole in zip(storages, are_whole, strict=True)
    ]


def lacks_any(storages: list[Any]) -> bool:
    return type(None) in map(type, storages)


def _storages_of_chosen(tensors: Sequence[Any], are_chosen: list[bool]) -> list[Any]:
    found = iter(whole_storages(list(itertools.compress(tensors, are_chosen))))
    return [next(found) if is_chosen else None for is_chosen in are_chosen]


def overlapping_storages(tensors: Sequence[Tensor], storages: list[Any]) -> set[int]:
    """The positions of the tensors whose storages overlap another's."""
    starts = list(map(_C._data_address, tensors))
    # A storage that can be resized has its memory to itself.
    if all(map(torch.UntypedStorage.resizable, storages)) and len(set(starts)) == len(starts):
        return set()
    sizes = list(map(torch.UntypedStorage.nbytes, storages))
    order = sorted(range(len(starts)), key=starts.__getitem__)
    order = [at for at in order if sizes[at]] if 0 in sizes else order
    begins = list(map(starts.__getitem__, order))
    ends = list(map(operator.add, begins, map(sizes.__getitem__, order)))
    if all(map(operator.le, ends, begins[1:])):
        return set()
    reaches = [0, *itertools.accumulate(ends, max)]
    nexts = [*begins[1:], ends[-1]]
    return {at for n, at in enumerate(order) if begins[n] < reaches[n] or nexts[n] < ends[n]}


def may_overlap(tensors: Sequence[Tensor], storages: list[Any] | None = None) -> set[int] | None:
    """The positions of the tensors that may share memory. None if there is no quick way to tell.

    `storages` is their `whole_storages`, if the caller has them already.
    """
    if lacks_any(storages := storages or whole_storages(tensors)):
        if not all(
            map(_has_plain_storage, itertools.compress(tensors, (s is None for s in storages)))
        ):
            return None
        storages = list(map(Tensor.untyped_storage, tensors))
    return overlapping_storages(tensors, storages)


def _has_plain_storage(obj: Any) -> bool:
    return type(obj) in _EXACT and not are_operators_observed() and _is_ordinary(obj)
