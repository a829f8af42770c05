"""The random generators of torch, NumPy and Python in a restore."""

import dataclasses
import random
import types

import numpy as np
import pytest
import torch

from fastclone import Snapshot
from tests.support.updates import normed, refused

# A normal number is drawn as one of a pair, and the generator holds the other back.
GENERATORS = {
    "random": (lambda: random, lambda g: g.gauss(0, 1)),
    "Random": (random.Random, lambda g: g.gauss(0, 1)),
    "numpy": (lambda: np, lambda g: g.random.randn()),
    "numpy.random": (lambda: np.random, lambda g: g.randn()),
    "RandomState": (np.random.RandomState, lambda g: g.randn()),
    "RandomState of PCG64": (lambda: np.random.RandomState(np.random.PCG64()), lambda g: g.randn()),
    "numpy Generator": (np.random.default_rng, lambda g: g.integers(1 << 31, dtype=np.uint32)),
    "BitGenerator": (np.random.Philox, lambda g: g.random_raw()),
    "torch": (lambda: torch, lambda g: g.randn(()).item()),
    "torch.random": (lambda: torch.random, lambda g: torch.randn(()).item()),
    "default_generator": (lambda: torch.default_generator, lambda g: torch.randn(()).item()),
    "torch Generator": (torch.Generator, lambda g: torch.randn((), generator=g).item()),
}


@dataclasses.dataclass
class Run:
    generators: list


GROUPS = {
    "alone": lambda g: g,
    "tuple": lambda g: (normed(), g),
    "nested": lambda g: {"step": 1, "random": (g, types.SimpleNamespace(again=g))},
    "dataclass": lambda g: Run([g]),
}


@pytest.mark.parametrize("kind", GENERATORS)
@pytest.mark.parametrize("group", GROUPS)
def test_the_same_numbers_come_again(kind, group):
    make, draw = GENERATORS[kind]
    generator = make()
    run = GROUPS[group](generator)
    draw(generator)
    snapshot = Snapshot(run)
    expected = [draw(generator) for _ in range(4)]
    for _ in range(2):
        snapshot.restore(run)
        assert [draw(generator) for _ in range(4)] == expected


def test_global_generators_are_left_alone_unless_named():
    snapshot = Snapshot(run := (normed(), random.Random()))
    drawn = random.random(), np.random.rand(), torch.rand(()).item()
    snapshot.restore(run)
    assert not {random.random(), np.random.rand(), torch.rand(()).item()} & set(drawn)


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (np.random.default_rng(), np.random.Generator(np.random.Philox())),
        (random.Random(), np.random.RandomState()),
        (random, np.random),
    ],
)
def test_a_generator_of_another_kind_changes_nothing(saved, live):
    model, first = normed(), random.Random(1)
    snapshot = Snapshot((normed(), random.Random(2), saved))
    with refused(model, "2: "):
        snapshot.restore((model, first, live))
    assert first.getstate() == random.Random(1).getstate()
