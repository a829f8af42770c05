"""`patch` and `unpatch`: make `copy.deepcopy` itself take fastclone's path.

The function's code is swapped, not its name rebound, so that every `from copy import deepcopy`
follows.
"""

from __future__ import annotations

import copy
import functools
import types

from . import _native
from ._adapters import dynamo, stock
from ._deepcopy import deepcopy, standard_deepcopy

# It runs in the namespace of `copy`. Copying an atom takes the standard library less than a call.
# One line, because tracebacks show the text of copy.py: this way, the function's own `def`.
_TRAMPOLINE = (
    "def deepcopy({parameters}): "
    "return x if memo is None and type(x) in _fastclone_atoms else _fastclone_deepcopy(x, memo)"
)

_function = stock.DEEPCOPY


@functools.cache
def _trampoline() -> types.CodeType:
    original = standard_deepcopy.__code__
    parameters = ", ".join(original.co_varnames[: original.co_argcount])
    module = compile(_TRAMPOLINE.format(parameters=parameters), original.co_filename, "exec")
    code = next(c for c in module.co_consts if isinstance(c, types.CodeType))
    code = code.replace(co_firstlineno=original.co_firstlineno)
    dynamo.never_compile(code)
    # These stay after `unpatch`, for calls that are still running in other threads.
    vars(copy).update(_fastclone_atoms=stock.ATOMS, _fastclone_deepcopy=deepcopy)
    return code


def is_patched() -> bool:
    return "_fastclone_deepcopy" in _function.__code__.co_names


class _Restorer:
    """Puts back, at the end of a `with` block, the state from before `patch` was called."""

    def __init__(self, previous: types.CodeType) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _function.__code__ = self._previous


def patch() -> _Restorer:
    """Sends every `copy.deepcopy` in the process through `fastclone.deepcopy`.

    It takes effect at once. In a `with` statement, it lasts until the block ends.
    """
    _native.load()
    restorer = _Restorer(_function.__code__)
    _function.__code__ = _trampoline()
    return restorer


def unpatch() -> None:
    """Gives `copy.deepcopy` its own code back."""
    if is_patched():
        _function.__code__ = standard_deepcopy.__code__
