"""What a class defines and who wrote it, read without running any of its code."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeGuard, TypeVar

from torch import nn

from .stdlib import REDUCERS

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)

# The hooks that decide which parts of an object its copy is made from.
STATE_HOOKS = ("__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__")

# These read a class through `type`'s own descriptors, so that no metaclass's code runs.
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
namespace_of: Callable[[type], types.MappingProxyType[str, Any]] = vars(type)["__dict__"].__get__


def class_attribute(cls: type, name: str, default: Any = None) -> Any:
    """What instances of `cls` inherit under `name`."""
    for base in bases_of(cls):
        if name in (namespace := namespace_of(base)):
            return namespace[name]
    return default


def defining_module(function: Any) -> str:
    """The module in which a function was written. `functools.wraps` cannot change this answer."""
    if type(function) is staticmethod:
        function = function.__func__
    if type(function) is not types.FunctionType:
        return ""
    name = function.__globals__.get("__name__")
    return name if type(name) is str else ""


def is_from_object(cls: type, hook: str) -> bool:
    """Whether `cls` has `object`'s version of a hook, or like `object` has none."""
    # A hook that is set to None is not absent: the copy protocol calls it, and raises.
    return class_attribute(cls, hook, ...) is vars(object).get(hook, ...)


def is_torch(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torch"


def is_library(module_name: str) -> bool:
    """Whether a module belongs to torch or the standard library."""
    return is_torch(module_name) or module_name.partition(".")[0] in sys.stdlib_module_names


def is_users(function: Any) -> TypeGuard[types.FunctionType]:
    """Whether `function` is a Python function from outside torch and the standard library."""
    return type(function) is types.FunctionType and not is_library(defining_module(function))


def has_foreign_hook(cls: type, *hooks: str) -> bool:
    """Whether any of these hooks was written by someone other than torch."""
    for hook in hooks:
        found = class_attribute(cls, hook)
        if found is not vars(object).get(hook) and not is_torch(defining_module(found)):
            return True
    return False


def has_users_hook(cls: type) -> bool:
    """Whether the copy protocol runs the user's code for instances of `cls`."""
    hooks = (class_attribute(cls, name) for name in (*STATE_HOOKS, "__setstate__"))
    return any(is_users(_undecorated(hook)) for hook in (*hooks, REDUCERS.get(cls)))


def _undecorated(hook: Any) -> Any:
    while type(hook) is types.FunctionType and not is_users(hook):
        hook = vars(hook).get("__wrapped__")
    return hook


def skips_new(cls: type) -> bool:
    """Whether `clone` makes an instance without its `__new__`, having no arguments to give it.

    A module class's `__new__` may be a factory, even if all of its arguments are optional.
    """
    new = class_attribute(cls, "__new__")
    new = new.__func__ if type(new) is staticmethod else new
    if type(new) is not types.FunctionType:
        return False
    if not all(is_from_object(cls, hook) for hook in ("__getnewargs__", "__getnewargs_ex__")):
        return False
    arguments = list(inspect.signature(new).parameters.values())[1:]
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [a for a in arguments if a.default is a.empty and a.kind not in optional]
    return bool(arguments if issubclass(cls, nn.Module) else required)


def native_new(cls: type) -> Callable[[type], Any]:
    """The `__new__` of the nearest base of `cls` that is written in C."""
    makers = (namespace_of(base).get("__new__") for base in bases_of(cls))
    return next(new for new in makers if type(new) is types.BuiltinFunctionType)


def derives_from(cls: type, name: str) -> bool:
    """Whether `cls` derives from the named class, which has no subclass until it is imported."""
    return loaded_class(name) in bases_of(cls)


def loaded_class(name: str) -> object:
    module, _, attribute = name.rpartition(".")
    return vars(sys.modules[module]).get(attribute) if sys.modules.get(module) else None


class PerClass(Protocol[_T_co]):
    def __call__(self, cls: type, /) -> _T_co: ...
    def cache_clear(self) -> None: ...


def per_class(function: Callable[[type], _T]) -> PerClass[_T]:
    """Caches `function`'s answer while the class lives.

    The answer must not refer to the class, nor change.
    """
    answers: dict[int, tuple[_T, object]] = {}

    def remember(cls: type) -> tuple[_T, object]:
        key = id(cls)
        answers[key] = function(cls), weakref.ref(cls, lambda _: answers.pop(key, None))
        return answers[key]

    @functools.wraps(function)
    def cached(cls: type) -> _T:
        return (answers.get(id(cls)) or remember(cls))[0]

    vars(cached)["cache_clear"] = answers.clear
    return cached  # type: ignore[return-value]


class Answers(dict[type, Any]):
    """A cache by class for one copy.

    Setting up a `functools.cache` takes longer than most answers.
    """

    def __init__(self, answer: Callable[[type], Any]) -> None:
        self._answer = answer

    def __missing__(self, cls: type) -> Any:
        return self.setdefault(cls, self._answer(cls))
