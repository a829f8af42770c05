"""The tensor stage of `clone`: decides what to copy for each tensor, and has it copied at once."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import Refusal
from .._graph.kind import kind_of
from .._internals import autograd, forks, functional, memory
from . import ties
from .batch import Request, storage_ids
from .casts import narrowing_test
from .index import Index
from .options import Options

# Tied views are copied with their whole storage, offsets and all, unless trimming it saves at least
# half of it and this many bytes.
_LEAST_SAVING = 4096
_ALIGNMENT = 64

# The data of each tensor's copy, by the source's `id`.
Table = dict[int, Tensor]
# The type and device that the options give a tensor. None leaves it as it is.
Destination = tuple[torch.dtype | None, torch.device | None]
# Turns the copy that a request gave into the copies of the tensors that it was for.
_Finish = Callable[[Tensor], Iterable[tuple[Tensor, Tensor]]]


class TensorStage:
    """Makes the data of each tensor's copy, for any number of replicas."""

    def __init__(self, index: Index, options: Options) -> None:
        self._index, self._options = index, options
        # By `id`, what stands for a tensor or an array that lies in another storage's memory.
        self._joint = ties.joint_views(index.tensors, index.arrays)
        tensors = index.tensors
        if self._joint:
            tensors = tensors + [self._joint[id(a)] for a in index.arrays if id(a) in self._joint]
        storages = self._storage_ids(tensors)
        self._views: dict[int, list[Tensor]] = defaultdict(list)
        if len(set(storages)) < len(storages):
            counts = Counter(storages)
            for tensor, storage in zip(tensors, storages, strict=True):
                if storage and counts[storage] > 1:
                    self._views[storage].append(tensor)
        # Keeps the source tensors alive, so that no `id` in a replica's table is reused.
        self._sources: list[Tensor] = []

    def _storage_ids(self, tensors: list[Tensor]) -> list[int]:
        return storage_ids([self._joint.get(id(t), t) for t in tensors] if self._joint else tensors)

    def span_of(self, array: Any) -> Tensor | None:
        """The bytes of an array that shares memory with a tensor or another array."""
        return self._joint.get(id(array))

    def has_views(self, tensor: Tensor) -> bool:
        """Whether the source has another tensor over this tensor's storage."""
        return self._storage_ids([tensor])[0] in self._views

    def copy_lone(self, arrays: list[Any]) -> tuple[list[Any], list[Any]]:
        """The plain arrays that share memory with nothing, and a copy of each."""
        joint = self._joint
        lone = [array for array in arrays if id(array) not in joint] if joint else arrays
        return lone, [array.__copy__() for array in lone]

    def start(
        self, tensors: list[Tensor], aliased: dict[int, Tensor], tables: list[Table]
    ) -> list[Tensor]:
        """Copies the first batch. Returns the tensors that have only data, and so are finished."""
        for table in tables:
            table.update((key, self.alias(tensor)) for key, tensor in aliased.items())
        self.prepare(tensors, tables)
        finished = tables[0].keys() - self._index.annotated.keys() - aliased.keys()
        return [tensor for tensor in tensors if id(tensor) in finished]

    def prepare(self, tensors: list[Tensor], tables: list[Table]) -> None:
        """Enters a copy of each tensor, and of those tied to it, in every table."""
        wanted = {id(t): t for t in self._with_gradients(tensors) if id(t) not in tables[0]}
        if not (tensors := list(wanted.values())):
            return
        storages = self._storage_ids(tensors)
        counts = Counter(storages)
        with memory.no_torch_function():
            without_data = {id(t) for t in tensors if t.is_meta} if self._options.device else ()
        lone, requests, ties = [], [], defaultdict(list)
        special: list[tuple[Request, _Finish]] = []
        for tensor, storage in zip(tensors, storages, strict=True):
            cls = type(tensor)
            if storage and (storage in self._views or counts[storage] > 1):
                ties[storage].append(tensor)
            elif (not storage or id(tensor) in without_data) and not self._can_copy(tensor):
                continue
            elif cls is nn.Parameter or (cls is Tensor and not (storage and 0 in tensor.stride())):
                lone.append(tensor)
                requests.append(
                    Request(tensor, *self.destination(tensor), cls, self.requires_grad(tensor))
                )
            else:
                special.append(self._plan_lone(tensor))
        for storage, views in ties.items():
            known = self._views.get(storage, ())
            views += (v for v in known if id(v) not in wanted and id(v) not in tables[0])
            special += self._plan_ties(views)
            self._sources += views
        self._sources += tensors
        requests += (request for request, _ in special)
        if not requests:
            return
        copies = self._options.copier(requests * len(tables), self._options.allocate)
        keys = list(map(id, lone))
        for replica, table in enumerate(tables):
            own = copies[replica * len(requests) : (replica + 1) * len(requests)]
            table.update(zip(keys, own, strict=False))
            for (_, finish), data in zip(special, own[len(lone) :], strict=True):
                table.update((id(source), copy) for source, copy in finish(data))

    def destination(self, tensor: Tensor) -> Destination:
        options = self._options
        if not options.converts:
            return None, None
        stays = self._exempt.get(id(tensor))
        casts = stays is None and options.casts(tensor)
        if casts and type(tensor) is not nn.Parameter and not options.widens(tensor):
            casts = self._may_narrow(tensor)
        return options.dtype if casts else None, None if stays else options.device

    def is_spared(self, tensor: Tensor) -> bool:
        """Whether `dtype` leaves the tensor uncast only because it is not a weight."""
        is_open = id(tensor) not in self._exempt and self._options.casts(tensor)
        return is_open and self.destination(tensor)[0] is None

    def requires_grad(self, tensor: Tensor) -> bool:
        wanted = self._options.requires_grad
        if wanted is not None and self._index.is_parameter(tensor):
            return wanted and autograd.can_train(tensor)
        return tensor.requires_grad and (type(tensor) is nn.Parameter or autograd.is_leaf(tensor))

    @forks.cached_property
    def _may_narrow(self) -> Callable[[Tensor], bool]:
        return narrowing_test(self._index)

    @forks.cached_property
    def _exempt(self) -> dict[int, bool]:
        """By `id`, the tensors that keep their dtype, and whether each keeps its device too."""
        holders = (*self._index.others, *self._index.annotated.values())
        fixed = {
            id(t): stays for obj in holders for t, stays in kind_of(type(obj)).fixed_tensors(obj)
        }
        # An array stays on the host, with the tensors over it that no option changes.
        spans = (self._joint[id(a)] for a in self._index.arrays if id(a) in self._joint)
        return fixed | dict.fromkeys(map(id, spans), True)

    def converts(self, tensor: Tensor) -> bool:
        dtype, device = self.destination(tensor)
        return dtype is not None or (device is not None and self._options.moves(tensor))

    def convert_wrapper(self, source: Tensor, wrapper: Tensor) -> Tensor:
        """Moves and casts `wrapper`, the copy of `source`, as the options ask."""
        dtype, device = self.destination(source)
        if device is not None and wrapper.device != device:
            wrapper = wrapper.to(device)
        if dtype is not None and wrapper.dtype != dtype:
            wrapper = wrapper.to(dtype)
        if type(wrapper) is not type(source):
            raise Refusal(f"its class's own operators made a {type(wrapper).__qualname__} of it")
        return wrapper

    def gradient(self, tensor: Tensor) -> Tensor | None:
        """The gradient that the copy should have a copy of."""
        wanted = self._options.grads or not self._index.is_parameter(tensor)
        return autograd.gradient(tensor) if wanted else None

    def _with_gradients(self, tensors: list[Tensor]) -> Iterator[Tensor]:
        yield from tensors
        if not self._index.annotated:
            return
        for tensor in tensors:
            if id(tensor) in self._index.annotated and (grad := self.gradient(tensor)) is not None:
                yield grad

    def _can_copy(self, tensor: Tensor) -> bool:
        """Whether the tensor can join a batch.

        The rebuild handles the rest, as it knows their paths.
        """
        return not memory.is_wrapper(tensor) and why_uncopyable(tensor, self._options) is None

    def as_leaf(self, source: Tensor, data: Tensor) -> Tensor:
        """A leaf of the source's class over `data`."""
        with memory.no_torch_function():
            return memory.as_class(type(source), data, self.requires_grad(source))

    def alias(self, source: Tensor) -> Tensor:
        """A new leaf over the source's own memory."""
        if memory.is_wrapper(source):
            return source.detach().requires_grad_(self.requires_grad(source))
        return self.as_leaf(source, memory.as_plain(source))

    def _plan_lone(self, tensor: Tensor) -> tuple[Request, _Finish]:
        """Plans the copy of a subclass, or of an expanded tensor, whose repeats stay repeats."""
        elements, shape = memory.as_plain(tensor), None
        if memory.is_strided(elements) and not isinstance(tensor, nn.Parameter):
            shape, strides = elements.shape, elements.stride()
            sizes = [min(n, 1) if s == 0 else n for n, s in zip(shape, strides, strict=True)]
            elements = elements.as_strided(sizes, strides)

        def finish(data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            if shape is not None and shape != data.shape:
                sides = zip(shape, data.shape, data.stride(), strict=True)
                strides = [stride if n == once else 0 for n, once, stride in sides]
                data = functional.view_in(data, data.dtype, 0, shape, strides)
            yield tensor, self.as_leaf(tensor, data)

        return Request(elements, *self.destination(tensor), Tensor, False), finish

    def _plan_ties(self, views: list[Tensor]) -> Iterator[tuple[Request, _Finish]]:
        """Views stay tied unless the options send them to different types or devices."""
        groups: dict[Any, list[Tensor]] = defaultdict(list)
        for view in filter(self._can_copy, views):
            dtype, device = self.destination(view)
            device = device if device is not None and self._options.moves(view) else None
            groups[dtype and memory.as_plain(view).dtype, dtype, device].append(view)
        for (old_dtype, dtype, device), group in groups.items():
            if memory.is_functional(group[0]):
                yield from self._plan_recorded_views(group, (dtype, device))
            else:
                # Views of one dtype are moved in that dtype, as not every back end can reinterpret
                # bytes.
                (unit, *others) = {memory.as_plain(view).dtype for view in group}
                is_moved = device is not None and not others and not memory.is_packed(unit)
                yield self._plan_span(
                    group, old_dtype or (unit if is_moved else torch.uint8), (dtype, device)
                )

    def _plan_recorded_views(
        self, views: list[Tensor], destination: Destination
    ) -> Iterator[tuple[Request, _Finish]]:
        whole = next(filter(functional.is_whole, views), None)
        if whole is None and len(views) > 1:
            raise Refusal(
                f"on {views[0].device}, there is no telling how it is tied to the other views of "
                "its storage",
                "Replace it by its .clone() first, or select it with share= or drop=.",
                culprit=views[0],
            )

        def finish(data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            for view in views:
                part = data if whole is None else functional.view_like(view, data)
                yield view, self.as_leaf(view, part)

        source = memory.as_plain(views[0] if whole is None else whole)
        yield Request(source, *destination, Tensor, False), finish

    def _plan_span(
        self, views: list[Tensor], unit: torch.dtype, destination: Destination
    ) -> tuple[Request, _Finish]:
        plain = [memory.as_plain(self._joint.get(id(view), view)) for view in views]
        extents = [memory.extent_in_storage(view) for view in plain if view.numel()]
        start = min((extent.start for extent in extents), default=0) // _ALIGNMENT * _ALIGNMENT
        end = max((extent.end for extent in extents), default=0)
        storage = plain[0].untyped_storage()
        whole = storage.nbytes()
        if whole - (end - start) < max(_LEAST_SAVING, end - start):
            start, end = 0, whole
        length = (end - start) // unit.itemsize
        span = memory.view_of(storage, unit, start // unit.itemsize, [length], [1])

        def finish(data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
            for source, old in zip(views, plain, strict=True):
                offset = max(0, int(old.storage_offset()) - start // old.element_size())
                dtype = destination[0] or old.dtype
                new = functional.view_in(data, dtype, offset, old.shape, old.stride())
                yield source, self.as_leaf(source, memory.with_signs_of(old, new))

        return Request(span, *destination, Tensor, False), finish


def why_uncopyable(tensor: Tensor, options: Options) -> Refusal | None:
    if memory.is_freed(tensor):
        return Refusal("its storage was freed or shrunk")
    with memory.no_torch_function():
        if tensor.is_meta and options.device is not None and options.device.type != "meta":
            return Refusal(
                f"it is on the meta device, so it has no data to put on {options.device}",
                "Load its weights first, or leave device= out and call .to_empty() on the copy.",
            )
    return None
