"""A restore leaves alone whatever the snapshot has dropped, in optimizers and schedulers too."""

import copy
import functools
import types

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

from fastclone import CloneError, Snapshot
from tests.support.updates import assert_same, normed, train, values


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


@pytest.mark.parametrize("kind", [optim.Adam, OwnLoader])
@pytest.mark.parametrize(
    ("drop", "as_state_dicts"), [("*.exp_avg", False), ("*.exp_avg", True), ("1.state.*0", True)]
)
def test_an_optimizer_that_has_not_stepped_gets_no_half_of_a_state(drop, kind, as_state_dicts):
    model, optimizer, scheduler = run = run_of(kind, steps=0)
    saved = tuple(part.state_dict() for part in run_of(kind)) if as_state_dicts else run_of(kind)
    Snapshot(saved, drop=drop).restore(run)
    assert model[0].weight not in optimizer.state
    assert (model[0].bias in optimizer.state) == (drop != "*.exp_avg")
    train(model, optimizer, 1, scheduler)


class Paced(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.data, self.rate = [1], 0.5
        self.weight.note = [2]

    def factor(self, epoch):
        return self.rate**epoch

    def observe(self, *_):
        pass


class Following(schedules.LRScheduler):
    """Its state holds the callable itself, where LambdaLR's has only its attributes."""

    def __init__(self, optimizer, factor):
        self.factor = factor
        self.notes = types.SimpleNamespace(data=[3])
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * self.factor(self.last_epoch) for lr in self.base_lrs]


@pytest.mark.parametrize("drop", [None, "*.data", "*.note"])
@pytest.mark.parametrize("kind", [schedules.LambdaLR, Following])
@pytest.mark.parametrize("bind", [lambda m: m.factor, lambda m: functools.partial(Paced.factor, m)])
def test_a_scheduler_goes_on_asking_the_live_model(bind, kind, drop):
    model = nn.Sequential(Paced())
    optimizer = optim.SGD(model.parameters(), 1.0)
    optimizer.register_step_post_hook(model[0].observe)
    scheduler = kind(optimizer, bind(model[0]))
    run = model, optimizer, scheduler
    snapshot = Snapshot(run, drop=drop)
    train(model, optimizer, 2, scheduler)
    snapshot.restore(run)
    model[0].rate = 0.25
    train(model, optimizer, 1, scheduler)
    assert optimizer.param_groups[0]["lr"] == 0.25
    assert kind is not Following or scheduler.notes.data == [3]


class Asks:
    def __init__(self, part):
        self.part = part

    def __call__(self, epoch):
        return 1.0


@pytest.mark.parametrize("drop", [None, "*.data", "*.note"])
@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel])
@pytest.mark.parametrize("pick", [lambda m: m, lambda m: m[0], lambda m: m[0].weight])
def test_a_scheduler_keeps_the_live_parts_of_its_group(pick, wrap, drop):
    model = nn.Sequential(Paced())
    optimizer = optim.SGD(model.parameters(), 1.0)
    asks = Asks([pick(model), optimizer])
    scheduler = schedules.LambdaLR(optimizer, asks)
    snapshot = Snapshot((scheduler, optimizer, model), drop=drop)
    snapshot.restore((scheduler, optimizer, wrap(model)))
    assert asks.part[0] is pick(model) and asks.part[1] is optimizer


def test_another_loader_reads_the_saved_values_of_the_models_tensors():
    class Reader:
        def __init__(self, tensor):
            self.tensor = tensor

        def state_dict(self):
            return {"tensor": self.tensor}

        def load_state_dict(self, state):
            read.append(state["tensor"].clone())

    model, read = nn.Linear(2, 2).requires_grad_(False), []
    run, saved = (model, Reader(model.bias)), model.bias.clone()
    snapshot = Snapshot(run)
    model.bias.add_(1)
    snapshot.restore(run)
    assert_same(read, [saved])


class Table:
    def __init__(self):
        self.table = [1.0, 0.5]

    def look_up(self, epoch):
        return self.table[epoch]


def look_up(epoch, table):
    return table[epoch]


@pytest.mark.parametrize(
    "bind",
    [
        lambda holder: holder.look_up,
        lambda holder: functools.partial(Table.look_up, holder),
        lambda holder: functools.partial(look_up, table=holder.table),
    ],
)
def test_what_was_dropped_from_a_schedulers_callable_keeps_its_live_value(bind):
    model, holder = normed(), Table()
    optimizer = optim.SGD(model.parameters(), 1.0)
    run = model, optimizer, Following(optimizer, bind(holder))
    snapshot = Snapshot(run, drop="*.table")
    holder.table[1] = 0.25
    assert snapshot.restore(run)[2].factor(1) == 0.25


def test_a_dropped_attribute_of_a_tensor_keeps_its_live_value():
    _, _, scheduler = run = run_of()
    scale = scheduler.scale = torch.ones(2)
    scale.note = [1]
    snapshot = Snapshot(run, drop="*.note")
    scale.mul_(2).note.append(2)
    snapshot.restore(run)
    assert scheduler.scale is scale and (scale.tolist(), scale.note) == ([1, 1], [1, 2])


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
