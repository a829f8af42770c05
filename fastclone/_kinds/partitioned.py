"""FSDP1 and DeepSpeed ZeRO-3, which hide each rank's part of a parameter, and so are refused."""

from __future__ import annotations

from types import MappingProxyType

from .._graph.kind import Kind

_FSDP1_ADVICE = (
    "FSDP1 keeps its weights in flat parameters that cannot be copied on one rank",
    "Use fully_shard (FSDP2), or copy the model before wrapping it and fill it from a state dict.",
)
_ZERO3_ADVICE = (
    "DeepSpeed ZeRO-3 has partitioned it",
    "Copy the model before deepspeed.initialize, and fill it from a gathered state dict "
    "(deepspeed.zero.GatheredParameters).",
)


class Fsdp1(Kind, of=["torch.distributed.fsdp.FullyShardedDataParallel"]):
    refusal = _FSDP1_ADVICE


class PartitionedTensor(Kind, of=["torch.Tensor"]):
    # Each library sets an attribute on the parameters that it has taken over.
    refused_attributes = MappingProxyType(
        {"_fsdp_flattened": _FSDP1_ADVICE, "ds_id": _ZERO3_ADVICE}
    )
