"""Errors that say where in the source a copy failed."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from . import _graph, _rebuild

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


def locate(error: BaseException, root: object) -> tuple[str, Any]:
    """The path of what was being copied when `error` was raised, and that object.

    The traceback already records this, so a copy that succeeds pays nothing for it. An object
    that only a hook's state holds takes the path of its nearest holder.
    """
    trail = [root, *_objects_in_progress(error)]
    if isinstance(error, Refusal) and error.culprit is not None:
        trail.append(error.culprit)
    wanted = {id(obj) for obj in trail}
    paths: dict[int, str] = {}
    for path, obj in _graph.walk(root):
        if id(obj) in wanted:
            paths[id(obj)] = path
            if obj is trail[-1]:
                break
    return next(paths[id(obj)] for obj in reversed(trail) if id(obj) in paths), trail[-1]


def _objects_in_progress(error: BaseException) -> Iterator[Any]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        in_copier = frame.f_globals is vars(_rebuild) or frame.f_globals is vars(copy)
        if in_copier and "x" in frame.f_locals:
            yield frame.f_locals["x"]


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
