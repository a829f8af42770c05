"""`deepcopy`: the pipeline under the standard library's own rules."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable
from typing import Any, TypeVar

from . import _kinds, _native
from ._adapters import dynamo, stock
from ._adapters.dynamo import is_tracing
from ._rebuild import Rebuild

_T = TypeVar("_T")

# What the native entry returns for a call that it does not take.
_DECLINED: Any = object()

# The standard library's function as it was, which `patch` does not reach.
standard_deepcopy: Callable[..., Any] = types.FunctionType(
    stock.DEEPCOPY.__code__, vars(copy), "deepcopy", stock.DEEPCOPY.__defaults__
)


def _load_and_copy(x: Any, memo: Any) -> Any:
    global _native_deepcopy
    core = _native.load()
    if core is None:
        return _DECLINED
    rules = _kinds.native_rules(core, _kinds.classify)
    _native_deepcopy = core.bind_deepcopy(rules, Rebuild, _DECLINED)
    return _native_deepcopy(x, memo)


_native_deepcopy: Callable[[Any, Any], Any] = _load_and_copy


def deepcopy(x: _T, memo: dict[Any, Any] | None = None) -> _T:
    """`copy.deepcopy`, with a model's tensors copied in one native call."""
    y: _T
    if is_tracing():
        y = standard_deepcopy(x, memo)
        return y
    try:
        y = _native_deepcopy(x, memo)
        if y is _DECLINED:
            y = Rebuild(None, {} if memo is None else memo).copy_unknown(x)
    except RecursionError:
        raise
    except Exception as error:
        with contextlib.suppress(Exception):
            _explain(error, x)
        raise
    return y


dynamo.never_compile(deepcopy.__code__)


def _explain(error: Exception, root: object) -> None:
    from . import _errors
    from ._advice import would_clone

    path, culprit = _errors.locate(error, root)
    advice = " fastclone.clone can copy this." if would_clone(root, culprit) else ""
    _errors.set_note(error, f"while copying {_errors.where(path, culprit)}.{advice}")
