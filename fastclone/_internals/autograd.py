"""What autograd knows of a tensor: its history, its gradient and its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .memory import is_packed, is_strided, no_torch_function, storage_id

GRADIENT_HOOKS = "_backward_hooks"
POST_ACCUMULATE_HOOKS = "_post_accumulate_grad_hooks"

_HAS_GRAD_DTYPE = hasattr(Tensor, "grad_dtype")
_C: Any = torch._C

# A counter that goes up whenever this thread records an operation for a backward pass.
operations_recorded: Callable[[], int] = _C._autograd._get_sequence_nr


def is_leaf(tensor: Tensor) -> bool:
    """`Tensor.is_leaf`, but False where that raises: for a `chunk` whose base was written to."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def is_view(tensor: Tensor) -> bool:
    with no_torch_function():
        return tensor._base is not None


def history(tensor: Tensor) -> Any:
    """The tensor's `grad_fn`, or None where reading it raises, as no backward pass could use it."""
    try:
        with no_torch_function():
            return tensor.grad_fn
    except RuntimeError:
        return None


def last_write_of(tensor: Tensor) -> tuple[int, int]:
    """A value that changes whenever the tensor is written in place, or another takes its place."""
    return id(tensor), -1 if tensor.is_inference() else tensor._version


def version_of(tensor: Tensor) -> int | None:
    """How often the tensor has been written in place. None for an inference tensor."""
    with no_torch_function():
        return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    """Sets the version counter back. The tensor must again have the values of that version."""
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


def gradient(tensor: Tensor) -> Tensor | None:
    with no_torch_function():
        return tensor.grad if is_leaf(tensor) else None


def can_train(tensor: Tensor) -> bool:
    """Whether the tensor's dtype lets a gradient be computed for it."""
    with no_torch_function():
        return (tensor.is_floating_point() or tensor.is_complex()) and not is_packed(tensor.dtype)


def has_own_grad_dtype(tensor: Any) -> bool:
    return is_leaf(tensor) and _leaf_has_own_grad_dtype(tensor)


def _leaf_has_own_grad_dtype(leaf: Any) -> bool:
    return bool(_HAS_GRAD_DTYPE and leaf.grad_dtype is not leaf.dtype and leaf.requires_grad)


def is_bare(tensor: Any) -> bool:
    """Whether an exact Tensor or Parameter is only data, with no attribute, hook or gradient."""
    return (
        not tensor.__dict__
        and (tensor._base is None or viewed_parameter(tensor) is None)
        and tensor._backward_hooks is None
        and tensor._post_accumulate_grad_hooks is None
        and not (is_leaf(tensor) and (tensor.grad is not None or _leaf_has_own_grad_dtype(tensor)))
    )


def gradient_hooks(tensor: Any) -> Any:
    """The table that `register_hook` fills, or None."""
    with no_torch_function():
        return tensor._backward_hooks


def post_accumulate_hooks(tensor: Any) -> Any:
    """The table that `register_post_accumulate_grad_hook` fills, or None."""
    with no_torch_function():
        return tensor._post_accumulate_grad_hooks


def hook_tables(tensor: Tensor) -> list[tuple[str, Any]]:
    """The tensor's non-empty hook dicts, as (attribute name, dict) pairs."""
    with no_torch_function():
        tables = ((name, getattr(tensor, name)) for name in (GRADIENT_HOOKS, POST_ACCUMULATE_HOOKS))
        return [(name, table) for name, table in tables if table]


def viewed_parameter(tensor: Tensor) -> Tensor | None:
    """The parameter that a view such as `weight.t()` passes its gradient to, even if frozen now."""
    with no_torch_function():
        base = tensor._base
        is_tracked = isinstance(base, nn.Parameter) and not (base.requires_grad and is_leaf(tensor))
        return base if is_tracked and base is not None and is_leaf(base) else None


def view_like(view: Any, base: Tensor) -> Tensor | None:
    """Repeats on `base` the view that `view` is of its own base. None if the layouts differ."""
    with no_torch_function(), torch.inference_mode(False), torch.enable_grad():
        old = view._base
        is_current = all(map(is_strided, (view, old, base))) and storage_id(view) == storage_id(old)
        if not is_current or (old.shape, old.stride()) != (base.shape, base.stride()):
            return None
        if view.dtype != old.dtype or view.is_conj() or view.is_neg():
            made = view._view_func_unsafe(base)
        else:
            offset = view.storage_offset() - old.storage_offset() + base.storage_offset()
            made = base.as_strided(view.shape, view.stride(), offset)
        return made if type(view) is Tensor else made.as_subclass(type(view))  # type: ignore[no-any-return]
