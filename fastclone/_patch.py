"""`patch` and `unpatch`: make `copy.deepcopy` itself take fastclone's path.

The function's code is swapped, not its name rebound, so that every `from copy import deepcopy`
follows.
"""

from __future__ import annotations

import ast
import copy
import functools
import types
from typing import ClassVar

from . import _native
from ._deepcopy import Step, begin, quick_classes, standard_deepcopy
from ._internals import dynamo, forks, stdlib

# The body of `fastclone.deepcopy`, inlined to run in the namespace of `copy`: calling that function
# would cost a frame at each level of nesting. Atoms return early, because the standard library
# copies one in less time than a call takes.
_TRAMPOLINE = """
def deepcopy({parameters}):
    if type(x) in _fastclone_atoms:
        return x if memo is None or {atoms_skip_the_memo} else memo.get(id(x), x)
    if memo is None and id(type(x)) in _fastclone_quick and type(x) not in _deepcopy_dispatch:
        if (y := getattr(x, "__deepcopy__", None)) is not None:
            return y({{}})
    y = _fastclone_begin(x, memo)
    if type(y) is _fastclone_Step:
        with y as step:
            y = step.finish(step.function(step.argument))
    return y
"""

_function = stdlib.DEEPCOPY


@functools.cache
def _trampoline() -> types.CodeType:
    original = standard_deepcopy.__code__
    parameters = ", ".join(original.co_varnames[: original.co_argcount])
    tree = ast.parse(
        _TRAMPOLINE.format(parameters=parameters, atoms_skip_the_memo=stdlib.ATOMS_SKIP_THE_MEMO)
    )
    # Tracebacks show the text of copy.py, so every node points at the original `def` line.
    line = original.co_firstlineno
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    module = compile(tree, original.co_filename, "exec")
    code = next(c for c in module.co_consts if isinstance(c, types.CodeType))
    dynamo.never_compile(code)
    # These names stay after `unpatch`, for calls that are still running in other threads.
    vars(copy).update(_fastclone_atoms=stdlib.ATOMS, _fastclone_quick=quick_classes)
    vars(copy).update(_fastclone_begin=begin, _fastclone_Step=Step)
    return code


def is_patched() -> bool:
    return "_fastclone_begin" in _function.__code__.co_names


class _Block:
    """The result of `patch`.

    The patch is permanent, unless a `with` statement enters this object.
    """

    # How many `with patch():` blocks are open, on all threads.
    open_blocks = 0
    # A count, boxed in a list, of the calls of `patch` that outlast the open blocks. `unpatch`
    # starts a new list.
    lasting_calls: ClassVar[list[int]] = [0]

    def __init__(self) -> None:
        # The end of the open blocks undoes a call that was made inside them.
        self._tally = [0] if _Block.open_blocks else _Block.lasting_calls
        self._tally[0] += 1

    def __enter__(self) -> None:
        with forks.importing:
            self._tally[0] -= 1
            self._tally = [1]
            _Block.open_blocks += 1
            _function.__code__ = _trampoline()

    def __exit__(self, *exception: object) -> None:
        with forks.importing:
            _Block.open_blocks -= 1
            if not _Block.open_blocks:
                stays = _Block.lasting_calls[0] > 0
                _function.__code__ = _trampoline() if stays else standard_deepcopy.__code__


def patch() -> _Block:
    """Sends every `copy.deepcopy` in the process through `fastclone.deepcopy`.

    It takes effect at once, also where a library has imported the name earlier, and lasts until
    `unpatch`. In a `with` statement, it lasts until that block, and any that overlap it on any
    thread, have ended, and the state before them returns. Calling it twice does no harm.

    Examples:
        >>> with fastclone.patch():
        ...     average = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
        >>> fastclone.info().patched
        False
    """
    _native.load()
    with forks.importing:
        _function.__code__ = _trampoline()
        return _Block()


def unpatch() -> None:
    """Gives `copy.deepcopy` its own code back.

    Examples:
        >>> _ = fastclone.patch()
        >>> fastclone.unpatch()
        >>> fastclone.info().patched
        False
    """
    with forks.importing:
        if not _Block.open_blocks:
            _Block.lasting_calls = [0]
        if is_patched():
            _function.__code__ = standard_deepcopy.__code__
