"""Copy PyTorch models quickly, and correctly."""

import typing as _typing

from ._deepcopy import deepcopy
from ._internals import forks as _forks
from ._patch import patch, unpatch
from ._version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from ._audit import audit
    from ._clone import clone, clones, shared_clone
    from ._errors import CloneError
    from ._info import info
    from ._inplace import copy_into, ema_update
    from ._select import frozen
    from ._snapshot import Snapshot

__all__ = [
    "CloneError",
    "Snapshot",
    "audit",
    "clone",
    "clones",
    "copy_into",
    "deepcopy",
    "ema_update",
    "frozen",
    "info",
    "patch",
    "shared_clone",
    "unpatch",
]

# Loaded on first use, so that a program which only patches `copy.deepcopy` starts quickly.
_HOMES = {
    "CloneError": "_errors",
    "Snapshot": "_snapshot",
    "audit": "_audit",
    "clone": "_clone",
    "clones": "_clone",
    "copy_into": "_inplace",
    "ema_update": "_inplace",
    "frozen": "_select",
    "info": "_info",
    "shared_clone": "_clone",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_forks.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
