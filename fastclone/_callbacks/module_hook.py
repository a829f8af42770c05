"""Steps in just before a LightningModule's `on_save_checkpoint`, where no callback is called."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

_NAME = "on_save_checkpoint"


def is_overridden(module: Any) -> bool:
    """Whether the module has a hook other than Lightning's empty default."""
    return _NAME in vars(module) or sum(_NAME in vars(cls) for cls in type(module).__mro__) > 1


class StandIn:
    """Takes the first call of the hook in a `with` block. `function` finds the real hook back."""

    def __init__(self, module: Any, function: Callable[[dict[str, Any]], None]) -> None:
        self._module, self._function, self._own = module, function, vars(module).get(_NAME)

    def __enter__(self) -> None:
        setattr(self._module, _NAME, self)

    def __exit__(self, *_: object) -> None:
        vars(self._module).pop(_NAME, None)
        if self._own is not None:
            setattr(self._module, _NAME, self._own)

    def __call__(self, checkpoint: dict[str, Any]) -> None:
        self.__exit__()
        self._function(checkpoint)


@contextlib.contextmanager
def without_stand_in(module: Any) -> Iterator[None]:
    """For code that may copy the module, since a `StandIn` must be no part of a copy."""
    with contextlib.ExitStack() as stack:
        if isinstance(stand_in := vars(module).get(_NAME), StandIn):
            stand_in.__exit__()
            stack.callback(stand_in.__enter__)
        yield
