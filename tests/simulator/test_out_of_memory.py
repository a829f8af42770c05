"""Whichever allocation fails, a write has changed nothing."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fastclone import Snapshot, _native, average, clone, copy_into, ema_update, swap
from tests import simulator
from tests.simulator.test_fastclone_costs import MIB, counted
from tests.support.updates import Holder

pytestmark = pytest.mark.simulated


def spread(home, away, turned):
    """Tensors at home and away, in many layouts. Those of a `turned` model are all transposed."""

    def matrix(device, dtype=torch.float32, step=1):
        shape = (10, 6 * step) if turned else (6, 10 * step)
        values = torch.randn(shape).to(device, dtype)[:, ::step]
        return values.t() if turned else values

    parameters = {
        "plain": torch.randn(7, device=home),
        "turned": matrix(home),
        "wide": torch.randn(7, dtype=torch.float64, device=home),
        "narrow": matrix(home, torch.bfloat16),
        "away": matrix(away),
        "gaps": matrix(away, step=2),
    }
    model = Holder(**{name: nn.Parameter(values) for name, values in parameters.items()})
    model.register_buffer("table", matrix(away))
    model.register_buffer("table_with_gaps", matrix(home, step=2))
    model.register_buffer("count", torch.randint(1 << 30, (), device=away))
    return model


def pinned(model):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.pin_memory() if tensor.is_cpu else tensor.data
    return model


def values(*models):
    return [{n: t.to("cpu", copy=True) for n, t in m.state_dict().items()} for m in models]


def assert_all_or_nothing(call, make):
    """Returns how many allocations it has tried."""
    target, source = pair = make()
    before, expected = values(*pair), clone(pair, device="cpu")
    call(*expected)
    counts = counted(call, *make())
    for is_pinned, total in ((False, counts.allocations), (True, counts.pinned_allocations)):
        for after in range(total):
            failing = simulator.failing_allocation(after, pinned=is_pinned)
            with failing, pytest.raises(torch.OutOfMemoryError):
                call(target, source)
            torch.cuda.synchronize()
            assert_close(values(*pair), before, rtol=0, atol=0)
    call(target, source)
    torch.cuda.synchronize()
    for found, wanted in zip(values(*pair), values(*expected), strict=True):
        for name, tensor in found.items():
            # A device rounds 16 bits with other noise.
            assert_close(tensor, wanted[name], atol=0.04 if name == "narrow" else 1e-6, rtol=0)
    return counts.allocations + counts.pinned_allocations


@pytest.fixture(params=["native", "operators"])
def any_path(request, monkeypatch):
    if request.param == "operators":
        monkeypatch.setattr(_native, "load", lambda: None)


CALLS = {
    "copy_into": copy_into,
    "non_blocking": functools.partial(copy_into, non_blocking=True),
    "ema_update": functools.partial(ema_update, decay=0.75),
    "swap": swap,
    "average": lambda target, source: average([target, source], into=target),
    "restore": lambda target, source: Snapshot(source).restore(target),
}
# Where the target's tensors that are away lie, then the source's.
ROUTES = {
    "download": ("cpu", "cuda"),
    "upload": ("cuda", "cpu"),
    "between GPUs": ("cuda:1", "cuda"),
}


@pytest.mark.parametrize("prepare", [lambda model: model, pinned], ids=["pageable", "pinned"])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("call", CALLS)
def test_a_write_across_devices(call, route, prepare, any_path):
    def make():
        sides = zip(ROUTES[route], (False, True), strict=True)
        return tuple(prepare(spread("cuda", away, turned)) for away, turned in sides)

    assert_all_or_nothing(CALLS[call], make)


def test_a_copy_with_a_launch_of_its_own_is_not_made_first():
    def make():
        large = (torch.full((4 * MIB,), n, dtype=torch.int32, device="cuda") for n in (1, 2))
        pair = tuple(spread("cuda", "cuda", turned) for turned in (False, True))
        for model, tensor in zip(pair, large, strict=True):
            model.register_buffer("large", tensor)
        return pair

    assert assert_all_or_nothing(CALLS["ema_update"], make)


def test_a_mean_on_two_gpus_allocates_for_both_first():
    def make():
        return tuple(
            nn.Sequential(nn.Linear(4, 4, device="cuda:0"), nn.Linear(4, 4, device="cuda:1"))
            for _ in range(2)
        )

    assert assert_all_or_nothing(CALLS["average"], make)


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_a_large_tensor_changes_layout_and_type_in_pieces(route, non_blocking, any_path):
    here, there = ROUTES[route]
    source = torch.randn(5 * MIB // 2, 4, device=there).t()
    target = torch.empty(4, 5 * MIB // 2, dtype=torch.float64, device=here)
    target, source = (t.pin_memory() if t.is_cpu else t for t in (target, source))
    counts = counted(copy_into, target, source, non_blocking=non_blocking)
    assert counts.peak_bytes <= 32 * MIB
    assert counts.waits == 0 or not non_blocking
    assert torch.equal(target.cpu(), source.cpu().double())
