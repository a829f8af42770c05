"""Which tensors and arrays lie in the same memory, judged by the bytes that each one spans."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from .. import _native
from .._internals import classes, functional, memory, sieves
from .._internals.memory import Extent
from .objects import is_a, is_array_class

_Label = TypeVar("_Label")
_dtype_of = operator.attrgetter("dtype")


def is_array(obj: object) -> bool:
    return is_array_class(type(obj))


def is_plain_array(obj: Any) -> bool:
    """Whether `obj` is a NumPy array that its bytes and their layout describe in full."""
    return type(obj) is classes.loaded_class("numpy.ndarray") and not obj.dtype.hasobject


def plain_arrays_apart(objects: list[Any]) -> tuple[list[Any], list[Any]]:
    """Splits `objects` into plain arrays and the rest, quickly: a replay buffer has many arrays."""
    cls = classes.loaded_class("numpy.ndarray")
    if not (arrays := [obj for obj in objects if type(obj) is cls]):
        return [], objects
    if any(dtype.hasobject for dtype in set(map(_dtype_of, arrays))):
        arrays = list(filter(is_plain_array, arrays))
        return arrays, list(itertools.filterfalse(is_plain_array, objects))
    return arrays, [obj for obj in objects if type(obj) is not cls]


def extent(obj: Any) -> Extent:
    """The addresses that a tensor or an array spans. Empty for anything without its own memory.

    Addresses on different devices never overlap.
    """
    if is_a(obj, Tensor):
        return memory.extent_in_memory(obj)
    if is_array(obj) and obj.size:
        first = obj.__array_interface__["data"][0]
        reaches = [(n - 1) * stride for n, stride in zip(obj.shape, obj.strides, strict=True)]
        low, high = sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)
        return Extent(first + low, first + high + obj.itemsize)
    return Extent(0, 0)


def has_memory(obj: Any) -> bool:
    start, end = extent(obj)
    return start < end


def candidates(objects: list[Any]) -> list[Any]:
    """The tensors and arrays among `objects` that may overlap another of them."""
    if core := _native.load():
        return core.overlapping(objects)  # type: ignore[no-any-return]
    found = sieves.may_overlap(objects)
    return objects if found is None else [objects[at] for at in sorted(found)]


def footprint(tensor: Tensor) -> Extent:
    """The tensor's extent or, if its memory is hidden, a range that only this tensor overlaps."""
    start, end = extent(tensor)
    return Extent(start, end) if start < end else Extent(id(tensor) << 64, (id(tensor) << 64) + 1)


class Coverage:
    """The memory that the elements of some tensors fill."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(map(extent, filter(fills_its_extent, tensors))):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def holds(self, obj: Any) -> bool:
        start, end = extent(obj)
        before = bisect.bisect_right(self._starts, start)
        return start < end and before > 0 and end <= self._ends[before - 1]


def fills_its_extent(tensor: Tensor) -> bool:
    return memory.is_dense(tensor) or (memory.is_functional(tensor) and functional.is_whole(tensor))


def uncovered(items: dict[_Label, Any], tensors: list[Tensor]) -> list[_Label]:
    """The labels of the objects that are not among `tensors`, nor made of their elements."""
    identities = set(map(id, tensors)) if items else set()
    others = {label: obj for label, obj in items.items() if id(obj) not in identities}
    coverage = Coverage(tensors if others else ())
    return [label for label, obj in others.items() if not coverage.holds(obj)]


def _by_address(
    items: Iterable[tuple[Any, _Label]], locate: Callable[[Any], Extent] = extent
) -> list[tuple[Extent, tuple[Any, _Label]]]:
    located = ((locate(item[0]), item) for item in items)
    present = (entry for entry in located if entry[0].start < entry[0].end)
    return sorted(present, key=lambda entry: (entry[0].start, -entry[0].end))


def groups(
    items: Iterable[tuple[Any, _Label]], locate: Callable[[Any], Extent] = extent
) -> Iterator[list[tuple[Any, _Label]]]:
    """Each run of two or more labelled objects that overlap, in address order."""
    group: list[tuple[Any, _Label]] = []
    reach = 0
    for (start, end), item in _by_address(items, locate):
        if start >= reach:
            if len(group) > 1:
                yield group
            group = []
        group.append(item)
        reach = max(reach, end)
    if len(group) > 1:
        yield group


class MemoryMap(Generic[_Label]):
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
