"""The shortcut for a `clone` of an object that needs none of its steps.

An object is plain if its tensors are bare and apart, no user's hook takes part in its copy, and no
callable in it can reach anything mutable but its own parts. `deepcopy`'s one walk then gives its
clone, with a little help from the kinds. The steps take several times as long.
Of the options it serves `requires_grad`, and those that find nothing to do.
"""

from __future__ import annotations

import functools
import types
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from .. import _graph, _native
from .._graph import closures, is_a, modules
from .._graph.kind import kind_of
from .._graph.routes import routes
from .._internals import autograd, handles, memory
from .._protocol import categories
from .._protocol.copier import Call
from . import index
from .options import Options
from .structure import StructureCopier

if TYPE_CHECKING:
    from .. import _C


def clone_if_plain(x: Any, options: Options | None = None) -> tuple[Any] | None:
    """A tuple of the copy, or None if it is not plain."""
    if (core := _native.load()) is None or (options and options.allocate):
        return None
    survey = _PlainSurvey()
    choose = options and functools.partial(survey.choose, options)
    try:
        found = core.clone_if_plain(_rules(core), survey.copier, survey.look_into, choose, x)
    except RecursionError:
        # The steps can go deeper, and have their own error.
        return None
    if found is None:
        return None
    copy, chosen = found
    for parameter in chosen:
        parameter.requires_grad = not parameter.requires_grad
    return (copy,)


def _classify(cls: type) -> categories.Category:
    is_ours = cls in (types.MethodType, functools.partial) or kind_of(cls).copy_plain
    return "opaque" if is_ours else index.classify(cls)


@functools.cache
def _rules(core: Any) -> _C.Rules:
    return categories.native_rules(core, _classify)


class _PlainSurvey:
    def __init__(self) -> None:
        self._hidden: dict[int, dict[str, Any]] = {}
        self._entered: list[Any] = []

    def copier(self, walker: _C.Walker, memo: dict[Any, Any]) -> StructureCopier:
        copier = _PlainCopier(walker, memo)
        copier.hidden = self._hidden
        return copier

    def look_into(self, obj: Any) -> Any:
        """For a stop: itself if it is its own copy, else a list of its parts. None if not plain."""
        cls = type(obj)
        if cls is types.MethodType:
            # Any other owner's methods would have to be searched too.
            return [obj.__func__, obj.__self__] if is_a(obj.__self__, nn.Module) else None
        if cls is functools.partial:
            return None if vars(obj) else [obj.func, obj.args, obj.keywords]
        if cls is types.FunctionType or cls is types.BuiltinFunctionType:
            return obj if closures.is_inert(obj) or _reaches_only_constants(obj) else None
        if _graph.is_value(obj):
            return obj
        self._entered.append(obj)
        return kind_of(cls).parts_if_plain(obj, self._hidden)

    def choose(self, options: Options, tensors: list[Tensor]) -> list[Tensor] | None:
        """The parameters whose copies get the other `requires_grad`. None if more is asked."""
        wrappers = [obj for obj in self._entered if is_a(obj, Tensor)]
        every, wanted = tensors + wrappers, options.requires_grad
        with memory.no_torch_function():
            if (
                (options.device and {t.device for t in every} != {options.device})
                or (
                    options.dtype
                    and {t.dtype for t in every if t.is_floating_point()} != {options.dtype}
                )
                or (options.grads and any(t.grad is not None for t in every))
                or (wanted is not None and any(t.requires_grad != wanted for t in wrappers))
            ):
                return None
        if wanted is None:
            return []
        others = [t for t in tensors if t.requires_grad != wanted]
        if not all(type(t) is nn.Parameter for t in others):
            others = list(filter(modules.parameter_test(self._entered), others))
        return list(filter(autograd.can_train, others)) if wanted else others


def _reaches_only_constants(function: Any) -> bool:
    held = closures.reachable([function])
    if closures.state_cells(f for f in (function, *held) if type(f) is types.FunctionType):
        return False
    reached = (route.target for route in routes([function], lambda _: False))
    return all(map(_is_constant, held)) and all(map(_is_constant, reached))


def _is_constant(obj: Any) -> bool:
    is_code = type(obj) in (types.FunctionType, types.BuiltinFunctionType, types.CellType)
    return is_code or _graph.is_value(obj) or handles.is_handle(type(obj))


class _PlainCopier(StructureCopier):
    def resume_survey(self, state: object) -> None:
        """All tensors are copied already."""

    def call_for(self, x: Any) -> Call:
        if (cls := type(x)) is functools.partial:
            return self.copy_partial, x
        if cls is not types.MethodType and (copy := kind_of(cls).copy_plain):
            return functools.partial(copy, self), x
        return super().call_for(x)

    def copy_method(self, x: types.MethodType) -> Any:
        return types.MethodType(self.copy(x.__func__), self.copy(x.__self__))
