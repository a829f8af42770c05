"""Sorts classes by how `copy.deepcopy` treats them, for the native survey and walker.

A kind is a promise about what the copy protocol would do, so anything in doubt is opaque.
"""

from __future__ import annotations

import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from ._adapters import stock
from ._rebuild import run_hook, set_state

if TYPE_CHECKING:
    from . import _C

Kind = Literal[
    "atom",  # its own copy
    "list",
    "tuple",
    "dict",
    "ordered dict",
    "set",
    "tensor",
    "parameter",
    "object",  # a blank instance, then a copy of `__dict__`
    "module",  # likewise, through Module's `__getstate__` and a `__setstate__` of torch's
    "module with setter",  # a module with another `__setstate__`
    "transparent",  # rebuilt in Python, but certain to copy its attributes and items
    "hooked",  # its class has a `__deepcopy__`; the survey stops here
    "opaque",  # rebuilt in Python; the survey stops here
]

_EXACT: dict[type, Kind] = {
    **dict.fromkeys(stock.ATOMS, "atom"),
    torch.dtype: "atom",
    list: "list",
    tuple: "tuple",
    dict: "dict",
    OrderedDict: "ordered dict",
    set: "set",
    defaultdict: "transparent",
    types.MethodType: "transparent",
    types.SimpleNamespace: "transparent",
}
_RECONSTRUCTION_HOOKS = (
    "__new__",
    "__getattribute__",
    "__class__",
    "__dict__",
    "__reduce_ex__",
    "__reduce__",
    "__getnewargs__",
    "__getnewargs_ex__",
)


class _Ordinary:
    pass


def classify(cls: type) -> Kind:
    """Runs no user code."""
    if cls in _EXACT:
        return _EXACT[cls]
    if issubclass(cls, type):
        return "atom"
    if cls is torch.Tensor or cls is nn.Parameter:
        if not stock.copies_as_torch_does(cls):
            return "opaque"
        return "tensor" if cls is torch.Tensor else "parameter"
    copier = stock.class_attribute(cls, "__deepcopy__")
    if copier is not None and not stock.is_parametrized_copier(copier):
        return "opaque" if issubclass(cls, torch.Tensor) else "hooked"
    if not _is_ordinary_class(cls):
        return "opaque"
    if copier is not None:
        return "transparent"
    if all(stock.is_from_object(cls, h) for h in ("__getattr__", "__getstate__", "__setstate__")):
        return "object"
    if not stock.has_module_hook(cls, "__getattr__") or not stock.hands_over_its_attributes(cls):
        return "opaque"
    if not stock.has_module_hook(cls, "__getstate__"):
        return "transparent"
    return "module" if stock.backfilled_fields(cls) else "module with setter"


def _is_ordinary_class(cls: type) -> bool:
    """Whether its instances are a `__dict__` and nothing else, and are made as `object`'s are."""
    sizes = ("__basicsize__", "__itemsize__", "__dictoffset__")
    return (
        all(vars(type)[size].__get__(cls) == getattr(_Ordinary, size) for size in sizes)
        and all(_is_usual_hook(cls, hook) for hook in _RECONSTRUCTION_HOOKS)
        and not any(stock.namespace_of(base).get("__slots__") for base in stock.bases_of(cls))
        and not stock.namespace_of(cls).get("__abstractmethods__")
    )


def _is_usual_hook(cls: type, hook: str) -> bool:
    if hook == "__dict__":
        return type(stock.class_attribute(cls, hook)) is types.GetSetDescriptorType
    return stock.is_from_object(cls, hook)


def native_rules(core: Any, classifier: Callable[[type], Kind]) -> _C.Rules:
    rules: _C.Rules = core.Rules(
        classifier,
        set_state,
        run_hook,
        stock.backfilled_fields,
        stock.COMPILED_CALL,
        stock.REDUCERS,
        stock.COPIERS,
    )
    return rules
