"""torch.nn classes whose own copy loses something."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.nn.utils import parametrize

from .._graph import objects as _graph
from .._internals import classes as stock

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy


def copy_structure(policy: Policy, x: Any) -> Any:
    return policy.copy_structure(x)


def copy_decoder_layer(policy: Policy, x: Any) -> Any:
    """Its `__setstate__` takes an activation that is a submodule for a missing one."""
    y = policy.copy_reduced(x)
    if "activation" in x._modules:
        vars(y).pop("activation", None)
    return y


def copy_rnn(policy: Policy, x: Any) -> Any:
    y = policy.copy_reduced(x)
    # Weights that cuDNN had packed are still views of one storage. Moved ones need packing.
    if policy.options.converts and not policy.selection.shares_memory:
        y.flatten_parameters()
    return y


def copy_parametrized(policy: Policy, x: Any) -> Any:
    """Parametrized tensors are properties of a class that each module must have to itself."""
    cls: Any = type(x)
    names = list(_graph.attributes(x)["_modules"].get("parametrizations") or ())
    body = {name: value for name, value in vars(cls).items() if name not in names}
    own_class = type(cls)(cls.__name__, cls.__bases__, body)
    if stock.has_foreign_hook(cls, "__deepcopy__"):
        y = policy.run_hook(x, x.__deepcopy__)
        if y is x or type(y) is not cls:
            return y
        y.__class__ = own_class
    else:
        y = policy.copy_structure(x, into=object.__new__(own_class))
    # A property keeps its module, only for the `id` that keys `parametrize.cached`. Given the
    # copy itself, it would keep the weights alive until the next collection.
    stand_in = type("StandIn", (), {"__class__": own_class})()
    for name in names:
        parametrize._inject_property(stand_in, name)
    return y
