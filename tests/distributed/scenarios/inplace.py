"""`copy_into`, `ema_update` and `Snapshot` on each kind of distributed model."""

import copy
import functools

import pytest
import torch
from torch.testing import assert_close

from fastclone import Snapshot, clone, copy_into, ema_update
from tests.distributed import kit
from tests.distributed.scenarios import each

KINDS = {**kit.WRAPPERS, "gathered_fsdp": functools.partial(kit.shard, reshard_after_forward=False)}


@torch.no_grad()
def _average(target, source, decay):
    for old, new in zip(target.parameters(), source.parameters(), strict=True):
        old.lerp_(new.to(old), 1 - decay)


@each(kind=KINDS, source=("module", "state_dict", "snapshot"))
def copy_into_an_evaluated_target(kind, source):
    target, _ = kit.pair(KINDS[kind], tied=True)
    model, reference = kit.pair(KINDS[kind], tied=True)
    stepper = kit.optimizer(target)
    kit.evaluate(target)
    kit.evaluate(model)
    given = {"module": lambda m: m, "state_dict": lambda m: m.state_dict(), "snapshot": Snapshot}
    given = given[source](model)
    with kit.on_this_rank(1):
        copy_into(target, given)
    assert_close(kit.evaluate(target), kit.evaluate(reference))
    kit.assert_alike(model, reference)
    kit.train(target, stepper)
    kit.train(reference)
    kit.assert_alike(target, reference)


@each(kind=KINDS, dtype=(torch.float32, torch.float64))
def average_is_evaluated_between_updates(kind, dtype):
    model, reference = kit.pair(KINDS[kind], tied=True)
    average = clone(model, dtype=dtype, requires_grad=False)
    expected = copy.deepcopy(reference).to(dtype)
    for _ in range(3):
        kit.train(model, steps=1)
        kit.train(reference, steps=1)
        with kit.on_this_rank(1):
            ema_update(average, model, decay=0.75)
        _average(expected, reference, 0.75)
        assert_close(kit.evaluate(average).float(), kit.evaluate(expected).float())
    assert_close(kit.weights(average), kit.weights(expected), rtol=1e-5, atol=1e-6)


def skips_what_is_selected_in_a_gathered_target():
    (target, expected), (model, reference) = kit.pair(kit.shard), kit.pair(kit.shard)
    kit.evaluate(target)
    copy_into(target, model, skip=["head.*", target.neck.weight])
    reference.head, reference.neck.weight = expected.head, expected.neck.weight
    kit.assert_alike(target, reference)


@each(skip=(None, "0.bias"), source_is_gathered=(False, True))
def part_of_a_gathered_model(skip, source_is_gathered):
    (target, expected), (model, reference) = kit.pair(kit.shard), kit.pair(kit.shard)
    kit.evaluate(target)
    if source_is_gathered:
        kit.evaluate(model)
    with kit.on_this_rank(1):
        copy_into(target.stem, model.stem, skip=skip)
    copy_into(expected.stem, reference.stem, skip=skip)
    kit.assert_alike(target, expected)


def target_with_a_gather_in_flight():
    (target, _), (model, reference) = kit.pair(kit.shard), kit.pair(kit.shard)
    kit.evaluate(target)
    target.blocks[0].unshard(async_op=True)
    copy_into(target, model)
    kit.assert_alike(target, reference)


@each(skip=(None, "head.bias"))
def autograd_sees_the_write(skip):
    (target, _), (model, _) = kit.pair(kit.split), kit.pair(kit.split)
    pending = target.blocks[0].up.weight.square().sum()
    copy_into(target, model, skip=skip)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


@each(kind=kit.WRAPPERS, moment=("fresh", "before_backward"))
def snapshot_gives_working_copies(kind, moment):
    def through_a_snapshot(x):
        with Snapshot(x) as snapshot:
            return snapshot.clone()

    kit.check_copy_taken(moment, *kit.pair(KINDS[kind]), through_a_snapshot, native_calls=2)


@each(kind=kit.WRAPPERS)
def snapshot_large_enough_to_be_mapped(kind):
    model, reference = kit.pair(KINDS[kind], width=601)
    snapshot = Snapshot(model)
    assert snapshot.nbytes > 1 << 20
    for _ in range(2):
        kit.assert_trains_alike(snapshot.clone(), reference)


@each(kind=kit.WRAPPERS)
def snapshot_rolls_a_run_back(kind):
    model, reference = kit.pair(KINDS[kind])
    stepper, reference_stepper = (
        torch.optim.Adam(m.parameters(), eps=1e-3) for m in (model, reference)
    )
    kit.train(model, stepper)
    kit.train(reference, reference_stepper)
    snapshot = Snapshot((model, stepper))
    kit.train(model, stepper)
    kit.evaluate(model)
    with kit.on_this_rank():
        snapshot.restore((model, stepper))
    kit.train(model, stepper)
    kit.train(reference, reference_stepper)
    kit.assert_alike(model, reference)
