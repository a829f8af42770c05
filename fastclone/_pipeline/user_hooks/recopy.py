"""Copies again, with no hooks, each object in a result that leads to a part which must change."""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn

from ... import _graph
from ..._errors import Refusal
from ..._graph import backrefs, closures, is_a, overlap
from ..._internals import autograd, classes, memory, torch_nn
from ..._protocol.copier import Call
from ..batch import storage_ids
from ..cloner import Cloner, Context, Replica
from ..index import Index, Inventory
from ..share import Selection
from ..tensors import Table, why_uncopyable

_FILLABLE = (OrderedDict, defaultdict, dict, list, deque, set, tuple)


class Replacements(dict[int, tuple[Any, Any]]):
    """By `id`, each object that is to be replaced, paired with its replacement."""

    def add(self, old: Any, new: Any) -> None:
        if self.final(new) is not old:
            self[id(old)] = old, new

    def final(self, obj: Any) -> Any:
        while id(obj) in self:
            obj = self[id(obj)][1]
        return obj


def held_by(obj: Any) -> list[Any]:
    """The object's parts, plus a tensor's post-accumulate hooks and the parameter that it views."""
    values = _graph.values_of(obj)
    if is_a(obj, Tensor):
        values += autograd.viewed_parameter(obj), autograd.post_accumulate_hooks(obj)
    return values


def recopy(context: Context, replica: Replica, cloner: Cloner, replacements: Replacements) -> None:
    shared, ours = context.selection.shared, replica.tensors
    roots = [replica.result, *(new for _, new in replacements.values())]
    # `clone`'s options have been applied to these tensors already.
    finished = _graph.by_id(ours[id(t)] for t in context.index.tensors if id(t) in ours)
    finished |= _graph.by_id(ours[key] for key in context.selection.aliased)
    ends = {**shared, **replacements}
    index = Index(roots, ends | finished)
    # What the source's own callables have captured stays, as it would without a hook.
    stored = set(map(id, context.index.others))
    stored.update(id(run) for part, run in cloner.callables if id(part) in stored)
    held = closures.reachable(obj for obj in index.others if id(obj) not in stored)
    captured = (t for t in held if is_a(t, Tensor) and id(t) not in ends and id(t) not in finished)
    tensors = list(_graph.by_id([*index.tensors, *captured]).values())
    if not (tensors or replacements):
        return
    again = Context(roots, index, context.options._replace(grads=True), Selection())
    copied, changed = _tensors_to_change(tensors, context, again, finished, replacements)
    if not (changed or replacements):
        return
    stale, objects = _leading_to([*changed, *replacements], roots, ends)
    table: Table = {}
    with torch.no_grad():
        again.stage.prepare(copied, [table])
    recopier = _Recopier(again, table, replacements, stale | changed | set(table), objects)
    replica.result = recopier.copy(replica.result)
    for copies in (cloner.memo, ours):
        copies.update({key: recopier.final(copy) for key, copy in copies.items()})
    cloner.callables = [(part, recopier.final(run)) for part, run in cloner.callables]


def _tensors_to_change(
    tensors: list[Tensor],
    context: Context,
    again: Context,
    finished: dict[int, Any],
    replacements: Replacements,
) -> tuple[list[Tensor], set[int]]:
    """The hooks' tensors that need new memory, and the `id` of every tensor that must change."""
    options, stage = context.options, again.stage
    tensors = [tensor for tensor in tensors if not memory.is_freed(tensor)]
    own = _graph.by_id(t for t in context.index.tensors if id(t) not in context.selection.aliased)
    near = overlap.candidates([*own.values(), *(t for t in tensors if id(t) not in own)])
    in_source = overlap.MemoryMap((t, True) for t in near if id(t) in own)
    placed = set(storage_ids(list(finished.values()))) if options.allocate else set()

    def needs_memory(tensor: Tensor) -> bool:
        with memory.no_torch_function():
            if options.allocate and tensor.is_cpu and not memory.is_wrapper(tensor):
                is_placed = (storage := storage_ids([tensor])[0]) and storage in placed
                if not is_placed:
                    return True
            return stage.converts(tensor) or (
                id(tensor) not in own and bool(in_source.find(tensor))
            )

    copied = list(filter(needs_memory, tensors))
    for tensor in copied:
        if refusal := why_uncopyable(tensor, options):
            raise Refusal(str(refusal), "Leave device= out, or select it with drop=.")
    moved = set(storage_ids(copied)) - {0}
    changed = set(map(id, copied))
    changed.update(
        id(t) for t, at in zip(tensors, storage_ids(tensors), strict=True) if at in moved
    )
    with memory.no_torch_function():
        leaves = filter(autograd.is_leaf, tensors)
        changed.update(id(t) for t in leaves if stage.requires_grad(t) != t.requires_grad)
        derived = list(itertools.filterfalse(autograd.is_leaf, tensors))
    # A derived tensor must change if a backward pass through it would reach the source, or a leaf
    # that is replaced.
    gone = changed | own.keys() | replacements.keys()
    changed.update(
        id(t) for t in derived if not gone.isdisjoint(map(id, backrefs.leaves_behind(t)))
    )
    return copied, changed


def _leading_to(
    keys: list[int], roots: list[Any], ends: dict[int, Any]
) -> tuple[set[int], dict[int, Any]]:
    """The `id` of each object that holds one of `keys` at any depth, and all objects by `id`."""
    found = Inventory(roots, ends, held_by, notes_holders=True)
    objects = found.objects()
    holders = [obj for obj in found.others if is_a(obj, closures.CAPTURING)]
    captures = [(id(obj), set(map(id, closures.reachable([obj])))) for obj in holders]
    stale: set[int] = set()
    while keys:
        latest = found.holders_of(keys) - stale
        stale |= latest
        keys = [key for key, held in captures if key not in stale and not held.isdisjoint(latest)]
        for obj in (objects[key] for key in latest if key in objects and key not in ends):
            # The replaced object may live on, so its copy needs its own `__dict__` and tables.
            own = _graph.attributes(obj)
            fields = map(own.get, torch_nn.MODULE_FIELDS) if is_a(obj, nn.Module) else ()
            tables = (t for t in (own, *fields) if id(t) in objects and is_a(t, (dict, set)))
            keys += (id(table) for table in tables if id(table) not in stale)
    return stale, objects | ends


class _Recopier(Cloner):
    """Copies the `stale` objects, and gives back the other `objects` as they are."""

    def __init__(
        self,
        context: Context,
        table: Table,
        replacements: Replacements,
        stale: set[int],
        objects: dict[int, Any],
    ) -> None:
        super().__init__(None, {}, context, table)
        self._replacements, self._stale, self._objects = replacements, stale, objects
        self._state_cells, self.blank_when_empty = set(), set()

    def final(self, obj: Any) -> Any:
        obj = self._replacements.final(obj)
        return self.memo.get(id(obj), obj)

    def recall(self, x: Any) -> Any:
        if id(x) in self._replacements:
            return self.copy(self._replacements.final(x))
        is_kept = id(x) in self._objects and id(x) not in self._stale
        return x if is_kept else super().recall(x)

    def is_copied(self, obj: Any) -> bool:
        is_rebuilt_by_closures = closures.is_holder(obj) and id(obj) not in self._replacements
        return id(obj) in self._stale and not is_rebuilt_by_closures

    def is_dropped(self, obj: Any) -> bool:
        return self._replacements.final(obj) is None

    def base_for(self, parameter: Tensor) -> Any:
        return self.copy(parameter) if id(parameter) in self._stale else None

    def steps_outside(self, hook: Any) -> bool:
        return False

    def resume_survey(self, state: object) -> None:
        """Does nothing, since every tensor that needs new memory has it already."""

    def find_hook(self, x: Any) -> None:
        return None

    def obeys(self, cls: type, *hooks: str) -> bool:
        return False

    def call_for(self, x: Any) -> Call:
        if not is_a(x, Tensor):
            return super().call_for(x)
        if id(x) not in self._table and not memory.is_wrapper(x):
            self._table[id(x)] = self.stage.alias(x)
        return self.copy_tensor, x

    def set_state(self, x: Any, y: Any, state: Any) -> None:
        if classes.has_users_hook(type(x)):
            _graph.attributes(y).update(state)
        else:
            super().set_state(x, y, state)

    def copy_reduced(self, x: Any) -> Any:
        cls: Any = type(x)
        if not (classes.has_users_hook(cls) or hasattr(cls, "__deepcopy__")):
            return super().copy_reduced(x)
        base: Any = next((b for b in _FILLABLE if issubclass(cls, b)), object)
        if classes.native_new(cls) not in (base.__new__, dict.__new__):
            raise Refusal("its own copy hook has left a part that must change inside native code")
        if base is tuple:
            y = _graph.tuple_like(x, [self.copy(item) for item in tuple.__iter__(x)])
            return self.memo[id(x)] if id(x) in self.memo else self.copy_structure(x, into=y)
        y = self.copy_structure(x, into=classes.native_new(cls)(cls))
        if issubclass(base, dict):
            for key, value in list(base.items(x)):
                base.__setitem__(y, self.copy(key), self.copy(value))
            if base is defaultdict:
                y.default_factory = self.copy(x.default_factory)
        elif base is not object:
            items = [self.copy(item) for item in base.__iter__(x)]
            base.__init__(y, items, *([x.maxlen] if base is deque else []))
        return y
