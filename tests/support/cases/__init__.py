"""Tiny objects that stress model copying, after faults that PyTorch users report.

`case_<name>()` builds the object to copy, and its docstring states the right result.
`check_<name>(src, dup)` asserts that result; a case with no check of its own takes
`check_default`. Checks change both objects, so each use builds afresh:

    with cases.built(name) as source:
        cases.check(name, source, cases.copy_of(name, source, copier))
"""

import contextlib
import warnings

import torch

from ..distributed import scoped_group
from . import handles, modules, parameters, references
from .common import TOKENS, Net, X, check_default, tiny_lm

__all__ = [
    "CASES",
    "TOKENS",
    "Net",
    "X",
    "built",
    "check",
    "check_default",
    "copy_of",
    "run",
    "tiny_lm",
]


def _named(prefix):
    return {
        name.removeprefix(prefix): function
        for module in (references, parameters, handles, modules)
        for name, function in vars(module).items()
        if name.startswith(prefix)
    }


CASES = _named("case_")
_CHECKS = _named("check_")
# Entered around the copy only.
_CONTEXTS = {"inference_mode": torch.inference_mode}


@contextlib.contextmanager
def built(name):
    """The case's object. Skips if a library is absent, and ends any process group afterwards."""
    with scoped_group():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Several cases use what torch has deprecated.
            torch.manual_seed(0)
            source = CASES[name]()
        yield source


def copy_of(name, source, copier):
    with _CONTEXTS.get(name, contextlib.nullcontext)():
        return copier(source)


def check(name, source, copy):
    _CHECKS.get(name, check_default)(source, copy)


def run(name, copier):
    """Builds, copies and checks: ("WORKS", "RAISES", "WRONG" or "BREAKS_LATER", a detail)."""
    with built(name) as source:
        try:
            copy = copy_of(name, source, copier)
        except Exception as error:
            return "RAISES", _brief(error)
        try:
            check(name, source, copy)
        except AssertionError as error:
            return "WRONG", str(error)
        except Exception as error:
            return "BREAKS_LATER", _brief(error)
    return "WORKS", ""


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:110]}"
