"""The copy protocol: rebuilds any object graph, memoising as the standard library does.

This is the general path. The native walker, where there is one, takes the objects that it knows
and calls back here for the rest.
"""

from __future__ import annotations

import copy
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

from ._adapters import memory, stock

if TYPE_CHECKING:
    from torch import Tensor

    from . import _C

MISSING: Any = object()

_ATOMS_SKIP_THE_MEMO = sys.version_info >= (3, 14)
_BUILTIN_ITEMS: tuple[Iterable[Any], ...] = ([], deque(), {}.items(), OrderedDict().items())
_BUILTIN_ITERATORS = frozenset(type(iter(items)) for items in _BUILTIN_ITEMS)


class Rebuild:
    """One copy in progress. Methods name the object being copied `x`, which errors rely on."""

    def __init__(self, walker: _C.Walker | None, memo: dict[Any, Any]) -> None:
        self.memo = memo
        self.walker = walker

    @property
    def copy(self) -> Callable[[Any], Any]:
        return self.copy_unknown if self.walker is None else self.walker.copy

    def resume_survey(self, state: object) -> None:
        """Batches the tensors that a hook has handed over."""
        if self.walker is not None:
            self.walker.prepare(state)

    def copy_deep(self, x: Any) -> Any:
        """Copies without the walker, which has used up its share of the C stack."""
        walker, self.walker = self.walker, None
        try:
            return self.copy_unknown(x)
        finally:
            self.walker = walker

    def copy_unknown(self, x: Any) -> Any:
        # Containers are copied in line: with fewer frames a level, we nest deeper than `copy`.
        memo, cls = self.memo, type(x)
        if _ATOMS_SKIP_THE_MEMO and self.is_atom(cls):
            return x
        y = memo.get(id(x), MISSING)
        if y is not MISSING:
            return y
        if self.is_atom(cls):
            return x
        copy_part = self.copy
        if cls is dict:
            y = memo[id(x)] = {}
            for key, value in x.items():
                y[copy_part(key)] = copy_part(value)
        elif cls is list:
            y = memo[id(x)] = []
            for item in x:
                y.append(copy_part(item))
        elif cls is tuple:
            y = self.copy_tuple(x, copy_part)
        else:
            y = self.copier_for(x)(x)
        if y is not x:
            self.remember(x, y)
        return y

    def remember(self, x: Any, y: Any) -> None:
        self.memo[id(x)] = y
        try:
            self.memo[id(self.memo)].append(x)
        except KeyError:
            self.memo[id(self.memo)] = [x]

    def is_atom(self, cls: type) -> bool:
        return cls in stock.ATOMS

    def copier_for(self, x: Any) -> Callable[[Any], Any]:
        cls = type(x)
        if cls is types.MethodType:
            return self.copy_method
        if (registered := stock.COPIERS.get(cls)) is not None:
            return lambda x: registered(x, self.memo)
        if issubclass(cls, type):
            return lambda x: x
        hook = self.find_hook(x)
        if hook is None:
            return self.copy_reduced
        if type(hook) is types.MethodType and hook.__self__ is x:
            if stock.is_parametrized_copier(hook.__func__):
                return self.copy_attributes
            if stock.is_parameter_copier(hook.__func__) and memory.is_freed(cast("Tensor", x)):
                raise RuntimeError("cannot copy a Parameter whose storage was freed or shrunk")
        return self.hook_runner(hook)

    def find_hook(self, x: Any) -> Any:
        return getattr(x, "__deepcopy__", None)

    def hook_runner(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x: hook(self.memo)

    def copy_tuple(self, x: tuple[Any, ...], copy_part: Callable[[Any], Any]) -> Any:
        items = []
        for item in x:
            items.append(copy_part(item))
        try:
            # An item may lead back to this tuple, and then has copied it.
            return self.memo[id(x)]
        except KeyError:
            return x if all(a is b for a, b in zip(x, items, strict=True)) else tuple(items)

    def copy_method(self, x: types.MethodType) -> Any:
        return types.MethodType(x.__func__, self.copy(x.__self__))

    def copy_attributes(self, x: Any) -> Any:
        """What a parametrized module's `__deepcopy__` does, but through this rebuild."""
        y = self.memo[id(x)] = x.__new__(x.__class__)
        self.resume_survey(x.__dict__)
        y.__dict__ = self.copy(x.__dict__)
        for slot in stock.slot_names(x.__class__):
            if hasattr(x, slot):
                setattr(y, slot, self.copy(getattr(x, slot)))
        return y

    def reduce(self, x: Any) -> Any:
        if reducer := stock.REDUCERS.get(type(x)):
            return reducer(x)
        if (reducer := getattr(x, "__reduce_ex__", None)) is not None:
            return reducer(4)
        if reducer := getattr(x, "__reduce__", None):
            return reducer()
        raise copy.Error(f"un(deep)copyable object of type {type(x)}")

    def copy_reduced(self, x: Any) -> Any:
        recipe = self.reduce(x)
        if isinstance(recipe, str):
            return x
        make, arguments, state, items, pairs = _complete(*recipe)
        self.resume_survey([arguments, state, _preview(items), _preview(pairs)])
        copy_part = self.copy
        y = make(*((copy_part(argument) for argument in arguments) if arguments else arguments))
        self.memo[id(x)] = y
        if state is not None:
            self.set_state(x, y, copy_part(state))
        for item in () if items is None else items:
            item = copy_part(item)
            y.append(item)
        for key, value in () if pairs is None else pairs:
            key = copy_part(key)
            y[key] = copy_part(value)
        return y

    def set_state(self, x: Any, y: Any, state: Any) -> None:
        set_state(x, y, state)


def run_hook(x: Any, memo: dict[Any, Any]) -> Any:
    """For the walker. Returns this function if `x` turns out to have switched its hook off."""
    hook = getattr(x, "__deepcopy__", None)
    return run_hook if hook is None else hook(memo)


def set_state(x: Any, y: Any, state: Any) -> None:
    """Gives `y` its copy of the state of `x`."""
    if hasattr(y, "__setstate__"):
        y.__setstate__(state)
    else:
        fill_attributes(y, state)


def fill_attributes(y: Any, state: Any) -> None:
    slots = None
    if isinstance(state, tuple) and len(state) == 2:
        state, slots = state
    if state is not None:
        y.__dict__.update(state)
    for name, value in () if slots is None else slots.items():
        setattr(y, name, value)


def _complete(
    make: Any, arguments: Any, state: Any = None, items: Any = None, pairs: Any = None
) -> tuple[Any, Any, Any, Any, Any]:
    return make, arguments, state, items, pairs


def _preview(iterator: Iterable[Any] | None) -> list[Any] | None:
    """What an iterator has left, where that can be seen without using it up."""
    return list(copy.copy(iterator or ())) if type(iterator) in _BUILTIN_ITERATORS else None
