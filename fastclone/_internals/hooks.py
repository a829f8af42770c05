"""The tables in which modules and tensors keep the hooks that torch runs."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook

from . import autograd, torch_nn


def tables_of_module(module: nn.Module) -> list[tuple[str, Any]]:
    own = vars(module)
    return [(name, own[name]) for name in torch_nn.HOOK_TABLES if own.get(name)]


def tables_of_tensor(tensor: Tensor) -> list[tuple[str, Any]]:
    """That of the post-accumulate hooks has no name, as no path leads to it."""
    hooks = autograd.gradient_hooks(tensor), autograd.post_accumulate_hooks(tensor)
    return [found for found in zip((autograd.GRADIENT_HOOKS, ""), hooks, strict=True) if found[1]]


def remove_dropped(table: dict[Any, Any]) -> None:
    """Takes each None out, as torch would call it."""
    for key, hook in list(table.items()):
        if (hook.hook if type(hook) is _WrappedHook else hook) is None:
            del table[key]
