"""The tensors that a hook has put in a copy by itself, which `clone`'s rules have not reached."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from ... import _graph
from ..._errors import Refusal
from ..._graph import backrefs, interface, is_a
from ..._internals import autograd, composite, memory
from ..cloner import Context
from ..index import everything_in
from ..options import Options
from ..tensors import TensorStage, storage_ids, why_uncopyable
from . import ownership
from .ownership import Rebuilt, Scope


def apply_options(context: Context, rebuilt: Rebuilt) -> list[str]:
    """Detaches them from the source, and applies the options to them.

    Returns the paths of those that it had to leave, because they are inside an outside object.
    """
    options, shared = context.options, context.selection.shared
    # Read anew: a hook may have added to the source, or linked to the inside of what is shared.
    originals = functools.cache(lambda: everything_in(rebuilt.source))

    def is_tied(tensor: Tensor) -> bool:
        leaves = map(id, backrefs.leaves_behind(tensor))
        return any(key in originals() and key not in shared for key in leaves)

    def survey(root: Any, stops: dict[int, Any]) -> tuple[list[Tensor], TensorStage]:
        index, tensors = ownership.tensors_under(root, stops)
        return [t for t in tensors if not memory.is_freed(t)], TensorStage(index, options)

    @functools.cache
    def placed() -> set[int]:
        """Storages that are already where they should be. A view of one must stay on it."""
        tensors = [obj for obj in rebuilt.known.values() if is_a(obj, Tensor)]
        return set(storage_ids(tensors)) - {0}

    def relocates(tensor: Tensor) -> bool:
        if options.allocate is None or memory.is_wrapper(tensor):
            return False
        with memory.unobserved():
            is_on_cpu = tensor.is_cpu
        return is_on_cpu and storage_ids([tensor])[0] not in placed()

    def unsettled(tensors: list[Tensor], stage: TensorStage) -> set[int]:
        return {id(t) for t in tensors if _changes(t, stage) or relocates(t) or is_tied(t)}

    if not unsettled(*survey(rebuilt.result, rebuilt.known)):
        return []
    scope = ownership.scope_of(rebuilt, originals())
    tensors, stage = survey(scope.roots, scope.stops)
    held = list(ownership.own_parts(scope))
    within_reach = {id(obj) for _, (_, value, _) in held for obj in _unpacked(value)}
    left = unsettled([t for t in tensors if id(t) in scope.outside], stage)
    untouched = scope.outside - (left & within_reach)
    tensors = [t for t in tensors if id(t) not in untouched]
    own = {id(t): t for t in tensors if id(t) not in scope.outside}

    # History that was recorded for another type or device cannot be run backwards.
    changed = {key for key, tensor in own.items() if _changes(tensor, stage)}
    with memory.unobserved():
        derived = list(itertools.filterfalse(autograd.is_leaf, own.values()))
    for tensor in derived:
        behind = map(id, (tensor, *backrefs.leaves_behind(tensor)))
        if is_tied(tensor) or not changed.isdisjoint(behind):
            _detach(tensor)

    replacements: dict[int, Tensor] = {}
    for tensor, new in _converted(tensors, relocates, stage, options):
        if id(tensor) in own:
            _overwrite(tensor, new, stage)
        else:
            replacements[id(tensor)] = _replacement(tensor, new, stage)
    _put_in_place(held, replacements)
    return _paths(rebuilt.result, left, scope) if left else []


def _paths(result: Any, tensors: set[int], scope: Scope) -> list[str]:
    """What only a callable holds has no path, and stays shared as in any other callable."""
    index, _ = ownership.tensors_under(scope.roots, scope.stops)
    if tensors.isdisjoint(map(id, index.tensors)):
        return []
    return [path for path, obj in _graph.walk(result) if id(obj) in tensors]


def _changes(tensor: Tensor, stage: TensorStage) -> bool:
    with memory.unobserved():
        return stage.converts(tensor) or (
            autograd.is_leaf(tensor) and stage.requires_grad(tensor) != tensor.requires_grad
        )


def _detach(tensor: Tensor) -> None:
    if memory.is_wrapper(tensor):
        memory.replace_all(tensor, tensor.detach())
    else:
        memory.replace_all(tensor, memory.as_class(type(tensor), memory.as_plain(tensor), False))


def _converted(
    tensors: list[Tensor], relocates: Callable[[Tensor], bool], stage: TensorStage, options: Options
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each tensor, and a converted copy if it needs one."""
    # Wrappers go first, while the tensors in them are still where they claim to be.
    for wrapper in filter(memory.is_wrapper, tensors):
        needs_copy = stage.converts(wrapper)
        yield wrapper, stage.convert_wrapper(wrapper, wrapper.detach()) if needs_copy else None
    plain = [tensor for tensor in tensors if not memory.is_wrapper(tensor)]
    moving = []
    for tensor in plain:
        if reason := why_uncopyable(tensor, options):
            raise Refusal(reason, "Leave device= out, or select it with drop=.")
        if relocates(tensor) or stage.converts(tensor):
            moving.append(tensor)
    table: dict[int, Tensor] = {}
    stage.prepare(moving, [table])
    yield from ((tensor, table.get(id(tensor))) for tensor in plain)


def _overwrite(tensor: Tensor, new: Tensor | None, stage: TensorStage) -> None:
    """In place, so that whatever the hook has linked to it follows."""
    with memory.unobserved():
        requires_grad = stage.requires_grad(tensor)
        if new is not None and memory.is_wrapper(tensor):
            composite.replace_contents(tensor, new)
        elif new is not None:
            memory.replace_data(tensor, memory.as_plain(new))
        if autograd.is_leaf(tensor):
            tensor.requires_grad_(requires_grad)


def _replacement(tensor: Tensor, new: Tensor | None, stage: TensorStage) -> Tensor:
    """What the copy holds in place of a tensor that is not its own to change."""
    with memory.unobserved():
        requires_grad = stage.requires_grad(tensor)
    new = stage.alias(tensor) if new is None else new.requires_grad_(requires_grad)
    for name, value in _graph.attributes(tensor).items():
        _graph.attributes(new).setdefault(name, value)
    return new


def _put_in_place(held: list[tuple[Any, _graph.Part]], replacements: dict[int, Tensor]) -> None:
    for holder, (name, value, _) in held:
        replaced = _replaced(value, replacements)
        if (put := interface.set_hidden_part.find(type(holder))) and is_a(value, Tensor):
            # C++ holds the tensor's insides, which a move to the meta device has exchanged.
            put(holder, name, replaced)
        if replaced is not value:
            _graph.replace(holder, {name: replaced})


def _unpacked(value: Any) -> list[Any]:
    return [obj for item in value for obj in _unpacked(item)] if is_a(value, tuple) else [value]


def _replaced(value: Any, replacements: dict[int, Tensor]) -> Any:
    if not is_a(value, tuple):
        return replacements.get(id(value), value)
    items = [_replaced(item, replacements) for item in value]
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return value if is_same else _graph.tuple_like(value, items)
