"""What part a module takes in a write, in the terms that the native walks understand."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._graph.kind import kind_of
from .._internals import classes, loading, torch_nn, wrappers


class Role:
    """Flags, which csrc/python/roles.h has too."""

    SAVES = 1
    LOADS = 2
    # The module must be told before a write, as an FSDP2 module must.
    MANAGES = 4
    # The module's state is not simply in its three registries, so the native walks leave it to
    # Python.
    UNUSUAL = 8


@classes.per_class
def _cached_role(cls: type) -> int:
    if not issubclass(cls, nn.Module) or wrappers.wraps_a_module(cls):
        return Role.UNUSUAL
    is_unusual = kind_of(cls).registries or kind_of(cls).refusal
    return Role.UNUSUAL * bool(is_unusual) | Role.MANAGES * bool(kind_of(cls).before_write)


def role_of_class(cls: type) -> int:
    """The Role flags of `cls`. Savers and loaders are not cached, since libraries patch them in."""
    role = _cached_role(cls)
    if not issubclass(cls, nn.Module) or loading.has_plain_methods(cls):
        return role
    return role | Role.SAVES * loading.class_saves(cls) | Role.LOADS * loading.class_loads(cls)


class NativeRules(NamedTuple):
    role_of_class: Callable[[type], int]
    is_inert_hook: Callable[[Any], bool] = loading.is_inert_hook
    registries: tuple[str, ...] = torch_nn.REGISTRIES
    non_persistent: str = torch_nn.NON_PERSISTENT
    saving: tuple[str, ...] = (*loading.SAVE_HOOKS, *loading.SAVE_METHODS)
    loading: tuple[str, ...] = (*loading.LOAD_HOOKS, *loading.LOAD_METHODS)
    refused_attributes: tuple[str, ...] = ()


@functools.cache
def native_rules(judge: Callable[[type], int] = role_of_class) -> NativeRules:
    return NativeRules(judge, refused_attributes=tuple(kind_of(Tensor).refused_attributes))


def managers_of(root: nn.Module) -> list[Any]:
    """The modules above `root` that must be told before a write."""
    return kind_of(nn.Module).managers_above(root)
