"""`clone`, `clones` and `shared_clone`."""

from __future__ import annotations

import operator
from typing import TypeVar

import torch
from torch import nn

from . import _graph
from . import _kinds as _kinds
from ._graph import is_a
from ._internals.dynamo import untraced
from ._pipeline.index import Index
from ._pipeline.options import Device, Options, check_flags, check_module, checked_options
from ._pipeline.plain import clone_if_plain
from ._pipeline.share import resolve
from ._pipeline.steps import run_steps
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

    It equals `copy.deepcopy`, except where that refuses or leaves the copy tied to its source: it
    rebuilds closures and hooks around the copy, keeps tied views tied, detaches cached activations,
    and copies compiled, scripted, quantized and sharded models. A class's own `__deepcopy__`,
    `__reduce__`, `__getstate__` and `__setstate__` are honoured.

    `share` and `drop` take a selector, which is any of these or an iterable of them:

    - a path as `named_parameters()` spells it, in which `*` crosses dots: `"encoder.*.weight"`,
      `"dataset"`, or `"0.weight"` inside a tuple. Either name of a tie matches;
    - a type, for all of its instances: `nn.Embedding`;
    - a module, a tensor or a callable part itself: `model.encoder`;
    - a function `(path, obj) -> bool`, such as `fastclone.frozen`. It is asked about every part,
      not only about tensors.

    A module is selected with its submodules and tensors, and a list, tuple, set or dict with the
    modules and tensors in it. A type matches `x` itself too, while a function is asked only about
    its parts. What is shared keeps its hooks and the views that lie wholly in it. A dropped hook
    leaves every object that had it, and a method or a partial of what is dropped is None too.

    A `nonlocal` variable is copied if the callables of `x` both assign and read it, and shared if
    they only assign it or add to it. An outside object that a copy hook attaches is never changed:
    if an option applies to it, the copy gets a converted one of its own. A dropped attribute of the
    hook's own object is None, even if the hook resets it.

    Args:
        x: a module, an optimizer, a tuple of these, or any other object.
        device: where every copied tensor is written, except what torch itself keeps on the CPU,
            such as step counts. `"meta"` copies the structure alone.
        dtype: casts what `.to(dtype)` would, with its views, gradients and optimizer state, and
            tensors that are passed directly or in containers. Beside a module, other floating
            tensors are only widened. Integer and complex ones, step counts and packed weights keep
            their type.
        requires_grad: set on the copy's floating and complex parameters. A shared one that this
            would change becomes a new Parameter over the same memory.
        grads: whether to copy the parameters' gradients too.
        share: selects what is the same object in both. Editing, merging or casting it changes both.
        drop: selects what is None in the copy.
        pin_memory: puts CPU tensors in pinned memory.
        share_memory: puts CPU tensors in shared memory.

    Raises:
        CloneError: if some part cannot be copied, or a stored callable would go on using `x`, as
            through a global. It names the part and the way out.
        ValueError: if a path or an object matches nothing, or if options conflict, as when `device`
            or `dtype` would change a shared parameter or buffer.

    Examples:
        >>> model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
        >>> fastclone.clone(model, dtype=torch.bfloat16)[1].weight.dtype
        torch.bfloat16
        >>> tuned = fastclone.clone(model, share=nn.Embedding, drop="1.bias")
        >>> tuned[0] is model[0], tuned[1] is model[1], tuned[1].bias
        (True, False, None)
    """
    has_no_options = (
        (device is None and dtype is None and requires_grad is None)
        and share is drop is None
        and grads is pin_memory is share_memory is False
    )
    if has_no_options and (copies := clone_if_plain(x)):
        return copies[0]  # type: ignore[no-any-return]
    options = checked_options(device, dtype, requires_grad, grads, pin_memory, share_memory)
    if not has_no_options and share is drop is None and (copies := clone_if_plain(x, options)):
        return copies[0]  # type: ignore[no-any-return]
    (replica,), _ = run_steps(x, options, resolve(x, share, drop, options))
    return replica.result  # type: ignore[no-any-return]


@untraced
def clones(
    module: nn.Module,
    n: int,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool | None = None,
    grads: bool = False,
    share: Selector | None = None,
    drop: Selector | None = None,
    pin_memory: bool = False,
    share_memory: bool = False,
) -> nn.ModuleList:
    """`n` clones, independent of the source and of each other, such as a Transformer's layers.

    It takes the options of `clone`.

    Args:
        module: what to copy. Every clone starts with its weights.
        n: how many.

    Examples:
        >>> stack = fastclone.clones(nn.Linear(4, 4), 3)
        >>> len(stack), torch.equal(stack[0].weight, stack[2].weight)
        (3, True)
    """
    check_module(module)
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, not {n!r}")
    if n < 0:
        raise ValueError(f"n must not be negative, but it is {n}")
    options = checked_options(device, dtype, requires_grad, grads, pin_memory, share_memory)
    selection = resolve(module, share, drop, options)
    replicas = run_steps(module, options, selection, operator.index(n))[0] if n else []
    return nn.ModuleList(replica.result for replica in replicas)


@untraced
def shared_clone(
    module: _Module, *, grads: bool = True, buffers: bool = False, share: Selector | None = None
) -> _Module:
    """A replica with modules and state of its own, whose weights follow those of `module`.

    It serves as a step of an unrolled recurrent net, a Siamese tower or a Hogwild worker.

    Args:
        module: what to replicate.
        grads: if true, the replica has the source's own Parameter objects, so that the gradients of
            all replicas add up. If false, it has new ones over the same memory, with gradients of
            their own.
        buffers: whether buffers are shared too.
        share: selects, as for `clone`, what else is reused as it is.

    Examples:
        >>> cell = nn.RNNCell(2, 2)
        >>> step = fastclone.shared_clone(cell)
        >>> step is cell, step.weight_hh is cell.weight_hh
        (False, True)
    """
    check_module(module)
    check_flags(grads=grads, buffers=buffers)
    selection = resolve(module, share, None, Options())
    selection.can_drop = False
    index = Index(module, selection.memo_entries())
    weights = _graph.by_id(filter(index.is_parameter, index.tensors))
    if not grads and any(map(nn.parameter.is_lazy, weights.values())):
        raise ValueError("grads=False needs memory to share: run the lazy module once first")
    (selection.shared if grads else selection.aliased).update(weights)
    if buffers:
        for obj in index.members.values():
            if is_a(obj, nn.Module):
                selection.shared.update(_graph.by_id(obj.buffers(recurse=False)))
    (replica,), _ = run_steps(module, Options(), selection)
    return replica.result  # type: ignore[no-any-return]
