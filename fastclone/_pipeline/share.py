"""What `share` and `drop` keep from being copied."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from .. import _graph
from .._graph import backrefs, is_a, modules, overlap
from .._graph.paths import Place
from .._internals import autograd, memory, torch_nn
from .._select import Selector, contents, select, selected_objects
from .casts import narrowing_test
from .index import Index
from .options import Options


@dataclasses.dataclass
class Selection:
    """What a clone does not copy."""

    # The objects that the copy shares with the source. This and `aliased` are by `id`.
    shared: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Tensors that get a new object over the same memory: parameters, and views of what is shared.
    aliased: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    drops: list[Place] = dataclasses.field(default_factory=list)
    # Whether the call has a `drop`, for an error to recommend.
    can_drop: bool = True

    @property
    def shares_memory(self) -> bool:
        return bool(self.shared or self.aliased)

    def memo_entries(self) -> dict[Any, Any]:
        """A memo that maps what is shared to itself, and what is dropped to None.

        Constants are dropped afterwards, by their path.
        """
        dropped = (id(match.value) for match in self.drops if not match.is_constant)
        return {**self.shared, **dict.fromkeys(dropped)}

    def index_of(self, source: Any, options: Options) -> Index:
        """Indexes what is to be copied, and also selects what proves tied to the selection."""
        index = Index(source, {**self.memo_entries(), **self.aliased}, options.grads)
        if self._substitute(index.real_parameters):
            return self.index_of(source, options)
        if kept := [*self.shared.values(), *self.aliased.values()]:
            # A view of what is shared would come untied if it were copied.
            views = views_within(kept, index.tensors + index.arrays)
            tensors = (view for view in views if is_a(view, Tensor))
            self.aliased.update(_graph.by_id(t for t in tensors if not options.changes(t)))
            if arrays := _graph.by_id(view for view in views if not is_a(view, Tensor)):
                self.shared.update(arrays)
                return self.index_of(source, options)
        return index

    def _substitute(self, stand_ins: dict[int, Any]) -> bool:
        """Selects the real parameter in place of each selected temporary.

        Returns whether any was.
        """
        found = False
        for table in (self.shared, self.aliased):
            for key in table.keys() & stand_ins.keys():
                del table[key]
                table[id(stand_ins[key])], found = stand_ins[key], True
        return found

    def check_unconverted(self, root: object, options: Options) -> None:
        """Raises if `device` or `dtype` would change a shared weight, or a tensor tied to one.

        Other tensors inside what is shared, such as a list of batches, just stay as they are.
        """
        kept = (*self.shared.values(), *self.aliased.values()) if options.converts else ()
        tensors = [t for t in kept if is_a(t, Tensor) and options.changes(t)]
        if not tensors:
            return
        may_narrow = narrowing_test(Index(root, {}))
        changed = {id(t) for t in tensors if options.moves(t) or options.widens(t) or may_narrow(t)}
        reached = (obj for _, obj in _graph.walk(root, lambda obj: id(obj) not in self.shared))
        modules = (obj for obj in self.shared.values() if is_a(obj, nn.Module))
        weights = (t for m in modules for t in (*m.parameters(False), *m.buffers(False)))
        needed = {*map(id, reached), *map(id, weights)}
        for path, obj in _graph.walk(root):
            if id(obj) in changed and (id(obj) in needed or isinstance(obj, nn.Parameter)):
                option = "device" if options.moves(obj) else "dtype"
                now, wanted = getattr(obj, option), getattr(options, option)
                raise ValueError(
                    f"share conflicts with {option}: {path!r} cannot be both shared and converted "
                    f"from {now} to {wanted}. Leave it out of share=, leave {option}= out, or "
                    "convert the source's first."
                )


def weights_in(obj: Any) -> list[Any]:
    return list(filter(torch_nn.is_parameter, contents(obj)))


def resolve(
    root: object, share: Selector | None, drop: Selector | None, options: Options
) -> Selection:
    sharing, drops = select(root, share, "share"), select(root, drop, "drop")
    selection = Selection(selected_objects(sharing), {}, drops)
    if sharing and drops:
        _check_no_conflict(selection, sharing)
    selection.check_unconverted(root, options)
    if options.requires_grad is not None:
        _alias_where_changed(root, selection, options.requires_grad)
    return selection


def _check_no_conflict(selection: Selection, sharing: list[Place]) -> None:
    shared_places = {match.names for match in sharing}
    for match in selection.drops:
        places = (match.names[:end] for end in range(len(match.names) + 1))
        is_inside = any(key in selection.shared for key in (*match.holders, id(match.value)))
        if is_inside or not shared_places.isdisjoint(places):
            raise ValueError(
                f"share and drop conflict: both select {match.path!r}. Leave it out of one of them."
            )


def _alias_where_changed(root: object, selection: Selection, requires_grad: bool) -> None:
    """Aliases each shared parameter that `requires_grad` would change, and unshares its holders."""
    with memory.no_torch_function():
        tensors = [obj for obj in selection.shared.values() if is_a(obj, Tensor)]
        others = [t for t in tensors if t.requires_grad != requires_grad and autograd.can_train(t)]
    may_hide = not all(map(torch_nn.is_parameter, others))
    is_parameter = modules.parameter_test(Index(root, {}).others if may_hide else ())
    selection.aliased = _graph.by_id(filter(is_parameter, others))
    if not selection.aliased:
        return
    # A backward pass through a tensor with a history, such as `weight.t()`, would train the source.
    with memory.no_torch_function():
        derived = {id(t): t for t in tensors if not autograd.is_leaf(t)}
    holders = _holders(selection.shared, selection.aliased) if derived else {}
    released = {id(part) for holder in holders.values() for part in contents(holder)}
    selection.aliased |= {
        key: tensor
        for key, tensor in derived.items()
        if key in released or not released.isdisjoint(map(id, backrefs.leaves_behind(tensor)))
    }
    for key in _holders(selection.shared, selection.aliased):
        del selection.shared[key]


def _holders(objects: dict[int, Any], held: dict[int, Tensor]) -> dict[int, Any]:
    """The `objects` that are one of the `held` tensors, or are selected together with one."""
    return {k: obj for k, obj in objects.items() if any(id(p) in held for p in contents(obj))}


def views_within(shared: list[Any], views: list[Any]) -> list[Any]:
    """The tensors and arrays whose every element belongs to some shared tensor."""
    outer = _graph.by_id(obj for obj in shared if is_a(obj, Tensor))
    overlapping = overlap.candidates([*outer.values(), *views]) if outer else []
    coverage = overlap.Coverage(tensor for tensor in overlapping if id(tensor) in outer)
    return [view for view in overlapping if id(view) not in outer and coverage.holds(view)]
