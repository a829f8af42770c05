"""torch.nn classes whose own copy loses something."""

from __future__ import annotations

from typing import Any

from torch.nn.utils import parametrize

from .. import _graph
from .._graph.kind import Kind
from .._internals import classes, torch_nn
from .._pipeline.cloner import Cloner


class Compiled(Kind, of=["torch._dynamo.eval_frame.OptimizedModule"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        return cloner.copy_structure(x)


class DecoderLayer(Kind, of=["torch.nn.TransformerDecoderLayer"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Its `__setstate__` takes an activation that is a submodule for a missing one."""
        y = cloner.copy_reduced(x)
        if "activation" in x._modules:
            vars(y).pop("activation", None)
        return y


class Recurrent(Kind, of=["torch.nn.RNNBase"]):
    private_fields = frozenset(
        {"_flat_weights", "_flat_weight_refs", "_flat_weights_names", "_all_weights"}
    )

    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.copy_reduced(x)
        # Weights that cuDNN had packed are still views of one storage. Moved ones need packing.
        if cloner.options.converts and not cloner.selection.shares_memory:
            y.flatten_parameters()
        return y


class Parametrized(Kind, of=[torch_nn.is_parametrized]):
    yields_to = ()

    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Parametrized tensors are properties of a class that each module must have to itself."""
        cls: Any = type(x)
        names = list(_graph.attributes(x)["_modules"].get("parametrizations") or ())
        body = {name: value for name, value in vars(cls).items() if name not in names}
        own_class = type(cls)(cls.__name__, cls.__bases__, body)
        if cloner.obeys(cls, "__deepcopy__"):
            y = cloner.run_hook(x, x.__deepcopy__)
            if y is x or type(y) is not cls:
                return y
            y.__class__ = own_class
        else:
            y = cloner.copy_structure(x, into=object.__new__(own_class))
        # A property keeps its module, only for the `id` that keys `parametrize.cached`. Given the
        # copy itself, it would keep the weights alive until the next collection.
        stand_in = type("StandIn", (), {"__class__": own_class})()
        for name in names:
            parametrize._inject_property(stand_in, name)
        return y


class QuantizedConvolution(Kind, of=["torch.ao.nn.quantized.modules.conv._ConvNd"]):
    yields_to = classes.STATE_HOOKS

    def copy(self, cloner: Cloner, x: Any) -> Any:
        return cloner.copy_structure(x)


class ParameterList(Kind, of=["torch.nn.ParameterList"]):
    private_fields = frozenset({"_size"})


class ParameterDict(Kind, of=["torch.nn.ParameterDict"]):
    private_fields = frozenset({"_keys"})


class Lazy(Kind, of=["torch.nn.modules.lazy.LazyModuleMixin"]):
    private_fields = frozenset({"_initialize_hook", "_load_hook"})
