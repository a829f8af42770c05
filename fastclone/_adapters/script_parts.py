"""TorchScript, whose modules keep their attributes in a C++ object behind a Python wrapper."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._internals import classes as stock

_C: Any = torch._C

# A traced module, or a ScriptModule subclass, forwards to the scripted module under this name.
_INNER = "_actual_script_module"
MACHINERY = frozenset({"_c", "_concrete_type", "_parameters", "_buffers", "_modules"})


def is_script_class(cls: type) -> bool:
    return issubclass(cls, torch.jit.ScriptModule)


def is_scripted(module: object) -> bool:
    return is_script_class(type(module))


def innermost(module: Any) -> Any:
    """The wrapper that holds the C++ object, if there is one yet."""
    inner = vars(module).get(_INNER, module)
    return inner if "_c" in vars(inner) else None


def parts(module: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """What the C++ object holds, and the wrapper's attributes that only serve to reach it."""
    inner = innermost(module)
    if inner is None:
        return {}, frozenset()
    held = attributes(inner) or {**inner._parameters, **inner._buffers}
    return {**held, **dict(inner._modules.items())}, MACHINERY


def put(module: Any, name: str, tensor: Tensor) -> None:
    """Sets an attribute of the C++ object, if it has one of this name."""
    if (inner := innermost(module)) is not None and inner._c.hasattr(name):
        inner._c.setattr(name, tensor)


def parameter_test(objects: Iterable[Any]) -> Callable[[Any], bool]:
    """A test for parameters, which knows those of the scripted modules among `objects` too.

    Once such a module has been saved and loaded, they are plain Tensors.
    """
    inners = (innermost(obj) for obj in objects if is_scripted(obj))
    ids = {id(t) for inner in inners if inner is not None for t in inner._parameters.values()}
    return lambda obj: id(obj) in ids or stock.is_parameter(obj)


def attributes(inner: Any) -> dict[str, Any]:
    """Empty if one of them is of a scripted class that this process has no Python source for."""
    try:
        found = _C._jit_debug_module_iterators(inner._c)["named_attributes"]
    except RuntimeError:
        return {}
    return {name: value for name, value in found if type(value) is not _C.ScriptModule}
