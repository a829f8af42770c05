"""Keeps a snapshot's tensors, from its first clone on in a sealed file that copies map."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._internals import forks, memory
from .._internals.memory import Allocator
from .batch import Request, batchable_storages, copy_batch

if TYPE_CHECKING:
    from .. import _C

# Under this, copying the bytes is quicker than mapping them.
_SMALLEST_FILE = 1 << 20


class _File(NamedTuple):
    native: _C.SealedTensors
    # The bytes of each slot in the snapshot's own mapping, which keep that address taken.
    slots: list[Request]


class Store:
    """`copy_in` and `copy_out` each take the place of `copy_batch` in a clone."""

    def __init__(self) -> None:
        self.nbytes = 0
        # A reader of the tensors holds this list meanwhile. If another thread seals them, their old
        # memory goes in the list, and so outlives the read.
        self.lease: list[object] = []
        self._unsealed: list[Tensor] = []
        self._file: _File | None = None
        # By a sealed tensor's address, its slot in the file.
        self._slots: dict[int, int] = {}
        # By `_key`: a tensor that is kept away from its device, and that device.
        self._homes: dict[int, tuple[Tensor, torch.device]] = {}

    def copy_in(self, requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
        if allocate is memory.new_shared_storage:
            # Each of those storages holds a descriptor. A file is shared memory for one in all,
            # and a forked child shares even ordinary pages that nobody writes.
            allocate = None
        copies = copy_batch(requests, allocate)
        for request, copy in zip(requests, copies, strict=True):
            self.nbytes += memory.nbytes_of(copy)
            if copy.device != request.source.device:
                self._homes[_key(copy)] = copy, request.source.device
        self._unsealed += [] if allocate else copies
        return copies

    def serves_the_cpu(self) -> bool:
        """Whether a copy that goes home could map some of the tensors that are still unsealed."""
        return any(t.is_cpu and _key(t) not in self._homes for t in self._unsealed)

    def seal(self) -> None:
        """Moves the tensors into a file that copies can map, if that is worth it and can be done.

        Sealing takes several times as long as a copy, and a rollback never needs it.
        """
        if _native.usable_core() is None:
            return
        with forks.sealing, memory.ordinary_tensors():
            # An array over a tensor has fixed its address.
            kept = itertools.compress(self._unsealed, batchable_storages(self._unsealed))
            # A copy hook may have moved several tensors into one storage.
            storages = {
                memory.storage_id(t): t.untyped_storage() for t in kept if t.is_cpu
            }.values()
            wholes = [memory.bytes_of(s) for s in storages if s.nbytes() and s.resizable()]
            if sum(map(len, wholes)) >= _SMALLEST_FILE:
                with contextlib.suppress(OSError):
                    self._move_to_a_file(wholes)
            self._unsealed = []

    def _move_to_a_file(self, wholes: list[Tensor]) -> None:
        core: Any = _native.load()
        slots = [Request(whole, None, None, Tensor, False) for whole in wholes]
        file = core.SealedTensors(slots)
        if (mapped := file.map(slots)) is None:
            return
        self.lease.append(mapped)
        core.swap_memory(wholes, mapped)
        self._file, self.lease = _File(file, slots), []
        self._slots = {memory.address_of(whole): slot for slot, whole in enumerate(wholes)}

    def copy_home(self, requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
        """As `copy_out`, onto the devices that the originals had."""
        if self._homes:
            requests = [r._replace(device=r.device or self._home(r)) for r in requests]
        return self.copy_out(requests, allocate)

    def copy_out(self, requests: list[Request], allocate: Allocator | None) -> list[Tensor]:
        positions = {
            slot: position
            for position, request in (_mappable(requests) if self._slots else ())
            if (slot := self._slot_filled_by(request)) is not None
        }
        mapped: dict[int, Tensor] = {}
        if positions and (file := self._file):
            asked = (
                requests[positions[n]] if n in positions else r for n, r in enumerate(file.slots)
            )
            if (tensors := file.native.map(list(asked))) is not None:
                mapped = {at: tensors[slot] for slot, at in positions.items()}
        rest = iter(copy_batch([r for at, r in enumerate(requests) if at not in mapped], allocate))
        return [mapped[at] if at in mapped else next(rest) for at in range(len(requests))]

    def _home(self, request: Request) -> torch.device | None:
        found = self._homes.get(_key(request.source))
        return None if found is None else found[1]

    def _slot_filled_by(self, request: Request) -> int | None:
        source, slot = request.source, self._slots.get(memory.address_of(request.source))
        if slot is None or self._file is None or request.dtype is not None:
            return None
        is_dense = source.is_contiguous() or memory.is_dense(source)
        return slot if is_dense and source.nbytes == self._file.slots[slot].source.nbytes else None


def _mappable(requests: list[Request]) -> Iterator[tuple[int, Request]]:
    """The requests that the native core can copy to the CPU, as (position, request) pairs."""
    storages = batchable_storages([request.source for request in requests])
    native = itertools.compress(enumerate(requests), storages)
    return ((at, r) for at, r in native if (r.device or r.source.device).type == "cpu")


def _key(tensor: Tensor) -> int:
    return memory.storage_id(tensor) if memory.is_strided(tensor) else id(tensor)
