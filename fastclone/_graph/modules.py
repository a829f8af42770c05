"""What any module holds, whether it is an ordinary one or has an adapter."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor

from .._internals import autograd, torch_nn
from . import interface

_of_attributes = operator.itemgetter(*torch_nn.REGISTRIES)

interface.hook_tables.register("torch.nn.Module")(torch_nn.hook_tables)
interface.hook_tables.register("torch.Tensor")(autograd.hook_tables)


def registries(module: Any) -> tuple[Any, Any, Any]:
    """Its parameters, buffers and submodules, each a mapping by name."""
    adapter = interface.registries.find(type(module))
    return adapter(module) if adapter else _of_attributes(vars(module))


def hook_tables(obj: Any) -> list[tuple[str, Any]]:
    adapter = interface.hook_tables.find(type(obj))
    return [found for found in adapter(obj) if isinstance(found[1], dict)] if adapter else []


def real_parameters(holders: Iterable[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for holder in holders:
        if adapter := interface.real_parameters.find(type(holder)):
            found.update(adapter(holder))
    return found


def parameter_test(objects: Iterable[Any]) -> Callable[[Any], bool]:
    """A test for parameters. It knows those that a module among `objects` has as plain Tensors."""
    unusual = (obj for obj in objects if interface.registries.find(type(obj)))
    known = {id(tensor) for module in unusual for tensor in registries(module)[0].values()}
    return lambda obj: id(obj) in known or torch_nn.is_parameter(obj)


def refusal(obj: Any) -> tuple[str, str] | None:
    """Why this module or tensor cannot be copied or written, and what to do instead."""
    if issubclass(type(obj), Tensor):
        marks = interface.refused_attributes
        return next((marks[name] for name in marks if name in vars(obj)), None)
    adapter = interface.refusal.find(type(obj))
    return adapter(obj) if adapter else None


def may_refuse_any(tensors: Collection[Any]) -> bool:
    marks = interface.refused_attributes
    return any(any(map(hasattr, tensors, itertools.repeat(name))) for name in marks)
