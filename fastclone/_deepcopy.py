"""`deepcopy`: the pipeline under the standard library's own rules."""

from __future__ import annotations

import contextlib
import copy
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _native
from ._internals import classes, dynamo, forks, stdlib
from ._internals.dynamo import is_tracing
from ._protocol import categories
from ._protocol.copier import CONTAINERS, MISSING, Copier

_T = TypeVar("_T")

# Returned by the native entry point for a call that it leaves to Python.
_DECLINED: Any = object()

# A copy of the standard library's original function, which `patch` does not change.
standard_deepcopy: Callable[..., Any] = types.FunctionType(
    stdlib.DEEPCOPY.__code__, vars(copy), "deepcopy", stdlib.DEEPCOPY.__defaults__
)


# By `id`, the classes met so far whose `__deepcopy__` is quicker than entering native code.
quick_classes: dict[int, object] = {}
_QUICK = ("enum.Enum", "decimal.Decimal", "fractions.Fraction", "re.Pattern", "numpy.generic")


def _classify(cls: type) -> categories.Category:
    if any(classes.derives_from(cls, name) for name in _QUICK):
        key = id(cls)
        quick_classes[key] = weakref.ref(cls, lambda _: quick_classes.pop(key, None))
    return categories.classify(cls)


def _load_and_copy(x: Any, memo: Any) -> Any:
    global _native_deepcopy
    core = _native.load()
    if core is None:
        return _DECLINED
    rules = categories.native_rules(core, _classify)
    _native_deepcopy = core.bind_deepcopy(rules, Copier, _DECLINED)
    return _native_deepcopy(x, memo)


_native_deepcopy: Callable[[Any, Any], Any] = _load_and_copy


def deepcopy(x: _T, memo: dict[Any, Any] | None = None) -> _T:
    """`copy.deepcopy`, with a model's tensors copied in one native call.

    The result is the standard library's, quirks included. Where that raises, this raises the same
    type, with a note that names the attribute path and says whether `clone` would succeed.

    Args:
        x: any object.
        memo: read and written as `copy.deepcopy` does, so calls of the two can nest and share one.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> copy = fastclone.deepcopy(model)
        >>> torch.equal(copy.weight, model.weight), copy.weight is model.weight
        (True, False)
    """
    y: Any = begin(x, memo)
    if type(y) is Step:
        with y as step:
            y = step.finish(step.function(step.argument))
    return y  # type: ignore[no-any-return]


def begin(x: Any, memo: dict[Any, Any] | None) -> Any:
    """The copy of `x`, or a Step if the native walker does not make it."""
    if is_tracing():
        return standard_deepcopy(x, memo)
    try:
        y = _native_deepcopy(x, memo)
        if y is _DECLINED:
            copier = Copier(None, {} if memo is None else memo)
            y = MISSING if type(x) in CONTAINERS else copier.recall(x)
            if y is MISSING:
                y = Step(copier, x)
    except Exception as error:
        _explain(error, x)
        raise
    return y


dynamo.never_compile(deepcopy.__code__)
dynamo.never_compile(begin.__code__)


class Step:
    """The last call of a copy, handed back so that `deepcopy` makes it from its own frame.

    A `__deepcopy__` calls `deepcopy` again, so each frame between the two is repeated at every
    level of nesting. Handing the call back leaves no more frames than the standard library has.
    """

    __slots__ = ("_copier", "_x", "argument", "function")

    def __init__(self, copier: Copier, x: Any) -> None:
        self._copier, self._x = copier, x
        call = (copier.copy_unknown, x) if type(x) in CONTAINERS else copier.call_for(x)
        self.function, self.argument = call

    def finish(self, y: Any) -> Any:
        if y is not self._x and type(self._x) not in CONTAINERS:
            self._copier.remember(self._x, y)
        return y

    def __enter__(self) -> Step:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            _explain(error, self._x)


def _explain(error: Exception, root: object) -> None:
    if isinstance(error, RecursionError):
        return
    with contextlib.suppress(Exception):
        with forks.importing:
            from . import _errors, _kinds  # noqa: F401
            from ._pipeline.advice import would_clone
            from ._protocol.error_path import locate

        path, culprit = locate(error, root)
        advice = " fastclone.clone can copy this." if would_clone(root, culprit) else ""
        _errors.set_note(error, f"while copying {_errors.where(path, culprit)}.{advice}")
