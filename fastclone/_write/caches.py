"""When a non-persistent buffer is written from one module to another.

Such a buffer is often a cache that its module describes with plain numbers, as a rotary table goes
with the length that it was computed for. Plain attributes are never written, so the buffer is
written only where those numbers already agree.
"""

from __future__ import annotations

import numbers
from typing import Any

from torch import Tensor, nn

from .. import _graph
from .._graph import is_a
from .._internals import memory, torch_nn

# A container longer than this is the module's data, and does not describe a cache.
_LONGEST_KEY = 16


def have_one_shape(old: Tensor, new: Tensor) -> bool:
    return not any(map(nn.parameter.is_lazy, (old, new))) and old.shape == new.shape


def have_same_numbers(target: nn.Module, source: nn.Module) -> bool:
    """Whether two modules' plain numbers are equal, `training` aside.

    It never waits for a device.
    """
    ours, theirs = vars(target), vars(source)
    return all(
        _numbers_in(old) == _numbers_in(new)
        for name in (ours.keys() | theirs.keys()) - torch_nn.MODULE_FIELDS
        if (old := ours.get(name)) is not (new := theirs.get(name))
    )


def _numbers_in(value: Any, is_item: bool = False) -> list[Any]:
    if is_a(value, Tensor):
        if nn.parameter.is_lazy(value) or value.dim() > 0:
            return []
        # A tensor that cannot be read without waiting counts as unequal to everything.
        is_at_hand = value.is_cpu and memory.is_strided(value) and not memory.is_freed(value)
        return [value.item() if is_at_hand else object()]
    if is_a(value, (tuple, list, dict)) and len(value) <= _LONGEST_KEY:
        items = _graph.values_of(value)
        flat = (item for item in items if not (is_item and is_a(item, (list, dict))))
        return [number for item in flat for number in _numbers_in(item, True)]
    if is_a(value, numbers.Number):
        return [value]
    # Anything else may be a configuration object, which is where a rotary table's base is kept.
    settings = () if is_item or callable(value) else _graph.attributes(value).values()
    plain = (item for item in settings if is_a(item, (numbers.Number, tuple, list, dict)))
    return [number for item in plain for number in _numbers_in(item, True)]
