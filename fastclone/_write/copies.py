"""Copies of a state that hold only its values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._pipeline.options import Options
from .._pipeline.share import Selection
from .._pipeline.steps import run_steps

_Key = TypeVar("_Key")


def values_cloned(
    state: Mapping[_Key, Any], dtype: torch.dtype | None = None, device: torch.device | None = None
) -> dict[_Key, Any]:
    """Clones a state with its ties, as plain tensors with no gradients, hooks or attributes."""
    if not state:
        return {}
    plain = {key: value.detach() if _is_weight(value) else value for key, value in state.items()}
    (replica,), _ = run_steps(plain, Options(device, dtype), Selection(), checks_callables=False)
    result: dict[_Key, Any] = replica.result
    return result


def _is_weight(value: Any) -> bool:
    is_tensor = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return is_tensor and (value.requires_grad or isinstance(value, nn.Parameter))
