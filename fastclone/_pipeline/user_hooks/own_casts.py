"""Lets a module that overrides `_apply` narrow its plain tensors, as it does under `.to()`."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ..._graph import is_a
from ..._internals import torch_nn
from ..batch import Request
from ..cloner import Context, Replica
from ..index import Index


def run_own_casts(context: Context, replica: Replica) -> None:
    options, stage, table = context.options, context.stage, replica.tensors
    if options.dtype is None:
        return
    plain = (t for t in context.index.tensors if type(t) is Tensor and id(t) in table)
    spared = {id(table[id(t)]) for t in plain if stage.is_spared(t)}
    if not spared:
        return
    # Each entry keeps the replaced tensor alive, so that no `id` is reused.
    narrowed: dict[int, tuple[Tensor, Tensor]] = {}

    def narrow(tensor: Tensor) -> Tensor:
        if id(tensor) in spared and id(tensor) not in narrowed:
            request = Request(tensor, options.dtype, None, Tensor, tensor.requires_grad)
            narrowed[id(tensor)] = tensor, options.copier([request], options.allocate)[0]
        return narrowed.get(id(tensor), (tensor, tensor))[1]

    shared = context.selection.shared
    for key, obj in Index(replica.result, shared).members.items():
        if is_a(obj, nn.Module) and key not in shared and torch_nn.has_own_apply(type(obj)):
            with torch.no_grad():
                torch_nn.apply_to_tensors(obj, narrow)
