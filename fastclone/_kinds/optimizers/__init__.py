"""Optimizers, and the wrappers around them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..._graph.kind import Kind
from . import copying, restoring, state


class TorchOptimizer(Kind, of=["torch.optim.Optimizer"]):
    copies_every_attribute = True
    write_item = staticmethod(restoring.copy_into_optimizer)
    changed_by_loader = staticmethod(restoring.loaded_parts)

    def fixed_tensors(self, obj: Any) -> Iterable[tuple[Any, bool]]:
        return state.fixed_tensors(obj)

    def hook_tables(self, obj: Any) -> list[tuple[str, Any]]:
        return [(name, table) for name in state.HOOK_TABLES if (table := vars(obj).get(name))]


class AnyOptimizer(Kind, of=[state.is_optimizer_class]):
    steps_tensors = True
    yields_to = ("__deepcopy__", "__reduce_ex__", "__reduce__")
    copy = staticmethod(copying.copy_optimizer)
    restore = staticmethod(restoring.restore_optimizer)
