"""Tells whether `clone` would succeed where `deepcopy` has failed, without copying anything."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .. import _graph
from .._graph import closures, modules
from .._graph.kind import copier_of
from .._internals import classes, handles, memory, stdlib


def would_clone(root: object, culprit: object) -> bool:
    """Whether `clone` has a rule for the culprit, and nothing else stands in its way."""
    return _has_rule(culprit) and can_copy(root)


def can_copy(root: object) -> bool:
    """Whether nothing in `root` is sure to be refused by `clone`."""
    return not any(_is_refused(obj) for _, obj in _graph.walk(root, _enters))


def _has_rule(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, Tensor):
        return not memory.is_freed(obj) and not classes.has_foreign_hook(cls, "__deepcopy__")
    if handles.is_handle(cls) or issubclass(cls, closures.CAPTURING):
        return True
    return copier_of(cls) is not None or classes.skips_new(cls)


def _enters(obj: Any) -> bool:
    """Whether the object's parts are sure to be copied. A foreign hook may never copy them."""
    cls = type(obj)
    if issubclass(cls, (nn.Module, Tensor, dict, list, tuple)):
        return True
    return not _has_rule(obj) and not classes.has_foreign_hook(cls, *classes.STATE_HOOKS)


def _is_refused(obj: Any) -> bool:
    cls = type(obj)
    if modules.refusal(obj) is not None:
        return True
    if issubclass(cls, Tensor):
        return memory.is_freed(obj)
    if cls in stdlib.COPIERS or cls in stdlib.ATOMS or cls in stdlib.REDUCERS or _has_rule(obj):
        return False
    # Only the interpreter's and the standard library's reducers are tried: they change nothing.
    if not classes.is_library(cls.__module__) or issubclass(cls, nn.Module):
        return False
    try:
        return not hasattr(cls, "__deepcopy__") and obj.__reduce_ex__(4) is None
    except Exception:
        return True
