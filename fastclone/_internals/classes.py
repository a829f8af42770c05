"""What torch and the standard library ship: their copy hooks and tables, and a module's fields."""

from __future__ import annotations

import copy
import copyreg
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, TypeGuard

from torch import Tensor, nn

# The function itself, even if another library has rebound the name `copy.deepcopy`.
DEEPCOPY: types.FunctionType = vars(copy)["_deepcopy_list"].__defaults__[0]

COPIERS: dict[type, Callable[[Any, Any], Any]] = vars(copy)["_deepcopy_dispatch"]
REDUCERS: dict[type, Any] = copyreg.dispatch_table

# What `copy.deepcopy` returns as it is, in this version of Python.
ATOMS: frozenset[type] = frozenset(
    vars(copy).get("_atomic_types")
    or (cls for cls, copier in COPIERS.items() if copier is COPIERS[int])
)
ATOMS_SKIP_THE_MEMO = sys.version_info >= (3, 14)

# What a reducer gives for an object that is made by `cls.__new__(cls, *arguments)`.
CALL_NEW: Callable[..., Any] = vars(copyreg)["__newobj__"]
slot_names: Callable[[type], list[str]] = vars(copyreg)["_slotnames"]

# The one attribute that `Module.__getstate__` leaves out.
COMPILED_CALL = "_compiled_call_impl"

SUBMODULES = "_modules"
REGISTRIES = ("_parameters", "_buffers", SUBMODULES)
NON_PERSISTENT = "_non_persistent_buffers_set"

# The hooks that decide which parts of an object its copy is made from.
STATE_HOOKS = ("__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__")


def _fields_after(cls: type, method: str, *arguments: object) -> tuple[str, ...]:
    blank: object = object.__new__(cls)
    getattr(blank, method)(*arguments)
    return tuple(vars(blank))


# What every module has.
MODULE_FIELDS = frozenset(_fields_after(nn.Module, "__init__"))
HOOK_TABLES = tuple(sorted(name for name in MODULE_FIELDS if name.endswith("_hooks")))

# Each `__setstate__` in these files only supplies the fields that an old pickle lacks.
_BACKFILLERS = frozenset(
    f"torch.nn.modules.{name}"
    for name in ("module", "activation", "conv", "pooling", "transformer", "upsampling")
)

# A class's own attribute access is user code; these descriptors are not.
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
namespace_of: Callable[[type], types.MappingProxyType[str, Any]] = vars(type)["__dict__"].__get__


def class_attribute(cls: type, name: str, default: Any = None) -> Any:
    """What instances of `cls` inherit under `name`."""
    for base in bases_of(cls):
        if name in (namespace := namespace_of(base)):
            return namespace[name]
    return default


def defining_module(function: Any) -> str:
    """Where a function's code was written. Unlike `__module__`, `functools.wraps` leaves it."""
    if type(function) is staticmethod:
        function = function.__func__
    if type(function) is not types.FunctionType:
        return ""
    name = function.__globals__.get("__name__")
    return name if type(name) is str else ""


def is_written_in(cls: type, hook: str, module: str) -> bool:
    return defining_module(class_attribute(cls, hook)) == module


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
    """Whether it is a Python function that neither torch nor the standard library defines."""
    return type(function) is types.FunctionType and not is_library(defining_module(function))


def has_foreign_hook(cls: type, *hooks: str) -> bool:
    """Whether any of these hooks was written by someone other than torch."""
    return not all(
        class_attribute(cls, hook) is vars(object).get(hook)
        or is_torch(defining_module(class_attribute(cls, hook)))
        for hook in hooks
    )


def has_users_hook(cls: type) -> bool:
    """Whether the copy protocol runs the user's code for it."""
    hooks = (class_attribute(cls, name) for name in (*STATE_HOOKS, "__setstate__"))
    return any(is_users(_undecorated(hook)) for hook in (*hooks, REDUCERS.get(cls)))


def _undecorated(hook: Any) -> Any:
    while type(hook) is types.FunctionType and not is_users(hook):
        hook = vars(hook).get("__wrapped__")
    return hook


def has_module_hook(cls: type, hook: str) -> bool:
    return is_written_in(cls, hook, "torch.nn.modules.module") and (
        class_attribute(cls, hook) is vars(nn.Module).get(hook)
    )


def backfilled_fields(cls: type) -> tuple[str, ...] | None:
    """Given a state with these fields, `__setstate__` just takes it. None if it may do more."""
    owners = [base for base in bases_of(cls) if "__setstate__" in namespace_of(base)]
    if nn.Module not in owners or any(
        defining_module(namespace_of(owner)["__setstate__"]) not in _BACKFILLERS
        or owner.__module__ not in _BACKFILLERS
        for owner in owners
    ):
        return None
    return tuple({name for owner in owners for name in _fields_after(owner, "__setstate__", {})})


def unsaved(attributes: dict[str, Any]) -> list[tuple[str, Any]]:
    """Those of a module's attributes that `Module.__getstate__` leaves out."""
    return [(COMPILED_CALL, attributes[COMPILED_CALL])] if COMPILED_CALL in attributes else []


def hands_over_its_attributes(cls: type) -> bool:
    """Whether a module class's `__getstate__` keeps every tensor that the instance holds."""
    return has_module_hook(cls, "__getstate__") or is_written_in(
        cls, "__getstate__", "torch.nn.modules.rnn"
    )


def skips_new(cls: type) -> bool:
    """Whether `clone` makes an instance without its `__new__`, having no arguments to give it.

    A module's may be a factory even where all of its arguments are optional.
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
    """The `__new__` of its nearest base that is written in C."""
    makers = (namespace_of(base).get("__new__") for base in bases_of(cls))
    return next(new for new in makers if type(new) is types.BuiltinFunctionType)


def is_parameter(obj: object) -> bool:
    # A tensor subclass counts as a Parameter by a flag that only `isinstance` reads.
    return issubclass(type(obj), Tensor) and isinstance(obj, nn.Parameter)


def bookkeeping(cls: type) -> frozenset[str]:
    """The private names that torch's own code for this class uses, such as `_flat_weights`."""
    members = (member for base in bases_of(cls) for member in namespace_of(base).values())
    functions = (
        f for f in members if type(f) is types.FunctionType and is_torch(defining_module(f))
    )
    return frozenset(name for f in functions for name in f.__code__.co_names if name[0] == "_")


def is_parametrized(cls: type) -> bool:
    """Whether parametrize made this class, for one module alone."""
    hook = namespace_of(cls).get("__getstate__")
    return defining_module(hook) == "torch.nn.utils.parametrize"


def is_parametrized_copier(hook: Any) -> bool:
    """Whether this is the `__deepcopy__` that parametrize makes anew for each module."""
    return (
        defining_module(hook) == "torch.nn.utils.parametrize"
        and hook.__code__.co_name == "default_deepcopy"
    )


def copies_as_torch_does(cls: type) -> bool:
    """For Tensor and Parameter: whether nobody has replaced how they are copied and made."""
    return not has_foreign_hook(cls, "__deepcopy__") and not any(
        defining_module(class_attribute(cls, hook)) and has_foreign_hook(cls, hook)
        for hook in ("__new__", "__init__")
    )
