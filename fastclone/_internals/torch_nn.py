"""The fields of a module, and the copy hooks that torch ships."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook

from .classes import (
    bases_of,
    class_attribute,
    defining_module,
    has_foreign_hook,
    is_torch,
    namespace_of,
)

# The one attribute that `Module.__getstate__` leaves out.
COMPILED_CALL = "_compiled_call_impl"

SUBMODULES = "_modules"
BUFFERS = "_buffers"
PARAMETERS = "_parameters"
REGISTRIES = (PARAMETERS, BUFFERS, SUBMODULES)
NON_PERSISTENT = "_non_persistent_buffers_set"


def _fields_after(cls: type, method: str, *arguments: object) -> tuple[str, ...]:
    blank: object = object.__new__(cls)
    getattr(blank, method)(*arguments)
    return tuple(vars(blank))


# The attributes that every module has.
MODULE_FIELDS = frozenset(_fields_after(nn.Module, "__init__"))
HOOK_TABLES = tuple(sorted(name for name in MODULE_FIELDS if name.endswith("_hooks")))

# Each `__setstate__` in these files only supplies the fields that an old pickle lacks.
_BACKFILLERS = frozenset(
    f"torch.nn.modules.{name}"
    for name in ("module", "activation", "conv", "pooling", "transformer", "upsampling")
)


def hook_tables(module: nn.Module) -> list[tuple[str, Any]]:
    own = vars(module)
    return [(name, own[name]) for name in HOOK_TABLES if own.get(name)]


def runs_code_before_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is replaced, or it has a pre hook that is not torch's own."""
    hooks = vars(module).get("_forward_pre_hooks", {}).values()
    homes = (defining_module(hook) or type(hook).__module__ for hook in hooks)
    return "forward" in vars(module) or not all(map(is_torch, homes))


def remove_dropped_hooks(table: dict[Any, Any]) -> None:
    """Removes the hooks that `drop` has set to None, as torch would try to call them."""
    for key, hook in list(table.items()):
        if (hook.hook if type(hook) is _WrappedHook else hook) is None:
            del table[key]


def has_module_hook(cls: type, hook: str) -> bool:
    found = class_attribute(cls, hook)
    return defining_module(found) == "torch.nn.modules.module" and found is vars(nn.Module).get(
        hook
    )


def backfilled_fields(cls: type) -> tuple[str, ...] | None:
    """The fields that `__setstate__` supplies if a state lacks them. None if it may do more."""
    owners = [base for base in bases_of(cls) if "__setstate__" in namespace_of(base)]
    if nn.Module not in owners or any(
        defining_module(namespace_of(owner)["__setstate__"]) not in _BACKFILLERS
        or owner.__module__ not in _BACKFILLERS
        for owner in owners
    ):
        return None
    return tuple({name for owner in owners for name in _fields_after(owner, "__setstate__", {})})


def hands_over_its_attributes(cls: type) -> bool:
    """Whether a module class's `__getstate__` keeps every tensor that the instance holds."""
    home = defining_module(class_attribute(cls, "__getstate__"))
    return has_module_hook(cls, "__getstate__") or home == "torch.nn.modules.rnn"


def has_own_apply(cls: type) -> bool:
    """Whether `.to()` runs code of the class's own, which may convert more than the weights."""
    return has_foreign_hook(cls, "_apply")


def apply_to_tensors(module: Any, convert: Callable[[Tensor], Tensor]) -> None:
    module._apply(convert)


def is_parameter(obj: object) -> bool:
    # A tensor subclass counts as a Parameter by a flag that only `isinstance` reads.
    return issubclass(type(obj), Tensor) and isinstance(obj, nn.Parameter)


def is_parametrized(cls: type) -> bool:
    """Whether parametrize made this class, for one module alone."""
    hook = namespace_of(cls).get("__getstate__")
    return defining_module(hook) == "torch.nn.utils.parametrize"


def is_parametrized_copier(hook: Any) -> bool:
    """Whether `hook` is the `__deepcopy__` that parametrize makes anew for each module."""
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
