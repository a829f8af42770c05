"""Keeps a snapshot's tensors in sealed files, and makes its copies by mapping them."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._internals import memory
from .._internals.memory import Allocator
from .batch import Request, batchable_storages, copy_batch

if TYPE_CHECKING:
    from .. import _C

# Under this, copying the bytes is quicker than mapping them.
_SMALLEST_FILE = 1 << 20


class _File(NamedTuple):
    native: _C.SealedTensors
    # A plain view of each slot in the snapshot's own mapping, which keeps that address taken.
    slots: list[Request]


class Store:
    """`copy_in` and `copy_out` each take the place of `copy_batch` in a clone."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._files: list[_File] = []
        # By the address of a frozen tensor: its file, and its slot in that.
        self._places: dict[int, tuple[int, int]] = {}
        # By `_key`: a tensor that is kept away from its device, and that device.
        self._homes: dict[int, tuple[Tensor, torch.device]] = {}

    def copy_in(self, requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
        if allocate is memory.new_shared_storage:
            # Each of those storages holds a descriptor. A file is shared memory for one in all,
            # and a forked child shares even ordinary pages that nobody writes.
            allocate = None
        chosen = [] if allocate else [at for at, r in _mappable(requests) if r.source.numel()]
        mapped = self._new_file([requests[position] for position in chosen])
        copies = _with_the_rest(requests, dict(zip(chosen, mapped, strict=False)), allocate)
        for request, copy in zip(requests, copies, strict=True):
            self.nbytes += memory.nbytes_of(copy)
            if copy.device != request.source.device:
                self._homes[_key(copy)] = copy, request.source.device
        return copies

    def _new_file(self, requests: list[Request]) -> list[Tensor]:
        """Empty if the tensors are better, or can only be, copied eagerly."""
        sizes = (r.source.numel() * (r.dtype or r.source.dtype).itemsize for r in requests)
        core: Any = _native.load()
        if sum(sizes) < _SMALLEST_FILE:
            return []
        with contextlib.suppress(OSError):
            native = core.SealedTensors(requests)
            tensors: list[Tensor] = native.map(requests) or []
            slots = [Request(tensor.detach(), None, None, Tensor, False) for tensor in tensors]
            for slot, tensor in enumerate(tensors):
                self._places[memory.address_of(tensor)] = len(self._files), slot
            self._files += [_File(native, slots)] if tensors else []
            return tensors
        return []

    def copy_home(self, requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
        """Onto the devices that the originals had."""
        if self._homes:
            requests = [r._replace(device=r.device or self._home(r)) for r in requests]
        return self.copy_out(requests, allocate)

    def copy_out(self, requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
        wanted: dict[int, dict[int, int]] = defaultdict(dict)
        for position, request in _mappable(requests):
            place = self._places.get(memory.address_of(request.source))
            if place is not None and self._fills_slot(request, *place):
                wanted[place[0]][place[1]] = position
        mapped: dict[int, Tensor] = {}
        for file, positions in wanted.items():
            mapped.update(self._map(self._files[file], positions, requests))
        return _with_the_rest(requests, mapped, allocate)

    def _home(self, request: Request) -> torch.device | None:
        found = self._homes.get(_key(request.source))
        return None if found is None else found[1]

    def _fills_slot(self, request: Request, file: int, slot: int) -> bool:
        kept = self._files[file].slots[slot].source
        return (
            request.dtype is None
            and memory.address_of(kept) == memory.address_of(request.source)
            and (request.source.is_contiguous() or memory.is_dense(request.source))
            and request.source.nbytes == kept.nbytes
        )

    def _map(
        self, file: _File, positions: dict[int, int], requests: list[Request]
    ) -> dict[int, Tensor]:
        slots = [requests[positions[n]] if n in positions else r for n, r in enumerate(file.slots)]
        tensors = file.native.remap(slots)
        return {} if tensors is None else {at: tensors[slot] for slot, at in positions.items()}


def _mappable(requests: list[Request]) -> Iterator[tuple[int, Request]]:
    """Those that the native core can copy to the CPU, each after its position."""
    storages = batchable_storages([request.source for request in requests])
    native = itertools.compress(enumerate(requests), storages)
    return ((at, r) for at, r in native if (r.device or r.source.device).type == "cpu")


def _with_the_rest(
    requests: list[Request], mapped: dict[int, Tensor], allocate: Allocator | None
) -> list[Tensor]:
    """For each request, the mapped tensor at its position, or else an ordinary copy."""
    rest = iter(copy_batch([r for at, r in enumerate(requests) if at not in mapped], allocate))
    return [mapped[at] if at in mapped else next(rest) for at in range(len(requests))]


def _key(tensor: Tensor) -> int:
    return memory.storage_id(tensor) if memory.is_strided(tensor) else id(tensor)
