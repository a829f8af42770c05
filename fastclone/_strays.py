"""Strays: the tensors in a copy that a hook put there, which `clone`'s rules have not reached."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor, nn

from . import _graph, _tensors
from ._adapters import autograd, composite, memory, references, script
from ._errors import Refusal
from ._graph import is_a
from ._index import Index
from ._options import Options
from ._orders import Copier
from ._policy import Context
from ._tensors import TensorStage


def settle(
    context: Context,
    source: Any,
    result: Any,
    made: list[Any],
    known: dict[int, Any],
    copier: Copier,
) -> None:
    """Detaches the strays in `result` from the source, and applies the options to them.

    `made` has objects that are sure to be copies. `known` has, by `id`, all that is shared and
    both sides of each tensor that the rebuild copied.
    """
    if not Index(result, known).tensors:
        return
    # Read anew: a hook may have added to the source, or linked to the inside of what is shared.
    originals = dict(_graph.walk(source))
    stops = {**known, **{id(obj): obj for obj in originals.values()}}
    # A hook may also have attached what is nobody's copy, such as a global.
    outside = references.held_from_outside([*made, *_counterparts(result, originals)], stops)
    held = list(_held_by_the_copy(result, stops, outside))
    others = (part.value for _, part in held if not is_a(part.value, Tensor))
    stops.update((id(obj), obj) for obj in others if id(obj) in outside)
    index = Index(result, stops)
    strays = [tensor for tensor in index.tensors if not memory.is_freed(tensor)]

    unshared = set(map(id, originals.values())) - context.selection.shared.keys()
    _detach([tensor for tensor in strays if id(tensor) not in outside], unshared)

    stage = TensorStage(index, context.options, copier)
    placed = set(_tensors.storage_ids([obj for obj in stops.values() if is_a(obj, Tensor)])) - {0}
    replacements: dict[int, Tensor] = {}
    for tensor, new in _converted(strays, placed, stage, context.options):
        if id(tensor) in outside:
            replacements[id(tensor)] = _replacement(tensor, new, stage)
        else:
            _overwrite(tensor, new, stage)
    for holder, (name, value, _) in held:
        replaced = _replaced(value, replacements)
        if script.is_scripted(holder) and is_a(value, Tensor):
            # C++ holds the tensor's insides, which a move to the meta device has exchanged.
            script.put(holder, name, replaced)
        if replaced is not value:
            _graph.replace(holder, name, replaced)


def _counterparts(result: Any, originals: dict[str, Any]) -> list[Any]:
    """The modules that stand where the source's do. They are copies, whoever else lists them."""
    return [
        obj
        for path, obj in _graph.walk(result)
        if is_a(obj, nn.Module) and type(obj) is type(originals.get(path))
    ]


def _held_by_the_copy(
    result: Any, stops: Container[int], outside: set[int]
) -> Iterator[tuple[Any, _graph.Part]]:
    """Each part of each object that is the copy's own, after that object."""

    def is_own(obj: Any) -> bool:
        return id(obj) not in stops and id(obj) not in outside

    holders = (obj for _, obj in _graph.walk(result, is_own) if is_own(obj))
    return ((holder, part) for holder in holders for part in _graph.parts(holder))


def _detach(strays: list[Tensor], leaves: set[int]) -> None:
    """Cuts the history of each stray whose gradient would flow to one of these `id`s."""
    for tensor in strays:
        if leaves.isdisjoint(map(id, autograd.leaves_behind(tensor))):
            continue
        if memory.is_wrapper(tensor):
            memory.replace_all(tensor, tensor.detach())
        else:
            memory.replace_all(
                tensor, memory.as_class(type(tensor), memory.as_plain(tensor), False)
            )


def _converted(
    strays: list[Tensor], placed: set[int], stage: TensorStage, options: Options
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each stray, and a converted copy if it needs one.

    The storages in `placed` are already where they should be, and a view of one must stay on it.
    """
    # Wrappers go first, while the tensors in them are still where they claim to be.
    for wrapper in filter(memory.is_wrapper, strays):
        needs_copy = stage.converts(wrapper)
        yield wrapper, stage.convert_wrapper(wrapper, wrapper.detach()) if needs_copy else None
    plain = [tensor for tensor in strays if not memory.is_wrapper(tensor)]
    moving = []
    for tensor, storage in zip(plain, _tensors.storage_ids(plain), strict=True):
        if reason := _tensors.why_uncopyable(tensor, options):
            raise Refusal(reason, "Leave device= out, or select it with drop=.")
        relocates = options.allocate is not None and storage not in placed and _on_cpu(tensor)
        if relocates or stage.converts(tensor):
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
        if new is None and (requires_grad == tensor.requires_grad or not autograd.is_leaf(tensor)):
            return tensor
    new = stage.alias(tensor) if new is None else new.requires_grad_(requires_grad)
    for name, value in _graph.attributes(tensor).items():
        _graph.attributes(new).setdefault(name, value)
    return new


def _on_cpu(tensor: Tensor) -> bool:
    with memory.unobserved():
        return tensor.is_cpu


def _replaced(value: Any, replacements: dict[int, Tensor]) -> Any:
    if not is_a(value, tuple):
        return replacements.get(id(value), value)
    items = [_replaced(item, replacements) for item in value]
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return value if is_same else _graph.tuple_like(value, items)
