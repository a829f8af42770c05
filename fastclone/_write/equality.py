"""What has no mean, and so must be equal on all sides of an average."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _graph
from .._graph import is_a, overlap
from .._internals import composite, memory
from .checks import is_same_tensor
from .values import same_values


def has_mean(value: Any) -> bool:
    return is_a(value, Tensor) and composite.holds_floats(value)


def is_counter(value: Any) -> bool:
    """A single integer or flag, such as `num_batches_tracked`. It is taken from one side."""
    if not is_a(value, Tensor):
        return is_a(value, int)
    is_plain = not (isinstance(value, nn.Parameter) or value.is_quantized or has_mean(value))
    return is_plain and value.numel() == 1 and not value.is_floating_point()


def are_equal(a: Any, b: Any) -> bool:
    """Compares tensors by their values, and other objects by their parts. It waits for devices."""
    pending, seen = [(a, b)], {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair
        if (parts := _parts_to_compare(a, b)) is None:
            return False
        pending += parts
    return True


def _parts_to_compare(a: Any, b: Any) -> list[tuple[Any, Any]] | None:
    """None if the two differ in themselves."""
    if is_a(a, Tensor) and is_a(b, Tensor):
        return _tensor_parts(a, b)
    if is_a(a, Mapping) and is_a(b, Mapping):
        return [(a[key], b[key]) for key in a] if a.keys() == b.keys() else None
    if is_a(a, (list, tuple)) and is_a(b, (list, tuple)):
        return list(zip(a, b, strict=True)) if len(a) == len(b) else None
    if overlap.is_array(a) and overlap.is_array(b):
        return [(a.tolist(), b.tolist())]
    if type(a) in _graph.SCALARS or is_a(a, (set, frozenset)):
        is_plain = type(b) in _graph.SCALARS or is_a(b, (set, frozenset))
        return [] if is_plain and (a == b or (a != a and b != b)) else None
    if not _graph.is_like(a, b):
        return None
    cls: type = type(a)
    if cls is torch.ScriptObject:
        return [(composite.packed_tensors(a), composite.packed_tensors(b))]
    if parts := _graph.named_parts(a):
        return [(parts, _graph.named_parts(b))]
    if callable(a) or cls.__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
        return [] if a == b else None
    # Its state is kept in C, as that of a BytesIO or a generator is.
    return [(a.__reduce_ex__(4)[1:3], b.__reduce_ex__(4)[1:3])]


def _tensor_parts(a: Tensor, b: Tensor) -> list[tuple[Any, Any]] | None:
    if is_same_tensor(a, b) or all(map(nn.parameter.is_lazy, (a, b))):
        return []
    if any(nn.parameter.is_lazy(t) or memory.is_freed(t) for t in (a, b)) or a.shape != b.shape:
        return None
    if a.is_meta or b.is_meta:
        return [] if a.is_meta and b.is_meta else None
    if inner := dict(composite.inner_tensors(a)):
        return [(inner, dict(composite.inner_tensors(b)))]
    if a.is_quantized or b.is_quantized:
        return [] if same_values(a.dequantize(), b.dequantize()) else None
    if a.dtype != b.dtype and any(memory.is_packed(t.dtype) for t in (a, b)):
        return None
    return [] if same_values(a, b) and (a.dtype == b.dtype or same_values(b, a)) else None
