"""The random generators of torch, NumPy and Python, whose state a restore puts back."""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable
from typing import Any

import torch

from .._internals.handles import derives_from


def is_generator(obj: object) -> bool:
    cls = type(obj)
    return issubclass(cls, (torch.Generator, random.Random)) or any(
        derives_from(cls, "numpy.random", name)
        for name in ("Generator", "RandomState", "BitGenerator")
    )


def rewind(live: Any, saved: Any) -> Callable[[], object]:
    """What puts `live` in the state of `saved`. Raises now if that would fail."""
    _set_state(copy.deepcopy(live), saved)
    return functools.partial(_set_state, live, saved)


def _set_state(live: Any, saved: Any) -> None:
    if isinstance(live, random.Random):
        live.setstate(saved.getstate())
    elif isinstance(live, torch.Generator):
        live.set_state(saved.get_state())
    elif hasattr(live, "set_state"):
        live.set_state(saved.get_state(legacy=False))
    else:
        getattr(live, "bit_generator", live).state = getattr(saved, "bit_generator", saved).state
