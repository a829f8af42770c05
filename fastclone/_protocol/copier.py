"""The copy protocol: rebuilds any object graph, memoising as the standard library does.

This is the general path. The native walker, where there is one, takes the objects that it knows
and calls back here for the rest.
"""

from __future__ import annotations

import copy
import functools
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .._internals import classes, composite, forks, memory, stdlib, torch_nn

if TYPE_CHECKING:
    from .. import _C

MISSING: Any = object()

# A function and its one argument. The receiver makes the call, which saves a Python frame.
Call = tuple[Callable[[Any], Any], Any]
CONTAINERS = (dict, list, tuple)

_SCALARS = frozenset({type(None), bool, int, float, str})
_BUILTIN_ITEMS: tuple[Iterable[Any], ...] = ([], deque(), {}.items(), OrderedDict().items())
_BUILTIN_ITERATORS = frozenset(type(iter(items)) for items in _BUILTIN_ITEMS)


class Copier:
    """One copy in progress. Methods name the object being copied `x`, which errors rely on."""

    atoms = stdlib.ATOMS

    def __init__(self, walker: _C.Walker | None, memo: dict[Any, Any]) -> None:
        self.memo = memo
        self.walker = walker
        # The containers whose empty instances are copied by calling the class, unless someone has
        # registered another way.
        self.blank_when_empty = {
            dict,
            list,
            *({set, OrderedDict} - stdlib.REDUCERS.keys() - stdlib.COPIERS.keys()),
        }
        self._is_copied_as_its_parts = classes.Answers(composite.is_copied_as_its_parts)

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
        # Containers are copied inline, so that this nests deeper than `copy.deepcopy` can.
        y = self.recall(x)
        if y is not MISSING:
            return y
        memo, cls, copy_part = self.memo, type(x), self.copy
        if cls is dict:
            y = memo[id(x)] = {}
            for key, value in x.items():
                # Most of a module's attributes are copied here, without a call.
                if (part := type(value)) in _SCALARS and id(value) not in memo:
                    new = value
                elif part in self.blank_when_empty and _is_blank(value) and id(value) not in memo:
                    self.remember(value, new := part())
                else:
                    new = copy_part(value)
                y[key if type(key) is str and id(key) not in memo else copy_part(key)] = new
        elif cls is list:
            y = memo[id(x)] = []
            for item in x:
                y.append(copy_part(item))
        elif cls is tuple:
            y = self.copy_tuple(x, copy_part)
        else:
            function, argument = self.call_for(x)
            y = function(argument)
        if y is not x:
            self.remember(x, y)
        return y

    def recall(self, x: Any) -> Any:
        """The copy of an atom or of what the memo holds, and otherwise MISSING."""
        if type(x) not in self.atoms:
            return self.memo.get(id(x), MISSING)
        return x if stdlib.ATOMS_SKIP_THE_MEMO else self.memo.get(id(x), x)

    def remember(self, x: Any, y: Any) -> None:
        self.memo[id(x)] = y
        try:
            self.memo[id(self.memo)].append(x)
        except KeyError:
            self.memo[id(self.memo)] = [x]

    def call_for(self, x: Any) -> Call:
        """The call that copies `x`, which is no atom and none of the CONTAINERS."""
        cls = type(x)
        if cls is types.MethodType:
            return self.copy_method, x
        if (registered := stdlib.COPIERS.get(cls)) is not None:
            return lambda x: registered(x, self.memo), x
        if issubclass(cls, type):
            return lambda x: x, x
        is_wrapper = issubclass(cls, Tensor) and self._is_copied_as_its_parts[cls]
        if (
            is_wrapper
            and "__deepcopy__" not in vars(x)
            and (y := composite.blank_like(x)) is not None
        ):
            return functools.partial(self.fill_wrapper, y), x
        hook = self.find_hook(x)
        if hook is None:
            return self.copy_reduced, x
        is_its_own = type(hook) is types.MethodType and hook.__self__ is x
        if is_its_own and torch_nn.is_parametrized_copier(hook.__func__):
            return self.copy_attributes, x
        return self.call_for_hook(x, guard_hook(hook, x))

    def find_hook(self, x: Any) -> Any:
        return getattr(x, "__deepcopy__", None)

    def call_for_hook(self, x: Any, hook: Callable[[Any], Any]) -> Call:
        return hook, self.memo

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
        for slot in stdlib.slot_names(x.__class__):
            if hasattr(x, slot):
                setattr(y, slot, self.copy(getattr(x, slot)))
        return y

    def fill_wrapper(self, y: Any, x: Any) -> Any:
        """Fills the blank wrapper `y` as `Tensor.__deepcopy__` would, but through this rebuild."""
        copy_part = self.copy
        for slot in stdlib.slot_names(type(x)):
            if hasattr(x, slot):
                setattr(y, slot, copy_part(getattr(x, slot)))
        y.__dict__ = copy_part(x.__dict__)
        return y

    def reduce(self, x: Any) -> Any:
        return reduce(x)

    def copy_reduced(self, x: Any) -> Any:
        recipe = read_recipe(x, self.reduce)
        if recipe is None:
            return x
        make, arguments, state, items, pairs, contents = recipe
        self.resume_survey(contents)
        copy_part = self.copy
        y = make(*(copy_part(argument) for argument in arguments))
        self.memo[id(x)] = y
        if state is not None:
            self.set_state(x, y, copy_part(state))
        if items is not None:
            for item in items:
                item = copy_part(item)
                y.append(item)
        if pairs is not None:
            for key, value in pairs:
                key = copy_part(key)
                y[key] = copy_part(value)
        return y

    def set_state(self, x: Any, y: Any, state: Any) -> None:
        set_state(x, y, state)


def _is_blank(container: Any) -> bool:
    return not container and not (type(container) is OrderedDict and container.__dict__)


# The walker calls the functions below as well.


def guard_hook(hook: Any, x: Any = None) -> Any:
    """The hook, made to raise if it reads a freed Parameter: `x`, or one that `x` forwards to."""
    owner: Any = hook.__self__ if type(hook) is types.MethodType else x
    if issubclass(type(owner), nn.Parameter) and memory.is_freed(owner):
        with forks.importing:
            from .._internals.freed import guarded

        return guarded(hook)
    return hook


def reduce(x: Any) -> Any:
    if reducer := stdlib.REDUCERS.get(type(x)):
        return reducer(x)
    if (reducer := getattr(x, "__reduce_ex__", None)) is not None:
        return reducer(4)
    if reducer := getattr(x, "__reduce__", None):
        return reducer()
    raise copy.Error(f"un(deep)copyable object of type {type(x)}")


def read_recipe(x: Any, reducer: Callable[[Any], Any] = reduce) -> tuple[Any, ...] | None:
    """A reducer's five values, then a list of all that they hold. None if `x` is a global."""
    recipe = reducer(x)
    return None if isinstance(recipe, str) else _complete(*recipe)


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
    if slots is not None:
        for name, value in slots.items():
            setattr(y, name, value)


def append(y: Any, item: Any) -> None:
    y.append(item)


def frame_copying(x: Any) -> types.FrameType:
    """A frame that holds `x`, to stand for the native walker in a traceback."""
    return sys._getframe()  # The error arose while the native walker was copying `x`.


def _complete(
    make: Any, arguments: Any, state: Any = None, items: Any = None, pairs: Any = None
) -> tuple[Any, ...]:
    arguments = tuple(arguments)
    contents = [arguments, state]
    if items is not None:
        contents.append(_preview(items))
        items = _each_item(items)
    if pairs is not None:
        contents.append(_preview(pairs))
        pairs = _each_pair(pairs)
    return make, arguments, state, items, pairs, contents


def _each_item(items: Iterable[Any]) -> Iterator[Any]:
    """An iterator that leaves `items` untouched until its first step."""
    for item in items:  # noqa: UP028 - `yield from` would close a caller's generator.
        yield item


def _each_pair(pairs: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for key, value in pairs:  # noqa: UP028 - each pair becomes a tuple.
        yield key, value


def _preview(iterator: Any) -> list[Any] | None:
    """What an iterator has left, where that can be seen without using it up."""
    if type(iterator) not in _BUILTIN_ITERATORS:
        return None
    make, arguments, *position = iterator.__reduce__()
    if position:
        # A list iterator reduces to its list and an index. Slicing avoids a subclass's own
        # `__iter__`.
        return list.__getitem__(arguments[0], slice(position[0], None))
    return list(make(*arguments))
