"""What the manual says in passing, with no example, and no other test shows."""

import collections
import math

import pytest
import torch
from torch import nn

import fastclone
from fastclone import EMA, Snapshot, average, clone, copy_into, frozen

X = torch.ones(3, 2)


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))


def test_a_class_that_names_the_source_is_out_of_reach():
    class Registered(nn.Linear):
        def forward(self, x):
            return x @ registry[0].weight

    registry = [Registered(2, 2)]
    twin = clone(registry[0])
    nn.init.zeros_(registry[0].weight)
    assert not twin(X).any() and fastclone.audit(registry[0], twin).ok


def test_a_derived_attribute_goes_stale_as_under_load_state_dict():
    ours, torchs, source = (nn.Linear(2, 2) for _ in range(3))
    ours.doubled = torchs.doubled = stale = 2 * ours.weight.detach()
    copy_into(ours, source)
    torchs.load_state_dict(source.state_dict())
    assert ours.doubled is torchs.doubled is stale
    assert not torch.equal(stale, 2 * ours.weight)


def test_a_clone_parts_a_copy_from_what_it_shared():
    policy = net().requires_grad_(False)
    reference = clone(policy, share=frozen)
    parted = clone(reference)
    policy.requires_grad_()
    assert reference[0].weight.requires_grad and not parted[0].weight.requires_grad


def test_a_view_stays_on_shared_memory_only_if_all_of_it_is_shared():
    flat = torch.zeros(4)
    part = nn.Parameter(flat[:2])
    new_flat, _, view = clone((flat, part, part.detach()[:1]), share=part)
    assert view.data_ptr() == part.data_ptr() != new_flat.data_ptr()


def test_share_memory_passes_over_a_sparse_tensor():
    dense, sparse = clone((torch.eye(2), torch.eye(2).to_sparse()), share_memory=True)
    assert dense.is_shared() and not sparse.values().is_shared()


def test_a_data_loader_can_be_restored_but_not_its_iterator():
    loader = torch.utils.data.DataLoader(range(9), shuffle=True, generator=torch.Generator())
    start, order = Snapshot((loader,)), list(loader)
    assert list(start.restore((loader,))[0]) == order
    with pytest.raises(fastclone.CloneError, match="drop='0'"):
        Snapshot((iter(loader),))


def test_casting_the_source_parts_it_from_a_replica_with_its_own_gradients():
    source = net()
    replica = fastclone.shared_clone(source, grads=False)
    assert source.double()[0].weight.data_ptr() != replica[0].weight.data_ptr()


def test_the_best_state_of_a_tied_and_compiled_model_is_ready_for_safetensors():
    safetensors = pytest.importorskip("safetensors.torch")
    model = net()
    model[2].weight = model[0].weight
    compiled = torch.compile(model, backend="eager")
    best = Snapshot(compiled, device="cpu").state_dict()
    nn.init.ones_(model[0].weight)
    saved = safetensors.load(safetensors.save(copy_into(best, compiled)))
    torch.testing.assert_close(saved, dict(model.state_dict()))


def test_a_scaler_goes_back_in_mid_step():
    model, scaler = net(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    last_good = Snapshot(run := (model, optimizer, scaler))
    for batch in (X, X * math.nan, X):
        optimizer.zero_grad()
        scaler.scale(loss := model(batch).sum()).backward()
        scaler.unscale_(optimizer)
        if loss.isfinite():
            scaler.step(optimizer)
            scaler.update()
        else:
            last_good.restore(run)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_one_member_of_a_snapshot_goes_back_alone():
    model = net()
    good, before = Snapshot({"model": model, "step": 0}), clone(model)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(copy_into(model, good.clone()["model"])[0].weight, before[0].weight)


def test_clients_may_send_only_what_they_train():
    server = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1, bias=False))
    updates = ({"1.weight": torch.full((1, 2), value)} for value in (1.0, 3.0))
    assert average(updates, into=server, skip=frozen)[1].weight.eq(2).all()


def test_a_weight_of_zero_shuts_out_a_nan():
    sources = [{"w": torch.tensor(math.nan)}, {"w": torch.tensor(1.0)}]
    assert average(sources, weights=[0, 1])["w"] == 1


def test_the_last_epochs_and_task_arithmetic():
    model, recent = net(), collections.deque(maxlen=3)
    for epoch in range(5):
        nn.init.constant_(model[0].bias, epoch)
        recent.append(Snapshot(model, device="cpu"))
    torch.testing.assert_close(average(recent)["0.bias"], torch.full((2,), 3.0))
    torch.testing.assert_close(average(recent, weights=[-1, 1, 1])["0.bias"], torch.full((2,), 5.0))


@pytest.mark.slow
def test_an_ema_over_a_shared_base_saves_the_adapters_alone(tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.get_peft_model(net().bfloat16(), peft.LoraConfig(r=2, target_modules=["0"]))
    ema = EMA(lora, decay=0.99, share=frozen)
    ema.update(lora)
    ema.module.save_pretrained(tmp_path)
    saved = peft.load_peft_weights(str(tmp_path))
    assert len(saved) == 2 and all("lora_" in name for name in saved)
