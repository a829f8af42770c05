"""torch.nn classes whose own copy loses something."""

from __future__ import annotations

from typing import Any

from torch.nn.utils import parametrize

from .. import _graph
from .._graph.kind import Kind
from .._internals import classes, torch_nn
from .._pipeline.cloner import Cloner
from .._pipeline.structure import StructureCopier
from .._protocol.survey import has_no_own_hooks


def _has_torchs_hooks(module: Any) -> bool:
    is_foreign = classes.has_foreign_hook(
        type(module), *classes.STATE_HOOKS, "__setstate__", "__new__"
    )
    return (
        not is_foreign
        and _graph.is_ordinary_module(type(module))
        and has_no_own_hooks(vars(module))
    )


class Compiled(Kind, of=["torch._dynamo.eval_frame.OptimizedModule"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        return cloner.copy_structure(x)


class DecoderLayer(Kind, of=["torch.nn.TransformerDecoderLayer"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Corrects the layer's `__setstate__`, which takes a submodule activation for missing."""
        y = cloner.copy_reduced(x)
        if "activation" in x._modules:
            vars(y).pop("activation", None)
        return y

    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        return None if "activation" in x._modules or not _has_torchs_hooks(x) else [vars(x)]


class Recurrent(Kind, of=["torch.nn.RNNBase"]):
    private_fields = frozenset(
        {"_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"}
    )

    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.copy_reduced(x)
        # Weights that cuDNN had packed are still views of one storage, but moved or cast weights
        # need packing again.
        if cloner.options.converts and not cloner.selection.shares_memory:
            y.flatten_parameters()
        return y

    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        """Leaves out the weak references to the weights, which the RNN's own hooks make anew."""
        parts = [value for name, value in vars(x).items() if name != "_flat_weight_refs"]
        return parts if _has_torchs_hooks(x) else None


class _StandIn:
    def __init__(self, cls: type) -> None:
        self._class = cls

    __class__ = property(lambda self: self._class)


class Parametrized(Kind, of=[torch_nn.is_parametrized]):
    yields_to = ()

    def copy(self, cloner: Cloner, x: Any) -> Any:
        if not cloner.obeys(type(x), "__deepcopy__"):
            return self.copy_plain(cloner, x)
        y = cloner.run_hook(x, x.__deepcopy__)
        if y is not x and type(y) is type(x):
            y.__class__ = _new_class_for(x)
        return y

    def copy_plain(self, copier: StructureCopier, x: Any) -> Any:
        return copier.copy_structure(x, into=object.__new__(_new_class_for(x)))

    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        cls = type(x)
        is_torchs = torch_nn.is_parametrized_copier(vars(cls).get("__deepcopy__"))
        return [vars(x)] if is_torchs and _graph.is_ordinary_module(cls) else None


def _new_class_for(module: Any) -> Any:
    """Parametrized tensors are properties of a class that each module must have to itself."""
    cls: Any = type(module)
    names = list(vars(module)["_modules"].get("parametrizations") or ())
    body = {name: value for name, value in vars(cls).items() if name not in names}
    own_class = type(cls)(cls.__name__, cls.__bases__, body)
    # A property keeps its module only for the `id` that keys `parametrize.cached`. It gets a
    # stand-in, because a reference to the copy would keep the weights alive until the next
    # collection.
    stand_in: Any = _StandIn(own_class)
    for name in names:
        parametrize._inject_property(stand_in, name)
    return own_class


class LoadHook(Kind, of=["torch.nn.modules.module._WrappedHook"]):
    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        return [x.hook, x.module() if x.with_module else None]


class QuantizedConvolution(Kind, of=["torch.ao.nn.quantized.modules.conv._ConvNd"]):
    yields_to = classes.STATE_HOOKS

    def copy(self, cloner: StructureCopier, x: Any) -> Any:
        return cloner.copy_structure(x)

    copy_plain = copy

    def parts_if_plain(self, x: Any, hidden: object) -> list[Any] | None:
        return [vars(x)] if _has_torchs_hooks(x) else None


class ParameterList(Kind, of=["torch.nn.ParameterList"]):
    private_fields = frozenset({"_size"})


class ParameterDict(Kind, of=["torch.nn.ParameterDict"]):
    private_fields = frozenset({"_keys"})


class Lazy(Kind, of=["torch.nn.modules.lazy.LazyModuleMixin"]):
    private_fields = frozenset({"_initialize_hook", "_load_hook"})
