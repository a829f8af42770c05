"""`clone` takes a shortcut through plain objects, which must give what the steps give."""

import functools

import pytest
import torch
from hypothesis import given
from torch import nn

import fastclone
from fastclone._pipeline.options import Options
from fastclone._pipeline.plain import clone_if_plain
from fastclone._pipeline.share import Selection
from fastclone._pipeline.steps import run_steps
from tests.robustness.graphs import budget, build, recipes
from tests.support import cases
from tests.support.clones import holding
from tests.support.parity import assert_same, each, having
from tests.support.unusual import UNUSUAL

pytestmark = pytest.mark.native


def agrees_with_the_steps(source, **options):
    """Whether the shortcut took it."""
    if (copies := clone_if_plain(source, Options(**options) if options else None)) is None:
        return False
    (replica,), _ = run_steps(source, Options(**options), Selection())
    assert_same(source, replica.result, copies[0])
    assert fastclone.audit(source, copies[0]).ok
    return True


def trained():
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    return model


def with_own_method(wrap):
    model = nn.Linear(2, 2)
    return having(model, again=wrap(model.forward))


PLAIN = {
    "tensor": lambda: torch.randn(3),
    "trained": trained,
    "lstm": lambda: nn.LSTM(2, 2),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 4),
    "method": lambda: with_own_method(lambda method: method),
    "partial": lambda: with_own_method(functools.partial),
    **{
        name: UNUSUAL[name] for name in ("meta", "parametrized", "quantized", "scripted", "torchao")
    },
}


@each(PLAIN)
def test_it_takes_what_people_copy(build):
    assert agrees_with_the_steps(build())


@each(PLAIN)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_it_sets_requires_grad_as_the_steps_do(build, requires_grad):
    codes = nn.Parameter(torch.ones(2, dtype=torch.int8), False)
    frozen, leaf = nn.Linear(2, 2).requires_grad_(False), torch.ones(2, requires_grad=True)
    source = [build(), codes, frozen, leaf, torch.ones(2)]
    assert agrees_with_the_steps(source, requires_grad=requires_grad) or requires_grad
    assert agrees_with_the_steps(source[1:], requires_grad=requires_grad)


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({"device": torch.device("cpu")}, True),
        ({"device": torch.device("meta")}, False),
        ({"dtype": torch.float32}, True),
        ({"dtype": torch.float64}, False),
        ({"grads": True}, True),
    ],
    ids=str,
)
def test_it_serves_only_the_options_that_find_nothing_to_do(options, is_taken):
    assert agrees_with_the_steps(nn.BatchNorm1d(2), **options) == is_taken


def test_it_leaves_gradients_to_the_steps():
    assert not agrees_with_the_steps(trained(), grads=True)


def closing_over_itself():
    model = nn.Linear(2, 2)
    return having(model, scale=lambda x: x * model.weight)


NOT_PLAIN = {
    "closure": closing_over_itself,
    "views": lambda: holding(parts=torch.ones(4).chunk(2)),
    "slice": lambda: torch.ones(4)[1:],
    "activation": lambda: holding(last=trained()(torch.ones(2))),
    "attribute": lambda: having(nn.Parameter(torch.ones(2)), no_decay=True),
}


@each(NOT_PLAIN)
def test_it_leaves_what_deepcopy_gets_wrong(build):
    assert clone_if_plain(build()) is None


@pytest.mark.parametrize("name", cases.CASES)
def test_the_hard_cases(name):
    with cases.built(name) as source:
        agrees_with_the_steps(source)


def test_random_graphs():
    taken = []

    @budget(150)
    @given(recipes)
    def check(recipe):
        taken.append(agrees_with_the_steps(build(recipe, closures=False)))

    check()
    assert any(taken)
