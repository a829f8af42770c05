"""What a snapshot notes when it is taken, so that it can be restored."""

from __future__ import annotations

import types
import weakref
from collections.abc import Collection, Container, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _graph
from .._graph import ABSENT, DroppedPlaces, is_a
from .._graph.paths import Place
from .._internals import memory
from .._pipeline.index import Inventory
from .._write import writes
from .._write.listing import Source


class Originals:
    """The memory that a snapshot's plain tensors and arrays were copied from.

    An attribute that has since been given other memory may hold the caller's own batch, which a
    restore must not write into.
    """

    def __init__(
        self,
        copies: Collection[tuple[Tensor, Tensor]] = (),
        arrays: Iterable[Any] = (),
        members: Iterable[nn.Module] = (),
    ) -> None:
        self._members = {id(module): weakref.ref(module) for module in members}
        # By the `id` of a copy, its original's count of updates, which seeds stochastic rounding.
        self.update_counts = writes.counts_of(copies)
        with memory.no_torch_function():
            self._tensors = {
                id(copy): (weakref.ref(tensor.untyped_storage()), tensor.storage_offset())
                for tensor, copy in copies
                if type(tensor) is not nn.Parameter and memory.has_storage(tensor)
            }
        self._arrays = {id(array): weakref.ref(array) for array in arrays}

    def is_member(self, module: nn.Module) -> bool:
        """Whether `module` is one of the modules in the group that the snapshot was taken of."""
        return id(module) in self._members and self._members[id(module)]() is module

    def include(self, live: Any, saved: Any) -> bool:
        if not is_a(live, Tensor):
            return id(live) in self._arrays and self._arrays[id(live)]() is live
        if (place := self._tensors.get(id(saved))) is None or not memory.has_storage(live):
            return False
        with memory.no_torch_function():
            return place[0]() is live.untyped_storage() and place[1] == live.storage_offset()


class Contents(NamedTuple):
    source: Source
    # By `id`, what the snapshot shares with the original.
    shared: Container[int] = ()
    originals: Originals = Originals()
    # By `id`, for each member that belongs to the process and cannot be copied, such as
    # `torch.random`: the object that holds its state, and a copy of that object.
    global_state: Mapping[int, tuple[Any, Any]] = types.MappingProxyType({})


def find_dropped(
    source: Any, template: Any, drops: list[Place], hooked: list[tuple[Any, Any]]
) -> DroppedPlaces:
    """The places at which `template` has nothing, because of `drop` or of a class's copy hook."""
    found: dict[int, set[str]] = {}
    for original, kept in hooked:
        if _graph.is_like(original, kept) and not is_a(original, _graph.CONTAINERS):
            has = _graph.named_parts(kept)
            parts = _graph.parts(original, False)
            if names := {n for n, value, _ in parts if value is not None and has.get(n) is None}:
                found[id(kept)] = names
    if not drops:
        return found
    dropped = (m.holder.value if m.holder and m.is_constant else m.value for m in drops)
    may_lack = Inventory(source, {}, list_all=False, notes_holders=True).leads_to(map(id, dropped))
    pairs = _graph.walk_pairs(template, source, lambda kept, old: kept is not old and may_lack(old))
    for kept, original, name, _, holders in pairs:
        if kept is None and original is not None and original is not ABSENT and holders:
            found.setdefault(id(holders.old), set()).add(name)
    return found
