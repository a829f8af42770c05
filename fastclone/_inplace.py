"""`copy_into`, `ema_update`, `swap` and `average`."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar, overload

import torch
from torch import Tensor, nn

from . import _adapters as _adapters
from ._internals.dynamo import untraced
from ._pipeline.options import check_flags
from ._restore.group import restore_group
from ._select import Selector
from ._snapshot import Snapshot, contents_of
from ._update import mean
from ._update.members import Stored, are_tensors, listed
from ._update.run import Update
from ._update.skip import Skip

_Target = TypeVar("_Target")
# A module, a state dict, a tensor, a Snapshot, or an iterable of these.
_Side: TypeAlias = "nn.Module | Mapping[str, Any] | Tensor | Snapshot[Any] | Iterable[_Side]"
Buffers = Literal["copy", "average", "keep"]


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
    if isinstance(source, Snapshot) and (isinstance(target, nn.Module) or skip is None):
        contents = contents_of(source)
        if isinstance(target, nn.Module):
            _check_not_a_group(contents.value)
        restore_group(target, contents, Skip(skip), non_blocking)
    else:
        run_update(Update(skip=Skip(skip)), target, source, non_blocking)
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
        buffers: whether they are copied, averaged or left as they are. With no module on either
            side, every tensor counts as a parameter.
        skip: as for `copy_into`.

    Examples:
        >>> model, average = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
        >>> _ = nn.init.constant_(model.bias, 4)
        >>> fastclone.ema_update(average, model, decay=0.75).bias.item()
        1.0
    """
    run_update(Update(checked_decay(decay), checked_buffers(buffers), Skip(skip)), target, source)
    return target


class Swapped:
    """What `swap` returns. At the end of a `with` block, it swaps back."""

    def __init__(self, a: Any, b: Any, skip: Skip) -> None:
        self._sides, self._skip = (a, b), skip
        self._swap()

    def _swap(self) -> None:
        run_update(Update(None, skip=self._skip), *self._sides)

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
    return Swapped(_writable(a, "a"), _writable(b, "b"), Skip(skip))


@overload
def average(
    sources: Iterable[_Side], *, weights: Iterable[float] | None = ..., into: None = ...
) -> dict[str, Any]: ...
@overload
def average(
    sources: Iterable[_Side], *, weights: Iterable[float] | None = ..., into: _Target
) -> _Target: ...
@untraced
def average(
    sources: Iterable[_Side], *, weights: Iterable[float] | None = None, into: Any = None
) -> Any:
    """The weighted mean of several models: a federated round, a model soup, the last checkpoints.

    Sums are kept in float32 or wider, and rounded once. Integer tensors and extra state come from
    the first source. Equal values stay unchanged, a `-inf` mask too, and ties stay ties.

    Args:
        sources: modules, state dicts or Snapshots. A generator may load them one by one: no more
            than two are held at a time.
        weights: one for each source. They are divided by their sum. By default all are equal.
        into: a module or a state dict to write the mean into, which may be one of the sources.

    Returns:
        `into`, or else a new state dict.

    Raises:
        ValueError: for a wrong count of weights, a sum of zero, or one that is not finite.
        CloneError: if names or shapes differ. In both cases `into` is unchanged.

    Examples:
        >>> clients = [{"w": torch.tensor(1.0)}, {"w": torch.tensor(5.0)}]
        >>> fastclone.average(clients, weights=[300, 100])
        {'w': tensor(2.)}
    """
    is_one_model = isinstance(sources, (nn.Module, Mapping, Tensor)) and not isinstance(
        sources, nn.ModuleList
    )
    if is_one_model or not isinstance(sources, Iterable):
        raise TypeError(f"sources must be an iterable of models, not {type(sources).__qualname__}")
    if into is not None and not isinstance(into, (nn.Module, Mapping)):
        raise TypeError(f"into must be a module or a state dict, not {type(into).__qualname__}")
    is_at_hand = isinstance(sources, Collection)
    shares = None if weights is None else _shares(weights)
    states: Iterable[Mapping[str, Any]] = map(
        _state_dict, sources, itertools.chain([into is None], itertools.repeat(False))
    )
    if is_at_hand and (states := list(states)):
        _check_count(len(states), shares)
        if (
            result := mean.in_one_pass(states, shares or _shares([1] * len(states)), into)
        ) is not None:
            return result
    running, count = mean.RunningMean(), 0
    with torch.no_grad():
        for state in states:
            count += 1
            if shares and count > len(shares):
                raise ValueError(f"there are {len(shares)} weights, but more sources")
            running.add(state, shares[count - 1] if shares else 1.0)
        _check_count(count, shares)
        return running.result(into)


def _state_dict(source: Any, is_first: bool) -> Mapping[str, Any]:
    if isinstance(source, Snapshot):
        source = contents_of(source).value
    return mean.state_dict_of(source, is_first)


def _shares(weights: Iterable[Any]) -> list[float]:
    listed = [_number(weight, "each of weights") for weight in weights]
    if not all(map(math.isfinite, listed)):
        raise ValueError(f"weights must be finite, not {listed}")
    # Scaled first, or the sum of large ones would overflow.
    largest = max(map(abs, listed), default=0.0) or 1.0
    if not (total := math.fsum(weight / largest for weight in listed)):
        raise ValueError(f"weights must not sum to zero, as {listed} do")
    return [weight / largest / total for weight in listed]


def _check_count(count: int, shares: list[float] | None) -> None:
    if shares is not None and count != len(shares):
        raise ValueError(f"there are {len(shares)} weights, but {count} sources")
    if not count:
        raise ValueError("sources is empty, so there is nothing to average")


def _number(value: Any, name: str) -> float:
    is_number = isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.dim() == 0)
    if not is_number or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def checked_decay(decay: Any) -> float:
    if not 0 <= (number := _number(decay, "decay")) <= 1:
        raise ValueError(f"decay must be between 0 and 1, not {decay!r}")
    return number


def checked_buffers(buffers: Buffers) -> Buffers:
    if buffers not in ("copy", "average", "keep"):
        raise ValueError(f"buffers must be 'copy', 'average' or 'keep', not {buffers!r}")
    return buffers


def run_update(update: Update, target: Any, source: Any, non_blocking: bool = False) -> None:
    source = _opened(listed(source, "source"))
    update.add(
        "", _writable(target, "target"), source if isinstance(source, Stored) else Stored(source)
    )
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


def _check_not_a_group(saved: Any) -> None:
    if not (
        isinstance(saved, (nn.Module, Mapping))
        or (isinstance(saved, (list, tuple)) and are_tensors(saved))
    ):
        raise TypeError(
            f"source is a Snapshot of a {type(saved).__qualname__}, which does not fit a module. "
            "For one member of its group, pass snapshot.clone()[position]"
        )
