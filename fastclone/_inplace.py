"""`copy_into`, `ema_update` and `swap`."""

from __future__ import annotations

import numbers
import types
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

from torch import Tensor, nn

from . import _kinds as _kinds
from ._internals import signals
from ._internals.dynamo import untraced
from ._pipeline.options import check_flags
from ._select import Selector
from ._snapshot import Snapshot, contents_of
from ._write import at_once, steps
from ._write.blocks import Exchange
from ._write.listing import Source
from ._write.members import are_tensors, listed
from ._write.operation import COPY, Buffers, Operation, Verb
from ._write.skip import Skip

_Target = TypeVar("_Target")


class _Stateful(Protocol):
    def state_dict(self) -> Any: ...


_Side: TypeAlias = (
    "nn.Module | Mapping[str, Any] | Tensor | Snapshot[Any] | _Stateful | Iterable[_Side]"
)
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

    It works wherever `target.load_state_dict(source.state_dict())` does, and the target then
    computes the same: a module's own savers, loaders and their hooks are run. A non-persistent
    buffer is written only if it has one shape on both sides, and the two modules' plain numbers
    are equal.

    Args:
        target: a module, a state dict, a tensor, anything with `state_dict` and `load_state_dict`
            such as an optimizer, or a tuple, list or dict of these, which is paired item by item
            and checked as a whole.
        source: any of those, or a Snapshot. If either side is an iterable of tensors, both are
            matched by position, and a module stands for its `parameters()`.
        skip: selects, as for `clone`, what is left alone. Paths and objects may be of either side,
            while types and functions are asked of the target. `frozen` is asked of the source if
            the target is frozen throughout. A `skip` that leaves nothing to write warns.
        non_blocking: as for `Tensor.copy_`, transfers are queued on the current stream, and the
            call does not wait for them.

    Raises:
        CloneError: listing every mismatch. The target is then unchanged, as it is if one of its
            own loaders raises.

    Examples:
        >>> model, target = nn.Linear(2, 2), nn.Linear(2, 2)
        >>> torch.equal(fastclone.copy_into(target, model).weight, model.weight)
        True
        >>> best = fastclone.clone(model.state_dict())
        >>> fastclone.copy_into(best, model) is best
        True
    """
    check_flags(non_blocking=non_blocking)
    if isinstance(target, nn.Module) and isinstance(source, Snapshot):
        _check_fits_a_module(target, contents_of(source).source.value)
    write(
        target, source, COPY._replace(non_blocking=True) if non_blocking else COPY, _skip_of(skip)
    )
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

    It works in the target's precision, with no model-sized temporary. A 16-bit target is rounded
    stochastically, so on average it moves as a float32 one does. The noise comes from a count of
    the target's updates, and touches no generator. Equal values stay unchanged, a `-inf` mask too.
    Integer buffers and extra state are copied. A quantized or integer parameter must be equal on
    both sides, or skipped.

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
    operation = Operation(Verb.LERP, 1 - checked_decay(decay), checked_buffers(buffers))
    write(target, source, operation, _skip_of(skip))
    return target


@untraced
def swap(a: _Side, b: _Side, *, skip: Selector | None = None) -> AbstractContextManager[object]:
    """Exchanges the values of two models in place, under the rules of `copy_into`.

    It acts at once, with no model-sized temporary. In a `with` statement it swaps back at the end
    of the block, after an exception too. An interrupted swap is undone.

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
    exchange = Exchange(_writable(a, "a"), _writable(b, "b"), _skip_of(skip))
    try:
        block = signals.Block(exchange.note_structure, exchange.swap_back)
        with signals.deferred():
            exchange.swap()
        return block
    except BaseException:
        with signals.deferred():
            exchange.swap_back()
        raise


def checked_number(value: Any, name: str) -> float:
    """`value` as a float. A tensor or an array with no dimensions counts as a number."""
    if type(value) is float:
        return value
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real) or isinstance(number, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(number)


def checked_decay(decay: Any) -> float:
    if not 0 <= (number := checked_number(decay, "decay")) <= 1:
        raise ValueError(
            f"decay must be between 0 and 1, not {decay!r}. It is the share that the average "
            "keeps, such as 0.999"
        )
    return number


def checked_buffers(buffers: Buffers) -> Buffers:
    if buffers not in ("copy", "average", "keep"):
        raise ValueError(f"buffers must be 'copy', 'average' or 'keep', not {buffers!r}")
    return buffers


def _skip_of(selector: Selector | None) -> Skip:
    return steps.NO_SKIP if selector is None else Skip(selector)


def write(target: Any, source: Any, operation: Operation, skip: Skip) -> None:
    if not skip and type(target) in _SEQUENCES and type(source) in _SEQUENCES:
        target, source = list(target), list(source)
        if at_once.lists_written(target, source, operation):
            return
    if isinstance(target, nn.Module) and isinstance(source, nn.Module):
        return steps.write(target, Source(source), operation, skip)
    target, source = _writable(target, "target"), listed(source, operation.terms.source, opened)
    steps.write(target, source if isinstance(source, Source) else Source(source), operation, skip)


def opened(source: Any) -> Any:
    """What a snapshot holds, and anything else as it is."""
    return contents_of(source).source if isinstance(source, Snapshot) else source


def _check_fits_a_module(target: nn.Module, saved: Any) -> None:
    is_listed = isinstance(saved, (list, tuple)) and (
        are_tensors(saved) or isinstance(target, nn.ModuleList)
    )
    if not (is_listed or isinstance(saved, (nn.Module, Mapping, Tensor))):
        raise TypeError(
            f"source is a Snapshot of a {type(saved).__qualname__}, which does not fit a module. "
            "For one member of its group, pass snapshot.clone()[position]"
        )


def _writable(side: Any, role: str) -> Any:
    def checked(item: Any) -> Any:
        if isinstance(item, Snapshot):
            raise TypeError(f"{role} cannot be a Snapshot, which never changes. Use its .clone()")
        return item

    return listed(side, role, checked)
