"""Optimizers: how to tell one, how they load, and which of their tensors are not weights."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..._graph import CONTAINERS, attributes, bytecode, interface, is_a
from ..._internals import classes

_HOST_COUNTERS = ("step", "mu_product")
_DEVICE_COUNTERS = ("eta", "mu")


def is_optimizer_class(cls: type) -> bool:
    """Not every wrapper derives from `Optimizer`."""
    if issubclass(cls, (Optimizer, nn.Module, LRScheduler)):
        return issubclass(cls, Optimizer)
    return _defines(cls, "step") and (_defines(cls, "zero_grad") or _defines(cls, "param_groups"))


@classes.per_class
def has_step(cls: type) -> bool:
    """Or a method such as `step_and_update_lr`, or a `__getattr__` that may find one."""
    names = (name for base in classes.bases_of(cls) for name in classes.namespace_of(base))
    is_other_kind = issubclass(cls, (nn.Module, Tensor, type, types.ModuleType, *CONTAINERS))
    return not is_other_kind and any(n.startswith("step") or n == "__getattr__" for n in names)


@classes.per_class
def _may_call_step(cls: type) -> bool:
    """Tells a wrapper from a scheduler, which only sets the optimizer's rates."""
    methods = (method for base in classes.bases_of(cls) for method in bytecode.methods_of(base))
    calls = _defines(cls, "__getattr__") or any("step" in method.attributes for method in methods)
    return is_optimizer_class(cls) or (calls and not issubclass(cls, LRScheduler))


def _defines(cls: type, name: str) -> bool:
    return classes.class_attribute(cls, name) is not None


def is_or_lists_optimizer(value: Any) -> bool:
    items = value.values() if type(value) is dict else value
    listed = itertools.islice(items, 1) if type(value) in (dict, list, tuple) else [value]
    return any(is_optimizer_class(type(item)) for item in listed)


def holds_an_optimizer(obj: Any) -> bool:
    """True for a wrapper, such as Lookahead or SAM, and for a scheduler."""
    return has_step(type(obj)) and any(map(is_or_lists_optimizer, attributes(obj).values()))


def steps_an_optimizer(obj: Any) -> bool:
    return holds_an_optimizer(obj) and _may_call_step(type(obj))


def is_wrapper(obj: Any) -> bool:
    return is_optimizer_class(type(obj)) and steps_an_optimizer(obj)


def is_hook_table(name: str) -> bool:
    return name.startswith("_optimizer_") and name.endswith("_hooks")


@interface.hook_tables.register("torch.optim.Optimizer")
def hook_tables(optimizer: Optimizer) -> list[tuple[str, Any]]:
    return [(n, table) for n, table in vars(optimizer).items() if is_hook_table(n) and table]


def was_constructed(attributes: dict[str, Any]) -> bool:
    """Whether `Optimizer.__init__` has run. If not, `__setstate__` would break the whole class."""
    return "defaults" in attributes and any(map(is_hook_table, attributes))


def has_torchs_loader(optimizer: Any) -> bool:
    """Whether it takes a state dict as it is, with no code of anyone else's."""
    tables = ("pre", "post")
    hooks = (vars(optimizer).get(f"_optimizer_load_state_dict_{when}_hooks") for when in tables)
    return type(optimizer).load_state_dict is Optimizer.load_state_dict and not any(hooks)


@interface.fixed_tensors.register("torch.optim.Optimizer")
def counters(optimizer: Any) -> Iterator[tuple[Tensor, bool]]:
    """Each tensor that must keep its type, and whether it stays on its device too."""
    own = vars(optimizer)
    state = own.get("state", {})
    for group in own.get("param_groups", ()):
        on_host = counts_on_host(group)
        for setting in group.values():
            for value in setting if type(setting) is tuple else (setting,):
                if isinstance(value, Tensor):
                    yield value, on_host and value.is_cpu
        for parameter in group.get("params", ()):
            entries = state.get(parameter)
            for name, value in entries.items() if isinstance(entries, dict) else ():
                if is_counter(name, value):
                    yield value, on_host and value.is_cpu and name in _HOST_COUNTERS


def counts_on_host(group: dict[str, Any]) -> bool:
    """ASGD always keeps its counters beside the parameter, and others do when asked."""
    is_asgd = "t0" in group and "lambd" in group
    return not (group.get("capturable") or group.get("fused") or is_asgd)


def suited(name: object, state: Tensor, old: Tensor, new: Tensor, group: dict[str, Any]) -> Tensor:
    """An entry of the state of the parameter `old`, in the type and place that `new` needs."""
    if is_counter(name, state):
        stays = state.is_cpu and name in _HOST_COUNTERS and counts_on_host(group)
        return state if stays else state.to(new.device)
    if state.dim() == 0 and old.dim() > 0:
        return state if state.is_cpu else state.to(new.device)
    return state.to(new.device, new.dtype if state.dtype == old.dtype else state.dtype)


def is_counter(name: object, value: object) -> bool:
    """Whether this entry of a parameter's state counts steps, or follows from their number."""
    is_scalar = isinstance(value, Tensor) and value.dim() <= 1 and value.numel() == 1
    return is_scalar and name in _HOST_COUNTERS + _DEVICE_COUNTERS


def rekeyed(value: Any, new_ids: Callable[[int], int]) -> Any:
    """A dict or a set that knows parameters by their `id`, with the `id` of another for each."""
    if not is_a(value, (dict, set)) or not any(type(k) is int and new_ids(k) != k for k in value):
        return value
    keys = [new_ids(key) if type(key) is int else key for key in value]
    return dict(zip(keys, value.values(), strict=True)) if is_a(value, dict) else set(keys)
