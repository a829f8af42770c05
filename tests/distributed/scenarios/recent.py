"""Copies of models that use the FSDP2 and DDP features of torch 2.16."""

import functools

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

from fastclone import CloneError, clone, copy_into
from tests.distributed import kit
from tests.distributed.scenarios import each


def _finalized_by_hand(net):
    kit.shard(net).set_manual_backward_finalization(True)
    return net


def _ddp_finalized_by_hand(net):
    model = DDP(net)
    model.require_manual_backward_finalization = True
    return model


def _keeping_storage(net):
    kit.shard(net).set_keep_unsharded_storage(True)
    return net


WRAPPERS = {
    "uneven_columns": functools.partial(kit.shard, shard_placement_fn=lambda p: Shard(p.dim() - 1)),
    "kept_storage": _keeping_storage,
    "lazy_buckets": functools.partial(DDP, lazy_bucket_allocation=True),
}
BY_HAND = {"fsdp": _finalized_by_hand, "ddp": _ddp_finalized_by_hand}


def _assert_same_gradients(model, reference):
    expected = [parameter.grad for parameter in reference.parameters()]
    assert_close([kit.whole(parameter.grad) for parameter in model.parameters()], expected)


@each(wrapper=WRAPPERS, moment=("fresh", "before_backward"))
def trains_like_the_reference(wrapper, moment):
    kit.check_copy_taken(moment, *kit.pair(WRAPPERS[wrapper]))


@each(wrapper=WRAPPERS)
def evaluated_target_takes_new_weights(wrapper):
    target, _ = kit.pair(WRAPPERS[wrapper])
    source, reference = kit.pair(WRAPPERS[wrapper])
    kit.evaluate(target)
    kit.assert_alike(copy_into(target, source), reference)


def lazy_buckets_of_a_source_that_was_frozen_after_a_step():
    model, reference = kit.pair(WRAPPERS["lazy_buckets"])
    kit.train(model)
    kit.train(reference)
    model.module.stem.requires_grad_(False)
    kit.assert_trains_alike(clone(model).requires_grad_(True), reference)


@each(wrapper=BY_HAND)
def copy_taken_before_finalizing_is_finalized_by_hand_too(wrapper):
    model, reference = kit.pair(BY_HAND[wrapper])
    kit.loss(reference).backward()
    kit.loss(model).backward()
    twin = clone(model)
    model.finalize_backward()
    kit.loss(twin).backward()
    assert wrapper == "ddp" or twin._get_fsdp_state()._state_ctx.manual_backward_finalization
    twin.finalize_backward()
    _assert_same_gradients(twin, reference)
    _assert_same_gradients(model, reference)


def refuses_gradients_that_are_still_being_reduced():
    model, reference = kit.pair(_finalized_by_hand)
    kit.loss(reference).backward()
    kit.loss(model).backward()
    handle = model.finalize_backward(async_op=True)
    with pytest.raises(CloneError, match="still being reduced"):
        clone(model, grads=True)
    kit.assert_alike(clone(model), reference)
    handle.wait()
    _assert_same_gradients(clone(model, grads=True), reference)


def drops_a_module_whose_gradients_are_widened():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, reference = kit.pair(functools.partial(kit.shard, mp_policy=policy))
    kit.evaluate(model)
    twin = clone(model, drop="head")
    reference.head = None
    reference = kit.shard(reference, mp_policy=policy)
    kit.train(twin)
    kit.train(reference)
    assert_close(kit.weights(twin), kit.weights(reference), rtol=0, atol=0)
