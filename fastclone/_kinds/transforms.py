"""The transforms of `torch.distributions`, whose own copy forgets what an inverse inverts."""

from __future__ import annotations

import weakref
from typing import Any

from .._graph.kind import Kind
from .._internals import classes
from .._pipeline.cloner import Cloner


class Transform(Kind, of=["torch.distributions.Transform"]):
    yields_to = classes.STATE_HOOKS

    def copy(self, cloner: Cloner, x: Any) -> Any:
        y = cloner.copy_structure(x)
        # A transform refers weakly to its inverse, and makes a new one when it has none.
        if type(vars(y).get("_inv")) is weakref.ref and y._inv is x._inv:
            y._inv = None
        return y
