"""Finds each rank's own shards in DTensor and FSDP2 models, and refuses the schemes that hide them.

Nothing here communicates or imports torch.distributed, and every verdict rests on what all ranks
know alike, so no rank is left waiting for another.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from ..._internals.handles import derives_from

FSDP2 = "torch.distributed.fsdp._fully_shard"
MODULE_STATES = "torch.distributed._composable_state"

_FSDP1_ADVICE = (
    "FSDP1 keeps its weights in flat parameters that cannot be copied on one rank",
    "Use fully_shard (FSDP2), or copy the model before wrapping it and fill it from a state dict.",
)
_ZERO3_ADVICE = (
    "DeepSpeed ZeRO-3 has partitioned it",
    "Copy the model before deepspeed.initialize, and fill it from a gathered state dict "
    "(deepspeed.zero.GatheredParameters).",
)
# The attribute that each scheme sets on the parameters that it has taken over.
MARKS = {"_fsdp_flattened": _FSDP1_ADVICE, "ds_id": _ZERO3_ADVICE}


def is_dtensor(cls: type) -> bool:
    return cls is not Tensor and derives_from(cls, "torch.distributed.tensor", "DTensor")


def is_fsdp2(cls: type) -> bool:
    return derives_from(cls, f"{FSDP2}._fully_shard", "FSDPModule")


def is_fsdp1(cls: type) -> bool:
    return derives_from(cls, "torch.distributed.fsdp", "FullyShardedDataParallel")


def any_partitioned(tensors: Collection[Any]) -> bool:
    return any(any(map(hasattr, tensors, itertools.repeat(mark))) for mark in MARKS)


def obstacle(obj: Any) -> tuple[str, str] | None:
    """Why this module or tensor cannot be copied, and what to do instead."""
    if issubclass(type(obj), Tensor):
        return next((advice for mark, advice in MARKS.items() if mark in vars(obj)), None)
    return _FSDP1_ADVICE if is_fsdp1(type(obj)) else None


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def managed_parameters(modules: Iterable[Any]) -> Iterator[Any]:
    """FSDP2's record of each parameter of these FSDP2 modules."""
    return (record for module in modules for g in _groups(module) for record in g.fsdp_params)


def holders(record: Any) -> list[tuple[Any, str]]:
    """Each module that has this managed parameter, and its name for it."""
    info = record._module_info
    ties = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *ties]


def enclosing(root: Any) -> list[Any]:
    """The FSDP2 modules above `root` that have gathered some parameter of it.

    A module does not know its parent, so this goes through torch's table of all such modules.
    """
    states = sys.modules.get(MODULE_STATES)
    if states is None or not states._module_state_mapping or is_fsdp2(type(root)):
        return []
    gathered = [
        module
        for module in list(states._module_state_mapping)
        if is_fsdp2(type(module)) and not all(group.is_sharded for group in _groups(module))
    ]
    inside = set(map(id, root.modules())) if gathered else set()
    return [
        module
        for module in gathered
        if id(module) not in inside
        and any(id(m) in inside for r in managed_parameters([module]) for m, _ in holders(r))
    ]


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
        # The next gather would wait for this event alone, and not for the writes that followed it.
        module._get_fsdp_state()._state_ctx.post_optim_event = None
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
    if getattr(ours, "shard_order", None) != getattr(theirs, "shard_order", None):
        return (
            f"sharded in the order {ours.shard_order} in the target, but {theirs.shard_order} in "
            "the source. Shard both alike, or redistribute the source first"
        )
    return None


def local(tensor: Any) -> Any:
    """This rank's shard, once a collective that is still filling it has finished."""
    shard = tensor._local_tensor
    is_pending = type(shard) is not Tensor and derives_from(
        type(shard), "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
    )
    return shard.trigger_wait() if is_pending else shard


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
