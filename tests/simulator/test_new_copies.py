"""The order of the work in a new copy: what the host does before it waits, and the device early."""

import ctypes
import gc
import mmap
import platform
import sys

import pytest
import torch
from torch import nn

import fastclone
from fastclone import Snapshot, average, clone
from tests import simulator
from tests.gpu import kit
from tests.simulator.test_fastclone_costs import MIB, counted

pytestmark = pytest.mark.simulated

COPIERS = [fastclone.deepcopy, clone, Snapshot]


def parameters(count, nbytes):
    values = (torch.full((nbytes // 4,), float(n), device="cuda") for n in range(count))
    return nn.ParameterList(map(nn.Parameter, values))


@pytest.mark.parametrize(("count", "nbytes"), [(3, 16 * MIB), (17, 8 * MIB)])
@pytest.mark.parametrize("copier", COPIERS)
def test_large_copies_are_launched_before_the_last_tensor_is_met(copier, count, nbytes):
    model = parameters(count, nbytes)
    failing = simulator.failing_allocation(after=count - 1)
    with simulator.counting() as counts, failing, pytest.raises(torch.OutOfMemoryError):
        copier(model)
    assert counts.bytes_moved == 2 * (count - 1) * nbytes


def test_early_launches_copy_each_tensor_once():
    model = nn.Sequential(parameters(17, 8 * MIB), parameters(1, 16 * MIB), kit.mixed("cuda"))
    assert counted(fastclone.deepcopy, model[:2]).bytes_moved == 2 * kit.nbytes(model[:2])
    with kit.no_synchronisation():
        twin = fastclone.deepcopy(model)
    kit.assert_holds(twin, kit.values(model))


def test_the_tensors_of_a_new_mean_are_not_copied_first():
    sources = [parameters(1, 16 * MIB) for _ in range(2)]
    into = counted(average, sources, into=parameters(1, 16 * MIB))
    assert counted(average, sources).bytes_moved == into.bytes_moved


def is_resident(tensor):
    start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = tensor.data_ptr() + tensor.nbytes - start
    pages = ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), pages) == 0
    return all(page & 1 for page in pages.raw)


def can_populate():
    version = platform.release().split(".")[:2]
    is_recent = sys.platform == "linux" and tuple(map(int, version)) >= (5, 14)
    return is_recent and fastclone.info().huge_pages != "unavailable"


@pytest.mark.skipif(not can_populate(), reason="needs Linux 5.14")
@pytest.mark.parametrize("count", [1, 4], ids=["direct", "staged"])
def test_fresh_pages_are_populated_before_a_download_arrives(count):
    nbytes = 6 * MIB - 4096
    model, seen = parameters(count, nbytes), []

    def look():
        made = (obj for obj in gc.get_objects() if type(obj) is nn.Parameter)
        seen.append([is_resident(p) for p in made if p.is_cpu and p.nbytes == nbytes])

    gc.collect()
    fastclone.empty_cache()
    with simulator.calling_before_waits(look):
        twin = clone(model, device="cpu")
    # The last part has yet to arrive.
    assert seen[-1] == [True] * count
    # The host populates each part while the device sends it.
    assert count == 1 or not all(seen[0])
    kit.assert_holds(twin, kit.values(model))
