"""Copy PyTorch models quickly, and correctly."""

import typing as _typing

from ._deepcopy import deepcopy
from ._internals import forks as _forks
from ._patch import patch, unpatch
from ._version import __version__ as __version__

if _typing.TYPE_CHECKING:
    from ._audit import audit
    from ._average import average
    from ._clone import clone, clones, shared_clone
    from ._ema import EMA
    from ._errors import CloneError
    from ._info import empty_cache, info
    from ._inplace import copy_into, ema_update, swap
    from ._select import frozen
    from ._snapshot import Snapshot

__all__ = [
    "EMA",
    "CloneError",
    "Snapshot",
    "audit",
    "average",
    "clone",
    "clones",
    "copy_into",
    "deepcopy",
    "ema_update",
    "empty_cache",
    "frozen",
    "info",
    "patch",
    "shared_clone",
    "swap",
    "unpatch",
]

# The module that defines each public name. It is imported on first use, so that a program which
# only patches `copy.deepcopy` starts quickly.
_DEFINED_IN = {
    "CloneError": "_errors",
    "EMA": "_ema",
    "Snapshot": "_snapshot",
    "audit": "_audit",
    "average": "_average",
    "clone": "_clone",
    "clones": "_clone",
    "copy_into": "_inplace",
    "ema_update": "_inplace",
    "empty_cache": "_info",
    "frozen": "_select",
    "info": "_info",
    "shared_clone": "_clone",
    "swap": "_inplace",
}

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _DEFINED_IN:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_forks.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
