"""Copies that bypass a class's hooks, for both `clone`'s shortcut and its general path."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from .. import _graph
from .._internals import dynamo
from .._protocol.copier import Copier


class StructureCopier(Copier):
    # By a module's `id`, the parts that are not in its `__dict__`, as the survey has read them.
    hidden: dict[int, dict[str, Any]]

    def copy_structure(self, x: Any, into: Any = None, without: Collection[str] = ()) -> Any:
        """Copies attributes and slots as they are."""
        y = self.memo[id(x)] = object.__new__(type(x)) if into is None else into
        own = _graph.attributes(x).copy()
        for name in without:
            own.pop(name, None)
        slots = [(slot, value) for slot, value in _graph.slots(x) if slot.__name__ not in without]
        self.resume_survey([own, slots] if slots else own)
        copy_part, attributes = self.copy, _graph.attributes(y)
        attributes.update(copy_part(own))
        for slot, value in slots:
            slot.__set__(y, copy_part(value))
        dynamo.update_wrapper_id(x, y, attributes)
        return y

    def copy_partial(self, x: functools.partial[Any]) -> Any:
        """Copies a partial that has no attributes, as its reducer would."""
        y: Any = functools.partial(len)
        self.memo[id(x)] = y
        self.resume_survey(parts := [x.func, x.args, x.keywords])
        y.__setstate__((*self.copy(parts), None))
        return y
