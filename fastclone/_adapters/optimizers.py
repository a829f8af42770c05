"""Optimizers: how they load a state dict, and which of their tensors are not weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_HOST_COUNTERS = ("step", "mu_product")
_DEVICE_COUNTERS = ("eta", "mu")


def has_stock_loader(obj: Any) -> bool:
    """Whether it is an optimizer that takes a state dict as it is, with no chance to adapt it."""
    return (
        getattr(type(obj), "load_state_dict", None) is Optimizer.load_state_dict
        and not obj._optimizer_load_state_dict_pre_hooks
    )


def is_state_dict(obj: Any) -> bool:
    """Whether it has the form of an optimizer's, which wrappers such as accelerate's pass on."""
    return isinstance(obj, dict) and "param_groups" in obj and isinstance(obj.get("state"), dict)


def counters(optimizer: Any) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor that must keep its type, and whether it stays on its device too."""
    own = vars(optimizer)
    state = own.get("state", {})
    for group in own.get("param_groups", ()):
        on_host = not (group.get("capturable") or group.get("fused") or _is_asgd(group))
        for setting in group.values():
            for value in setting if type(setting) is tuple else (setting,):
                if isinstance(value, Tensor):
                    yield value, on_host and value.is_cpu
        for parameter in group.get("params", ()):
            entries = state.get(parameter)
            for name, value in entries.items() if isinstance(entries, dict) else ():
                if is_counter(name, value):
                    yield value, on_host and value.is_cpu and name in _HOST_COUNTERS


def _is_asgd(group: dict[str, Any]) -> bool:
    """ASGD alone keeps every counter beside its parameter."""
    return "t0" in group and "lambd" in group


def is_counter(name: str, value: object) -> bool:
    """Whether this entry of a parameter's state counts steps, or follows from their number."""
    is_scalar = isinstance(value, Tensor) and value.dim() <= 1 and value.numel() == 1
    return is_scalar and name in _HOST_COUNTERS + _DEVICE_COUNTERS
