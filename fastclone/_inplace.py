"""`copy_into`, `ema_update` and `swap`."""

from __future__ import annotations

import numbers
import types
from collections.abc import Iterable, Mapping, ValuesView
from typing import Any, Literal, TypeAlias, TypeVar

from torch import Tensor, nn

from . import _adapters as _adapters
from ._internals.dynamo import untraced
from ._pipeline.options import check_flags
from ._restore.group import restore_group
from ._select import Selector
from ._snapshot import Snapshot, contents_of
from ._update.at_once import lists_written_at_once, modules_written_at_once
from ._update.by_position import pair_by_position
from ._update.members import Stored, are_tensors, listed
from ._update.run import Update
from ._update.skip import Skip

_Target = TypeVar("_Target")
# A module, a state dict, a tensor, a Snapshot, or an iterable of these.
_Side: TypeAlias = "nn.Module | Mapping[str, Any] | Tensor | Snapshot[Any] | Iterable[_Side]"
Buffers = Literal["copy", "average", "keep"]
_SEQUENCES = (list, tuple, types.GeneratorType)


@untraced
def copy_into(
    target: _Target, source: _Side, *, skip: Selector | None = None, non_blocking: bool = False
) -> _Target:
    """Overwrites the tensors of `target` in place, converting type and device, and returns it.

    Tensors keep their identity and address, so optimizers and captured graphs stay valid. Modules
    and state dicts are matched by name, through `torch.compile` and DDP wrappers. A tie is written
    once, and what both sides share is left alone. On a sharded model each rank writes its own
    shards, with no communication.

    Args:
        target: a module, a state dict, a tensor, or a tuple or list of these, which is paired item
            by item and checked as a whole.
        source: any of those, or a Snapshot. If either side is an iterable of tensors, both are
            matched by position, and a module stands for its `parameters()`.
        skip: selects, as for `clone`, what is left alone. `frozen` is asked of the target, or of
            the source if the target is frozen throughout.
        non_blocking: as for `Tensor.copy_`, transfers are queued on the current stream, and the
            call does not wait for them.

    Raises:
        CloneError: listing every mismatch. The target is then unchanged.

    Examples:
        >>> model, target = nn.Linear(2, 2), nn.Linear(2, 2)
        >>> torch.equal(fastclone.copy_into(target, model).weight, model.weight)
        True
        >>> best = fastclone.clone(model.state_dict())
        >>> fastclone.copy_into(best, model) is best
        True
    """
    check_flags(non_blocking=non_blocking)
    if isinstance(source, Snapshot) and _needs_restore(target, contents_of(source).value, skip):
        restore_group(target, contents_of(source), Skip(skip), non_blocking)
    else:
        run_update(target, source, skip=_skip_of(skip), non_blocking=non_blocking)
    return target


@untraced
def ema_update(
    target: _Target,
    source: _Side,
    *,
    decay: float,
    buffers: Buffers = "copy",
    skip: Selector | None = None,
) -> _Target:
    """Sets `target = decay * target + (1 - decay) * source`, under the rules of `copy_into`.

    It works in the target's precision, with no model-sized temporary. Equal values stay unchanged,
    a `-inf` mask too. Integer, quantized and extra state is copied. A half-precision target gets a
    warning if `decay` would leave it stuck.

    Args:
        target: the average, which is returned.
        source: what it moves towards.
        decay: between 0, which is an exact copy, and 1.
        buffers: `"copy"` takes the source's, `"average"` treats them as parameters, and `"keep"`
            leaves them. With no module on either side, every tensor counts as a parameter.
        skip: as for `copy_into`.

    Examples:
        >>> model, average = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
        >>> _ = nn.init.constant_(model.bias, 4)
        >>> fastclone.ema_update(average, model, decay=0.75).bias.item()
        1.0
    """
    run_update(target, source, checked_decay(decay), checked_buffers(buffers), _skip_of(skip))
    return target


class Swapped:
    """What `swap` returns. At the end of a `with` block, it swaps back."""

    def __init__(self, a: Any, b: Any, skip: Skip | None) -> None:
        self._sides, self._skip = (a, b), skip
        self._swap()

    def _swap(self) -> None:
        run_update(*self._sides, decay=None, buffers="average", skip=self._skip)

    def __enter__(self) -> None:
        pass

    @untraced
    def __exit__(self, *exception: object) -> None:
        self._swap()


@untraced
def swap(a: _Side, b: _Side, *, skip: Selector | None = None) -> Swapped:
    """Exchanges the values of two models in place, under the rules of `copy_into`.

    It acts at once, with no model-sized temporary. In a `with` statement it swaps back at the end
    of the block, after an exception too.

    Args:
        a: a module, a state dict, a tensor, or an iterable of these.
        b: likewise.
        skip: as for `copy_into`.

    Raises:
        CloneError: listing every mismatch, such as types that differ: a swap never rounds.

    Examples:
        >>> model, other = nn.Linear(1, 1), nn.Linear(1, 1)
        >>> ours, theirs = model.bias.item(), other.bias.item()
        >>> with fastclone.swap(model, other):
        ...     model.bias.item() == theirs
        True
        >>> model.bias.item() == ours
        True
    """
    return Swapped(_writable(a, "a"), _writable(b, "b"), _skip_of(skip))


def checked_number(value: Any, name: str) -> float:
    """A tensor or an array with no dimensions counts as one."""
    if type(value) is float:
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real) or isinstance(number, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(number)


def checked_decay(decay: Any) -> float:
    if not 0 <= (number := checked_number(decay, "decay")) <= 1:
        raise ValueError(f"decay must be between 0 and 1, not {decay!r}")
    return number


def checked_buffers(buffers: Buffers) -> Buffers:
    if buffers not in ("copy", "average", "keep"):
        raise ValueError(f"buffers must be 'copy', 'average' or 'keep', not {buffers!r}")
    return buffers


def _skip_of(selector: Selector | None) -> Skip | None:
    return None if selector is None else Skip(selector)


@untraced
def run_update(
    target: Any,
    source: Any,
    decay: float | None = 0.0,
    buffers: str = "copy",
    skip: Skip | None = None,
    non_blocking: bool = False,
) -> None:
    """With no `decay`, it exchanges what it would average."""
    pairing = None
    if not skip and type(target) in _SEQUENCES and type(source) in _SEQUENCES:
        target, source = list(target), list(source)
        if lists_written_at_once(target, source, decay, non_blocking):
            return
    elif not skip and isinstance(target, nn.Module) and isinstance(source, nn.Module):
        pairing = pair_by_position(target, source, buffers, decay is None)
        if pairing and modules_written_at_once(target, pairing, decay, non_blocking):
            return
    target, source = _writable(target, "target"), _opened(listed(source, "source"))
    update = Update(decay, buffers, skip)
    update.add("", target, source if isinstance(source, Stored) else Stored(source), pairing)
    update.run(non_blocking)


def _opened(source: Any) -> Any:
    """With what each snapshot holds in its place."""
    if isinstance(source, Snapshot):
        contents = contents_of(source)
        return contents.stored(contents.value)
    is_group = type(source) is list and not are_tensors(source)
    return list(map(_opened, source)) if is_group else source


def _writable(side: Any, role: str) -> Any:
    if isinstance(side, Snapshot):
        raise TypeError(f"{role} cannot be a Snapshot, which never changes. Use its .clone()")
    side = listed(side, role)
    is_group = type(side) is list and not are_tensors(side)
    return [_writable(item, role) for item in side] if is_group else side


def _needs_restore(target: Any, saved: Any, skip: Selector | None) -> bool:
    """Whether a snapshot may have more to give than tensors, such as an optimizer's settings."""
    entries = saved.values() if isinstance(saved, Mapping) else saved
    if isinstance(saved, (Mapping, list, tuple)) and saved and are_tensors(entries):
        return False
    if not isinstance(target, nn.Module):
        return skip is None and not isinstance(target, ValuesView)
    if not isinstance(saved, (nn.Module, Mapping)):
        raise TypeError(
            f"source is a Snapshot of a {type(saved).__qualname__}, which does not fit a module. "
            "For one member of its group, pass snapshot.clone()[position]"
        )
    return True
