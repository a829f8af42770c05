"""Which tensors `dtype` may narrow: those that `Module.to` would cast, and what goes with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .. import _graph
from .._graph import is_a, modules
from .._graph.kind import kind_of
from .._internals import autograd, composite, memory
from .batch import storage_ids
from .index import Index


def narrowing_test(index: Index) -> Callable[[Tensor], bool]:
    """A test for which tensors may be narrowed. With no module in the source, all may.

    Beside a module, other tensors are tables, such as a scheduler's, which need their precision.
    """
    members = index.members.values()
    classes = {cls for cls in set(map(type, members)) if issubclass(cls, nn.Module)}
    if not classes:
        return lambda _: True
    holders = (obj for obj in members if type(obj) in classes)
    buffers = (buffer for module in holders for _, buffer in modules.registries(module)[1].items())
    steppers = (obj for obj in index.others if kind_of(type(obj)).steps_tensors)
    state = (value for obj in steppers for value in _graph.attributes(obj).values())
    roots = [index.root, *filter(index.is_parameter, index.tensors), *buffers, *state]
    tensors = [obj for obj in _graph.reach(roots, _cast_along_with) if is_a(obj, Tensor)]
    objects, storages = set(map(id, tensors)), set(storage_ids(tensors)) - {0}
    return lambda tensor: id(tensor) in objects or storage_ids([tensor])[0] in storages


def _cast_along_with(obj: Any) -> Iterator[Any]:
    if is_a(obj, Tensor):
        yield autograd.gradient(obj)
        if type(obj) not in (Tensor, nn.Parameter) and memory.is_wrapper(obj):
            yield from (inner for _, inner in composite.inner_tensors(obj))
    elif is_a(obj, _graph.CONTAINERS) and not is_a(obj, nn.Module):
        yield from _graph.values_of(obj)
