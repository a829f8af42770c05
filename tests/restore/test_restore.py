"""`Snapshot.restore`, of models, optimizers, schedulers and whatever groups them."""

import copy
import dataclasses
import types

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import fastclone
from fastclone import CloneError, Snapshot
from tests.support.snapshots import large
from tests.support.updates import Counted, assert_same, normed, refused, train, values

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9),
    "adam": lambda p: optim.Adam(p, 0.1, amsgrad=True),
    "fused": lambda p: optim.AdamW(p, 0.1, fused=True),
    "tensor_lr": lambda p: optim.Adam(p, torch.tensor(0.1)),
    "groups": lambda p: optim.RMSprop([{"params": [next(p)], "lr": 0.1}, {"params": p}]),
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
    "adafactor": optim.Adafactor,
    "lbfgs": lambda p: optim.LBFGS(p, 0.1, max_iter=3),
}


class Warmup(schedules.LRScheduler):
    """Hands over to a scheduler that it holds, so that its state reaches the optimizer."""

    def __init__(self, optimizer):
        self.after = schedules.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def step(self):
        self.after.step()


SCHEDULERS = {
    "step": lambda o: schedules.StepLR(o, 2, 0.5),
    "lambda": lambda o: schedules.LambdaLR(o, lambda epoch: 1 / (1 + epoch)),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, "max", patience=1),
    "one_cycle": lambda o: schedules.OneCycleLR(o, 0.1, 20),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o, total_iters=4), schedules.CosineAnnealingLR(o, 9)], [4]
    ),
    "chained": lambda o: schedules.ChainedScheduler(
        [schedules.ConstantLR(o), schedules.ExponentialLR(o, 0.9)]
    ),
    "holding_another": Warmup,
}


def check_replays(model, optimizer, scheduler, steps_before):
    def carry_on():
        torch.manual_seed(1)
        train(model, optimizer, 4, scheduler)
        return values(model), [float(group["lr"]) for group in optimizer.param_groups]

    run = model, optimizer, scheduler
    train(model, optimizer, steps_before, scheduler)
    snapshot, expected = Snapshot(run), carry_on()
    for _ in range(2):
        assert snapshot.restore(run) is run
        assert_same(carry_on(), expected)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers(kind, steps_before):
    model = normed()
    optimizer = OPTIMIZERS[kind](model.parameters())
    check_replays(model, optimizer, schedules.ExponentialLR(optimizer, 0.9), steps_before)


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers(kind, steps_before):
    model = normed()
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    check_replays(model, optimizer, SCHEDULERS[kind](optimizer), steps_before)


def test_a_run_large_enough_to_be_mapped():
    model = large()
    check_replays(model, optim.Adam(model.parameters()), None, 1)


def stepped(make=normed):
    model = make()
    optimizer = optim.Adam(model.parameters(), torch.tensor(0.1))
    train(model, optimizer, 2)
    return model, optimizer


def state_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


def test_an_optimizer_alone_keeps_its_tensors_and_leaves_the_weights():
    model, optimizer = stepped()
    snapshot, expected = Snapshot(optimizer), state_of(optimizer)
    group, state = optimizer.param_groups[0], optimizer.state[model[0].weight]
    held = group["lr"], group["params"], state["exp_avg"], state["step"]
    train(model, optimizer)
    group["lr"].fill_(5)
    group["eps"], group["added"], weights = 1, True, values(model)
    snapshot.restore(optimizer)
    assert_same(state_of(optimizer), expected)
    assert_same(model, weights)
    group, state = optimizer.param_groups[0], optimizer.state[model[0].weight]
    now = group["lr"], group["params"], state["exp_avg"], state["step"]
    assert list(map(id, now)) == list(map(id, held))
    assert group["lr"] == 0.1 and group["eps"] == 1e-8 and "added" not in group


@pytest.mark.parametrize("make", [normed, large])
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_into_a_new_run(make, dtype):
    old = stepped(make)
    snapshot, model = Snapshot(old, dtype=dtype), make()
    with torch.inference_mode():
        new = fastclone.copy_into((model, optim.Adam(model.parameters())), snapshot)
    assert_same(state_of(new[1]), state_of(old[1]))
    for run in (old, new):
        torch.manual_seed(1)
        train(*run)
    assert_same(new[0], old[0])


def test_state_that_an_optimizer_keeps_under_a_name():
    _, optimizer = stepped()
    optimizer.state["counts"] = {"steps": 1}
    snapshot = Snapshot(optimizer)
    for _ in range(2):
        optimizer.state["counts"]["steps"] += 1
        assert snapshot.restore(optimizer).state["counts"] == {"steps": 1}


def test_an_optimizer_with_its_own_loader():
    class Counting(optim.SGD):
        count = 0

        def state_dict(self):
            return {**super().state_dict(), "count": self.count}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.count = state["count"]

    optimizer = Counting(normed().parameters(), 0.1)
    snapshot = Snapshot(optimizer)
    optimizer.count = 5
    assert snapshot.restore(optimizer).count == 0


def test_a_scheduler_alone():
    model, optimizer = stepped()
    scheduler = schedules.StepLR(optimizer, 2)
    snapshot = Snapshot(scheduler)
    train(model, optimizer, 3, scheduler)
    assert snapshot.restore(scheduler).last_epoch == 0 and scheduler.optimizer is optimizer


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_grad_scaler(steps_before):
    model, optimizer = stepped()
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step(factor):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(3, 4)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in range(steps_before):
        step(1)
    snapshot, expected = Snapshot((model, optimizer, scaler)), scaler.state_dict()
    step(torch.inf)
    assert scaler.state_dict() != expected
    assert snapshot.restore((model, optimizer, scaler))[2].state_dict() == expected


@pytest.mark.parametrize("drop", ["1", "0.bias", nn.BatchNorm1d])
def test_what_was_dropped_is_skipped(drop):
    model, other = normed(), normed()
    expected = values(fastclone.copy_into(copy.deepcopy(other), model, skip=drop))
    assert_same(Snapshot(model, drop=drop).restore(other), expected)


def test_a_none_that_was_not_dropped_is_restored():
    model = normed()
    run = {"model": model, "best": None, "step": 1, (0, 1): model[1], "log": [None, 1]}
    snapshot = Snapshot(run, drop=["model.1", "step", "log.1"])
    run.update(best=0.5, step=2, log=[3, 4, 5])
    snapshot.restore(run)
    assert run == {"model": model, "best": None, "step": 2, (0, 1): model[1], "log": [None, 4]}


def test_a_none_in_a_module_or_a_state_dict_is_not_taken_for_dropped():
    target = nn.Linear(2, 2)
    with refused(target, "bias: missing"):
        Snapshot(nn.Linear(2, 2, bias=False), drop="weight").restore(target)
    source, target = Counted(), Counted(1)
    source.history, weight = None, target.weight.clone()
    Snapshot(source.state_dict(), drop="weight").restore(target)
    assert target.history is None and torch.equal(target.weight, weight)


def test_a_dropped_parameter_keeps_its_optimizer_state():
    model, optimizer = run = stepped()
    snapshot = Snapshot(run, drop="0.0.weight")
    train(model, optimizer)
    snapshot.restore(run)
    assert [optimizer.state[p]["step"] for p in model[0].parameters()] == [3, 2]


def test_what_is_shared_is_not_rolled_back():
    model = normed()
    snapshot, expected = Snapshot(model, share="0"), values(model)
    model[0].bias.data.fill_(7), model[3].bias.data.fill_(7)
    assert_same(snapshot.restore(model), {**expected, "0.bias": torch.full((6,), 7.0)})


def test_restored_extra_state_is_not_the_snapshots_own():
    model = Counted(1)
    snapshot = Snapshot(model)
    snapshot.restore(model).history.append(2)
    assert snapshot.restore(model).history == [1]


def test_a_snapshot_of_state_dicts():
    model, optimizer = run = stepped()
    snapshot = Snapshot([part.state_dict() for part in run])
    expected = values(model), state_of(optimizer)
    for _ in range(2):
        train(model, optimizer)
        snapshot.restore(run)
        assert_same((values(model), state_of(optimizer)), expected)


@dataclasses.dataclass(slots=True)
class Run:
    model: nn.Module
    step: int
    best: object
    losses: list
    generator: torch.Generator


@pytest.mark.parametrize("group", [dict, types.SimpleNamespace, Run])
def test_records_of_a_run(group):
    model, generator = normed(), torch.Generator()
    run = group(model=model, step=1, best=torch.inf, losses=[3.0], generator=generator)
    get, put = (dict.get, dict.__setitem__) if group is dict else (getattr, setattr)
    snapshot, expected = Snapshot(run), (values(model), torch.rand(2, generator=generator))
    train(model, optim.SGD(model.parameters(), 0.1))
    put(run, "step", 2), put(run, "best", torch.ones(())), get(run, "losses").append(2.0)
    snapshot.restore(run)
    assert [get(run, name) for name in ("step", "best", "losses")] == [1, torch.inf, [3.0]]
    assert_same((values(model), torch.rand(2, generator=generator)), expected)


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        (lambda model: [optim.SGD(model.parameters()), 1], "1: SGD in the target, Adam"),
        (lambda model: [optim.Adam(model[0].parameters()), 1], "1.param_groups: groups of"),
        (lambda model: [optim.Adam([*model.parameters()][::-1]), 1], "params.0: shape"),
        (lambda model: [], "1: not in the target"),
        (lambda model: [optim.Adam(model.parameters()), 2], "2: a value in a tuple"),
    ],
)
def test_a_mismatch_anywhere_leaves_the_model_alone(rest, complaint):
    model = normed()
    with refused(model, complaint):
        Snapshot((*stepped(), 1)).restore((model, *rest(model)))


def test_a_mismatch_in_the_model_leaves_the_optimizer_alone():
    model, optimizer = run = stepped()
    snapshot = Snapshot(run)
    train(model, optimizer)
    expected = state_of(optimizer)
    model.register_buffer("new", torch.ones(1))
    with pytest.raises(CloneError, match=r"0\.new: missing"):
        snapshot.restore(run)
    assert_same(state_of(optimizer), expected)


def test_a_loader_that_refuses_leaves_the_model_alone():
    class Strict(optim.Adam):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    snapshot, model = Snapshot([part.state_dict() for part in stepped()]), normed()
    expected = values(model)
    with pytest.raises(ValueError, match="parameter group"):
        snapshot.restore((model, Strict(model[0].parameters())))
    assert_same(model, expected)


def test_an_optimizers_state_dict_is_checked_before_any_loader_runs():
    model, optimizer = stepped()
    scheduler = schedules.StepLR(optimizer, 1)
    snapshot = Snapshot((scheduler, optim.Adam(model[0].parameters()).state_dict()))
    train(model, optimizer, 1, scheduler)
    with pytest.raises(CloneError, match=r"1\.param_groups: groups of"):
        snapshot.restore((scheduler, optimizer))
    assert scheduler.last_epoch == 1
    optimizer.register_load_state_dict_pre_hook(lambda self, state: self.state_dict())
    assert snapshot.restore((scheduler, optimizer))[0].last_epoch == 0


def test_what_cannot_be_restored_in_place():
    with pytest.raises(CloneError, match="this bytearray cannot be restored"):
        Snapshot(bytearray(1)).restore(bytearray(2))
