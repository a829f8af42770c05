"""What `share` and `drop` keep from being copied."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor, nn

from .._adapters import script_parts as script
from .._errors import CloneError, where
from .._graph import objects as _graph
from .._graph.objects import is_a
from .._internals import autograd, memory
from .._internals import classes as stock
from .._select import Match, Selector, contents, select, selected_objects
from .options import Options


@dataclasses.dataclass
class Selection:
    """What a clone does not copy."""

    # By `id`, as is `aliased`.
    shared: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Tensors that get a new object over the same memory: parameters, and views of what is shared.
    aliased: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    drops: list[Match] = dataclasses.field(default_factory=list)

    @property
    def shares_memory(self) -> bool:
        return bool(self.shared or self.aliased)

    def seeds(self) -> dict[Any, Any]:
        """Memo entries. Constants are dropped afterwards, by their place."""
        dropped = (id(match.value) for match in self.drops if not match.is_constant)
        return {**self.shared, **dict.fromkeys(dropped)}

    def substitute(self, stand_ins: dict[int, Any]) -> bool:
        """Selects what each selected stand-in stands for instead. Returns whether there was one."""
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
        changed = {id(t) for t in kept if is_a(t, Tensor) and options.changes(t)}
        if not changed:
            return
        reached = (obj for _, obj in _graph.walk(root, lambda obj: id(obj) not in self.shared))
        modules = (obj for obj in self.shared.values() if is_a(obj, nn.Module))
        weights = (t for m in modules for t in (*m.parameters(False), *m.buffers(False)))
        needed = {*map(id, reached), *map(id, weights)}
        for path, obj in _graph.walk(root):
            if id(obj) in changed and (id(obj) in needed or isinstance(obj, nn.Parameter)):
                option = "device" if options.moves(obj) else "dtype"
                raise ValueError(
                    f"share conflicts with {option}: {path!r} cannot be both shared and converted. "
                    f"Leave it out of share=, leave {option}= out, or convert the source's first."
                )

    def check_applied(
        self, source: Any, copy: Any, table: dict[int, Tensor], may_ignore_memo: bool
    ) -> None:
        """Raises if a copy hook has made its own version of what was to be shared or dropped.

        Only a `__deepcopy__` `may_ignore_memo`. A state hook is free to refill or to renumber a
        container that has lost an item, as long as it does not rebuild dropped weights.
        """
        expected = self.seeds()
        # The other aliases are views that nobody selected, which a hook is free to make anew.
        expected.update(
            (k, table[k]) for k, t in self.aliased.items() if isinstance(t, nn.Parameter)
        )

        def enters(obj: Any) -> bool:
            # A set's members have other positions in its copy.
            return id(obj) not in expected and not is_a(obj, (set, frozenset))

        copied = dict(_graph.walk(copy, enters))
        copies = set(map(id, table.values()))
        for path, obj in _graph.walk(source, enters):
            if id(obj) not in expected or path not in copied:
                continue
            wanted, found = expected[id(obj)], copied[path]
            if wanted is None and not (may_ignore_memo or _are_rebuilt(obj, found, copies)):
                continue
            # The gradients of a shared parameter add up only if it is one object.
            needs_identity = wanted is obj and stock.is_parameter(obj)
            if found is not wanted and (needs_identity or not _is_alias(found, wanted)):
                option = "drop" if wanted is None else "share"
                raise CloneError(
                    f"cannot {option} {where(path, obj)}: a copy hook of an object that holds it "
                    "ignores the memo, or builds it anew. Make that hook hand it over as it is, "
                    f"or let {option}= select that whole object.",
                    path,
                )


def _weights(obj: Any) -> list[Any]:
    return list(filter(stock.is_parameter, contents(obj)))


def has_weights(obj: Any) -> bool:
    return bool(_weights(obj))


def _are_rebuilt(dropped: Any, found: Any, copies: set[int]) -> bool:
    """Whether weights that are none of the `copies` stand where some were dropped."""
    return has_weights(dropped) and not copies.issuperset(map(id, _weights(found)))


def _is_alias(a: Any, b: Any) -> bool:
    with memory.unobserved():
        return all(
            is_a(t, Tensor) and memory.is_strided(t) for t in (a, b)
        ) and memory.is_same_view(a, b)


def resolve(
    root: object, share: Selector | None, drop: Selector | None, options: Options
) -> Selection:
    sharing, drops = select(root, share, "share"), select(root, drop, "drop")
    selection = Selection(selected_objects(sharing), {}, drops)
    shared_places = {match.names for match in sharing}
    for match in drops if sharing else ():
        places = (match.names[:end] for end in range(len(match.names) + 1))
        is_inside = any(key in selection.shared for key in (*match.holders, id(match.value)))
        if is_inside or not shared_places.isdisjoint(places):
            raise ValueError(
                f"share and drop conflict: both select {match.path!r}. Leave it out of one of them."
            )
    selection.check_unconverted(root, options)
    if options.requires_grad is not None:
        _alias_where_changed(root, selection, options.requires_grad)
    return selection


def _alias_where_changed(root: object, selection: Selection, requires_grad: bool) -> None:
    """Aliases each shared parameter that `requires_grad` would change, and unshares its holders."""
    if not selection.shared:
        return
    is_parameter = script.parameter_test(obj for _, obj in _graph.walk(root))
    with memory.unobserved():
        selection.aliased = {
            key: obj
            for key, obj in selection.shared.items()
            if is_parameter(obj) and autograd.can_train(obj) and obj.requires_grad != requires_grad
        }
    if not selection.aliased:
        return
    # A backward pass through a tensor with a history, such as `weight.t()`, would train the source.
    with memory.unobserved():
        tensors = (obj for obj in selection.shared.values() if is_a(obj, Tensor))
        derived = {id(t): t for t in tensors if not autograd.is_leaf(t)}
    holders = _holders(selection.shared, selection.aliased) if derived else {}
    released = {id(part) for holder in holders.values() for part in contents(holder)}
    selection.aliased |= {
        key: tensor
        for key, tensor in derived.items()
        if key in released or not released.isdisjoint(map(id, autograd.leaves_behind(tensor)))
    }
    for key in _holders(selection.shared, selection.aliased):
        del selection.shared[key]


def _holders(objects: dict[int, Any], held: dict[int, Tensor]) -> dict[int, Any]:
    """Those of `objects` that are, or are selected with, one of `held`."""
    return {k: obj for k, obj in objects.items() if any(id(p) in held for p in contents(obj))}
