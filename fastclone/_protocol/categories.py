"""Sorts classes by how `copy.deepcopy` treats them, for the native survey and walker.

A category is a promise about what the copy protocol would do, so anything in doubt is opaque.
"""

from __future__ import annotations

import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import nn

from .._internals import classes, composite, stdlib, torch_nn
from . import copier

if TYPE_CHECKING:
    from .. import _C

Category = Literal[
    "atom",  # its own copy
    "constant",  # its own copy too, but every version of Python lets the memo replace it
    "list",
    "tuple",
    "dict",
    "named tuple",
    "ordered dict",
    "set",
    "tensor",
    "parameter",
    "object",  # a blank instance, then a copy of `__dict__`
    "module",  # as "object", through Module's `__getstate__` and the class's `__setstate__`
    "transparent",  # rebuilt from its reducer, which is certain to copy its attributes and items
    "special",  # as certain to be copied, but by a rule of its own in the general path
    "hooked",  # has a `__deepcopy__` or a reducer of its own; the survey stops here
    "opaque",  # left to the general path; the survey stops here
]

_EXACT: dict[type, Category] = {
    **dict.fromkeys(stdlib.ATOMS, "atom"),
    torch.dtype: "constant",
    list: "list",
    tuple: "tuple",
    dict: "dict",
    OrderedDict: "ordered dict",
    set: "set",
    defaultdict: "transparent",
    types.MethodType: "special",
    types.SimpleNamespace: "transparent",
}
_RECONSTRUCTION_HOOKS = (
    "__new__",
    "__getattribute__",
    "__class__",
    "__reduce_ex__",
    "__reduce__",
    "__getnewargs__",
    "__getnewargs_ex__",
)


class _Ordinary:
    pass


def classify(cls: type) -> Category:
    """The category of `cls`, found without running any user code."""
    if cls in _EXACT:
        return _EXACT[cls]
    if issubclass(cls, type):
        return "constant"
    if cls is torch.Tensor or cls is nn.Parameter:
        if not torch_nn.copies_as_torch_does(cls):
            return "opaque"
        return "tensor" if cls is torch.Tensor else "parameter"
    if issubclass(cls, torch.Tensor):
        return "special" if composite.is_copied_as_its_parts(cls) else "opaque"
    hook = classes.class_attribute(cls, "__deepcopy__")
    if torch_nn.is_parametrized_copier(hook):
        return "special" if _is_ordinary_class(cls) else "opaque"
    if hook is None and _is_plain_named_tuple(cls):
        return "named tuple"
    if hook is not None or not _is_ordinary_class(cls):
        return "hooked"
    if all(classes.is_from_object(cls, h) for h in ("__getattr__", "__getstate__", "__setstate__")):
        return "object"
    is_module = torch_nn.has_module_hook(cls, "__getattr__")
    if not (is_module and torch_nn.hands_over_its_attributes(cls)):
        return "hooked"
    return "module" if torch_nn.has_module_hook(cls, "__getstate__") else "transparent"


def _is_ordinary_class(cls: type) -> bool:
    """Whether instances of `cls` are only a `__dict__`, and are made as `object`'s are."""
    sizes = ("__basicsize__", "__itemsize__", "__dictoffset__")
    return (
        all(vars(type)[size].__get__(cls) == getattr(_Ordinary, size) for size in sizes)
        and type(classes.class_attribute(cls, "__dict__")) is types.GetSetDescriptorType
        and all(classes.is_from_object(cls, hook) for hook in _RECONSTRUCTION_HOOKS)
        and not any(classes.namespace_of(base).get("__slots__") for base in classes.bases_of(cls))
        and not classes.namespace_of(cls).get("__abstractmethods__")
    )


def _is_plain_named_tuple(cls: type) -> bool:
    """Whether `namedtuple` made `cls`, and nothing has been added that a copy would notice."""
    if classes.bases_of(cls)[1:] != (tuple, object) or "__dict__" in classes.namespace_of(cls):
        return False
    own = classes.namespace_of(cls)
    hooks = {*_RECONSTRUCTION_HOOKS, "__getstate__", "__getattr__", "__iter__", "__len__"}
    return (
        own.keys() & hooks == {"__new__", "__getnewargs__"}
        and classes.defining_module(own["__new__"]).startswith("namedtuple_")
        and classes.defining_module(own["__getnewargs__"]) == "collections"
    )


class Helpers(NamedTuple):
    """What the native rules ask of Python."""

    classify: Callable[[type], Category]
    backfilled_fields: Callable[[type], tuple[str, ...] | None] = torch_nn.backfilled_fields
    unusual_field: str = torch_nn.COMPILED_CALL
    copyreg_table: dict[type, Any] = stdlib.REDUCERS
    copy_table: dict[type, Any] = stdlib.COPIERS
    getattr: Callable[[Any, str, None], Any] = getattr
    guard_hook: Callable[[Any], Any] = copier.guard_hook
    read_recipe: Callable[[Any], Any] = copier.read_recipe
    set_state: Callable[[Any, Any, Any], None] = copier.set_state
    append: Callable[[Any, Any], None] = copier.append
    frame_copying: Callable[[Any], types.FrameType] = copier.frame_copying


def native_rules(core: Any, classifier: Callable[[type], Category]) -> _C.Rules:
    rules: _C.Rules = core.Rules(Helpers(classifier))
    return rules
