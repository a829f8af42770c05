"""A restore leaves alone whatever the snapshot has dropped, in optimizers and schedulers too."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

from fastclone import CloneError, Snapshot

from ..inplace.common import assert_same, normed, train, values


class OwnLoader(optim.Adam):
    def load_state_dict(self, state):
        super().load_state_dict(state)


class Bare(optim.SGD):
    """Unlike Adam, it can be copied without its groups' parameters."""

    __setstate__ = optim.Optimizer.__setstate__


def run_of(kind=optim.Adam, steps=2):
    model = normed()
    optimizer = kind(model.parameters(), 0.1)
    scheduler = schedules.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, steps, scheduler)
    return model, optimizer, scheduler


def state_of(run):
    _, optimizer, scheduler = run
    saved = copy.deepcopy(optimizer.state_dict())
    (group,), entries = saved["param_groups"], saved["state"].values()
    state = {name: [entry[name] for entry in entries] for name in ("step", "exp_avg", "exp_avg_sq")}
    state.update(lr=group["lr"], eps=group["eps"], last_epoch=scheduler.last_epoch)
    return state | dict(zip(("beta1", "beta2"), group["betas"], strict=True))


@pytest.mark.parametrize("as_state_dicts", [False, True])
@pytest.mark.parametrize("kind", [optim.Adam, OwnLoader])
@pytest.mark.parametrize(
    ("drop", "untouched"),
    [
        ("*.exp_avg*", ["exp_avg", "exp_avg_sq"]),
        ("*.lr", ["lr"]),
        ("*.betas.0", ["beta1"]),
        ("2.last_epoch", ["last_epoch"]),
    ],
)
def test_a_dropped_entry_keeps_its_live_value(drop, untouched, kind, as_state_dicts):
    model, optimizer, scheduler = run = run_of(kind)
    saved = tuple(part.state_dict() for part in run) if as_state_dicts else run
    snapshot, weights, before = Snapshot(saved, drop=drop), values(model), state_of(run)
    optimizer.param_groups[0].update(betas=(0.5, 0.6), eps=0.1)
    train(model, optimizer, 2, scheduler)
    after = state_of(run)
    snapshot.restore(run)
    assert_same(model, weights)
    assert_same(state_of(run), before | {name: after[name] for name in untouched})
    train(model, optimizer, 1, scheduler)


def test_in_a_scheduler_that_another_holds():
    model, optimizer, _ = run_of()
    inner = schedules.LinearLR(optimizer)
    scheduler = schedules.SequentialLR(optimizer, [inner, schedules.ConstantLR(optimizer)], [9])
    snapshot = Snapshot(scheduler, drop="_schedulers.0.last_epoch")
    train(model, optimizer, 2, scheduler)
    snapshot.restore(scheduler)
    assert (scheduler.last_epoch, inner.last_epoch) == (0, 2)
    assert inner.optimizer is optimizer


def test_an_optimizer_that_has_not_stepped_gets_no_half_of_a_state():
    model, optimizer, scheduler = run = run_of(steps=0)
    Snapshot(run_of(), drop="*.exp_avg").restore(run)
    assert not optimizer.state
    train(model, optimizer, 1, scheduler)


def test_state_cannot_be_paired_without_the_groups():
    model, optimizer, _ = run = run_of(Bare)
    snapshot = Snapshot(run, drop="1.param_groups.0.params")
    train(model, optimizer)
    weights = values(model)
    with pytest.raises(CloneError, match="dropped, but needed"):
        snapshot.restore(run)
    assert_same(model, weights)


@pytest.mark.filterwarnings("ignore")
def test_a_module_that_cannot_give_its_state_without_what_was_dropped():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    before = model(torch.ones(1, 4))
    with pytest.raises(CloneError, match="drop"):
        Snapshot(model, drop="0.*").restore(model)
    assert torch.equal(model(torch.ones(1, 4)), before)
