"""The random generators of torch, NumPy and Python."""

from __future__ import annotations

import copy
import random
import types
from typing import Any

import torch

from .._graph import interface
from .._pipeline.cloner import Cloner
from .._restore.plan import Plan

_NUMPYS = ("numpy.random.Generator", "numpy.random.RandomState", "numpy.random.BitGenerator")


@interface.copy.register("torch.Generator")
def copy_generator(cloner: Cloner, x: Any) -> Any:
    """With no option applied: its state is a tensor that must stay on the CPU."""
    return copy.deepcopy(x)


@interface.restore.register("torch.Generator", "random.Random", *_NUMPYS)
def rewind(plan: Plan, path: str, live: Any, saved: Any) -> bool:
    if type(live) is not type(saved):
        return False
    try:
        _set_state(copy.deepcopy(live), saved)
    except (RuntimeError, TypeError, ValueError) as error:
        plan.problems.append((path, f"it cannot take the snapshot's state ({error})"))
    plan.later(_set_state, live, saved)
    return True


@interface.global_state.register("types.ModuleType")
def global_generator(module: types.ModuleType) -> Any:
    """What the functions of `random`, `numpy.random` and `torch.random` draw from."""
    if module is random:
        return vars(module)["seed"].__self__
    if module.__name__ in ("numpy", "numpy.random"):
        return (module.random if module.__name__ == "numpy" else module).mtrand._rand
    # An accelerator has none until it has been started.
    if module in (torch, torch.random):
        on_devices = getattr(torch.get_device_module(), "default_generators", ())
        return (torch.default_generator, *on_devices)
    return torch.cuda.default_generators if module is torch.cuda else None


def _set_state(live: Any, saved: Any) -> None:
    if isinstance(live, random.Random):
        live.setstate(saved.getstate())
    elif isinstance(live, torch.Generator):
        live.set_state(saved.get_state())
    elif hasattr(live, "set_state"):
        live.set_state(saved.get_state(legacy=False))
    else:
        getattr(live, "bit_generator", live).state = getattr(saved, "bit_generator", saved).state
