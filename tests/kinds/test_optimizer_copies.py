"""Forking a run: optimizers, schedulers and their hooks."""

import functools

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import fastclone
from tests.support.cases import Net, X
from tests.support.clones import checked_clone

OPTIMIZERS = [optim.AdamW, optim.NAdam, optim.ASGD, optim.Adagrad, optim.RMSprop, optim.LBFGS]
SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [3]
    ),
}


def train(net, optimizer, scheduler=None):
    def loss():
        optimizer.zero_grad()
        value = net(X.to(net.a.weight.dtype)).square().mean()
        value.backward()
        return value

    for _ in range(2):
        optimizer.step(loss)
        if scheduler:
            scheduler.step()
    return torch.nn.utils.parameters_to_vector(net.parameters()).detach()


def check_fork(run):
    start = train(*run)
    forked = train(*checked_clone(run))
    assert torch.equal(torch.nn.utils.parameters_to_vector(run[0].parameters()), start)
    assert torch.equal(train(*run), forked) and not torch.equal(forked, start)


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_a_fork_trains_as_the_run_does(cls):
    net = Net()
    check_fork((net, cls(net.parameters(), lr=0.01)))


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_fork_keeps_its_schedule(make):
    net = Net()
    optimizer = optim.Adam(net.parameters())
    check_fork((net, optimizer, make(optimizer)))


def test_hooks_and_a_subclasss_attributes_are_kept():
    class Counting(optim.SGD):
        pass

    net = Net()
    optimizer = Counting(net.parameters(), 0.1)
    optimizer.steps = steps = []
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    made = checked_clone((net, optimizer))
    train(*made)
    assert len(made[1].steps) >= 2 and not steps


@pytest.mark.parametrize("cls", [optim.AdamW, optim.NAdam, optim.Adagrad])
def test_step_counts_keep_their_type_and_device(cls):
    net = Net()
    run = net, cls(net.parameters())
    train(*run)
    for options in ({"dtype": torch.bfloat16}, {"device": "meta"}):
        made, optimizer = checked_clone(run, **options)
        state, weight = optimizer.state[made.a.weight], made.a.weight
        assert state["step"].dtype == torch.float32 and state["step"].item() == 2
        assert {(t.dtype, t.device) for t in state.values() if t.dim()} == {
            (weight.dtype, weight.device)
        }


def by_table(optimizers, parameter):
    return lambda p: optimizers[p].step()


def by_closure(optimizers, parameter):
    optimizer = optimizers[parameter]
    return lambda p: optimizer.step()


def by_partial(optimizers, parameter):
    return functools.partial(lambda optimizer, p: optimizer.step(), optimizers[parameter])


class Stepper:
    def __init__(self, optimizer):
        self._optimizer = optimizer

    @property
    def optimizer(self):
        return self._optimizer

    @torch.no_grad()
    def step(self):
        self.optimizer.step()


class Trainer(Stepper):
    def hook(self, parameter):
        self.update()

    def update(self):
        self.step()

    def step(self):
        super().step()

    def clip(self, parameter):
        parameter.grad.clamp_(-1, 1)


def test_a_hook_that_steps_through_any_number_of_methods_is_not_kept():
    net = Net()
    bias, before = net.b.bias, net.b.bias.clone()
    trainer = Trainer(optim.SGD([bias], 0.1))
    for hook in (trainer.hook, lambda p: trainer.update(), trainer.clip):
        bias.register_post_accumulate_grad_hook(hook)
    bias.grad = torch.ones(4)
    made = checked_clone(net)
    made(X).sum().backward()
    assert torch.equal(bias, before) and torch.equal(made.b.bias.grad, torch.ones(4))


@pytest.mark.parametrize("hook", [by_table, by_closure, by_partial])
@pytest.mark.parametrize("together", [True, False])
def test_post_accumulate_hooks_go_with_their_optimizer(hook, together):
    net = Net()
    optimizers = {p: optim.SGD([p], 0.1) for p in net.parameters()}
    for parameter in net.parameters():
        parameter.register_post_accumulate_grad_hook(hook(optimizers, parameter))
        parameter.grad = torch.ones_like(parameter)
    before = net.b.bias.clone()
    made = checked_clone((net, optimizers if together else None))[0]
    made(X).sum().backward()
    assert torch.equal(net.b.bias, before) and torch.equal(made.b.bias, before) != together


@pytest.mark.parametrize("hook", [by_table, by_closure, by_partial])
@pytest.mark.parametrize("option", ["share", "drop"])
def test_no_hook_steps_an_optimizer_that_a_selector_kept_from_the_copy(hook, option):
    net = Net()
    bias = net.b.bias
    net.optimizers = {bias: optim.SGD([bias], 0.1)}
    bias.register_post_accumulate_grad_hook(hook(net.optimizers, bias))
    bias.grad, before = torch.ones(4), bias.clone()
    fastclone.clone(net, **{option: optim.Optimizer})(X).sum().backward()
    assert torch.equal(bias, before)


def test_a_hook_that_names_its_optimizer_through_a_global():
    net = Net()
    scope = {"__name__": "__main__", "optimizer": optim.SGD(net.parameters(), 0.1)}
    net.b.bias.register_post_accumulate_grad_hook(eval("lambda p: optimizer.step()", scope))
    assert not checked_clone(net).b.bias._post_accumulate_grad_hooks
    run, before = (net, scope["optimizer"]), net.b.bias.clone()
    with pytest.raises(fastclone.CloneError, match="global 'optimizer'") as caught:
        fastclone.clone(run)
    assert caught.value.path.startswith("0.b.bias._post_accumulate_grad_hooks.")
    net.b.bias.grad = torch.ones(4)
    checked_clone(run, drop=caught.value.path)[0](X).sum().backward()
    assert torch.equal(net.b.bias, before)
    checked_clone(run, share=caught.value.path)[0](X).sum().backward()
    assert not torch.equal(net.b.bias, before)
