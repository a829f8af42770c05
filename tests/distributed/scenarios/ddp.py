"""Copies of DistributedDataParallel."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close

import fastclone
from fastclone import CloneError, clone
from tests.distributed import kit
from tests.distributed.scenarios import each

SETTINGS = ("static_graph", "gradient_as_bucket_view", "find_unused_parameters")


@each(group=("default", "own"), moment=kit.MOMENTS)
def trains_like_the_reference(group, moment):
    group = kit.own_group() if group == "own" else dist.group.WORLD
    model, reference = kit.pair(functools.partial(DDP, process_group=group))
    kit.check_copy_taken(moment, model, reference)
    assert clone(model).process_group is group


@each(setting=SETTINGS, moment=("fresh", "after_a_step", "before_backward"))
def keeps_its_settings(setting, moment):
    model, reference = kit.pair(functools.partial(DDP, **{setting: True}))
    kit.check_copy_taken(moment, model, reference)
    assert getattr(clone(model), setting)


def on_a_mesh():
    model, reference = kit.pair(functools.partial(DDP, device_mesh=kit.mesh()))
    kit.check_copy_taken("after_a_step", model, reference)


def reduces_over_its_own_group_alone():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model, reference = kit.pair(functools.partial(DDP, process_group=alone))
    twin = clone(model)
    kit.loss(twin).backward()
    reference(kit.batch().chunk(2)[dist.get_rank()]).square().mean().backward()
    assert_close(twin.module.head.weight.grad, reference.head.weight.grad)


def deepcopy_works_as_in_torch():
    kit.check_copy_taken("fresh", *kit.pair(DDP), take=fastclone.deepcopy, native_calls=None)


@each(broadcasts=(True, False))
def broadcasts_buffers_as_the_source_does(broadcasts):
    twin = clone(DDP(kit.Net(), broadcast_buffers=broadcasts))
    twin.module.scale.fill_(dist.get_rank())
    kit.evaluate(twin)
    assert twin.module.scale == (0 if broadcasts else dist.get_rank())


def taken_inside_no_sync():
    model, reference = kit.pair(DDP)
    with model.no_sync():
        twin = clone(model)
    kit.assert_trains_alike(twin, reference)


@each(views=(True, False))
def gradients_come_along(views):
    model, reference = kit.pair(functools.partial(DDP, gradient_as_bucket_view=views))
    kit.loss(model).backward()
    twin = clone(model, grads=True)
    kit.loss(twin).backward()
    kit.loss(reference).backward()
    for old, new, whole in zip(*(m.parameters() for m in (model, twin, reference)), strict=True):
        assert_close((old.grad, new.grad), (whole.grad, 2 * whole.grad))


def _counting_hook(calls, bucket):
    calls.append(bucket.index())
    return default_hooks.allreduce_hook(None, bucket)


def communication_hook_has_state_of_its_own():
    model, reference = kit.pair(DDP)
    model.register_comm_hook(calls := [], _counting_hook)
    twin, twin_calls = clone((model, calls))
    kit.assert_trains_alike(twin, reference)
    assert (len(calls), len(twin_calls)) == (0, 2)


@each(kind=("python", "builtin"))
def compressing_hook_is_kept(kind):
    model, _ = kit.pair(DDP)
    if kind == "python":
        model.register_comm_hook(kit.own_group(), default_hooks.fp16_compress_hook)
    else:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    twin = clone(model)
    kit.loss(twin).backward()
    gradient = twin.module.neck.weight.grad
    assert gradient.any()
    assert torch.equal(gradient, gradient.half().float())


def power_sgd_starts_over_on_its_own_group():
    model = DDP(kit.Net(), process_group=kit.own_group())
    state = powerSGD_hook.PowerSGDState(kit.own_group(), start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    kit.train(model, steps=3)
    twin_state, twin = clone((state, model))
    assert twin_state.process_group is kit.own_group()
    assert (twin_state.iter, twin_state.error_dict) == (0, {})
    kit.train(twin, steps=4)
    assert (state.iter, twin_state.iter) == (3, 4)


def delayed_gradients():
    def wrap(net):
        delayed = [(f"head.{name}", p) for name, p in net.head.named_parameters()]
        last = net.stem[0].weight
        return DDP(net, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=last)

    model, reference = kit.pair(wrap)
    kit.loss(model).backward()
    twin = clone(model)
    kit.loss(twin).backward()
    kit.loss(reference).backward()
    # DDP does not wait for the delayed reduction.
    dist.barrier()
    assert_close(twin.module.head.weight.grad, reference.head.weight.grad)


def _with_frozen_stem(net):
    net.stem.requires_grad_(False)
    return DDP(net)


def frozen_copy_can_be_thawed():
    model, reference = kit.pair(_with_frozen_stem)
    twin = clone(model, requires_grad=False)
    assert not any(p.requires_grad for p in twin.parameters())
    kit.assert_alike(twin, reference)
    for net in (twin.module, reference):
        net.requires_grad_(True).stem.requires_grad_(False)
    kit.assert_trains_alike(twin, reference)


def thawed_copy_reduces_everything():
    model, reference = kit.pair(_with_frozen_stem)
    kit.assert_trains_alike(clone(model, requires_grad=True), reference)


@each(part=("", "stem"))
def source_was_frozen_after_wrapping(part):
    model, reference = kit.pair(DDP)
    model.module.get_submodule(part).requires_grad_(False)
    kit.assert_trains_alike(clone(model).requires_grad_(True), reference)


def shares_frozen_parameters():
    model, reference = kit.pair(_with_frozen_stem)
    reference.stem.requires_grad_(False)
    twin = clone(model, share=fastclone.frozen)
    assert twin.module.stem[0].weight is model.module.stem[0].weight
    kit.assert_trains_alike(twin, reference)
    kit.assert_alike(model, reference)


def replica_trains_the_source():
    model, reference = kit.pair(DDP)
    kit.train(fastclone.shared_clone(model))
    kit.train(reference)
    kit.assert_alike(model, reference)


def cast():
    model, reference = kit.pair(DDP)
    kit.assert_trains_alike(clone(model, dtype=torch.float64), reference.double())


def moved_to_another_device():
    model, _ = kit.pair(DDP)
    twin = clone(model, device="meta")
    assert {p.device for p in twin.parameters()} == {twin.device} == {torch.device("meta")}


@each(setting=SETTINGS)
def refuses_two_exclusive_reducers(setting):
    with pytest.raises(CloneError, match=r"two reducers.*\.module"):
        fastclone.shared_clone(DDP(kit.Net(), **{setting: True}))


def refuses_a_copy_with_nothing_to_reduce():
    with pytest.raises(CloneError, match=r"no parameter to train.*\.module"):
        clone(DDP(kit.Net()).requires_grad_(False), share=fastclone.frozen)


def wrapper_known_to_its_module():
    model, reference = kit.pair(DDP)
    model.module.owners = [model]
    twin = clone(model)
    assert twin.module.owners[0] is twin
    kit.assert_trains_alike(twin, copy.deepcopy(reference))
    with pytest.raises(CloneError, match="inside the module that it wraps") as caught:
        clone(model.module)
    assert isinstance(clone(model.module, drop=caught.value.path), nn.Module)
