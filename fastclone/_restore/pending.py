"""The parts of a snapshot that have no counterpart in the target, and so are copied into it."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _graph
from .._graph import closures, is_a, overlap
from .._internals import autograd, memory
from .._pipeline.batch import storage_ids
from .._write.listing import Source
from .._write.plan import Pairs


class PendingCopy:
    """Stands for a saved object's copy until the walk ends, since a counterpart may yet turn up."""

    def __init__(self, saved: Any, live: Any, scope: Any, key: Any) -> None:
        self.saved, self.live, self.scope, self.key = saved, live, scope, key


class PendingTuple:
    """Stands for a restored tuple. The live tuple stays if it already has these very items."""

    def __init__(self, saved: tuple[Any, ...], items: list[Any], live: Any) -> None:
        self.saved, self.items, self.live = saved, items, live

    def is_unchanged(self) -> bool:
        return (
            self.live is not None
            and len(self.items) == len(self.live)
            and all(
                item is held or (type(item) is PendingTuple and item.is_unchanged())
                for item, held in zip(self.items, self.live, strict=True)
            )
        )


class PendingCopies:
    def __init__(self, links: dict[int, Any], source: Source) -> None:
        self._links, self._source = links, source
        self._wanted: list[PendingCopy] = []
        self._containers: list[tuple[Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._wanted)

    def of(self, saved: Any, live: Any, scope: Any, key: Any) -> PendingCopy:
        self._wanted.append(PendingCopy(saved, live, scope, key))
        if type(saved) in (dict, list, set, OrderedDict):
            self._containers.append((saved, scope._replace(is_group=False)))
        return self._wanted[-1]

    def take_containers(self) -> list[tuple[Any, Any]]:
        containers, self._containers = self._containers, []
        return containers

    def copy_all(self, written: list[Pairs]) -> Callable[[Any], Any]:
        """Makes the copies in one batch. Returns a function from a stand-in to its final object."""
        links = self._links
        for pending in self._wanted:
            if is_a(pending.saved, closures.CAPTURING) and _holds_the_same(
                pending.live, pending.saved, links
            ):
                links.setdefault(id(pending.saved), pending.live)
        wanted = {id(f.saved): f for f in self._wanted if id(f.saved) not in links}
        made = _views_of_written([f for f in wanted.values() if is_a(f.saved, Tensor)], written)
        if parts := [pending.saved for key, pending in wanted.items() if key not in made]:
            copies = self._source.copy_around(parts, links | made)
            for part, copy in zip(parts, copies, strict=True):
                pending = wanted[id(part)]
                is_new_tensor = is_a(copy, Tensor) and copy is not part
                with memory.ordinary_tensors():
                    convert = pending.scope.convert if is_new_tensor else None
                    made[id(part)] = convert(pending.key, copy) if convert else copy

        return functools.partial(_final, made, links)


def _final(made: dict[int, Any], links: dict[int, Any], value: Any) -> Any:
    if type(value) is PendingCopy:
        return made[id(value.saved)] if id(value.saved) in made else links[id(value.saved)]
    if type(value) is not PendingTuple:
        return value
    value.items = [_final(made, links, item) for item in value.items]
    return value.live if value.is_unchanged() else _graph.tuple_like(value.saved, value.items)


def _holds_the_same(live: Any, saved: Any, links: dict[int, Any]) -> bool:
    """Whether a live callable equals the saved one, with live objects in place of saved ones."""
    pending, seen = [(live, saved)], set()
    for new, old in pending:
        if links.get(id(old), old) is new or (id(new), id(old)) in seen:
            continue
        seen.add((id(new), id(old)))
        if not _graph.is_like(new, old):
            return False
        if closures.is_holder(old):
            ours, theirs = ([held for _, held in closures.captures(side)] for side in (new, old))
            is_other_method = is_a(old, closures.METHODS) and new.__name__ != old.__name__
            if len(ours) != len(theirs) or is_other_method:
                return False
            pending += zip(ours, theirs, strict=True)
        elif not (_graph.is_value(old) and old == new):
            return False
    return True


def _views_of_written(tensors: list[PendingCopy], written: list[Pairs]) -> dict[int, Any]:
    """By `id`, a view of the live tensor for each saved view of a tensor restored in place."""
    if not tensors:
        return {}
    sides = [(t, s) for pairs in written for t, s in zip(pairs.targets, pairs.sources, strict=True)]
    sides = [(t, s) for t, s in sides if is_a(s, Tensor)]
    by_storage: dict[int, list[tuple[Tensor, Tensor]]] = {}
    storages = storage_ids([pending.saved for pending in tensors])
    wanted = set(storages) - {0}
    for pair, storage in zip(sides, storage_ids([saved for _, saved in sides]), strict=True):
        if storage in wanted:
            by_storage.setdefault(storage, []).append(pair)
    views = {}
    for pending, storage in zip(tensors, storages, strict=True):
        for live, saved in by_storage.get(storage, ()):
            if (view := _view_like(pending, saved, live)) is not None:
                views[id(pending.saved)] = view
                break
    return views


def _view_like(pending: PendingCopy, saved: Tensor, live: Tensor) -> Tensor | None:
    """The view of `live` that matches `pending.saved` as a view of `saved`, or None."""
    part, held = pending.saved, pending.live
    offset = memory.offset_within(saved, part)
    if offset is None or not memory.is_strided(live) or live.stride() != saved.stride():
        return None
    with torch.inference_mode(False), torch.enable_grad():
        whole = memory.as_plain(live) if autograd.is_leaf(part) else live
        view = whole.as_strided(part.shape, part.stride(), live.storage_offset() + offset)
    if is_a(held, Tensor) and memory.is_strided(held) and memory.is_same_view(held, view):
        return held  # type: ignore[no-any-return]
    return memory.as_class(type(part), view, part.requires_grad) if autograd.is_leaf(part) else view


def fits(live: Any, saved: Any) -> bool:
    """Whether a tensor or an array can be made into the saved one by writing its elements."""
    if not _graph.is_like(live, saved):
        return False
    if overlap.is_array(saved):
        is_alike = (live.shape, live.dtype) == (saved.shape, saved.dtype)
        return bool(is_alike and live.flags.writeable and not live.dtype.hasobject)
    if nn.parameter.is_lazy(live) or live.is_nested or live.shape != saved.shape:
        return False
    is_other_sort = (live.layout, live.is_meta) != (saved.layout, saved.is_meta) or (
        live.dtype != saved.dtype and not (live.is_floating_point() and saved.is_floating_point())
    )
    if is_other_sort or (live.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    if memory.is_strided(live) and (0 in live.stride() or memory.is_freed(live)):
        return live.stride() == saved.stride() and not memory.is_freed(live)
    # A history would lead a backward pass into the steps that are being undone.
    return autograd.is_leaf(live)
