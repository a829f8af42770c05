"""`clone`, `clones` and `shared_clone`."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._graph import objects as _graph
from ._internals.dynamo import untraced
from ._pipeline.index import Index
from ._pipeline.options import Device, Options, check_flags, checked_options
from ._pipeline.share import resolve
from ._pipeline.steps import Pipeline
from ._select import Selector

_T = TypeVar("_T")
_Module = TypeVar("_Module", bound=nn.Module)


@untraced
def clone(
    x: _T,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool | None = None,
    grads: bool = False,
    share: Selector | None = None,
    drop: Selector | None = None,
    pin_memory: bool = False,
    share_memory: bool = False,
) -> _T:
    """A copy that computes what `x` computes, and that neither affects it nor is affected by it.

    Args:
        device: where every copied tensor is written. `"meta"` copies the structure alone.
        dtype: the type that floating tensors are cast to as they are copied.
        requires_grad: set on the copy's floating and complex parameters.
        grads: whether to copy the parameters' gradients too.
        share: selects what is the same object in the source and the copy.
        drop: selects what is None in the copy.
        pin_memory: puts CPU tensors in pinned memory.
        share_memory: puts CPU tensors in shared memory.

    Raises:
        CloneError: if some part cannot be copied. It names the part and the way out.
    """
    options = checked_options(
        device=device,
        dtype=dtype,
        requires_grad=requires_grad,
        grads=grads,
        pin_memory=pin_memory,
        share_memory=share_memory,
    )
    copy: _T = Pipeline(x, options, resolve(x, share, drop, options)).run()[0]
    return copy


@untraced
def clones(
    module: nn.Module,
    n: int,
    *,
    share: Selector | None = None,
    drop: Selector | None = None,
    **options: Any,
) -> nn.ModuleList:
    """`n` independent clones, each with the weights of `module`. Takes the options of `clone`."""
    _check_module(module)
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, not {n!r}")
    if n < 0:
        raise ValueError(f"n must not be negative, but it is {n}")
    checked = checked_options(**options)
    selection = resolve(module, share, drop, checked)
    return nn.ModuleList(Pipeline(module, checked, selection, operator.index(n)).run())


@untraced
def shared_clone(
    module: _Module, *, grads: bool = True, buffers: bool = False, share: Selector | None = None
) -> _Module:
    """A replica with modules and state of its own, whose weights follow those of `module`.

    Args:
        grads: if true, the replica has the source's own Parameter objects, so that gradients add
            up. If false, it has new ones over the same memory.
        buffers: whether buffers are shared too.
        share: selects what else is reused as it is.
    """
    _check_module(module)
    check_flags(grads=grads, buffers=buffers)
    selection = resolve(module, share, None, Options())
    index = Index(module, selection.seeds())
    weights = {id(tensor): tensor for tensor in index.tensors if index.is_parameter(tensor)}
    if not grads and any(map(nn.parameter.is_lazy, weights.values())):
        raise ValueError("grads=False needs memory to share: run the lazy module once first")
    (selection.shared if grads else selection.aliased).update(weights)
    if buffers:
        modules = [obj for obj in index.members.values() if _graph.is_a(obj, nn.Module)]
        found: list[Tensor] = [buffer for m in modules for buffer in m.buffers(recurse=False)]
        selection.shared.update((id(buffer), buffer) for buffer in found)
    replica: _Module = Pipeline(module, Options(), selection).run()[0]
    return replica


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__qualname__}")
