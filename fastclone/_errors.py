"""The package's exceptions, and how errors and warnings are worded."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from typing import Any

_NOTE_PREFIX = "fastclone: "


class CloneError(RuntimeError):
    """A copy that cannot be made. `path` names the culprit as a selector would."""

    __module__ = "fastclone"

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class Refusal(TypeError):
    """Raised where an object is found to be uncopyable; becomes a CloneError with its path."""

    def __init__(self, reason: str, way_out: str = "", culprit: object = None) -> None:
        super().__init__(reason)
        # Needed only where it is not the object being rebuilt.
        self.culprit = culprit
        self.way_out = way_out


def show(path: str) -> str:
    return repr(path) if path else "the object itself"


def set_note(error: BaseException, note: str) -> None:
    """Replaces the note of a nested call, whose path starts further in."""
    with contextlib.suppress(AttributeError, TypeError):
        notes = [n for n in getattr(error, "__notes__", ()) if not str(n).startswith(_NOTE_PREFIX)]
        error.__notes__ = [*notes, _NOTE_PREFIX + note]


def where(path: str, culprit: object) -> str:
    return f"{show(path)} ({type(culprit).__qualname__})"


def warn_caller(message: str) -> None:
    """Warns from the first frame outside this package."""
    package, level = os.path.dirname(__file__) + os.sep, 1
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"fastclone: {message}", stacklevel=level)
