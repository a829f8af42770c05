"""Copies from several threads, and from a forked child."""

import copy
import gc
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fastclone
from tests.support.parity import Hook, assert_same


def model():
    """Large enough to release the GIL, with a layer that runs Python code."""
    return nn.Sequential(nn.Linear(1100, 1000), nn.LSTM(2, 2), nn.BatchNorm1d(2))


def test_threads_copy_while_the_patch_is_switched(frequent_switches):
    source = model()
    expected = copy.deepcopy(source)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(copy.deepcopy, source) for _ in range(16)]
        while not all(future.done() for future in futures):
            fastclone.unpatch()
            fastclone.patch()
    for future in futures:
        assert_same(source, expected, future.result())
    assert gc.isenabled()


def test_overlapping_copies_have_memos_and_modes_of_their_own():
    layer, meeting = nn.Linear(2, 2), threading.Barrier(2, timeout=60)
    source = [layer, Hook(lambda memo: (meeting.wait(), gc.isenabled())[1]), layer]

    def work(inference):
        with torch.inference_mode(inference):
            return copy.deepcopy(source)

    fastclone.patch()
    with ThreadPoolExecutor(2) as pool:
        ordinary, inferred = pool.map(work, [False, True])
    assert ordinary[0] is ordinary[2] is not inferred[0] is inferred[2]
    assert ordinary[1] is inferred[1] is True
    assert inferred[0].weight.is_inference() and not ordinary[0].weight.is_inference()


@pytest.mark.native
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_copies_after_its_parent():
    fastclone.patch()
    source = copy.deepcopy(model())

    def check():
        # Lists, because torch's own thread pool may hang in a child.
        assert copy.deepcopy(source)[0].weight[-1].tolist() == source[0].weight[-1].tolist()

    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
