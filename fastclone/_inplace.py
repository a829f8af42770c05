"""`copy_into` and `ema_update`."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from . import _adapters as _adapters
from ._internals.dynamo import untraced
from ._restore.group import restore_group
from ._select import Selector
from ._snapshot import Snapshot, contents_of
from ._update.run import Update

_Target = TypeVar("_Target")
_Module = TypeVar("_Module", bound=nn.Module)
_Source = nn.Module | Mapping[str, Any] | Snapshot[Any]


@untraced
def copy_into(target: _Target, source: _Source, *, skip: Selector | None = None) -> _Target:
    """Overwrites the parameters and buffers of `target`, matched by name, and returns it.

    Args:
        target: a module.
        source: a module, a state dict or a Snapshot.
        skip: selects, as for `clone`, what is left alone.

    Raises:
        CloneError: listing every mismatch. The target is then unchanged.

    Examples:
        >>> model, target = nn.Linear(2, 2), nn.Linear(2, 2)
        >>> torch.equal(fastclone.copy_into(target, model).weight, model.weight)
        True
    """
    if isinstance(source, Snapshot) and not isinstance(target, nn.Module) and skip is None:
        restore_group(target, contents_of(source))
    elif isinstance(source, Snapshot):
        _check_sides(target, contents_of(source).value)
        restore_group(target, contents_of(source), skip)
    else:
        _update(target, source, skip=skip)
    return target


@untraced
def ema_update(
    target: _Module,
    source: _Source,
    *,
    decay: float,
    buffers: Literal["copy", "average", "keep"] = "copy",
    skip: Selector | None = None,
) -> _Module:
    """Sets `target = decay * target + (1 - decay) * source`, under the rules of `copy_into`.

    Args:
        target: the average.
        source: what it moves towards.
        skip: selects, as for `clone`, what is left alone.
        decay: between 0, which copies, and 1.
        buffers: whether they are copied, averaged (if they hold floats) or left as they are.

    Examples:
        >>> model, average = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
        >>> _ = nn.init.constant_(model.bias, 4)
        >>> fastclone.ema_update(average, model, decay=0.75).bias.item()
        1.0
    """
    is_number = isinstance(decay, numbers.Real) or (isinstance(decay, Tensor) and decay.dim() == 0)
    if not is_number or isinstance(decay, bool):
        raise TypeError(f"decay must be a number, not {decay!r}")
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be between 0 and 1, not {decay!r}")
    if buffers not in ("copy", "average", "keep"):
        raise ValueError(f"buffers must be 'copy', 'average' or 'keep', not {buffers!r}")
    _update(target, source, skip=skip, decay=float(decay), buffers=buffers)
    return target


def _update(target: Any, source: Any, **settings: Any) -> None:
    if isinstance(source, Snapshot):
        contents = contents_of(source)
        source, settings = (
            contents.value,
            {**settings, "dropped_places": contents.dropped_places, "copy_out": contents.copy_out},
        )
    _check_sides(target, source)
    update = Update(target, **settings)
    update.add_module("", target, source)
    update.run()


def _check_sides(target: Any, source: Any) -> None:
    if not isinstance(target, nn.Module):
        raise TypeError(f"target must be a torch.nn.Module, not {type(target).__qualname__}")
    if not isinstance(source, (nn.Module, Mapping)):
        raise TypeError(
            "source must be a module, a state dict or a Snapshot of either, "
            f"not {type(source).__qualname__}. For one member of a Snapshot's group, pass "
            "snapshot.clone()[position]"
        )
