"""The private tables of `copy` and `copyreg`."""

from __future__ import annotations

import contextvars
import copy
import copyreg
import gc
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

# The function itself, even if another library has rebound the name `copy.deepcopy`.
DEEPCOPY: types.FunctionType = vars(copy)["_deepcopy_list"].__defaults__[0]

COPIERS: dict[type, Callable[[Any, Any], Any]] = vars(copy)["_deepcopy_dispatch"]
REDUCERS: dict[type, Any] = copyreg.dispatch_table

# What `copy.deepcopy` returns as it is, in this version of Python.
ATOMS: frozenset[type] = frozenset(
    vars(copy).get("_atomic_types")
    or (cls for cls, copier in COPIERS.items() if copier is COPIERS[int])
)
ATOMS_SKIP_THE_MEMO = sys.version_info >= (3, 14)

# What a reducer gives for an object that is made by `cls.__new__(cls, *arguments)`.
CALL_NEW: Callable[..., Any] = vars(copyreg)["__newobj__"]
slot_names: Callable[[type], list[str]] = vars(copyreg)["_slotnames"]


def of_this_thread(local: Any) -> dict[str, Any]:
    """This thread's attributes of a `threading.local`, which are in no `__dict__` of the object."""
    own: dict[str, Any] = threading.local.__getattribute__(local, "__dict__")
    return own


def context_value(obj: Any) -> Any:
    """The value of a `ContextVar`. None for anything else."""
    return obj.get(None) if type(obj) is contextvars.ContextVar else None


def cached_results(function: Any) -> list[Any]:
    """What a `functools.lru_cache` has stored, with its keys if it has a limit."""
    held = gc.get_referents(function)
    tables = (table for table in held if type(table) is dict and table is not vars(function))
    return [value for table in tables for value in table.values()] + [
        value for value in held if type(value) is not dict
    ]
