"""Keeps a snapshot's tensors in sealed images, and makes its copies by mapping them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._internals import memory
from .._internals.memory import Allocator
from .batch import Order, batchable_storages, with_the_rest

if TYPE_CHECKING:
    from .. import _C

# Under this, copying the bytes is quicker than mapping them.
_SMALLEST_IMAGE = 1 << 20


class _Image(NamedTuple):
    native: _C.Image
    # A plain view of each slot in the snapshot's own mapping, which keeps that address taken.
    slots: list[Order]


class Store:
    """`freeze` and `thaw` each take the place of `copy_orders` in a clone."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._images: list[_Image] = []
        # By the address of a frozen tensor: its image, and its slot in that.
        self._places: dict[int, tuple[int, int]] = {}
        # By `_key`: a tensor that is kept away from its device, and that device.
        self._homes: dict[int, tuple[Tensor, torch.device]] = {}

    def freeze(self, orders: list[Order], allocate: Allocator | None) -> list[Tensor]:
        if allocate is memory.new_shared_storage:
            # Each of those storages holds a descriptor. An image is shared memory for one in all,
            # and a forked child shares even ordinary pages that nobody writes.
            allocate = None
        storages = batchable_storages([order.source for order in orders])
        chosen = [
            position
            for position, (order, storage) in enumerate(zip(orders, storages, strict=True))
            if storage and order.source.numel() and _device(order).type == "cpu" and not allocate
        ]
        mapped = self._new_image([orders[position] for position in chosen])
        copies = with_the_rest(orders, dict(zip(chosen, mapped, strict=False)), allocate)
        for order, copy in zip(orders, copies, strict=True):
            self.nbytes += memory.nbytes_of(copy)
            if copy.device != order.source.device:
                self._homes[_key(copy)] = copy, order.source.device
        return copies

    def _new_image(self, orders: list[Order]) -> list[Tensor]:
        """Empty if the tensors are better, or can only be, copied eagerly."""
        sizes = (o.source.numel() * (o.dtype or o.source.dtype).itemsize for o in orders)
        core: Any = _native.load()
        if sum(sizes) < _SMALLEST_IMAGE:
            return []
        with contextlib.suppress(OSError):
            native = core.Image(orders)
            tensors: list[Tensor] = native.map(orders) or []
            slots = [Order(tensor.detach(), None, None, Tensor, False) for tensor in tensors]
            for slot, tensor in enumerate(tensors):
                self._places[memory.address_of(tensor)] = len(self._images), slot
            self._images += [_Image(native, slots)] if tensors else []
            return tensors
        return []

    def thaw(self, orders: list[Order], allocate: Allocator | None) -> list[Tensor]:
        if self._homes:
            orders = [order._replace(device=order.device or self._home(order)) for order in orders]
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        storages = batchable_storages([order.source for order in orders])
        for position, (order, storage) in enumerate(zip(orders, storages, strict=True)):
            place = self._places.get(memory.address_of(order.source)) if storage else None
            if place is not None and self._fills_slot(order, *place):
                wanted[place[0]][place[1]] = position
        mapped: dict[int, Tensor] = {}
        for image, positions in wanted.items():
            mapped.update(self._map(self._images[image], positions, orders))
        return with_the_rest(orders, mapped, allocate)

    def _home(self, order: Order) -> torch.device | None:
        found = self._homes.get(_key(order.source))
        return None if found is None else found[1]

    def _fills_slot(self, order: Order, image: int, slot: int) -> bool:
        kept = self._images[image].slots[slot].source
        return (
            order.dtype is None
            and _device(order).type == "cpu"
            and memory.address_of(kept) == memory.address_of(order.source)
            and (order.source.is_contiguous() or memory.is_dense(order.source))
            and order.source.nbytes == kept.nbytes
        )

    def _map(
        self, image: _Image, positions: dict[int, int], orders: list[Order]
    ) -> dict[int, Tensor]:
        slots = [orders[positions[n]] if n in positions else o for n, o in enumerate(image.slots)]
        tensors = image.native.remap(slots)
        return {} if tensors is None else {at: tensors[slot] for slot, at in positions.items()}


def _device(order: Order) -> torch.device:
    return order.device or order.source.device


def _key(tensor: Tensor) -> int:
    return memory.storage_id(tensor) if memory.is_strided(tensor) else id(tensor)
