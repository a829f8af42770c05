"""What a copy allocates on the device, and transfers to and from the host."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastclone
from fastclone import Snapshot, clone, copy_into, ema_update
from tests.gpu import kit

pytestmark = pytest.mark.gpu

CPU = torch.device("cpu")


@pytest.mark.parametrize("copier", [fastclone.deepcopy, clone])
def test_memory_goes_back_as_tensors_die(copier):
    model = kit.large("cuda")
    before = kit.allocated()
    with kit.allocating_at_most(1.1 * kit.nbytes(model)):
        survivor = copier(model)[0]
    assert kit.nbytes(survivor) <= kit.allocated() - before < 2 * kit.nbytes(survivor)


@pytest.mark.parametrize("copier", [fastclone.deepcopy, clone, Snapshot])
def test_running_out_of_memory_frees_the_partial_copy(copier):
    model = kit.large("cuda", layers=64)
    before = kit.allocated()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + kit.nbytes(model) // 2
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            copier(model)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.max_memory_allocated() > before
    assert kit.allocated() == before


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_to_the_host_and_back_with_no_second_model_on_the_gpu(dtype):
    model = kit.large("cuda")
    with kit.allocating_at_most(kit.nbytes(model[0])):
        parked = clone(model, device="cpu", dtype=dtype)
    with kit.allocating_at_most(1.2 * kit.nbytes(parked)):
        back = clone(parked, device="cuda")
    assert (kit.devices(parked), kit.devices(back)) == ({CPU}, kit.devices(model))
    kit.assert_holds(back, kit.values(model.to(dtype or torch.float32)))


@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_snapshot_kept_on_the_host(pin_memory):
    model = kit.large("cuda")
    expected = kit.values(model)
    with kit.allocating_at_most(0):
        snapshot = Snapshot(model, device="cpu", pin_memory=pin_memory)
        nn.init.zeros_(model[3].weight)
        snapshot.restore(model)
    kit.assert_holds(model, expected)
    twin = snapshot.clone()
    assert kit.devices(twin) == kit.devices(model)
    kit.assert_holds(twin, expected)


def test_ema_update_makes_no_model_sized_temporary():
    target, source = kit.large("cuda"), kit.large("cuda")
    with kit.allocating_at_most(kit.nbytes(target) // 2):
        ema_update(target, source, decay=0.9)


@pytest.mark.parametrize("dtype", [None, torch.float64], ids=str)
@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_host_copy_is_complete_on_return(pin_memory, dtype):
    model = kit.mixed("cuda")
    # Pinning new memory would wait for the stream, and hide a race.
    clone(model, device="cpu", dtype=dtype, pin_memory=pin_memory)
    kit.keep_busy()
    for parameter in model.parameters():
        parameter.detach().fill_(3)
    twin = clone(model, device="cpu", dtype=dtype, pin_memory=pin_memory)
    assert all(parameter.eq(3).all() for parameter in twin.parameters())
    assert {parameter.is_pinned() for parameter in twin.parameters()} == {pin_memory}


def test_a_pinned_target_stays_pinned_and_is_complete_on_return():
    model = kit.mixed("cuda")
    target, expected = clone(kit.mixed("cpu"), pin_memory=True), kit.values(model)
    kit.keep_busy()
    copy_into(target, model)
    kit.assert_holds(target, expected)
    assert all(parameter.is_pinned() for parameter in target.parameters())


def test_a_pinned_source_may_change_on_return():
    target, source = kit.mixed("cuda"), clone(kit.mixed("cpu"), pin_memory=True)
    expected = kit.values(source)
    kit.keep_busy()
    copy_into(target, source)
    for parameter in source.parameters():
        parameter.detach().zero_()
    kit.assert_holds(target, expected)


def test_an_optimizer_s_step_counts_stay_on_the_host():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    twin, twin_optimizer = clone((model, optimizer), device="cuda", grads=True)
    state = twin_optimizer.state[twin.weight]
    assert (state["step"].device, state["exp_avg"].device) == (CPU, twin.weight.device)
    optimizer.step()
    twin_optimizer.step()
    assert_close(kit.values(twin), kit.values(model))
