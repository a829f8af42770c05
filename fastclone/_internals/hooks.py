"""The tables in which modules, tensors and optimizers keep the hooks that torch runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook
from torch.optim import Optimizer

from .._adapters.optimizers import state as optimizers
from . import autograd
from . import classes as stock


def tables(obj: Any) -> list[tuple[str, dict[Any, Any]]]:
    """Those that are not empty, by name."""
    cls = type(obj)
    if issubclass(cls, nn.Module):
        own = vars(obj)
        found = [(name, own[name]) for name in stock.HOOK_TABLES if own.get(name)]
    elif issubclass(cls, Optimizer):
        own = vars(obj)
        found = [(n, own[n]) for n in own if optimizers.is_hook_table(n)]
    elif issubclass(cls, Tensor):
        found = [(autograd.GRADIENT_HOOKS, autograd.gradient_hooks(obj))]
        found.append(("", autograd.post_accumulate_hooks(obj)))
    else:
        return []
    return [(name, table) for name, table in found if isinstance(table, dict) and table]


def remove_dropped(objects: Iterable[Any]) -> None:
    """Takes each None out of their tables, as torch would call it."""
    for obj in objects:
        for _, table in tables(obj):
            for key, hook in list(table.items()):
                if (hook.hook if type(hook) is _WrappedHook else hook) is None:
                    del table[key]
