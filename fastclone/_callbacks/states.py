"""A module's state by name. The names leave out wrappers, so compiling does not change them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._internals import wrappers
from .._write.equality import are_equal, has_mean
from .._write.listing import ModuleListing
from .._write.roles import Role
from . import shards

State = dict[str, Any]


def state_of(module: nn.Module) -> State:
    """The module's state dict, and the tensors that a custom `state_dict` or a hook omits."""
    listing = ModuleListing(module, "", Role.SAVES).run_savers()
    state = listing.values | listing.saved
    return {name: v.detach() if _is_set(v) else v for name, v in state.items()}


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def by_name(module: nn.Module, state_dict: Mapping[str, Any]) -> State:
    return {wrappers.respelled(module, key, False): value for key, value in state_dict.items()}


def overlaid(module: nn.Module, state_dict: State, state: State) -> State:
    """A state dict of the module with the same keys and metadata, and the values in `state`."""
    result = copy.copy(state_dict)
    for key, value in state_dict.items():
        result[key] = state.get(wrappers.respelled(module, key, False), value)
    return result


def load(module: nn.Module, state: State) -> set[str]:
    """What `state` lacks stays as it is. Returns the names that the module had no use for."""
    state_dict = module.state_dict()
    for name, value in state.items():
        key = wrappers.respelled(module, name, True)
        state_dict[key] = shards.sharded_like(state_dict.get(key), value)
    # A module's own `load_state_dict` may return nothing.
    unused = getattr(module.load_state_dict(state_dict, strict=False), "unexpected_keys", ())
    return state.keys() & by_name(module, dict.fromkeys(unused))


def is_same(value: Any, other: Any) -> bool:
    """Whether these are one object, or plain tensors of the same type, device and values."""
    return value is other or (
        type(value) is type(other) is Tensor
        and (value.dtype, value.device, value.shape) == (other.dtype, other.device, other.shape)
        and are_equal(value, other)
    )


def fits(state: State, other: State) -> bool:
    """Whether `other` has each tensor of `state`, in the same shape."""
    return all(
        _is_set(other.get(name)) and other[name].shape == value.shape
        for name, value in state.items()
        if _is_set(value)
    )


def is_held_in(state: State, other: State) -> bool:
    """Whether `other` has each floating tensor of `state`, rounded to its own type."""
    pairs = ((shards.local(v), shards.local(other[n])) for n, v in state.items() if has_mean(v))
    verdict = fits(state, other) and all(
        are_equal(ours.to(theirs.device, theirs.dtype), theirs) for ours, theirs in pairs
    )
    return shards.holds_on_every_rank(verdict, other.values())
