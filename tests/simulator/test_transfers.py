"""A missing synchronisation shows, and each way to wait cures it."""

import pytest
import torch

from tests import simulator

pytestmark = pytest.mark.simulated


def recorded(device="cuda:0"):
    """torch.Event is c10::Event, which reaches the device through its guard."""
    event = torch.Event("cuda")
    event.record(torch.accelerator.current_stream(device))
    return event


WAITS = {
    "cuda": torch.cuda.synchronize,
    "accelerator": torch.accelerator.synchronize,
    "stream": lambda: torch.cuda.current_stream().synchronize(),
    "event": lambda: recorded().synchronize(),
    "item": lambda: gpu(1)[0].item(),
    "nonzero": lambda: gpu(1).nonzero(),
    "mask": lambda: gpu(1)[gpu(1) > 0],
    "download": lambda: pinned(0).copy_(gpu(1)),
    "upload": lambda: gpu(0).copy_(pinned(1)),
    "pageable": lambda: torch.empty(4).copy_(gpu(1), non_blocking=True),
}


def gpu(value, device="cuda:0"):
    return torch.full((4,), float(value), device=device)


def pinned(value):
    return torch.full((4,), float(value), pin_memory=True)


def value_of(tensor):
    (value,) = set(tensor.tolist())
    return value


def test_pinned_memory_is_known_by_its_address():
    assert pinned(0)[2:].is_pinned() and torch.ones(2).pin_memory().is_pinned()
    assert gpu(0).to("cpu", non_blocking=True).is_pinned()
    assert not (torch.ones(2).is_pinned() or gpu(0).cpu().is_pinned() or gpu(0).is_pinned())


@pytest.mark.parametrize("wait", WAITS)
def test_a_download_arrives_at_a_wait(wait):
    host, source = pinned(0), gpu(1)
    with simulator.counting() as counts:
        host.copy_(source, non_blocking=True)
        source.add_(1)
        assert value_of(host) == 0
        WAITS[wait]()
    assert (value_of(host), counts.waits) == (1, 1)


@pytest.mark.parametrize("wait", [None, *WAITS])
def test_an_upload_reads_the_host_late(wait):
    host = pinned(1)
    target = gpu(0).copy_(host, non_blocking=True)
    if wait:
        WAITS[wait]()
    host.fill_(2)
    assert value_of(target) == (1 if wait else 2)


def test_operators_follow_an_upload_without_a_wait():
    with simulator.counting() as counts:
        result = gpu(0).copy_(pinned(1), non_blocking=True).add_(1)
    assert (value_of(result), counts.waits) == (2, 0)


def test_changing_the_source_of_an_upload_that_was_used_is_an_error():
    host = pinned(1)
    gpu(0).copy_(host, non_blocking=True).add_(1)
    host.fill_(2)
    with pytest.raises(RuntimeError, match="missing synchronisation"):
        torch.cuda.synchronize()


def test_bytes_go_down_and_up_in_order():
    host, targets = pinned(0), [gpu(0), gpu(0)]
    for value, target in enumerate(targets, 1):
        target.copy_(host.copy_(gpu(value), non_blocking=True), non_blocking=True).mul_(10)
    assert list(map(value_of, targets)) == [10, 20]


def test_an_event_covers_only_what_came_before_it():
    first = pinned(0).copy_(gpu(1), non_blocking=True)
    event = recorded()
    second = pinned(0).copy_(gpu(2), non_blocking=True)
    event.synchronize()
    assert (value_of(first), value_of(second)) == (1, 0)
    assert event.query() and not recorded().query()


def test_polling_ends():
    torch.cuda.synchronize()
    host = pinned(0).copy_(gpu(1), non_blocking=True)
    event = recorded()
    assert [event.query(), event.query(), value_of(host)] == [False, True, 1]


def test_each_gpu_has_its_own_stream():
    host = pinned(0).copy_(gpu(1, "cuda:1"), non_blocking=True)
    torch.cuda.synchronize(0)
    assert value_of(host) == 0
    torch.cuda.synchronize(1)
    assert value_of(host) == 1


@pytest.mark.parametrize("ordered", [False, True])
def test_one_stream_waits_for_another_s_event(ordered):
    host = pinned(0).copy_(gpu(1, "cuda:1"), non_blocking=True)
    if ordered:
        torch.cuda.current_stream(0).wait_event(recorded("cuda:1"))
    assert value_of(gpu(5).copy_(host, non_blocking=True)) == ordered
    torch.cuda.synchronize(1)


def test_a_pageable_upload_is_a_wait_that_promises_nothing_else():
    earlier, host = pinned(0).copy_(gpu(1), non_blocking=True), torch.ones(4)
    with simulator.counting() as counts:
        target = gpu(0).copy_(host, non_blocking=True)
    host.fill_(2)
    assert (counts.waits, value_of(earlier), value_of(target)) == (1, 0, 1)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_cast_takes_device_memory_only_if_it_does_not_block(non_blocking):
    host, source = pinned(0).half().pin_memory(), gpu(1)
    with simulator.counting() as counts:
        host.copy_(source, non_blocking=non_blocking)
    assert (counts.peak_bytes, counts.waits, value_of(host)) == (
        (8, 0, 0) if non_blocking else (0, 1, 1)
    )
    torch.cuda.synchronize()
    assert value_of(host) == 1


@pytest.mark.parametrize("module", [torch.mps, torch.accelerator], ids=["mps", "accelerator"])
def test_mps_returns_early_even_for_pageable_memory(module):
    with simulator.mps_mode():
        host = torch.zeros(4).copy_(gpu(1, "mps"), non_blocking=True)
        assert value_of(host) == 0
        module.synchronize()
    assert value_of(host) == 1


def test_the_debug_mode_reports_waits():
    try:
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing"):
            gpu(1).cpu()
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            gpu(1).cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
