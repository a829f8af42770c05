"""`copy_into` is held to `load_state_dict`, and `restore` to the snapshot's `clone`."""

import copy
import math
import random

import pytest
import torch
from torch import nn

from fastclone import Snapshot, audit, clone, copy_into
from tests.support import loaders
from tests.support.loaders import Layer
from tests.support.module_db import samples
from tests.support.updates import assert_same

pytestmark = pytest.mark.filterwarnings("ignore", "error:fastclone")

LAYER_DRESSES = [
    loaders.with_post_hook,
    loaders.with_added_key,
    loaders.with_omitted_key,
    loaders.with_other_units,
    loaders.with_fused_keys,
]


class Centring(nn.Module):
    """Has a running value in a plain tensor, a counter in its extra state, and a generator."""

    def __init__(self):
        super().__init__()
        self.centre, self.steps, self.noise = torch.zeros(3), 0, torch.Generator()

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]

    def forward(self, x):
        self.steps += 1
        mean = x.detach().mean(0)
        self.centre = self.centre.lerp_(mean, 0.5) if self.steps % 2 else self.centre + mean
        return x - self.centre + torch.rand((), generator=self.noise) / self.steps


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 0
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x))[:, None] / len(x)
        return x + self.table[: len(x)]


class Block(nn.Sequential):
    gain = 1

    def forward(self, x):
        return super().forward(x) * self.gain


def with_gain_from_children(block):
    def refresh(module, _):
        module.gain = 1 + math.tanh(sum(p.detach().sum() for p in module.parameters())) / 4

    block.register_load_state_dict_post_hook(refresh)
    refresh(block, None)
    return block


def with_renamed_children(block):
    def rename(state, prefix, change):
        for key in [key for key in state if key.startswith(prefix)]:
            state[prefix + change(key[len(prefix) :])] = state.pop(key)

    block.register_state_dict_post_hook(
        lambda _, state, prefix, __: rename(state, prefix, "v1.".__add__)
    )
    block.register_load_state_dict_pre_hook(
        lambda _, state, prefix, *__: rename(state, prefix, lambda k: k[3:])
    )
    return block


def build(seed):
    """Its structure comes from the seed, and its values from torch's generator."""
    choose, layers = random.Random(seed), []

    def layer():
        made = choose.choice([Layer, Layer, loaders.Folding])()
        # A saver that fuses keys is the last to run, and so its loader must be the first.
        for dress in choose.sample(LAYER_DRESSES[:-2], choose.randrange(3)):
            dress(made)
        if choose.random() < 0.4:
            choose.choice(LAYER_DRESSES[-2:])(made)
        if layers and choose.random() < 0.25:
            made.weight = choose.choice(layers).weight
        layers.append(made)
        return made

    def part(depth):
        makers = [layer, layer, loaders.Gaining, Centring, Positions, nn.Tanh]
        makers += [lambda: nn.BatchNorm1d(3), lambda: nn.Linear(3, 3)]
        if layers:
            makers.append(lambda: choose.choice(layers))
        return block(depth + 1) if depth < 3 and choose.random() < 0.3 else choose.choice(makers)()

    def block(depth):
        made = Block(*(part(depth) for _ in range(choose.randint(1, 4))))
        for dress in (with_gain_from_children, with_renamed_children):
            if choose.random() < 0.25:
                dress(made)
        return nn.DataParallel(made) if depth and choose.random() < 0.1 else made

    return Block(nn.Linear(3, 3), block(0)) if seed % 2 else block(0).append(nn.Linear(3, 3))


def run(model, *lengths, scale=1.0):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    for length in lengths:
        outputs.append(model(scale * torch.linspace(-1, 1, 3 * length).view(length, 3)))
        outputs[-1].square().mean().backward()
        optimizer.step()
    return [output.detach() for output in outputs]


SEEDS = [*range(60), *(pytest.param(n, marks=pytest.mark.soak) for n in range(60, 1500))]


@pytest.mark.parametrize("seed", SEEDS)
def test_copy_into_computes_what_load_state_dict_does(seed, given):
    source, target = build(seed), build(seed)
    run(source, 4, 6), run(target, 2 + seed % 5)
    usual, before = clone(target, grads=True), clone(source, grads=True)
    usual.load_state_dict(copy.deepcopy(source.state_dict()))
    copy_into(target, given(source))
    assert audit(source, target).ok
    assert_same(run(target, 3, 7), run(usual, 3, 7))
    assert_same(run(source, 5), run(before, 5))


@pytest.mark.parametrize("seed", SEEDS)
def test_restore_computes_what_the_snapshots_clone_does(seed):
    model, other = build(seed), build(seed)
    run(model, 3), run(other, 9)
    snapshot = Snapshot(model, grads=seed % 3 == 0)
    expected = run(snapshot.clone(), 2, 5)
    for target in (model, model, other):
        run(target, 8, 4, scale=torch.nan)
        parts = [*target.modules(), *target.parameters()]
        addresses = [parameter.data_ptr() for parameter in target.parameters()]
        snapshot.restore(target)
        assert list(map(id, [*target.modules(), *target.parameters()])) == list(map(id, parts))
        assert [parameter.data_ptr() for parameter in target.parameters()] == addresses
        assert_same(run(target, 2, 5), expected)


def outputs_of(module, sample):
    torch.manual_seed(0)
    given = copy.deepcopy((sample.forward_input.args, sample.forward_input.kwargs))
    return module(*given[0], **given[1])


@pytest.mark.slow
def test_every_module_of_torchs():
    count = 0
    for make, sample in samples():
        source, target = make(), make()
        try:
            outputs_of(source, sample)
        except RuntimeError:
            continue  # A few samples are meant to be cast first.
        usual, snapshot = clone(target), Snapshot(source)
        usual.load_state_dict(source.state_dict())
        copy_into(target, source)
        assert_same(target.state_dict(), usual.state_dict())
        assert_same(outputs_of(target, sample), outputs_of(usual, sample))
        expected = outputs_of(snapshot.clone(), sample)
        outputs_of(source, sample)
        assert_same(outputs_of(snapshot.restore(source), sample), expected)
        count += 1
    assert count > 300
