"""DTensors in checkpoints. Unlike the rest of fastclone, these calls need every rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._internals import classes, forks

_PACKAGE = "torch.distributed.tensor"


def is_sharded(value: Any) -> bool:
    return classes.derives_from(type(value), f"{_PACKAGE}.DTensor")


def local(value: Any) -> Any:
    return value.to_local() if is_sharded(value) else value


def gathered(state: Mapping[str, Any], keeps: bool) -> dict[str, Any]:
    """Whole tensors on the CPU, gathered in turn. The result is empty on a rank without `keeps`."""
    whole = {}
    for name, value in state.items():
        if is_sharded(value):
            # An offloaded shard must first go where the mesh communicates.
            value = value.detach().to(value.device_mesh.device_type).full_tensor()
        if keeps:
            whole[name] = value.cpu() if isinstance(value, torch.Tensor) else value
    return whole


def sharded_like(target: Any, value: Any) -> Any:
    """This rank's part of a whole tensor, if the target is sharded."""
    if not is_sharded(target) or is_sharded(value):
        return value
    distribute = forks.import_module(_PACKAGE).distribute_tensor
    return distribute(value, target.device_mesh, target.placements, src_data_rank=None)


def holds_on_every_rank(verdict: bool, values: Iterable[Any]) -> bool:
    """Joins the verdicts that the ranks have reached, each on its own shards of the values."""
    for mesh in dict.fromkeys(value.device_mesh for value in values if is_sharded(value)):
        vote = torch.tensor(int(verdict), device=mesh.device_type)
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group)
        verdict = bool(vote)
    return verdict
