"""TorchScript, whose modules keep their attributes in a C++ object behind a Python wrapper."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.jit import _script

from .._graph import is_a
from .._graph.kind import Kind
from .._internals import torch_nn
from .._pipeline.cloner import Cloner

_C: Any = torch._C
_wrappers: Any = _script

_MACHINERY = frozenset({"_c", "_concrete_type", *torch_nn.REGISTRIES})


def _innermost(module: Any) -> Any:
    """The wrapper that holds the C++ object, if there is one yet."""
    # A traced module, or a ScriptModule subclass, forwards to a scripted module.
    inner = vars(module).get("_actual_script_module", module)
    return inner if "_c" in vars(inner) else None


def _attributes(inner: Any) -> dict[str, Any]:
    """Empty if one of them is of a scripted class that this process has no Python source for."""
    try:
        found = _C._jit_debug_module_iterators(inner._c)["named_attributes"]
    except RuntimeError:
        return {}
    return {name: value for name, value in found if type(value) is not _C.ScriptModule}


class ScriptModule(Kind, of=["torch.jit.ScriptModule"]):
    def hidden_parts(self, module: Any) -> tuple[dict[str, Any], frozenset[str]]:
        if (inner := _innermost(module)) is None:
            return {}, frozenset()
        held = _attributes(inner) or {**inner._parameters, **inner._buffers}
        return {**held, **dict(inner._modules.items())}, _MACHINERY

    def set_hidden_part(self, module: Any, name: str, value: Any) -> None:
        if (inner := _innermost(module)) is not None and inner._c.hasattr(name):
            inner._c.setattr(name, value)

    def registries(self, module: Any) -> tuple[Any, Any, Any]:
        holder = module if (inner := _innermost(module)) is None else inner
        return holder._parameters, holder._buffers, holder._modules

    def unsaved_state(self, module: Any) -> list[str]:
        """Its state dict leaves them out, so a copy of the rest would be wrong."""
        objects = (
            (n, v) for n, v in self.hidden_parts(module)[0].items() if type(v) is _C.ScriptObject
        )
        return [n for n, v in objects if str(v._type().qualified_name()).endswith("ParamsBase")]

    def copy(self, cloner: Cloner, x: Any) -> Any:
        if _innermost(x) is not x:
            return cloner.copy_structure(x)
        held, _ = self.hidden_parts(x)
        cloner.resume_survey(held)
        y = cloner.memo[id(x)] = object.__new__(type(x))
        with torch.no_grad():
            core = copy.copy(x._c) if _attributes(x) else copy.deepcopy(x._c)
        vars(y).update(vars(x), _c=core)
        copies = {name: cloner.copy(value) for name, value in held.items()}
        for name, value in copies.items():
            if value is held[name]:
                continue
            try:
                core.setattr(
                    name, _innermost(value)._c if is_a(value, torch.jit.ScriptModule) else value
                )
            except RuntimeError as error:
                if not cloner.selection.drops:
                    raise
                raise TypeError(f"TorchScript has fixed the type of {name!r}") from error
        children = {name: copies[name] for name, _ in x._modules.items()}
        vars(y).update(
            _parameters=_wrappers.OrderedDictWrapper(_C.ParameterDict(core)),
            _buffers=_wrappers.OrderedDictWrapper(_C.BufferDict(core)),
            _modules=_wrappers.OrderedModuleDict(core, children),
        )
        return cloner.copy_structure(x, into=y, without=_MACHINERY)


class ScriptMethod(Kind, of=["torch._C.ScriptMethod"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        for module in cloner.index.others:
            if (
                is_a(module, torch.jit.ScriptModule)
                and (inner := _innermost(module)) is not None
                and inner._c == x.owner
            ):
                return cloner.copy(inner)._c._get_method(x.name)
        return x


class ScriptObject(Kind, of=["torch._C.ScriptObject"]):
    yields_to = ()

    def copy(self, cloner: Cloner, x: Any) -> Any:
        """A C++ class such as packed quantized weights. torch's own copy shares its tensors."""
        if str(x._type().qualified_name()).endswith(".profiler._RecordFunction"):
            return x
        if not x._has_method("__getstate__"):
            with torch.no_grad():
                return copy.deepcopy(x)
        cls: Any = type(x)
        y = cls.__new__(cls)
        y.__setstate__(cloner.copy_unconverted(x.__getstate__()))
        return y
