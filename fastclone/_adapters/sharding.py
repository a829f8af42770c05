"""Finds each rank's own shards in DTensor and FSDP2 models, and refuses the schemes that hide them.

Nothing here communicates or imports torch.distributed, and every verdict rests on what all ranks
know alike, so no rank is left waiting for another.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from .handles import derives_from

FSDP2 = "torch.distributed.fsdp._fully_shard"

_FSDP1_ADVICE = (
    "FSDP1 keeps its weights in flat parameters that cannot be copied on one rank",
    "Use fully_shard (FSDP2), or copy the model before wrapping it and fill it from a state dict.",
)
_ZERO3_ADVICE = (
    "DeepSpeed ZeRO-3 has partitioned it",
    "Copy the model before deepspeed.initialize, and fill it from a gathered state dict "
    "(deepspeed.zero.GatheredParameters).",
)


def is_dtensor(cls: type) -> bool:
    return cls is not Tensor and derives_from(cls, "torch.distributed.tensor", "DTensor")


def is_fsdp2(cls: type) -> bool:
    return derives_from(cls, f"{FSDP2}._fully_shard", "FSDPModule")


def is_fsdp1(cls: type) -> bool:
    return derives_from(cls, "torch.distributed.fsdp", "FullyShardedDataParallel")


def any_partitioned(tensors: Iterable[Any]) -> bool:
    return any(map(hasattr, tensors, itertools.repeat("ds_id")))


def refusal(obj: Any) -> tuple[str, str] | None:
    """Why this module or tensor cannot be copied, and what to do instead."""
    cls = type(obj)
    if is_fsdp1(cls) or derives_from(cls, "torch.distributed.fsdp._flat_param", "FlatParameter"):
        return _FSDP1_ADVICE
    if issubclass(cls, Tensor) and "ds_id" in vars(obj):
        return _ZERO3_ADVICE
    return None


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def managed_parameters(modules: Iterable[Any]) -> Iterator[Any]:
    """FSDP2's record of each parameter of these FSDP2 modules."""
    return (record for module in modules for g in _groups(module) for record in g.fsdp_params)


def shards_of_gathered(modules: Iterable[Any]) -> dict[int, Any]:
    """Around a forward pass FSDP2 swaps each shard for a temporary. Maps its `id` to the shard."""
    return {
        id(temporary): record.sharded_param
        for module in modules
        for group in _groups(module)
        if not group.is_sharded
        for record in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (temporary := getattr(record, name, None)) is not None
    }


def reshard(modules: Iterable[Any]) -> None:
    """Lets go of gathered parameters, so that the next forward pass gathers the new values."""
    for module in modules:
        for group in _groups(module):
            if group._all_gather_result is not None:
                group.wait_for_unshard()
            group._to_sharded()


def mismatch(target: Any, source: Any) -> str | None:
    """For two tensors of one shape, at least one a DTensor: why their shards do not line up."""
    if type(target) is not type(source) and is_dtensor(type(target)) != is_dtensor(type(source)):
        sharded, whole = ("target", "source") if is_dtensor(type(target)) else ("source", "target")
        return (
            f"a DTensor in the {sharded} but a whole tensor in the {whole}. Shard both alike, "
            "or convert with distribute_tensor or full_tensor, which communicate"
        )
    ours, theirs = target._spec, source._spec
    if ours.mesh is not theirs.mesh and ours.mesh != theirs.mesh:
        return (
            f"on mesh {ours.mesh} in the target, but {theirs.mesh} in the source. Shard both over "
            "one mesh, or go through torch.distributed.checkpoint"
        )
    if ours.placements != theirs.placements:
        return (
            f"placements {ours.placements} in the target, but {theirs.placements} in the source. "
            "Shard both alike, or redistribute the source first"
        )
    return None


def local(tensor: Any) -> Any:
    return tensor._local_tensor


def localize(targets: list[Any], sources: list[Any]) -> list[Tensor] | None:
    """Replaces DTensors by their shards, and returns the targets replaced. None on a mismatch."""
    sharded = set(filter(is_dtensor, {*map(type, targets), *map(type, sources)}))
    replaced = []
    for position, (target, source) in enumerate(
        zip(targets, sources, strict=True) if sharded else ()
    ):
        if type(target) in sharded or type(source) in sharded:
            if mismatch(target, source) or target._spec.shape != source._spec.shape:
                return None
            targets[position], sources[position] = local(target), local(source)
            if target is not source:
                replaced.append(target)
    return replaced
