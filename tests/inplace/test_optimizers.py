"""Optimizers, schedulers and other objects with a state dict, in the groups of `copy_into`."""

import warnings

import pytest
import torch
from torch import nn, optim

from fastclone import CloneError, Snapshot, audit, average, clone, copy_into, ema_update
from tests.support.optimizers import Relinking, Slow
from tests.support.updates import assert_same, normed, refused, train, values

FORMS = {
    "live": lambda run: run,
    "snapshot": Snapshot,
    "state dicts": lambda run: [member.state_dict() for member in run],
}


def run_of(steps, make=lambda parameters: optim.Adam(parameters, 0.1)):
    model = normed()
    optimizer = make(model.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train(model, optimizer, steps, scheduler)
    return model, optimizer, scheduler


def carry_on(model, optimizer, scheduler=None):
    torch.manual_seed(1)
    train(model, optimizer, 3, scheduler)
    return values(model)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("steps", [0, 1])
def test_a_whole_run_is_moved(form, steps):
    target, source = run_of(steps), run_of(2)
    assert copy_into(target, FORMS[form](source)) is target
    assert audit(source, target).ok and target[2].optimizer is target[1]
    assert_same(carry_on(*target), carry_on(*source))


@pytest.mark.parametrize("wrapper", [Slow, Relinking])
def test_a_wrapper_still_shares_its_groups(wrapper):
    target, source = ((model, wrapper(model.parameters())) for model in (normed(), normed()))
    train(*source, 2)
    copy_into(target, source)
    assert target[1].param_groups is target[1].inner.param_groups


def test_an_optimizer_alone_keeps_its_tensors_and_leaves_the_weights():
    (model, target, _), (_, source, _) = run_of(1), run_of(2)
    weights, moment = values(model), target.state[model[0].bias]["exp_avg"]
    copy_into(target, source)
    assert_same(target.state_dict()["state"], source.state_dict()["state"])
    assert_same(model, weights)
    assert target.state[model[0].bias]["exp_avg"] is moment


def test_a_staged_state_dict_is_refreshed_from_the_optimizer():
    model, optimizer, _ = run_of(1)
    staged = clone({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    train(model, optimizer)
    copy_into(staged, {"model": model, "optimizer": optimizer})
    assert_same(staged["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("form", FORMS)
def test_skip_in_a_run(form):
    target, source = run_of(1), run_of(2)
    bias = target[0][3].bias.clone()
    copy_into(target, FORMS[form](source), skip=["0.3", "2"])
    assert_same((target[0][3].bias, target[0][0].bias), (bias, source[0][0].bias))
    assert (target[1].state[target[0][0].bias]["step"], target[2].last_epoch) == (2, 1)
    with pytest.raises(ValueError, match=r"skip='1\.state' selects part"):
        copy_into(target, FORMS[form](source), skip="1.state")


@pytest.mark.parametrize("form", FORMS)
def test_a_mismatch_in_one_member_leaves_all_alone(form):
    target, source = run_of(1), run_of(2, lambda parameters: optim.Adam([next(parameters)]))
    with refused(target[0], r"1\.param_groups: groups of"):
        copy_into(target, FORMS[form](source))
    assert target[2].last_epoch == 1


def test_a_loader_that_raises_undoes_those_before_it():
    class Refusing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("step")

    target, source = run_of(1), run_of(2)
    expected = carry_on(*clone(target))
    with pytest.raises(KeyError):
        copy_into((*target, Refusing()), [*FORMS["state dicts"](source), {}])
    assert_same(carry_on(*target), expected)


def test_only_copy_into_takes_an_optimizer_and_only_from_its_like():
    run = run_of(1)
    with pytest.raises(TypeError, match="cannot be a Adam"):
        ema_update(run, run_of(1), decay=0.5)
    with pytest.raises(CloneError, match="Adam in the target, but Sequential in the source"):
        copy_into(run[1], run[0])


def test_a_skip_that_could_have_no_effect_is_an_error():
    runs = [(m := nn.Sequential(nn.Linear(2, 2)), torch.optim.SGD(m.parameters())) for _ in "ab"]
    with pytest.raises(ValueError, match="loads its whole state at once"):
        copy_into(*runs, skip="*.lr")
    with pytest.raises(ValueError, match="needs a module"):
        average([model.state_dict() for model, _ in runs], skip=nn.Linear)
    for selector in ("*.bias", nn.Linear, nn.Parameter):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert not torch.equal(copy_into(*runs, skip=selector)[0][0].bias, runs[1][0][0].bias)
