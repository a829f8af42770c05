"""The package's exceptions, and how errors and warnings are worded."""

from __future__ import annotations

import contextlib
import os
import sys
import types
import warnings
from collections.abc import Iterable
from typing import Any

import torch

_NOTE_PREFIX = "fastclone: "


class CloneError(RuntimeError):
    """Part of a source cannot be copied, or a source does not fit its target.

    The message gives the way out.

    Attributes:
        path (str): names the first culprit, as a selector would.
        paths (list[str]): names all of the parts that were refused together.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> model.batches = (row for row in torch.ones(3, 2))
        >>> try:
        ...     fastclone.clone(model)
        ... except fastclone.CloneError as error:
        ...     print(error.path, fastclone.clone(model, drop=error.path).batches)
        batches None
    """

    __module__ = "fastclone"

    def __init__(self, message: str, path: str = "", *others: str) -> None:
        super().__init__(message)
        self.path, self.paths = path, [path, *others]


class TooDeep(CloneError, RecursionError):
    def __init__(self, *_: object) -> None:
        super().__init__(
            "cannot copy this: it is nested too deeply, or a copy hook calls itself without end. "
            f"To go deeper, raise sys.setrecursionlimit() above {sys.getrecursionlimit():,}."
        )


class Refusal(TypeError):
    """Raised where an object is found to be uncopyable; becomes a CloneError with its path."""

    def __init__(self, reason: str, way_out: str = "", culprit: object = None) -> None:
        super().__init__(reason)
        # Given only if the uncopyable object is not the one being rebuilt.
        self.culprit = culprit
        self.way_out = way_out


def unknown_torch(missing: str) -> Refusal:
    return Refusal(
        f"in torch {torch.__version__} it has no {missing}",
        "Upgrade fastclone, or build a second model and load a state dict into it.",
    )


def require_fields(obj: object, fields: Iterable[str]) -> None:
    """Refuses `obj` if it lacks one of these private fields, as it may in a newer torch."""
    if unknown := sorted(set(fields) - vars(obj).keys()):
        raise unknown_torch(", ".join(unknown))


def wrong_type(wanted: str, given: object, way_out: str = "") -> TypeError:
    """`way_out` serves where what was given does not show what the caller meant."""
    hint = hint_for(given) or (way_out and f". {way_out}")
    return TypeError(f"{wanted}, not {type(given).__qualname__}{hint}")


def hint_for(given: object) -> str:
    """The step that is missing, for what is often passed in place of a model or its weights."""
    if isinstance(given, (str, os.PathLike)):
        return ". If it names a file, load that first, as with torch.load"
    if isinstance(given, type):
        return f". Pass an instance: {given.__name__}(...)"
    if isinstance(given, types.MethodType):
        return f". Call it: .{getattr(given, '__name__', 'method')}()"
    if hasattr(type(given), "__array_interface__"):
        return ". Convert it with torch.as_tensor"
    return ""


def show(path: str) -> str:
    return repr(path) if path else "the object itself"


def set_note(error: BaseException, note: str) -> None:
    """Sets fastclone's note on `error`, replacing a nested call's, whose path starts further in."""
    with contextlib.suppress(AttributeError, TypeError):
        notes = [n for n in getattr(error, "__notes__", ()) if not str(n).startswith(_NOTE_PREFIX)]
        error.__notes__ = [*notes, _NOTE_PREFIX + note]


def where(path: str, culprit: object) -> str:
    return f"{show(path)} ({type(culprit).__qualname__})"


def note_failed_loader(error: BaseException, path: str, loader: object) -> None:
    place = where(path, loader) if path else f"a {type(loader).__qualname__}"
    set_note(error, f"while loading {place}. The target is unchanged.")


def warn_caller(message: str) -> None:
    """Warns from the first frame outside this package."""
    package, level = os.path.dirname(__file__) + os.sep, 1
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"fastclone: {message}", stacklevel=level)
