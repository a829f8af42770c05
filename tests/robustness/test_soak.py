"""Nothing grows, however long it runs. `make soak` runs the full sizes."""

import ctypes
import gc
import os
import pathlib
import sys

import pytest
import torch
from torch import nn

import fastclone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MIB = 1 << 20


def sizes(name, small, full):
    return pytest.mark.parametrize(name, [small, pytest.param(full, marks=pytest.mark.soak)])


def resident():
    gc.collect()
    fastclone.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def mappings():
    return len(pathlib.Path("/proc/self/maps").read_text().splitlines())


@sizes("rounds", 60, 10_000)
def test_rounds_of_every_call_leave_nothing(rounds):
    source = nn.Sequential(nn.Linear(1100, 1000), nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))
    source.penalty = lambda: source[0].bias.sum()
    source.register_buffer("view", source[2].running_mean[1:])
    target = fastclone.clone(source)
    watched = [source, source[0].weight, source.view, source[1]._forward_hooks, nn.Linear, target]

    def one_round():
        fastclone.deepcopy(source)
        fastclone.deepcopy(source, {})
        fastclone.clone(source, dtype=torch.bfloat16)
        fastclone.shared_clone(source)
        fastclone.copy_into(target, source)
        fastclone.ema_update(target, source, decay=0.9)
        with fastclone.Snapshot(source) as snapshot:
            snapshot.restore(snapshot.clone())
        # The closure makes each clone a cycle.
        gc.collect(1)

    def counts():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), list(map(sys.getrefcount, watched))

    for _ in range(10):
        one_round()
    before, memory, maps, blocks = counts(), resident(), mappings(), sys.getallocatedblocks()
    for _ in range(rounds):
        one_round()
    assert counts() == before
    assert resident() < memory + 8 * MIB
    assert mappings() < maps + 10
    # CPython's own caches fill slowly; a leak of one object a round outgrows them.
    assert sys.getallocatedblocks() < blocks + 2000


@sizes("count", 2_000, 100_000)
def test_many_small_copies_alive_at_once(count):
    source = nn.Linear(8, 8)
    snapshot = fastclone.Snapshot(source)
    makers = [lambda: fastclone.deepcopy(source), lambda: fastclone.clone(source), snapshot.clone]
    maps = mappings()
    copies = [makers[number % 3]() for number in range(count)]
    assert mappings() < maps + 100 + count // 100
    assert len({copied.weight.data_ptr() for copied in copies}) == count
    assert all(torch.equal(copied.weight, source.weight) for copied in copies)


@pytest.mark.native
@sizes("count", 3, 100)
def test_kept_biases_keep_no_model(count):
    # Each bias is large enough to lie in the mapping, between two weights.
    source = nn.Sequential(*(nn.Linear(256, 8192) for _ in range(6)))
    fastclone.deepcopy(source)
    before = resident()
    kept = [layer.bias for _ in range(count) for layer in fastclone.deepcopy(source)]
    assert resident() < before + 4 * MIB + 2 * sum(bias.nbytes for bias in kept)
    assert all(torch.equal(bias, source[n % 6].bias) for n, bias in enumerate(kept))


@sizes("nbytes", 40 * MIB + 3, 4096 * MIB + 4099)
def test_a_very_large_tensor(nbytes):
    source = nn.Module()
    source.register_buffer("data", torch.zeros(nbytes, dtype=torch.uint8))
    source.data[::4093] = 1
    source.data[-1] = 2
    for copier in (fastclone.deepcopy, fastclone.clone, lambda x: fastclone.Snapshot(x).clone()):
        assert torch.equal(copier(source).data, source.data)
    target = fastclone.clone(source)
    target.data.fill_(9)
    assert torch.equal(fastclone.copy_into(target, source).data, source.data)
