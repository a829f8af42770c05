"""Copies of FSDP2 models."""

import copy
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import fastclone
from fastclone import CloneError, clone
from tests.distributed import kit
from tests.distributed.scenarios import each


def _in_a_list(net):
    fully_shard(list(net.blocks), mesh=kit.mesh())
    return fully_shard(net, mesh=kit.mesh())


def _deeply(net):
    for block in net.blocks:
        fully_shard(block.up, mesh=kit.mesh())
    return kit.shard(net)


def _checkpointed(net):
    net.blocks = nn.Sequential(*map(checkpoint_wrapper, net.blocks))
    return kit.shard(net)


def _checkpointed_by_hooks(net):
    for block in net.blocks:
        checkpoint(block)
    return kit.shard(net)


def _prefetching(net):
    first, second = kit.shard(net).blocks
    first.set_modules_to_forward_prefetch([second])
    second.set_modules_to_backward_prefetch([first])
    return net


def _by_columns(parameter):
    return Shard(1) if parameter.dim() == 2 and parameter.shape[1] % 2 == 0 else None


def _hybrid(net):
    return kit.shard(net, mesh=kit.mesh((2, 1), ("replicate", "shard")))


def _with_tensor_parallelism(net):
    grid = kit.mesh((2, 1), ("data", "tensor"))
    return kit.shard(kit.split(net, grid["tensor"]), mesh=grid["data"])


LAYOUTS = {
    "root_only": lambda net: fully_shard(net, mesh=kit.mesh()),
    "deeply": _deeply,
    "in_a_list": _in_a_list,
    "kept_gathered": functools.partial(kit.shard, reshard_after_forward=False),
    "always_resharded": functools.partial(kit.shard, reshard_after_forward=True),
    "checkpointed": _checkpointed,
    "checkpointed_by_hooks": _checkpointed_by_hooks,
    "prefetching": _prefetching,
    "by_columns": functools.partial(kit.shard, shard_placement_fn=_by_columns),
    "hybrid": _hybrid,
    "with_tensor_parallelism": _with_tensor_parallelism,
}


@each(tied=(False, True), moment=kit.MOMENTS)
def trains_like_the_reference(tied, moment):
    kit.check_copy_taken(moment, *kit.pair(kit.shard, tied=tied))


@each(layout=LAYOUTS, moment=("fresh", "before_backward"))
def layouts(layout, moment):
    kit.check_copy_taken(moment, *kit.pair(LAYOUTS[layout]))


def starts_sharded_and_leaves_the_source_gathered():
    model, _ = kit.pair(kit.shard, tied=True)
    kit.evaluate(model)
    gathered = model.neck.weight
    twin = clone(model)
    assert all(isinstance(p, DTensor) for p in twin.parameters())
    assert twin.neck.weight is twin.stem[1].weight
    assert model.neck.weight is gathered
    assert not isinstance(gathered, DTensor)


def outlives_its_source():
    model, reference = kit.pair(_in_a_list)
    kit.evaluate(model)
    twin, source = clone(clone(model)), weakref.ref(model.blocks[0])
    del model
    gc.collect()
    assert source() is None
    kit.assert_trains_alike(twin, reference)


def mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, _ = kit.pair(functools.partial(kit.shard, mp_policy=policy))
    kit.train(model)
    kit.evaluate(model)
    twin = clone(model)
    assert {p.dtype for p in twin.parameters()} == {torch.float32}
    model.reshard()
    kit.train(twin)
    kit.train(model)
    assert kit.evaluate(twin).dtype == torch.bfloat16
    assert_close(kit.weights(twin), kit.weights(model), rtol=0, atol=0)


@each(layout=("deeply", "with_tensor_parallelism"))
def cast(layout):
    model, reference = kit.pair(LAYOUTS[layout])
    kit.evaluate(model)
    with kit.on_this_rank(1):
        twin = clone(model, dtype=torch.float64)
    kit.assert_trains_alike(twin, copy.deepcopy(reference).double())
    model.reshard()
    kit.assert_trains_alike(model, reference)


def frozen_copy_can_be_thawed():
    model, reference = kit.pair(kit.shard)
    kit.evaluate(model)
    twin = clone(model, requires_grad=False)
    assert not twin(kit.batch()).requires_grad
    twin.reshard()
    kit.assert_alike(twin, reference)
    kit.assert_trains_alike(clone(twin, requires_grad=True), reference)


def gradients_come_along():
    model, reference = kit.pair(kit.shard)
    kit.loss(model).backward()
    kit.evaluate(model)
    with kit.on_this_rank(1):
        twin = clone(model, grads=True)
    kit.loss(twin).backward()
    kit.loss(reference).backward()
    expected = [2 * p.grad for p in reference.parameters()]
    assert_close([kit.whole(p.grad) for p in twin.parameters()], expected)


def refuses_to_lose_unreduced_gradients():
    model, reference = kit.pair(kit.shard)
    model.set_requires_gradient_sync(False)
    kit.loss(model).backward()
    with pytest.raises(CloneError, match="yet to be reduced"):
        clone(model, grads=True)
    twin = clone(model)
    twin.set_requires_gradient_sync(True)
    kit.assert_trains_alike(twin, reference)


def _with_frozen_parts(net):
    net.stem.requires_grad_(False)
    net.head.requires_grad_(False)
    net.blocks[0].down.requires_grad_(False)
    return net


@each(width=(4, 5), gathered=(False, True))
def shares_frozen_parameters(width, gathered):
    reference = _with_frozen_parts(kit.Net(width))
    model = kit.shard(copy.deepcopy(reference))
    if gathered:
        kit.evaluate(model)
    if width % 2 and torch.__version__ < "2.10":
        with pytest.raises(CloneError, match="unevenly sharded"):
            clone(model, share=fastclone.frozen)
        return
    with kit.on_this_rank(1):
        twin = clone(model, share=fastclone.frozen)
    kit.assert_trains_alike(twin, reference)
    kit.assert_alike(model, reference)
    assert twin.stem[0].weight is model.stem[0].weight
    kit.assert_independent(model, twin, share=fastclone.frozen)
    for net in (model, reference):
        net.stem[0].weight.detach().mul_(2)
    kit.assert_alike(model, reference)
    assert_close(kit.whole(twin.stem[0].weight), reference.stem[0].weight)


@each(grads=(True, False))
def replica_follows_the_source(grads):
    model, reference = kit.pair(kit.shard, width=4)
    replica = fastclone.shared_clone(model, grads=grads)
    for _ in range(2):
        kit.train(model)
        kit.train(reference)
        kit.assert_alike(replica, reference)


@each(path=("stem", "head", "blocks", "blocks.0"))
def refuses_to_share_a_module(path):
    model, reference = kit.pair(kit.shard, width=4)
    with pytest.raises(CloneError, match="Share its parameters") as caught:
        clone(model, share=path)
    assert caught.value.path == path
    kit.assert_alike(clone(model, share=model.get_submodule(path).parameters()), reference)
    kit.assert_trains_alike(model, reference)


def drops_a_module():
    model, reference = kit.pair(kit.shard)
    kit.evaluate(model)
    with pytest.raises(CloneError, match="Drop the module"):
        clone(model, drop="head.bias")
    twin = clone(model, drop="head")
    reference.head = None
    kit.assert_trains_alike(twin, reference)
    model.reshard()
    with pytest.raises(CloneError, match="Drop the module"):
        clone(model, drop="head.bias")


def drops_the_first_holder_of_a_tie():
    model, reference = kit.pair(kit.shard, tied=True)
    twin = clone(model, drop="stem.1")
    del twin.stem[1], reference.stem[1]
    kit.assert_trains_alike(twin, reference)


def one_block_alone():
    model, reference = kit.pair(_prefetching)
    kit.evaluate(model)
    block, x = clone(model.blocks[0]), torch.randn(2, 5)
    assert_close(block(x), reference.blocks[0](x))
    first, second = (b._get_fsdp_state() for b in clone(model).blocks)
    assert first._states_to_forward_prefetch == [second]
    assert second._states_to_backward_prefetch == [first]


def stack_of_clones_in_one_model():
    reference = kit.Net()
    reference.blocks[1] = copy.deepcopy(reference.blocks[0])
    model = copy.deepcopy(reference)
    model.blocks = nn.Sequential(
        *fastclone.clones(fully_shard(model.blocks[0], mesh=kit.mesh()), 2)
    )
    kit.assert_trains_alike(fully_shard(model, mesh=kit.mesh()), reference)


def structure_alone_then_filled():
    model, reference = kit.pair(kit.shard)
    kit.evaluate(model)
    twin = clone(model, device="meta")
    assert all(p.is_meta for p in twin.parameters())
    fastclone.copy_into(twin.to_empty(device="cpu"), model)
    kit.assert_trains_alike(twin, reference)


def loads_a_state_dict_of_its_own():
    (model, reference), (other, other_reference) = kit.pair(kit.shard), kit.pair(kit.shard)
    kit.evaluate(model)
    twin = clone(model)
    kit.evaluate(twin)
    twin.load_state_dict(other.state_dict())
    kit.assert_trains_alike(twin, other_reference)
    kit.assert_alike(model, reference)


class _Generating(kit.Net):
    def generate(self, x):
        return self.stem(x) + 1


def registered_forward_method():
    model = kit.shard(_Generating())
    register_fsdp_forward_method(model, "generate")
    twin = clone(model)
    kit.assert_independent(model, twin)
    for parameter in twin.parameters():
        parameter.detach().zero_()
    assert twin.generate(kit.batch()).eq(1).all()
    assert not model.generate(kit.batch()).eq(1).any()


class _Counting(kit.Net):
    def __setstate__(self, state):
        super().__setstate__({**state, "generation": state.get("generation", 0) + 1})


def honours_the_class_s_own_hook():
    assert clone(kit.shard(_Counting())).generation == 1


def offloaded_to_pinned_memory():
    """Pinning needs an accelerator, so a copy that is remembered stands in for it."""
    pinned = []

    def pin(tensor, device=None):
        pinned.append(tensor.clone())
        return pinned[-1]

    def is_pinned(tensor):
        return any(tensor.untyped_storage() is p.untyped_storage() for p in pinned)

    with mock.patch.multiple(torch.Tensor, pin_memory=pin, is_pinned=is_pinned):
        model, reference = kit.pair(functools.partial(kit.shard, offload_policy=CPUOffloadPolicy()))
        twin, other = clone(model), kit.pair(kit.shard)
        kit.assert_alike(twin, reference)
        fastclone.copy_into(twin, other[0])
        kit.assert_alike(twin, other[1])


def deepcopy_refuses_as_in_torch():
    model, _ = kit.pair(kit.shard)
    with pytest.raises(Exception, match="deepcopy") as expected:
        copy.deepcopy(model)
    with pytest.raises(expected.type) as caught:
        fastclone.deepcopy(model)
    assert "clone" in "".join(caught.value.__notes__).removeprefix("fastclone")
