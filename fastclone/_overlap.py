"""Which tensors and arrays lie in the same memory, judged by the bytes that each one spans."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from ._adapters import handles, memory
from ._adapters.memory import Extent
from ._graph import is_a

_Label = TypeVar("_Label")


def extent(obj: Any) -> Extent:
    """Empty for anything without memory of its own. Devices have disjoint addresses."""
    if is_a(obj, Tensor):
        return memory.extent_in_memory(obj) if memory.is_strided(obj) else Extent(0, 0)
    if handles.derives_from(type(obj), "numpy", "ndarray") and obj.size:
        first = obj.__array_interface__["data"][0]
        reaches = [(n - 1) * stride for n, stride in zip(obj.shape, obj.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return Extent(first + low, first + high + obj.itemsize)
    return Extent(0, 0)


def has_memory(obj: Any) -> bool:
    start, end = extent(obj)
    return start < end


def uncovered(items: dict[_Label, Any], tensors: list[Tensor]) -> list[_Label]:
    """The labels of the objects that are not among `tensors`, nor made of the elements of one."""
    identities = set(map(id, tensors))
    spans = {label: extent(obj) for label, obj in items.items() if id(obj) not in identities}
    covers = [extent(tensor) for tensor in tensors if memory.is_dense(tensor)] if spans else []
    return [
        label
        for label, (start, end) in spans.items()
        if not (start < end and any(c.start <= start and end <= c.end for c in covers))
    ]


def _by_address(items: Iterable[tuple[Any, _Label]]) -> list[tuple[Extent, tuple[Any, _Label]]]:
    located = ((extent(item[0]), item) for item in items)
    present = (entry for entry in located if entry[0].start < entry[0].end)
    return sorted(present, key=lambda entry: (entry[0].start, -entry[0].end))


def groups(items: Iterable[tuple[Any, _Label]]) -> Iterator[list[tuple[Any, _Label]]]:
    """Each run of two or more labelled objects that overlap, in address order."""
    group: list[tuple[Any, _Label]] = []
    reach = 0
    for (start, end), item in _by_address(items):
        if start >= reach:
            if len(group) > 1:
                yield group
            group = []
        group.append(item)
        reach = max(reach, end)
    if len(group) > 1:
        yield group


class Atlas(Generic[_Label]):
    """Labelled objects, to be looked up by overlap."""

    def __init__(self, items: Iterable[tuple[Any, _Label]]) -> None:
        located = _by_address(items)
        self._starts = [start for (start, _), _ in located]
        # For each start, the end and the label of whatever reaches furthest from there or before.
        self._furthest: list[tuple[int, _Label]] = []
        for (_, end), (_, label) in located:
            is_further = not self._furthest or end > self._furthest[-1][0]
            self._furthest.append((end, label) if is_further else self._furthest[-1])

    def find(self, obj: Any) -> _Label | None:
        start, end = extent(obj)
        before = bisect.bisect_left(self._starts, end)
        if start < end and before and self._furthest[before - 1][0] > start:
            return self._furthest[before - 1][1]
        return None
