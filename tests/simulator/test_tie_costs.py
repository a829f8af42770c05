"""A checkpoint that spells a tie out, as a saved and loaded one may, into a tied model on a GPU."""

import pytest
import torch
from torch import nn

from fastclone import CloneError, copy_into, ema_update
from tests.gpu import kit
from tests.simulator.test_fastclone_costs import counted
from tests.support.updates import Holder

pytestmark = pytest.mark.simulated

TIES = {
    "same": lambda w: {"a": w, "b": w, "c": w},
    "transposed": lambda w: {"a": w.t(), "b": w},
    "slices": lambda w: {"a": w[:256], "b": w.view(-1), "c": w[256:]},
}
STAGGERED = {"staggered": lambda w: {"a": w[:768], "b": w[256:]}}
SHAPE = 1024, 1024
NBYTES = 4 * SHAPE[0] * SHAPE[1]


def tied(kind, device="cuda"):
    views = (TIES | STAGGERED)[kind](torch.randn(SHAPE, device=device))
    return Holder(**{name: nn.Parameter(view) for name, view in views.items()})


def spelled_out(model, device):
    state = model.state_dict()
    return {n: torch.empty(t.shape, device=device).copy_(t) for n, t in state.items()}


@pytest.mark.parametrize("kind", TIES)
def test_from_pinned_memory_the_tie_is_sent_once_with_no_wait(kind):
    target = tied(kind)
    state = {n: t.pin_memory() for n, t in spelled_out(tied(kind), "cpu").items()}
    counts = counted(copy_into, target, state, non_blocking=True)
    assert (counts.waits, counts.allocations, counts.bytes_moved) == (0, 0, 2 * NBYTES)
    kit.assert_holds(target, state)


@pytest.mark.parametrize("kind", TIES | STAGGERED)
def test_from_the_host_it_takes_no_device_memory(kind):
    target, state = tied(kind), spelled_out(tied(kind), "cpu")
    assert counted(copy_into, target, state).allocations == 0
    kit.assert_holds(target, state)


@pytest.mark.parametrize("decay", [0, 0.75])
@pytest.mark.parametrize("kind", TIES)
def test_on_the_device_all_ties_are_compared_in_pieces_with_one_wait(kind, decay):
    target, source = (nn.Sequential(*(tied(kind) for _ in range(3))) for _ in range(2))
    state, old = spelled_out(source, "cuda"), kit.values(target)
    counts = counted(ema_update, target, state, decay=decay)
    assert counts.waits == 1
    assert counts.peak_bytes <= NBYTES / 16
    expected = {name: old[name].lerp(new, 1 - decay) for name, new in kit.values(source).items()}
    torch.testing.assert_close(kit.values(target), expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", TIES | STAGGERED)
def test_one_element_that_differs_is_refused_and_a_nan_is_not(kind, device):
    target, source = (nn.Sequential(tied(kind), tied(kind)) for _ in range(2))
    source[0].a.detach()[-1, -1] = source[1].a.detach()[0, 0] = torch.nan
    state, before = spelled_out(source, device), kit.values(target)
    state["1.a"][-1, -1] += 1
    with pytest.raises(CloneError, match=r"unchanged:\n  1\.\w: tied to .* values differ$"):
        copy_into(target, state)
    kit.assert_holds(target, before)
    copy_into(target, spelled_out(source, device))
    torch.testing.assert_close(kit.values(target), kit.values(source), equal_nan=True)
