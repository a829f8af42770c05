"""TorchScript, whose modules keep their attributes in a C++ object behind a Python wrapper."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.jit import _script

if TYPE_CHECKING:
    from .._policy import Policy

_C: Any = torch._C
_wrappers: Any = _script

# A traced module, or a ScriptModule subclass, forwards to the scripted module under this name.
_INNER = "_actual_script_module"
_MACHINERY = frozenset({"_c", "_concrete_type", "_parameters", "_buffers", "_modules"})


def is_scripted(module: object) -> bool:
    return issubclass(type(module), torch.jit.ScriptModule)


def innermost(module: Any) -> Any:
    """The wrapper that holds the C++ object, if there is one yet."""
    inner = vars(module).get(_INNER, module)
    return inner if "_c" in vars(inner) else None


def parts(module: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """What the C++ object holds, and the wrapper's attributes that only serve to reach it."""
    inner = innermost(module)
    if inner is None:
        return {}, frozenset()
    held = _attributes(inner) or {**inner._parameters, **inner._buffers}
    return {**held, **dict(inner._modules.items())}, _MACHINERY


def parameter_ids(objects: Iterable[Any]) -> set[int]:
    """Of the scripted modules among these. Once saved and loaded, they are plain Tensors."""
    inners = (innermost(obj) for obj in objects if is_scripted(obj))
    return {id(t) for inner in inners if inner is not None for t in inner._parameters.values()}


def _attributes(inner: Any) -> dict[str, Any]:
    """Empty if one of them is of a scripted class that this process has no Python source for."""
    try:
        found = _C._jit_debug_module_iterators(inner._c)["named_attributes"]
    except RuntimeError:
        return {}
    return {name: value for name, value in found if type(value) is not _C.ScriptModule}


def copy_module(policy: Policy, x: Any) -> Any:
    if innermost(x) is not x:
        return policy.copy_structure(x)
    held, _ = parts(x)
    policy.resume_survey(held)
    y = policy.memo[id(x)] = object.__new__(type(x))
    core = copy.copy(x._c) if _attributes(x) else copy.deepcopy(x._c)
    vars(y).update(vars(x), _c=core)
    copies = {name: policy.copy(value) for name, value in held.items()}
    for name, value in copies.items():
        if value is not held[name]:
            core.setattr(name, innermost(value)._c if is_scripted(value) else value)
    children = {name: copies[name] for name, _ in x._modules.items()}
    vars(y).update(
        _parameters=_wrappers.OrderedDictWrapper(_C.ParameterDict(core)),
        _buffers=_wrappers.OrderedDictWrapper(_C.BufferDict(core)),
        _modules=_wrappers.OrderedModuleDict(core, children),
    )
    return policy.copy_structure(x, into=y, without=_MACHINERY)


def copy_method(policy: Policy, x: Any) -> Any:
    for module in policy.index.others:
        if is_scripted(module) and (inner := innermost(module)) is not None and inner._c == x.owner:
            return policy.copy(inner)._c._get_method(x.name)
    return x


def copy_object(policy: Policy, x: Any) -> Any:
    """A C++ class such as packed quantized weights. torch's own copy shares its tensors."""
    if not x._has_method("__getstate__"):
        return copy.deepcopy(x)
    cls: Any = type(x)
    y = cls.__new__(cls)
    y.__setstate__(policy.copy_unconverted(x.__getstate__()))
    return y
