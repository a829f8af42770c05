"""Each job is done twice from one seed: as it is done without fastclone, and with it."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import fastclone
from tests.support.updates import assert_same, normed, train, values


def twice(job, usual, ours):
    results = []
    for way in (usual, ours):
        torch.manual_seed(1)
        results.append(job(*way))
    return results


def load(target, source):
    target.load_state_dict(source.state_dict())


def q_learning(make_copy, refresh, period):
    online = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    target = make_copy(online).requires_grad_(False)
    optimizer = torch.optim.Adam(online.parameters(), 1e-2)
    for step in range(1, 15):
        state, following, reward = torch.randn(8, 4), torch.randn(8, 4), torch.randn(8)
        goal = reward + 0.9 * target(following).amax(1)
        optimizer.zero_grad()
        (online(state)[:, 0] - goal).square().mean().backward()
        optimizer.step()
        if step % period == 0:
            refresh(target, online)
    return values(online), values(target)


def test_dqn(either_path):
    assert_same(
        *twice(q_learning, (copy.deepcopy, load, 4), (fastclone.clone, fastclone.copy_into, 4))
    )


def test_polyak(either_path):
    def usual(target, online):
        for old, new in zip(target.parameters(), online.parameters(), strict=True):
            old.data.mul_(0.995).add_(new.data, alpha=0.005)

    def ours(target, online):
        fastclone.ema_update(target, online, decay=0.995)

    torch.testing.assert_close(
        *twice(q_learning, (copy.deepcopy, usual, 1), (fastclone.clone, ours, 1))
    )


@pytest.mark.parametrize("buffers", ["copy", "average"])
def test_ema_with_batch_norm_and_a_tie_agrees_with_averaged_model(buffers, either_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    usual = swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=buffers == "average"
    )
    usual.update_parameters(model)
    ours = fastclone.clone(model, requires_grad=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        train(model, optimizer)
        usual.update_parameters(model)
        fastclone.ema_update(ours, model, decay=0.9, buffers=buffers)
    # AveragedModel truncates an average of the counter.
    expected = {**values(usual.module), "1.num_batches_tracked": torch.tensor(10)}
    torch.testing.assert_close(values(ours), expected)


@pytest.mark.parametrize(
    "ours",
    [(fastclone.clone, fastclone.copy_into), (fastclone.Snapshot, lambda m, s: s.restore(m))],
    ids=["clone", "snapshot"],
)
def test_best_checkpoint_with_a_live_optimizer(ours):
    def job(keep, go_back):
        model = normed()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        train(model, optimizer, 2)
        best = keep(model)
        train(model, optimizer, 3)
        go_back(model, best)
        train(model, optimizer, 3)
        return values(model)

    usual = (lambda m: copy.deepcopy(m.state_dict()), lambda m, state: m.load_state_dict(state))
    assert_same(*twice(job, usual, ours))


def test_federated_rounds():
    def job(hand_out, take_back):
        server = nn.Sequential(nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600))
        for _ in range(2):
            clients = hand_out(server)
            for client in clients:
                train(client, torch.optim.SGD(client.parameters(), 0.1), 2)
            states = [client.state_dict() for client in clients]
            take_back(server, {k: torch.stack([s[k] for s in states]).mean(0) for k in states[0]})
        return values(server)

    def from_snapshot(server):
        with fastclone.Snapshot(server) as snapshot:
            return [snapshot.clone() for _ in range(3)]

    usual = (lambda server: [copy.deepcopy(server) for _ in range(3)], nn.Module.load_state_dict)
    assert_same(*twice(job, usual, (from_snapshot, fastclone.copy_into)))


def test_rollback_after_a_nan():
    def job(keep, go_back):
        model = normed()
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        run = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        train(model, optimizer, 3, run[2])
        good = keep(run)
        with model.register_forward_pre_hook(lambda _, batch: batch[0] * torch.nan):
            train(model, optimizer, 2, run[2])
        assert model[0].weight.isnan().all()
        go_back(run, good)
        train(model, optimizer, 3, run[2])
        assert model[0].weight.isfinite().all()
        return values(model), run[2].get_last_lr()

    def load_each(run, states):
        for part, state in zip(run, states, strict=True):
            part.load_state_dict(state)

    usual = (lambda run: copy.deepcopy([part.state_dict() for part in run]), load_each)
    assert_same(*twice(job, usual, (fastclone.Snapshot, lambda run, good: good.restore(run))))
