"""What the simulator counts, and its failing allocations."""

import pytest
import torch

from tests import simulator
from tests.simulator import Counts

pytestmark = pytest.mark.simulated

NBYTES = 400


def block(device="cuda", dtype=torch.float32):
    return torch.ones(10, 10, dtype=dtype, device=device)


def counted(call, *arguments):
    with simulator.counting() as counts:
        call(*arguments)
    return counts


def test_views_and_allocations_are_not_launches():
    x = block()
    with simulator.counting() as counts:
        x.view(-1)[2:].view(torch.int32).detach().unfold(0, 2, 2)
        x.new_empty(0).set_(x.untyped_storage())[:0].zero_()
        torch.empty_like(x)
        block("cpu").add_(1)
    assert counts == Counts(allocations=1, peak_bytes=NBYTES)


@pytest.mark.parametrize(
    ("call", "name", "passes", "allocations"),
    [
        (lambda a, b: a.copy_(b), "copy_", 2, 0),
        (lambda a, b: a.clone(), "copy_", 2, 1),
        (lambda a, b: a.to("cuda:1"), "copy_", 2, 1),
        (lambda a, b: a.zero_(), "zero_", 1, 0),
        (lambda a, b: a.lerp_(b, 0.5), "lerp_", 3, 0),
        (lambda a, b: a + b, "add", 3, 1),
        (lambda a, b: torch.neg(a, out=b), "neg", 2, 0),
        (lambda a, b: torch._foreach_copy_([a, a], [b, b]), "_foreach_copy_", 4, 0),
        (lambda a, b: torch._foreach_lerp_([a], [b], 0.5), "_foreach_lerp_", 3, 0),
        (lambda a, b: torch._foreach_mul([a, b], [2, 3]), "_foreach_mul", 4, 2),
    ],
)
def test_one_launch(call, name, passes, allocations):
    counts = counted(call, block(), block())
    assert counts.launches == 1
    assert counts == Counts(
        {name: 1}, passes * NBYTES, allocations=allocations, peak_bytes=allocations * NBYTES
    )


@pytest.mark.parametrize(
    "last_pair",
    [
        lambda: (block().t(), block()),
        lambda: (block()[:, ::2], block()[:, ::2]),
        lambda: (block(dtype=torch.half), block(dtype=torch.half)),
        lambda: (block("cuda:1"), block("cuda:1")),
    ],
    ids=["strides", "gaps", "type", "device"],
)
@pytest.mark.parametrize("name", ["copy_", "add_"])
def test_one_odd_pair_sends_a_foreach_call_down_the_slow_route(name, last_pair):
    lists = zip((block(), block()), (block(), block()), last_pair(), strict=True)
    assert counted(getattr(torch, f"_foreach_{name}"), *lists).operators == {name: 3}


def test_foreach_calls_and_types():
    floats, halves, integers = (
        [block(dtype=dtype), block(dtype=dtype)] for dtype in (torch.float, torch.half, torch.int)
    )
    assert counted(torch._foreach_copy_, floats, halves).launches == 1
    assert counted(torch._foreach_add_, floats, halves).launches == 2
    assert counted(torch._foreach_add, integers, 1).launches == 1
    assert counted(torch._foreach_add, integers, 0.5).launches == 2
    assert counted(torch._foreach_div, integers, 2).launches == 2


def test_mps_fuses_nothing():
    assert counted(torch._foreach_zero_, [block("mps"), block("mps")]).operators == {"zero_": 2}


def test_transfers():
    x = block()
    with simulator.counting() as outer:
        x.cpu()
        inner = counted(lambda: x.to("cpu", non_blocking=True))
    pinned = {"pinned_allocations": 1, "peak_pinned_bytes": NBYTES}
    assert inner == Counts({"copy_": 1}, 2 * NBYTES, **pinned)
    assert outer == Counts({"copy_": 2}, 4 * NBYTES, waits=1, **pinned)


def test_the_peak_is_not_the_sum():
    before = torch.cuda.memory_allocated(1)
    torch.cuda.reset_peak_memory_stats(1)
    with simulator.counting() as counts:
        kept = block("cuda:1")
        for _ in range(3):
            kept.clone()
    assert (counts.allocations, counts.peak_bytes) == (4, 2 * NBYTES)
    assert torch.cuda.memory_allocated(1) - before == NBYTES
    assert torch.cuda.max_memory_allocated(1) - before == 2 * NBYTES


@pytest.mark.parametrize("pinned", [False, True])
def test_an_allocation_fails_on_demand(pinned):
    def allocate(pinned):
        return torch.empty(4, device="cpu" if pinned else "cuda", pin_memory=pinned)

    with simulator.failing_allocation(after=1, pinned=pinned):
        allocate(not pinned)
        allocate(pinned)
        with pytest.raises(torch.OutOfMemoryError):
            allocate(pinned)
        allocate(pinned)


def test_a_failure_that_never_came_ends_with_its_block():
    with simulator.failing_allocation():
        pass
    assert counted(block).allocations == 1
