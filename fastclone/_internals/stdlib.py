"""The private tables of `copy` and `copyreg`."""

from __future__ import annotations

import copy
import copyreg
import sys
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
