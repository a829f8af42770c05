"""Optimizers inside something else: another optimizer, or a module."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn, optim

import fastclone
from fastclone import CloneError, Snapshot, clone, copy_into
from tests.support.optimizers import WRAPPERS, Counting, Relinking, Slow, Thin
from tests.support.updates import assert_same, normed, train, values

each_wrapper = pytest.mark.parametrize("wrapper", [*WRAPPERS, Counting])


def carry_on(model, optimizer):
    torch.manual_seed(1)
    train(model, optimizer, 3)
    return values(model)


def run_of(wrapper, steps):
    model = normed()
    run = model, wrapper(model.parameters())
    train(*run, steps)
    return run


def shares_groups(wrapper):
    return wrapper.param_groups is wrapper.inner.param_groups if hasattr(wrapper, "inner") else True


@each_wrapper
@pytest.mark.parametrize("copier", [clone, lambda run: Snapshot(run).clone()])
def test_a_fork_trains_as_the_run_does(copier, wrapper):
    run = run_of(wrapper, 2)
    step, before, fork = wrapper.step, values(run[0]), copier(run)
    forked = carry_on(*fork)
    assert_same(run[0], before)
    assert_same(carry_on(*run), forked)
    assert shares_groups(fork[1]) and fastclone.audit(run, fork).ok and wrapper.step is step


@each_wrapper
@pytest.mark.parametrize("steps", [0, 2])
def test_a_run_repeats_bit_for_bit(wrapper, steps):
    run = run_of(wrapper, steps)
    snapshot, expected = Snapshot(run), carry_on(*run)
    for target in (run, run, run_of(wrapper, 0), run_of(wrapper, 5)):
        snapshot.restore(target)
        assert shares_groups(target[1])
        assert_same(carry_on(*target), expected)


def test_a_wrapper_alone_leaves_the_weights():
    model, optimizer = run_of(Slow, 1)
    snapshot, expected = Snapshot(optimizer), carry_on(model, optimizer)
    assert snapshot.restore(optimizer).count == 1
    assert_same(model, expected)


def test_an_inner_optimizer_may_be_in_the_group_too():
    class OwnLoader(optim.Adam):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    model, wrapper = run_of(Relinking, 0)
    wrapper.inner.__class__ = OwnLoader
    group = model, wrapper.inner, wrapper
    snapshot, expected = Snapshot(group), carry_on(model, wrapper)
    snapshot.restore(group)
    assert shares_groups(wrapper)
    assert_same(carry_on(model, wrapper), expected)


def test_a_wrappers_own_module_is_restored_but_not_its_surroundings():
    class Trainer:
        epoch = 0

    model, optimizer = run_of(Thin, 1)
    optimizer.average, optimizer.trainer = copy.deepcopy(model), Trainer()
    optimizer.model = optimizer.trainer.model = model
    snapshot, average = Snapshot(optimizer), values(model)
    optimizer.trainer.epoch, weights = 1, carry_on(model, optimizer)
    copy_into(optimizer.average, model)
    snapshot.restore(optimizer)
    assert_same((values(optimizer.average), values(model)), (average, weights))
    assert optimizer.model is model and optimizer.trainer.epoch == 1


def test_another_inner_optimizer_gives_way_to_the_snapshots():
    run, other = run_of(Thin, 1), run_of(Thin, 0)
    other[1].inner = optim.SGD(other[0].parameters())
    Snapshot(run).restore(other)
    assert type(other[1].inner) is optim.Adam and shares_groups(other[1])
    assert_same(carry_on(*other), carry_on(*run))


def policy(hold=lambda optimizer: optimizer):
    model = nn.Sequential(normed())
    optimizer = optim.Adam(model.parameters(), 0.1)
    model[0].held = hold(optimizer)
    model.schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return model, optimizer


@pytest.mark.parametrize("hold", [lambda o: o, lambda o: [o], lambda o: {"actor": (o,)}])
@pytest.mark.parametrize(
    "restore",
    [
        lambda m, o: (Snapshot(m), m),
        lambda m, o: (Snapshot(m), nn.DataParallel(m)),
        lambda m, o: (Snapshot((m, o)), (m, o)),
    ],
)
def test_what_a_module_holds_is_rolled_back_after_a_nan(restore, hold):
    model, optimizer = policy(hold)

    def steps():
        torch.manual_seed(1)
        train(model, optimizer, 2, model.schedule)
        return values(model)

    steps()
    (snapshot, target), expected = restore(model, optimizer), steps()
    model[0][0].bias.data.fill_(torch.nan)
    steps()
    snapshot.restore(target)
    assert_same(steps(), expected)


def test_a_held_optimizer_may_be_skipped_dropped_or_absent():
    model, optimizer = policy()
    snapshots = Snapshot(model), Snapshot(model, drop=["0.held", "schedule"])
    expected = values(model)
    train(model, optimizer)
    copy_into(model, snapshots[0], skip="0.held")
    snapshots[1].restore(model)
    fastclone.ema_update(model, snapshots[0], decay=0.5)
    assert optimizer.state
    assert_same(snapshots[0].restore(nn.Sequential(normed())), expected)


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (torch.Generator, lambda g: torch.rand(1, generator=g).item()),
        (random.Random, lambda g: g.gauss(0, 1)),
        (lambda: random._inst, lambda _: random.random()),
        (np.random.default_rng, lambda g: g.normal()),
        (np.random.RandomState, lambda g: g.normal()),
        (np.random.PCG64, lambda g: g.random_raw()),
    ],
)
def test_generators_are_rewound(make, draw):
    group = normed(), make()
    draw(group[1])
    snapshot, expected = Snapshot(group), [draw(group[1]) for _ in range(3)]
    snapshot.restore(group)
    assert [draw(group[1]) for _ in range(3)] == expected


def test_a_generator_of_another_algorithm_is_refused():
    snapshot = Snapshot(np.random.default_rng())
    with pytest.raises(CloneError, match="cannot take the snapshot's state"):
        snapshot.restore(np.random.Generator(np.random.MT19937()))


@pytest.mark.parametrize("is_held", [False, True])
def test_a_wrapper_with_a_step_of_another_name_and_the_model(is_held):
    class Scheduled:
        def __init__(self, model):
            self.model, self.optimizer, self.count = model, optim.Adam(model.parameters()), 0

        def step_and_update_lr(self):
            self.count += 1
            self.optimizer.step()

    model = normed()
    run = wrapper = Scheduled(model)
    if is_held:
        run, model.wrapper = model, wrapper
    snapshot, expected = Snapshot(run), values(model)
    model(torch.randn(3, 4)).sum().backward()
    wrapper.step_and_update_lr()
    snapshot.restore(run)
    assert_same(model, expected)
    assert wrapper.count == 0 and not wrapper.optimizer.state and wrapper.model is model


def test_a_plain_tensor_that_a_held_optimizer_steps():
    model = normed()
    model.log_alpha = log_alpha = torch.zeros(1, requires_grad=True)
    model.alpha_optimizer = optim.Adam([log_alpha])
    snapshot = Snapshot(model)
    (log_alpha * torch.nan).sum().backward()
    model.alpha_optimizer.step()
    assert snapshot.restore(model).log_alpha is log_alpha and log_alpha.item() == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", ["unfreezing", "switch", "larger", "none"])
def test_a_held_optimizer_that_has_changed_is_rolled_back(change):
    model = normed()
    model.optimizer = first = optim.Adam(model[3].parameters())
    train(model, first)
    snapshot, expected = Snapshot(model), carry_on(model, first)
    if change == "unfreezing":
        first.add_param_group({"params": model[0].parameters()})
    else:
        kinds = {"switch": optim.SGD, "larger": optim.Adam, "none": lambda _: None}
        model.optimizer = kinds[change](model.parameters())
    train(model, model.optimizer or first)
    snapshot.restore(model)
    assert (model.optimizer is first) == (change == "unfreezing")
    assert len(model.optimizer.param_groups) == 1 and len(model.optimizer.state) == 2
    assert_same(carry_on(model, model.optimizer), expected)


def test_a_held_optimizer_that_was_none_is_none_again():
    model = normed()
    model.optimizer = None
    snapshot = Snapshot(model)
    model.optimizer = optim.Adam(model.parameters())
    assert snapshot.restore(model).optimizer is None
