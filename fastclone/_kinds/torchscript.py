"""TorchScript, whose modules keep their attributes in a C++ object behind a Python wrapper."""

from __future__ import annotations

import copy
import types
from typing import Any

import torch
from torch.jit import _script

from .. import _native
from .._graph import SCALARS, is_a
from .._graph.kind import Kind
from .._internals import classes, torch_nn
from .._pipeline.cloner import Cloner
from .._pipeline.structure import StructureCopier

_C: Any = torch._C
_wrappers: Any = _script

_MACHINERY = frozenset({"_c", "_concrete_type", *torch_nn.REGISTRIES})


def _innermost(module: Any) -> Any:
    """The wrapper that holds the C++ object, if there is one yet."""
    # A traced module, or a ScriptModule subclass, forwards to a scripted module.
    inner = vars(module).get("_actual_script_module", module)
    return inner if "_c" in vars(inner) else None


class _Parts(dict[str, Any]):
    """The attributes and submodules that a wrapper's C++ object holds."""

    # False if only the weights could be read, because an attribute's scripted class has no Python
    # source in this process.
    is_complete = True
    # The wrapper's own attributes that a copy takes over, once they are known.
    kept: dict[str, Any] | None = None


def _attributes(core: Any) -> _Parts:
    native = _native.load()
    held = native.script_attributes(core) if native else None
    if held is None:
        found = _C._jit_debug_module_iterators(core)["named_attributes"]
        return _Parts((name, value) for name, value in found if type(value) is not _C.ScriptModule)
    if types.EllipsisType in map(type, held.values()):
        held.update([(name, core.getattr(name)) for name, value in held.items() if value is ...])
    return _Parts(held)


def _kept_attributes(wrapper: Any, core: Any) -> dict[str, Any]:
    """The wrapper's attributes, less its machinery and the C++ methods that it caches on lookup."""
    kept: dict[str, Any] = vars(wrapper).copy()
    for name, value in vars(wrapper).items():
        is_method = type(value) is _C.ScriptMethod
        if is_method and value.owner == core and value.name == name:
            del kept[name]
    if "_c" in kept:
        for name in _MACHINERY:
            kept.pop(name, None)
    return kept


class ScriptModule(Kind, of=["torch.jit.ScriptModule"]):
    def hidden_parts(self, module: Any) -> tuple[_Parts, frozenset[str]]:
        if (inner := _innermost(module)) is None:
            return _Parts(), frozenset()
        own = vars(inner)
        try:
            held = _attributes(own["_c"])
        except RuntimeError:
            held = _Parts({**inner._parameters, **inner._buffers})
            held.is_complete = False
        held.update(own["_modules"].items())
        return held, _MACHINERY

    def set_hidden_part(self, module: Any, name: str, value: Any) -> None:
        if (inner := _innermost(module)) is not None and inner._c.hasattr(name):
            inner._c.setattr(name, value)

    def registries(self, module: Any) -> tuple[Any, Any, Any]:
        holder = module if (inner := _innermost(module)) is None else inner
        return holder._parameters, holder._buffers, holder._modules

    def unsaved_state(self, module: Any) -> list[str]:
        """The packed weights, which the state dict omits, so copying the rest would be wrong."""
        objects = (
            (n, v) for n, v in self.hidden_parts(module)[0].items() if type(v) is _C.ScriptObject
        )
        return [n for n, v in objects if str(v._type().qualified_name()).endswith("ParamsBase")]

    def parts_if_plain(self, x: Any, hidden: dict[int, dict[str, Any]]) -> list[Any] | None:
        is_torchs = type(x) is _wrappers.RecursiveScriptModule or classes.is_torch(
            type(x).__module__
        )
        if not is_torchs or (inner := _innermost(x)) is None:
            return None
        kept = _kept_attributes(x, vars(inner)["_c"])
        if inner is not x:
            return [kept]
        hidden[id(x)] = held = self.hidden_parts(x)[0]
        held.kept = kept
        return [*held.values(), kept] if held.is_complete else None

    def copy(self, cloner: Cloner, x: Any) -> Any:
        return self.copy_plain(cloner, x, has_drops=bool(cloner.selection.drops))

    def copy_plain(self, copier: StructureCopier, x: Any, has_drops: bool = False) -> Any:
        if (inner := _innermost(x)) is not x:
            left = vars(x).keys() - _kept_attributes(x, inner._c) if inner is not None else ()
            return copier.copy_structure(x, without=left)
        own = vars(x)
        held: Any = copier.hidden.get(id(x)) or self.hidden_parts(x)[0]
        if held.is_complete:
            core = own["_c"].__copy__()
        else:
            with torch.no_grad():
                core = copy.deepcopy(own["_c"])
        y = copier.memo[id(x)] = object.__new__(type(x))
        # A part may lead back to this module, so the wrapper must work before the parts are copied.
        attributes, children, copy_part = vars(y), {}, copier.copy
        attributes.update(own, _c=core)
        for name, value in held.items():
            if type(value) in SCALARS:
                continue
            new = copy_part(value)
            if is_a(value, torch.jit.ScriptModule):
                children[name] = new
            if new is not value:
                _set(core, name, new, has_drops)
        kept = held.kept or _kept_attributes(x, own["_c"])
        copier.resume_survey(kept)
        for name in own.keys() - kept.keys() - _MACHINERY:
            del attributes[name]
        attributes.update(
            copy_part(kept),
            _parameters=_wrappers.OrderedDictWrapper(_C.ParameterDict(core)),
            _buffers=_wrappers.OrderedDictWrapper(_C.BufferDict(core)),
            _modules=_wrappers.OrderedModuleDict(core, children),
        )
        return y


def _set(core: Any, name: str, value: Any, has_drops: bool) -> None:
    try:
        core.setattr(name, _innermost(value)._c if is_a(value, torch.jit.ScriptModule) else value)
    except RuntimeError as error:
        if not has_drops:
            raise
        raise TypeError(f"TorchScript has fixed the type of {name!r}") from error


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

    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        core = _native.load()
        return [] if core and core.is_packed_weights(x) else None

    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Copies a C++ object such as packed weights, whose tensors torch's own copy shares."""
        if str(x._type().qualified_name()).endswith(".profiler._RecordFunction"):
            return x
        if (ready := cloner.packed_copies.get(id(x))) is not None:
            return ready
        if not x._has_method("__getstate__"):
            with torch.no_grad():
                return copy.deepcopy(x)
        cls: Any = type(x)
        y = cls.__new__(cls)
        y.__setstate__(cloner.copy_unconverted(x.__getstate__()))
        return y
