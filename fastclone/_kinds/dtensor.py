"""DTensor. Each rank copies and writes its own shard, with no communication."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from .._errors import Refusal
from .._graph.kind import Kind
from .._internals import classes
from .._pipeline.cloner import Cloner
from .._write.checks import shape_complaint

_DTENSOR = "torch.distributed.tensor.DTensor"
_PENDING = "torch.distributed._functional_collectives.AsyncCollectiveTensor"


def _local(tensor: Any) -> Any:
    """This rank's shard, once a collective that is still filling it has finished."""
    shard = tensor._local_tensor
    is_pending = type(shard) is not Tensor and classes.derives_from(type(shard), _PENDING)
    return shard.trigger_wait() if is_pending else shard


class DTensor(Kind, of=[_DTENSOR]):
    def fixed_tensors(self, obj: Any) -> tuple[()]:
        """No tensor is fixed: a DTensor's shard is an ordinary tensor, which can be cast."""
        return ()

    def copy_wrapper(self, cloner: Cloner, x: Any) -> Any:
        """Copies this rank's shard, and wraps it with the same placements."""
        shard, spec = cloner.copy(_local(x)), copy.copy(x._spec)
        if shard.dtype != spec.tensor_meta.dtype:
            spec.tensor_meta = spec.tensor_meta._replace(dtype=shard.dtype)
        return type(x)(shard, spec, requires_grad=shard.requires_grad)

    def before_write(self, tensor: Any) -> None:
        """A shard that FSDP2 has offloaded may still be on its way to the device."""
        shard, device_type = tensor._local_tensor, tensor._spec.mesh.device_type
        if device_type != "cpu" and shard.is_cpu and shard.is_pinned():
            torch.get_device_module(device_type).current_stream().synchronize()

    def shards(self, target: Any, source: Any) -> tuple[Tensor, Tensor]:
        if type(target) is not type(source):
            is_sharded = [classes.derives_from(type(t), _DTENSOR) for t in (target, source)]
            if not all(is_sharded):
                sharded, whole = ("target", "source") if is_sharded[0] else ("source", "target")
                raise Refusal(
                    f"a DTensor in the {sharded} but a whole tensor in the {whole}. Shard both "
                    "alike, or convert with distribute_tensor or full_tensor, which communicate"
                )
        ours, theirs = target._spec, source._spec
        if ours.shape != theirs.shape:
            raise Refusal(shape_complaint([ours.shape], [theirs.shape]))
        if ours.mesh is not theirs.mesh and ours.mesh != theirs.mesh:
            raise Refusal(
                f"on mesh {ours.mesh} in the target, but {theirs.mesh} in the source. Shard both "
                "over one mesh, or go through torch.distributed.checkpoint"
            )
        for field, words in (("placements", "placements"), ("shard_order", "sharded in the order")):
            if (old := getattr(ours, field, None)) != (new := getattr(theirs, field, None)):
                raise Refusal(
                    f"{words} {old} in the target, but {new} in the source. Shard both alike, or "
                    "redistribute the source first"
                )
        return _local(target), _local(source)
