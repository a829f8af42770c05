"""Operators over lists of tensors. Each is one launch on an accelerator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

split_like: Callable[[Tensor, list[Tensor]], list[Tensor]] = _C._nn.unflatten_dense_tensors
copy_all: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
lerp_all: Callable[..., object] = torch._foreach_lerp_
