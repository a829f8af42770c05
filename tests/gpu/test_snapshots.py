"""Where a snapshot of GPU tensors is kept, and where its state lands."""

import pytest
import torch
from torch import nn

from fastclone import Snapshot
from tests.gpu import kit
from tests.support.optimizers import Thin

pytestmark = pytest.mark.gpu


def new_run(device, option):
    model = nn.Linear(4, 4, device=device)
    return model, torch.optim.Adam(model.parameters(), **{option: True})


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(4, device=model.weight.device)).square().sum().backward()
    optimizer.step()


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable=True")
@pytest.mark.parametrize("option", ["fused", "capturable"])
def test_a_run_resumes_in_a_fresh_optimizer_on_another_gpu(second_gpu, option):
    run, (model, optimizer) = new_run("cuda:0", option), new_run(second_gpu, option)
    step(*run)
    Snapshot(run).restore((model, optimizer))
    for parameter in model.parameters():
        placed = {name: tensor.device for name, tensor in optimizer.state[parameter].items()}
        assert placed == dict.fromkeys(["step", "exp_avg", "exp_avg_sq"], second_gpu)
    step(*run)
    step(model, optimizer)
    assert optimizer.state[model.weight]["step"] == 2
    kit.assert_holds(model, kit.values(run[0]))


@pytest.mark.parametrize("option", ["pin_memory", "share_memory"])
def test_pinned_or_shared_memory_means_the_host(option):
    model = kit.mixed("cuda")
    before = kit.allocated()
    snapshot = Snapshot(model, **{option: True})
    assert kit.allocated() == before
    twin = snapshot.clone()
    assert kit.devices(twin) == kit.devices(model)
    kit.assert_holds(twin, kit.values(model))


def test_a_wrappers_own_tensors_follow_it_to_another_gpu(second_gpu):
    def run_on(device):
        model = nn.Linear(2, 2, device=device)
        return model, Thin(model.parameters())

    old, new = run_on("cuda:0"), run_on(second_gpu)
    old[1].totals = [torch.ones(2, device="cuda:0"), torch.ones(2)]
    Snapshot(old).restore(new)
    assert [total.device for total in new[1].totals] == [second_gpu, torch.device("cpu")]
