"""Stands in for the hooks that a framework lacks."""

from __future__ import annotations

import functools
from collections.abc import Callable


def surround(owner: object, name: str, around: Callable[..., object]) -> None:
    """From now on `owner.name(...)` calls `around(owner, the method, ...)`. Its class is intact."""
    method = getattr(owner, name)
    if getattr(method, "func", None) != around:
        # A partial can be pickled with its owner, which a closure cannot.
        wrapper = functools.partial(around, owner, method)
        setattr(owner, name, functools.update_wrapper(wrapper, method))
