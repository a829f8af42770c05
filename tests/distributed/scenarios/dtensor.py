"""Copies of tensor-parallel models and of bare DTensors."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import fastclone
from fastclone import clone
from tests.distributed import kit
from tests.distributed.scenarios import each
from tests.support.parity import same_outcome

PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate()}


@each(moment=kit.MOMENTS)
def trains_like_the_reference(moment):
    kit.check_copy_taken(moment, *kit.pair(kit.split))


def deepcopy_works_as_in_torch():
    kit.check_copy_taken("fresh", *kit.pair(kit.split), take=fastclone.deepcopy, native_calls=None)


@each(placement=PLACEMENTS, rows=(1, 3))
def uneven_and_empty_shards(placement, rows):
    values = torch.randn(rows, 3)
    source = distribute_tensor(values.clone().requires_grad_(), kit.mesh(), [PLACEMENTS[placement]])
    with warnings.catch_warnings(), kit.on_this_rank():
        warnings.simplefilter("error")
        twin = clone(source)
    assert (twin.placements, twin.requires_grad, twin.is_leaf) == (source.placements, True, True)
    assert twin.device_mesh is source.device_mesh
    with torch.no_grad():
        twin.mul_(2)
    assert_close((kit.whole(source), kit.whole(twin)), (values, 2 * values))


def partial_sums_stay_partial():
    source = DTensor.from_local(torch.full((2,), dist.get_rank() + 1.0), kit.mesh(), [Partial()])
    with kit.on_this_rank(1):
        twin = clone(source)
    assert twin.placements == (Partial(),)
    assert kit.whole(twin).tolist() == [3, 3]


def result_of_a_collective_in_flight():
    values = torch.randn(512, 512)
    source = distribute_tensor(values, kit.mesh(), [Shard(0)])
    twin = clone(source.redistribute(placements=[Replicate()], async_op=True))
    assert torch.equal(twin.to_local(), values)


def cast():
    model, reference = kit.pair(kit.split)
    kit.assert_trains_alike(clone(model, dtype=torch.float64), reference.double())
    assert model.blocks[0].up.weight._spec.tensor_meta.dtype == torch.float32


def gradients_come_along():
    model, _ = kit.pair(kit.split)
    kit.loss(model).backward()
    with kit.on_this_rank(1):
        twin = clone(model, grads=True)
    expected = [kit.whole(p.grad) for p in model.parameters()]
    model.zero_grad(set_to_none=False)
    assert_close([kit.whole(p.grad) for p in twin.parameters()], expected)


@each(grads=(True, False))
def replica_follows_the_source(grads):
    model, reference = kit.pair(kit.split)
    replica = fastclone.shared_clone(model, grads=grads)
    kit.train(model)
    kit.train(reference)
    kit.assert_alike(replica, reference)


def audit_sees_a_shared_shard():
    model, _ = kit.pair(kit.split)
    report = fastclone.audit(model, fastclone.shared_clone(model, grads=False))
    assert any(f.kind == "shared" and "blocks.0.up.weight" in f.path for f in report.findings)


def deepcopy_of_a_shard_that_is_a_slice():
    same_outcome(DTensor.from_local(torch.arange(8.0)[2:6], kit.mesh(), [Shard(0)]))
