"""`average`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping, Sequence, Set, ValuesView
from typing import Any, TypeVar, overload

from torch import Tensor, nn

from ._errors import wrong_type
from ._inplace import checked_number, opened
from ._internals.dynamo import untraced
from ._select import Selector
from ._snapshot import Snapshot
from ._write import mean
from ._write.listing import Source
from ._write.skip import Skip

_Target = TypeVar("_Target", bound=nn.Module | Mapping[str, Any])
_Sources = Iterable[nn.Module | Mapping[str, Any] | Snapshot[Any]]
# Collections whose items are all in memory. Any other iterable may load its items as it goes, even
# if it has a length, as a progress bar has.
_AT_HAND = (Sequence, ValuesView, nn.ModuleList)
_ONE_EACH = "Pass one weight for each source, in their order"


@overload
def average(
    sources: _Sources,
    *,
    weights: Iterable[float] | None = ...,
    into: None = ...,
    skip: Selector | None = ...,
) -> dict[str, Any]: ...
@overload
def average(
    sources: _Sources,
    *,
    weights: Iterable[float] | None = ...,
    into: _Target,
    skip: Selector | None = ...,
) -> _Target: ...
@untraced
def average(
    sources: _Sources,
    *,
    weights: Iterable[float] | None = None,
    into: Any = None,
    skip: Selector | None = None,
) -> Any:
    """The weighted mean of several models: a federated round, a model soup, the last checkpoints.

    Sums are kept in float32 or wider, and rounded once. Equal values stay unchanged, a `-inf` mask
    too, and ties stay ties. A single integer or flag, such as `num_batches_tracked`, comes from the
    first source whose weight is not zero. Anything else that is not made of floats, such as
    quantized weights or extra state, must be equal in all sources.

    Args:
        sources: modules, state dicts or Snapshots. A generator may load them one by one: no more
            than two are held at a time.
        weights: one for each source. They are divided by their sum. By default all are equal.
        into: a module or a state dict to write the mean into, which may be one of the sources.
        skip: selects, as for `copy_into`, what is not averaged. It stays as it is in `into`, and
            otherwise comes from the first source.

    Returns:
        `into`, or else a new state dict.

    Raises:
        ValueError: for a wrong count of weights, a sum of zero, or one that is not finite.
        CloneError: if names or shapes differ, or something that has no mean does. In both cases
            `into` is unchanged.

    Examples:
        >>> clients = [{"w": torch.tensor(1.0)}, {"w": torch.tensor(5.0)}]
        >>> fastclone.average(clients, weights=[300, 100])
        {'w': tensor(2.)}
    """
    is_one_model = isinstance(sources, (nn.Module, Mapping, Tensor))
    if not isinstance(sources, _AT_HAND) and (is_one_model or not isinstance(sources, Iterable)):
        way_out = "Pass a list, as in average([a, b]), or the .values() of a dict of models"
        raise wrong_type("sources must be an iterable of models", sources, way_out)
    if into is not None and not isinstance(into, (nn.Module, Mapping)):
        raise wrong_type("into must be a module or a state dict", into)
    shares = None if weights is None else _shares(weights)
    reader = mean.Reader(into, Skip(skip))
    states: Iterable[mean.State] = map(reader.read, map(_opened, sources))
    if isinstance(sources, _AT_HAND):
        states = list(states)
        _check_count(len(states), shares)
        if (result := mean.in_one_pass(reader, states, shares or [1.0] * len(states))) is not None:
            return result
    running = mean.RunningMean(reader)
    # Outside `no_grad`, since a generator may train each source before it yields it.
    for state in states:
        if shares and running.count == len(shares):
            raise ValueError(f"there are {len(shares)} weights, but more sources. {_ONE_EACH}")
        running.add(state, shares[running.count] if shares else 1.0)
        del state
    _check_count(running.count, shares)
    return running.result()


def _opened(source: Any) -> Source:
    return opened(source) if isinstance(source, Snapshot) else Source(source)


def _shares(weights: Iterable[Any]) -> list[float]:
    if isinstance(weights, (Mapping, Set)) or not isinstance(weights, Iterable):
        raise wrong_type("weights must be a sequence of numbers", weights, _ONE_EACH)
    given = [checked_number(weight, "each of weights") for weight in weights]
    if not all(map(math.isfinite, given)):
        raise ValueError(f"weights must be finite, not {given}")
    # The weights are scaled first, or the sum of large ones would overflow.
    largest = max(map(abs, given), default=0.0) or 1.0
    scaled = [weight / largest for weight in given]
    # Rounding keeps weights such as 0.1, 0.2 and -0.3 from cancelling exactly.
    if abs(total := math.fsum(scaled)) <= len(scaled) * sys.float_info.epsilon:
        raise ValueError(f"weights must not sum to zero, as {given} do")
    return [weight / total for weight in scaled]


def _check_count(count: int, shares: list[float] | None) -> None:
    if shares is not None and count != len(shares):
        raise ValueError(f"there are {len(shares)} weights, but {count} sources. {_ONE_EACH}")
    if not count:
        raise ValueError("sources is empty, so there is nothing to average")
