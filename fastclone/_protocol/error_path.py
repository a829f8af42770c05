"""Finds where in the source a copy failed."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Iterator
from typing import Any

from .. import _graph
from .._errors import Refusal
from .copier import Copier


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
        in_copier = frame.f_globals.get("__name__") in (Copier.__module__, copy.__name__)
        if in_copier and "x" in frame.f_locals:
            yield frame.f_locals["x"]
