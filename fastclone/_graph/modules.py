"""What any module holds, whether it is an ordinary one or of a kind of its own."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from .._internals import autograd, classes, torch_nn
from .kind import Kind, copier_of, kind_of
from .objects import attributes, parts, values_of

_of_attributes = operator.itemgetter(*torch_nn.REGISTRIES)


class _AnyModule(Kind, of=["torch.nn.Module"]):
    copies_every_attribute = True

    def hook_tables(self, obj: Any) -> list[tuple[str, Any]]:
        return torch_nn.hook_tables(obj)


class _AnyTensor(Kind, of=["torch.Tensor"]):
    def hook_tables(self, obj: Any) -> list[tuple[str, Any]]:
        return autograd.hook_tables(obj)


class _HookHandle(Kind, of=["torch.utils.hooks.RemovableHandle"]):
    """A restore leaves hooks as they are, and so must leave what removes them."""

    stays = True


def registries(module: Any) -> tuple[Any, Any, Any]:
    """The module's parameters, buffers and submodules, each a mapping by name."""
    read = kind_of(type(module)).registries
    return read(module) if read else _of_attributes(vars(module))


def hook_tables(obj: Any) -> list[tuple[str, Any]]:
    return [found for found in kind_of(type(obj)).hook_tables(obj) if isinstance(found[1], dict)]


def before_write(module: Any) -> None:
    if tell := kind_of(type(module)).before_write:
        tell(module)


def real_parameters(holders: Iterable[Any]) -> dict[int, Any]:
    found: dict[int, Any] = {}
    for holder in holders:
        found.update(kind_of(type(holder)).real_parameters(holder))
    return found


def parameter_test(objects: Iterable[Any]) -> Callable[[Any], bool]:
    """A test for parameters, which also knows those that a module in `objects` has as Tensors."""
    unusual = (obj for obj in objects if kind_of(type(obj)).registries)
    known = {id(tensor) for module in unusual for tensor in registries(module)[0].values()}
    return lambda obj: id(obj) in known or torch_nn.is_parameter(obj)


def refusal(obj: Any) -> tuple[str, str] | None:
    """Why this module or tensor cannot be copied or written, and what to do instead."""
    if issubclass(type(obj), Tensor):
        marks = kind_of(Tensor).refused_attributes
        return next((marks[name] for name in marks if name in vars(obj)), None)
    return kind_of(type(obj)).refusal


def may_leave_out(cls: type) -> bool:
    is_obeyed = issubclass(cls, nn.Module) or not copier_of(cls)
    chooses_state = is_obeyed and classes.has_foreign_hook(cls, "__getstate__")
    return chooses_state and not hasattr(cls, "__deepcopy__")


def left_out(obj: Any) -> set[str]:
    """The attributes that the object's `__getstate__` drops, such as a Lightning module's trainer.

    Finding them calls the hook, so ask only where it matters.
    """
    if may_leave_out(type(obj)):
        with contextlib.suppress(Exception):
            state, own = obj.__getstate__(), attributes(obj)
            if type(state) is dict and state.keys() <= own.keys():
                return {name for name in own if state.get(name) is None and own[name] is not None}
    return set()


def kept_values(obj: Any) -> list[Any]:
    """The object's parts, less those that are `left_out`."""
    names = left_out(obj)
    return (
        [value for name, value, _ in parts(obj) if name not in names] if names else values_of(obj)
    )


def may_refuse_any(tensors: Collection[Any]) -> bool:
    marks = kind_of(Tensor).refused_attributes
    return any(any(map(hasattr, tensors, itertools.repeat(name))) for name in marks)
