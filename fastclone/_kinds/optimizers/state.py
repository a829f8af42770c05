"""Optimizers: how to tell one, how they load, and which of their tensors are not weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import ASGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._graph import attributes, is_a
from ..._internals import classes

HOOK_TABLES = tuple(
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)
# The one entry of a parameter's state that `Optimizer.load_state_dict` knows by name.
_STEP = "step"


def is_optimizer_class(cls: type) -> bool:
    """Whether `cls` is an optimizer, or a wrapper that acts as one without deriving from it."""
    if issubclass(cls, (Optimizer, nn.Module, LRScheduler)):
        return issubclass(cls, Optimizer)
    return _defines(cls, "step") and (_defines(cls, "zero_grad") or _defines(cls, "param_groups"))


def _defines(cls: type, name: str) -> bool:
    return classes.class_attribute(cls, name) is not None


def is_wrapper(optimizer: Any) -> bool:
    """Whether the optimizer holds another optimizer, as Lookahead and SAM do."""
    own = list(attributes(optimizer).values())
    listed = (v.values() if type(v) is dict else v for v in own if type(v) in (dict, list, tuple))
    firsts = (item for items in listed for item in itertools.islice(items, 1))
    return any(is_optimizer_class(type(value)) for value in (*own, *firsts))


def was_constructed(attributes: dict[str, Any]) -> bool:
    """Whether `Optimizer.__init__` has run. If not, `__setstate__` would break the whole class."""
    return "defaults" in attributes and not attributes.keys().isdisjoint(HOOK_TABLES)


def has_torchs_loader(optimizer: Any) -> bool:
    """Whether the optimizer loads a state dict by torch's own code, with no override or hook."""
    tables = ("pre", "post")
    hooks = (vars(optimizer).get(f"_optimizer_load_state_dict_{when}_hooks") for when in tables)
    return type(optimizer).load_state_dict is Optimizer.load_state_dict and not any(hooks)


def fixed_tensors(optimizer: Any) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor that must keep its dtype, and whether it must keep its device too."""
    own = vars(optimizer)
    state = own.get("state", {})
    for group in own.get("param_groups", ()):
        on_host = counts_on_host(optimizer, group)
        for setting in group.values():
            for value in setting if type(setting) is tuple else (setting,):
                if isinstance(value, Tensor):
                    yield value, on_host and value.is_cpu
        for parameter in group.get("params", ()):
            entries = state.get(parameter)
            if not isinstance(entries, dict):
                continue
            for name, value in entries.items():
                if is_counter(name, value, parameter):
                    # Another library may add a tensor on the device to its scalars.
                    is_torchs = name == _STEP or classes.is_torch(type(optimizer).step.__module__)
                    yield value, on_host and value.is_cpu and is_torchs


def counts_on_host(optimizer: Any, group: dict[str, Any]) -> bool:
    """Whether the group's counters are on the CPU. ASGD's, fused and capturable ones are not."""
    return not (group.get("capturable") or group.get("fused") or is_a(optimizer, ASGD))


def converted_state(name: object, state: Tensor, old: Tensor, new: Tensor, on_host: bool) -> Tensor:
    """An entry of the state of the parameter `old`, in the dtype and device that `new` needs."""
    if is_counter(name, state, old):
        return state if state.is_cpu and on_host else state.to(new.device)
    return state.to(new.device, new.dtype if state.dtype == old.dtype else state.dtype)


def is_counter(name: object, value: object, parameter: Tensor) -> bool:
    """Whether an entry of a parameter's state is a single number, not one value per element."""
    if not isinstance(value, Tensor) or value.numel() != 1:
        return False
    is_alike = (value.shape, value.dtype, value.device) == (
        parameter.shape,
        parameter.dtype,
        parameter.device,
    )
    return name == _STEP or (value.dim() == 0 and not is_alike)


def rekeyed(value: Any, new_ids: Callable[[int], int]) -> Any:
    """A dict or a set that is keyed by parameters' `id`s, with each key mapped by `new_ids`."""
    if not is_a(value, (dict, set)) or not any(type(k) is int and new_ids(k) != k for k in value):
        return value
    keys = [new_ids(key) if type(key) is int else key for key in value]
    return dict(zip(keys, value.values(), strict=True)) if is_a(value, dict) else set(keys)
