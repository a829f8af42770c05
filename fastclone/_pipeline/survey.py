"""The survey under `clone`'s rules."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import _graph, _native
from .._graph import overlap
from .._internals import classes, memory
from .index import Index, native_rules
from .tensors import TensorStage


class Survey:
    """Finds the tensors that a rebuild will reach, to batch them.

    Any others are copied one by one.
    """

    def __init__(self, index: Index, stage: TensorStage) -> None:
        self._index, self._real, self._gradient = index, index.real_parameters, stage.gradient
        core = _native.load()
        self._native = core and core.Survey(native_rules(core), False)

    def __call__(
        self, root: object, memo: dict[Any, Any], is_first: bool = False
    ) -> tuple[list[Tensor], list[Any]]:
        """The tensors and the plain arrays that copying `root` will reach."""
        index = self._index
        if is_first and index.is_plain:
            # There is no hook to stop at, so the survey would find just what the index has.
            return index.tensors, index.arrays
        if self._native is None:
            return [], []
        found: list[Tensor]
        found, stops, _ = self._native.scan(root, memo or None, False)
        # The copy of a TorchScript module is sure to reach all of its parts.
        while index.hidden and (scripted := [s for s in stops if id(s) in index.hidden]):
            stops = [stop for stop in stops if id(stop) not in index.hidden]
            parts = [list(index.hidden[id(module)].values()) for module in scripted]
            more, further, _ = self._native.scan(parts, memo or None, False)
            found, stops = found + more, stops + further
        if not stops and not self._real:
            return found, []
        arrays, stops = overlap.plain_arrays_apart(stops)
        unusual = [stop for stop in stops if _graph.is_a(stop, Tensor)]
        if self._real:
            unusual = [self._real.get(id(t), t) for t in (*found, *unusual)]
            found = []
        gradients = [self._gradient(t) for t in unusual if memory.is_wrapper(t)]
        unusual += (gradient for gradient in gradients if gradient is not None)
        return found + [data for tensor in unusual for data in _data(tensor)], arrays


def _data(tensor: Any) -> list[Tensor]:
    if classes.has_foreign_hook(type(tensor), "__deepcopy__"):
        return []
    if not memory.is_wrapper(tensor):
        return [tensor]
    return [
        value for _, value, is_public in _graph.parts(tensor) if is_public and type(value) is Tensor
    ]
