"""What autograd knows of a tensor: its history, its gradient and its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .memory import is_packed, unobserved

GRADIENT_HOOKS = "_backward_hooks"
POST_ACCUMULATE_HOOKS = "_post_accumulate_grad_hooks"

_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
_C: Any = torch._C

# Goes up whenever this thread records an operation for a backward pass.
operations_recorded: Callable[[], int] = _C._autograd._get_sequence_nr


def is_leaf(tensor: Tensor) -> bool:
    """`Tensor.is_leaf`, which raises for views such as `chunk`'s once their base is written to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def is_view(tensor: Tensor) -> bool:
    with unobserved():
        return tensor._base is not None


def history(tensor: Tensor) -> Any:
    """Its `grad_fn`, or None for such a view too: no backward pass can go through it."""
    try:
        with unobserved():
            return tensor.grad_fn
    except RuntimeError:
        return None


def last_write_of(tensor: Tensor) -> tuple[int, int]:
    """Changes whenever the tensor is written in place, or another takes its place."""
    return id(tensor), -1 if tensor.is_inference() else tensor._version


def version_of(tensor: Tensor) -> int | None:
    """How often it has been written in place. An inference tensor does not count."""
    with unobserved():
        return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    """Only for a tensor that has the very values again that it had at that version."""
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def gradient(tensor: Tensor) -> Tensor | None:
    with unobserved():
        return tensor.grad if is_leaf(tensor) else None


def can_train(tensor: Tensor) -> bool:
    """Whether its type lets a gradient be computed for it."""
    with unobserved():
        return (tensor.is_floating_point() or tensor.is_complex()) and not is_packed(tensor.dtype)


def has_own_grad_dtype(tensor: Any) -> bool:
    return is_leaf(tensor) and _leaf_has_own_grad_dtype(tensor)


def _leaf_has_own_grad_dtype(leaf: Any) -> bool:
    return bool(_HAS_GRAD_DTYPE and leaf.grad_dtype is not leaf.dtype and leaf.requires_grad)


def is_bare(tensor: Any) -> bool:
    """For an exact Tensor or Parameter: whether it has no attribute, hook or gradient state."""
    return (
        not tensor.__dict__
        and tensor._backward_hooks is None
        and tensor._post_accumulate_grad_hooks is None
        and not (is_leaf(tensor) and (tensor.grad is not None or _leaf_has_own_grad_dtype(tensor)))
    )


def gradient_hooks(tensor: Any) -> Any:
    """The table that `register_hook` fills, or None."""
    with unobserved():
        return tensor._backward_hooks


def post_accumulate_hooks(tensor: Any) -> Any:
    """The table that `register_post_accumulate_grad_hook` fills, or None."""
    with unobserved():
        return tensor._post_accumulate_grad_hooks


def hook_tables(tensor: Tensor) -> list[tuple[str, Any]]:
    """That of the post-accumulate hooks has no name, as no path leads to it."""
    tables = (GRADIENT_HOOKS, gradient_hooks(tensor)), ("", post_accumulate_hooks(tensor))
    return [(name, table) for name, table in tables if table]
