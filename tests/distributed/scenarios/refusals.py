"""What cannot be done is refused alike on both ranks, before any write or collective."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from fastclone import CloneError, Snapshot, clone, copy_into, ema_update
from tests.distributed import kit
from tests.distributed.scenarios import each

UPDATES = {"copy_into": copy_into, "ema_update": lambda t, s: ema_update(t, s, decay=0.5)}


def _placed(placement, rows=4, mesh=None):
    tensors = {"fits": torch.randn(2), "weight": torch.randn(rows, 4)}
    if placement is not None:
        tensors["weight"] = distribute_tensor(tensors["weight"], mesh or kit.mesh(), [placement])
    return nn.ParameterDict({name: nn.Parameter(tensor) for name, tensor in tensors.items()})


MISMATCHES = {
    "placements": (lambda: _placed(Shard(1)), "placements.*redistribute"),
    "replicated": (lambda: _placed(Replicate()), "placements.*redistribute"),
    "mesh": (lambda: _placed(Shard(0), mesh=DeviceMesh("cpu", [1, 0])), "mesh.*one mesh"),
    "whole": (lambda: _placed(None), "whole tensor.*full_tensor"),
    # Rank 0 holds two rows of either, so only the global shape can tell it.
    "shape": (lambda: _placed(Shard(0), rows=3), "shape"),
}


@each(mismatch=MISMATCHES, update=UPDATES)
def shards_that_do_not_line_up(mismatch, update):
    build, advice = MISMATCHES[mismatch]
    models = _placed(Shard(0)), build()
    for target, source in (models, reversed(models)):
        before = kit.weights(target)
        with kit.on_this_rank(), pytest.raises(CloneError, match=advice) as caught:
            UPDATES[update](target, source)
        assert caught.value.path == "weight"
        assert_close(kit.weights(target), before, rtol=0, atol=0)


def whole_target_is_refused_even_while_the_source_is_gathered():
    model, reference = kit.pair(kit.shard)
    kit.evaluate(model)
    with pytest.raises(CloneError, match="a DTensor in the source") as caught:
        copy_into(reference, model)
    assert "head.weight" in str(caught.value)


def _assert_every_call_refuses(model, other, advice):
    calls = [lambda: clone(model), lambda: Snapshot(model)]
    for update in UPDATES.values():
        calls += [lambda u=update: u(model, other), lambda u=update: u(other, model)]
    for call in calls:
        with kit.on_this_rank(), pytest.raises(CloneError, match=advice):
            call()


@each(use_orig_params=(False, True), part=("wrapper", "module"))
def fsdp1(use_orig_params, part):
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    models = [FullyShardedDataParallel(kit.Net(), **options) for _ in range(2)]
    if part == "module":
        models = [model.module for model in models]
    _assert_every_call_refuses(*models, "FSDP1.*fully_shard")


def zero3():
    """Marks the parameters as DeepSpeed does, and empties them."""
    models = kit.Net(), kit.Net()
    for model in models:
        for number, parameter in enumerate(model.parameters()):
            parameter.ds_id, parameter.ds_shape = number, parameter.shape
            parameter.ds_tensor = parameter.detach().flatten().tensor_split(2)[dist.get_rank()]
            parameter.data = torch.empty(0)
    _assert_every_call_refuses(*models, "ZeRO-3.*GatheredParameters")


def the_check_for_collectives_can_fail():
    with pytest.raises(AssertionError), kit.on_this_rank():
        dist.all_reduce(torch.ones(1))
