"""`GradScaler`, whose copy has its scale as a number until it is first used."""

from __future__ import annotations

from typing import Any

from .._graph.kind import Kind
from .._restore.objects import pair_parts
from .._restore.walk import Scope, Walk

# Each lazily made tensor, and the attribute that holds its initial value.
_LAZY = {"_scale": "_init_scale", "_growth_tracker": "_init_growth_tracker"}


class GradScaler(Kind, of=["torch.amp.GradScaler"]):
    def restore(self, walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
        """Fills the live tensors in place, as `update` may be called right after the restore."""
        pair_parts(walk, live, saved, Scope(), _LAZY.keys())
        for name, start in _LAZY.items():
            if (tensor := getattr(live, name, None)) is not None and hasattr(saved, start):
                walk.plan.later(tensor.fill_, getattr(saved, start))
