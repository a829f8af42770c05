"""What each call costs on a GPU. docs/accelerators.md has the counts."""

import functools

import pytest
import torch
from torch import nn

import fastclone
from bench import lookalikes, models
from fastclone import EMA, Snapshot, average, clone, copy_into, ema_update, swap
from tests import simulator

pytestmark = pytest.mark.simulated

MIB = 1 << 20
# How often a scratch buffer is filled for each type, and the pinned buffer in all.
SCRATCH_LOADS, PINNED_LOADS = 8, 6
# So much of a type is not split into loads.
LEAST_SCRATCH = MIB // 4


def resnet():
    return lookalikes.resnet([256, 512, 1024, 2048], [3, 4, 6, 3])


def transformer(layers=4, width=256):
    """In bfloat16, with a tie, norms and a mask in float32, a layer in float16, and a counter."""
    model = lookalikes.llama((1 << 18) // width, width, 2 * width, layers, 4, None, True).bfloat16()
    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.float()
    model[1][0].half()
    model.register_buffer("mask", torch.empty(8, 8))
    model.register_buffer("steps", torch.tensor(8))
    return model


def pair_of(skeleton):
    return [models.materialize(skeleton, "cuda") for _ in range(2)]


@pytest.fixture(scope="module", params=[resnet, transformer])
def pair(request):
    return pair_of(request.param)


def counted(call, *arguments, **options):
    with simulator.counting() as counts:
        call(*arguments, **options)
    torch.cuda.synchronize()
    return counts


def types_in(model):
    return {tensor.dtype for tensor in model.state_dict().values()}


def assert_fused(counts, most):
    assert 0 < counts.launches <= most
    assert [name for name in counts.operators if not name.startswith("_foreach_")] == []
    assert counts.waits == 0


def started_ema(model, **options):
    ema = EMA(model, decay=0.9, **options)
    ema.update(model)
    return ema


def apply(ema, model):
    with ema.applied(model):
        pass


def test_deepcopy(pair):
    model = pair[0]
    counts = counted(fastclone.deepcopy, model)
    assert_fused(counts, len(types_in(model)))
    assert (counts.bytes_moved, counts.peak_bytes) == (
        2 * models.nbytes(model),
        models.nbytes(model),
    )


@pytest.mark.parametrize("buffers", ["copy", "average"])
@pytest.mark.parametrize("decay", [0.5, 0.999])
def test_ema_update(pair, decay, buffers):
    pair = clone(pair, dtype=torch.float32)
    counts = counted(ema_update, *pair, decay=decay, buffers=buffers)
    assert_fused(counts, 3 * len(types_in(pair[0])))
    assert counts.allocations == 0
    assert counts.bytes_moved <= 5 * models.nbytes(pair[0])


def test_stochastic_rounding_never_waits_and_allocates_first(few_and_many):
    few, many = (counted(ema_update, *pair, decay=0.9) for pair in few_and_many)
    assert few.waits == many.waits == 0
    assert few.allocations == many.allocations == 4
    assert many.launches <= 1.2 * few.launches


def test_an_ema(pair):
    model = pair[0]
    ema = started_ema(model)
    counts = counted(ema.update, model)
    widened = types_in(model) - types_in(ema)
    assert_fused(counts, 4 + 3 * SCRATCH_LOADS * len(widened))
    assert counts.allocations == len(widened)
    assert counts.peak_bytes <= models.nbytes(ema) / SCRATCH_LOADS + len(widened) * LEAST_SCRATCH
    assert counts.bytes_moved <= 7 * models.nbytes(ema)

    counts = counted(apply, ema, model)
    assert_fused(counts, 3 * len(types_in(model)))
    assert counts.peak_bytes == models.nbytes(model)


def test_copy_into_and_restore(pair):
    target, source = pair
    for counts in (counted(copy_into, target, source), counted(Snapshot(source).restore, target)):
        assert_fused(counts, len(types_in(target)))
        assert (counts.allocations, counts.bytes_moved) == (0, 2 * models.nbytes(target))


def test_swap(pair):
    counts, nbytes = counted(swap, *pair), models.nbytes(pair[0])
    assert_fused(counts, 3 * (SCRATCH_LOADS + len(types_in(pair[0])) - 1))
    assert counts.bytes_moved == 6 * nbytes
    assert counts.peak_bytes <= nbytes / SCRATCH_LOADS + LEAST_SCRATCH


@pytest.mark.parametrize("is_new", [False, True], ids=["into", "new"])
def test_average(pair, is_new):
    target, other = pair
    counts = counted(average, [target, other, Snapshot(other)], into=None if is_new else target)
    assert_fused(counts, 80)
    in_float32 = 4 * sum(tensor.numel() for tensor in target.parameters())
    scratch = counts.peak_bytes - is_new * models.nbytes(target)
    assert scratch <= 2.02 * in_float32 / SCRATCH_LOADS


# Each takes a model and the host's copy of one, which is pinned if the call is to pin.
WITH_THE_HOST = {
    "Snapshot": lambda model, host, pin: counted(Snapshot, model, device="cpu", pin_memory=pin),
    "clone": lambda model, host, pin: counted(clone, model, device="cpu", pin_memory=pin),
    "copy_into the host": lambda model, host, pin: counted(copy_into, host, model),
    "copy_into the GPU": lambda model, host, pin: counted(copy_into, model, host),
}


@pytest.mark.parametrize("call", WITH_THE_HOST)
def test_pinned_memory_takes_one_wait(pair, call):
    model = pair[0]
    counts = WITH_THE_HOST[call](model, clone(model, pin_memory=True, device="cpu"), True)
    assert (counts.waits, counts.allocations) == (1, 0)
    assert counts.bytes_moved == 2 * models.nbytes(model)
    assert counts.peak_pinned_bytes == (0 if "copy_into" in call else models.nbytes(model))


@pytest.mark.parametrize("call", WITH_THE_HOST)
def test_pageable_memory_takes_a_few_waits(pair, call):
    model = pair[0]
    counts = WITH_THE_HOST[call](model, clone(model, device="cpu"), False)
    assert 1 <= counts.waits <= PINNED_LOADS
    assert (counts.allocations, counts.pinned_allocations) == (0, 1)
    assert counts.bytes_moved == 2 * models.nbytes(model)
    assert counts.peak_pinned_bytes < 0.4 * models.nbytes(model)


def test_a_lone_tensor_needs_no_pinned_buffer():
    counts = counted(clone, torch.ones(9, device="cuda"), device="cpu")
    assert (counts.waits, counts.pinned_allocations) == (1, 0)


def test_staging_neither_waits_nor_allocates(pair):
    model = pair[0]
    staging = clone(model.state_dict(), device="cpu", pin_memory=True)
    counts = counted(copy_into, staging, model, non_blocking=True)
    assert (counts.waits, counts.allocations, counts.pinned_allocations) == (0, 0, 0)
    assert counts.bytes_moved == 2 * models.nbytes(model)


def test_an_ema_on_the_host_takes_no_device_memory(pair):
    model = pair[0]
    with simulator.counting() as in_all:
        ema = started_ema(model, device="cpu")
        update = counted(ema.update, model)
        apply(ema, model)
    assert in_all.allocations == 0
    assert 1 <= update.waits <= PINNED_LOADS
    assert update.bytes_moved == 2 * models.nbytes(model)


def test_an_average_into_the_host_takes_no_device_memory(pair):
    counts = counted(average, pair, into=clone(pair[0], device="cpu"))
    assert counts.allocations == 0
    # The first source comes down in parts: integers, and the floats that are widened or not.
    assert 1 <= counts.waits <= 2 * PINNED_LOADS + 2


def test_the_buffers_stop_growing():
    a, b = (
        [torch.empty(n, dtype=torch.uint8, device="cuda") for n in (140 * MIB, 9)] for _ in "ab"
    )
    assert counted(swap, a, b).peak_bytes == 16 * MIB
    more = torch.empty(110 * MIB, dtype=torch.uint8, device="cuda")
    assert counted(clone, [a, b, more], device="cpu").peak_pinned_bytes == 128 * MIB


ON_ONE_DEVICE = {
    "ema_update": lambda a, b: counted(ema_update, clone(a, dtype=torch.float32), b, decay=0.9),
    "EMA.update": lambda a, b: counted(started_ema(a).update, b),
    "EMA.applied": lambda a, b: counted(apply, started_ema(a), b),
    "copy_into": lambda a, b: counted(copy_into, a, b),
    "restore": lambda a, b: counted(Snapshot(b).restore, a),
    "swap": lambda a, b: counted(swap, a, b),
    "average": lambda a, b: counted(average, [a, b], into=a),
    "average of a generator": lambda a, b: counted(average, iter([a, b]), into=a),
}


@pytest.fixture(scope="module")
def few_and_many():
    """The same bytes, within a tenth, in 16 times as many layers."""
    return [pair_of(functools.partial(transformer, *shape)) for shape in ((4, 256), (64, 64))]


@pytest.mark.parametrize("call", ON_ONE_DEVICE)
def test_launches_do_not_grow_with_the_tensors(few_and_many, call):
    few, many = (ON_ONE_DEVICE[call](*pair) for pair in few_and_many)
    # Each load of a mean has a cast to and from each type that is in it.
    assert_fused(many, few.launches + (2 * SCRATCH_LOADS if call == "average" else 0))


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("call", WITH_THE_HOST)
def test_waits_do_not_grow_with_the_tensors(few_and_many, call, pin):
    few, many = (
        WITH_THE_HOST[call](model, clone(model, device="cpu", pin_memory=pin), pin).waits
        for model, _ in few_and_many
    )
    assert few == many


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (swap, None),
        (lambda a, b: average([a, b], into=a), None),
        (functools.partial(ema_update, decay=0.5), torch.float32),
        (functools.partial(ema_update, decay=0.5), None),
    ],
    ids=["swap", "average", "ema_update", "16-bit ema_update"],
)
def test_no_room_for_a_scratch_buffer_changes_nothing(call, dtype):
    source = models.materialize(transformer, "cuda")
    pair = clone(source, dtype=dtype), source
    for parameter in pair[0].parameters():
        nn.init.ones_(parameter)
    allocations = counted(call, *clone(pair)).allocations
    assert allocations > 1
    before = clone([model.state_dict() for model in pair])
    for after in range(allocations):
        with simulator.failing_allocation(after), pytest.raises(torch.OutOfMemoryError):
            call(*pair)
        torch.testing.assert_close([model.state_dict() for model in pair], before, rtol=0, atol=0)
