"""torch.nn classes whose own copy loses something."""

from __future__ import annotations

from typing import Any

from torch.nn.utils import parametrize

from .. import _graph
from .._graph import interface
from .._internals import classes, torch_nn
from .._pipeline.cloner import Cloner


@interface.copy.register("torch._dynamo.eval_frame.OptimizedModule")
@interface.copy.register(
    "torch.ao.nn.quantized.modules.conv._ConvNd", yields_to=classes.STATE_HOOKS
)
def copy_structure(cloner: Cloner, x: Any) -> Any:
    return cloner.copy_structure(x)


@interface.copy.register("torch.nn.TransformerDecoderLayer")
def copy_decoder_layer(cloner: Cloner, x: Any) -> Any:
    """Its `__setstate__` takes an activation that is a submodule for a missing one."""
    y = cloner.copy_reduced(x)
    if "activation" in x._modules:
        vars(y).pop("activation", None)
    return y


@interface.copy.register("torch.nn.RNNBase")
def copy_rnn(cloner: Cloner, x: Any) -> Any:
    y = cloner.copy_reduced(x)
    # Weights that cuDNN had packed are still views of one storage. Moved ones need packing.
    if cloner.options.converts and not cloner.selection.shares_memory:
        y.flatten_parameters()
    return y


@interface.copy.register(torch_nn.is_parametrized, yields_to=())
def copy_parametrized(cloner: Cloner, x: Any) -> Any:
    """Parametrized tensors are properties of a class that each module must have to itself."""
    cls: Any = type(x)
    names = list(_graph.attributes(x)["_modules"].get("parametrizations") or ())
    body = {name: value for name, value in vars(cls).items() if name not in names}
    own_class = type(cls)(cls.__name__, cls.__bases__, body)
    if classes.has_foreign_hook(cls, "__deepcopy__"):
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
