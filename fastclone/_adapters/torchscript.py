"""TorchScript modules, methods and objects."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch.jit import _script

from .script_parts import MACHINERY, attributes, innermost, is_scripted, parts

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy

_C: Any = torch._C
_wrappers: Any = _script


def copy_module(policy: Policy, x: Any) -> Any:
    if innermost(x) is not x:
        return policy.copy_structure(x)
    held, _ = parts(x)
    policy.resume_survey(held)
    y = policy.memo[id(x)] = object.__new__(type(x))
    with torch.no_grad():
        core = copy.copy(x._c) if attributes(x) else copy.deepcopy(x._c)
    vars(y).update(vars(x), _c=core)
    copies = {name: policy.copy(value) for name, value in held.items()}
    for name, value in copies.items():
        if value is held[name]:
            continue
        try:
            core.setattr(name, innermost(value)._c if is_scripted(value) else value)
        except RuntimeError as error:
            if not policy.selection.drops:
                raise
            raise TypeError(f"TorchScript has fixed the type of {name!r}") from error
    children = {name: copies[name] for name, _ in x._modules.items()}
    vars(y).update(
        _parameters=_wrappers.OrderedDictWrapper(_C.ParameterDict(core)),
        _buffers=_wrappers.OrderedDictWrapper(_C.BufferDict(core)),
        _modules=_wrappers.OrderedModuleDict(core, children),
    )
    return policy.copy_structure(x, into=y, without=MACHINERY)


def copy_method(policy: Policy, x: Any) -> Any:
    for module in policy.index.others:
        if is_scripted(module) and (inner := innermost(module)) is not None and inner._c == x.owner:
            return policy.copy(inner)._c._get_method(x.name)
    return x


def copy_object(policy: Policy, x: Any) -> Any:
    """A C++ class such as packed quantized weights. torch's own copy shares its tensors."""
    if not x._has_method("__getstate__"):
        with torch.no_grad():
            return copy.deepcopy(x)
    cls: Any = type(x)
    y = cls.__new__(cls)
    y.__setstate__(policy.copy_unconverted(x.__getstate__()))
    return y
