"""What it costs on a GPU that the two sides are laid out differently, or are on two devices."""

import pytest
import torch
from torch import nn

from fastclone import Snapshot, average, clone, copy_into, swap
from tests.gpu.kit import nbytes
from tests.simulator.test_fastclone_costs import (
    PINNED_LOADS,
    SCRATCH_LOADS,
    counted,
    started_ema,
)

pytestmark = pytest.mark.simulated

LAYERS = 40
FORMATS = [torch.contiguous_format, torch.channels_last]
each_way = pytest.mark.parametrize("formats", [FORMATS, FORMATS[::-1]], ids=["to", "from"])


def convolutions(device, memory_format=torch.contiguous_format):
    model = nn.Sequential(*(nn.Conv2d(80, 80, 3) for _ in range(LAYERS)))
    return model.to(device, memory_format=memory_format)


@each_way
def test_pageable_memory_takes_a_few_waits(formats):
    model, host = map(convolutions, ("cuda", "cpu"), formats)
    ema = started_ema(clone(host, device="cuda"), device="cpu")
    for counts in (
        counted(copy_into, host, model),
        counted(copy_into, model, host),
        counted(Snapshot(host).restore, model),
        counted(ema.update, model),
    ):
        assert 1 <= counts.waits <= PINNED_LOADS
        assert (counts.allocations, counts.bytes_moved) == (0, 2 * nbytes(model))


@each_way
@pytest.mark.parametrize("non_blocking", [False, True])
def test_pinned_memory_takes_one_wait_or_none(formats, non_blocking):
    model, host = map(convolutions, ("cuda", "cpu"), formats)
    pinned = clone(host.state_dict(), pin_memory=True)
    for sides in ((pinned, model), (model, pinned)):
        counts = counted(copy_into, *sides, non_blocking=non_blocking)
        assert (counts.waits, counts.pinned_allocations) == (0 if non_blocking else 1, 0)
        assert (counts.allocations, counts.peak_bytes) == (1, model[0].weight.nbytes)


def test_staging_with_a_cast_does_not_wait():
    model = convolutions("cuda", torch.channels_last)
    pinned = clone(model.state_dict(), device="cpu", dtype=torch.bfloat16, pin_memory=True)
    counts = counted(copy_into, pinned, model, non_blocking=True)
    assert (counts.waits, counts.allocations) == (0, 1)


@pytest.mark.parametrize("gaps_on", ["cuda", "cpu"])
def test_gaps_add_no_wait(gaps_on):
    def side(device):
        step = 2 if device == gaps_on else 1
        return [torch.ones(9, 9 * step, device=device)[:, ::step] for _ in range(LAYERS)]

    for devices in (("cuda", "cpu"), ("cpu", "cuda")):
        assert counted(copy_into, *map(side, devices)).waits == 1


@each_way
def test_one_device_takes_one_scratch_buffer(formats):
    model, other = (convolutions("cuda", memory_format) for memory_format in formats)
    for counts, copies, traffic in (
        (counted(started_ema(other).update, model), 1, 7),
        (counted(swap, other, model), 2, 6),
    ):
        # The end of a load cuts a tensor into at most two blocks for each dimension.
        assert counts.launches <= copies * (LAYERS + 8 * SCRATCH_LOADS) + 3 * SCRATCH_LOADS
        assert (counts.allocations, counts.waits) == (1, 0)
        assert counts.peak_bytes <= 1.01 * nbytes(model) / SCRATCH_LOADS
        assert counts.bytes_moved <= traffic * nbytes(model)


@pytest.mark.parametrize("given", [list, iter])
@pytest.mark.parametrize(("start", "end"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_an_average_with_the_host_takes_no_device_memory(start, end, given):
    sources, into = [convolutions(start) for _ in range(2)], convolutions(end)
    counts = counted(average, given(sources), into=into)
    assert counts.allocations == 0
    assert counts.waits <= 2 * PINNED_LOADS
