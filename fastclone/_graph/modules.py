"""What any module holds, whether it is an ordinary one or has an adapter."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from .._internals import autograd, classes, torch_nn
from . import interface
from .objects import attributes, parts, values_of

_of_attributes = operator.itemgetter(*torch_nn.REGISTRIES)

interface.hook_tables.register("torch.nn.Module")(torch_nn.hook_tables)
interface.hook_tables.register("torch.Tensor")(autograd.hook_tables)
# Hooks stay, and so must what removes them.
interface.stays.add("torch.utils.hooks.RemovableHandle")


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


def left_out(obj: Any) -> set[str]:
    """The attributes that its `__getstate__` drops, such as a Lightning module's trainer.

    That takes a call of the hook, so ask only where it matters.
    """
    cls = type(obj)
    is_obeyed = issubclass(cls, nn.Module) or not interface.copy.find(cls)
    chooses_state = is_obeyed and classes.has_foreign_hook(cls, "__getstate__")
    if chooses_state and not hasattr(cls, "__deepcopy__"):
        with contextlib.suppress(Exception):
            state, own = obj.__getstate__(), attributes(obj)
            if type(state) is dict and state.keys() <= own.keys():
                return {name for name in own if state.get(name) is None and own[name] is not None}
    return set()


def kept_values(obj: Any) -> list[Any]:
    """Its parts, less those that are `left_out`."""
    names = left_out(obj)
    return (
        [value for name, value, _ in parts(obj) if name not in names] if names else values_of(obj)
    )


def may_refuse_any(tensors: Collection[Any]) -> bool:
    marks = interface.refused_attributes
    return any(any(map(hasattr, tensors, itertools.repeat(name))) for name in marks)
