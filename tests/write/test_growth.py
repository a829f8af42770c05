"""The work grows linearly with the input. It is counted in Python's calls, and never timed."""

import itertools
import sys

import pytest
import torch
from torch import nn, optim

from fastclone import Snapshot, copy_into, frozen
from tests.support.loaders import DRESSES
from tests.support.updates import assert_same


def layers(count):
    return [nn.Linear(1, 1) for _ in range(count)]


def an_optimizer_for_each_layer(count):
    model = nn.Sequential(*layers(count))
    run = model, [optim.Adam(layer.parameters()) for layer in model]
    snapshot = Snapshot(run)
    return lambda: snapshot.restore(run)


def lists_with_skip(count):
    sides, paths = (layers(count), layers(count)), [f"{n}.bias" for n in range(count)]
    return lambda: copy_into(*sides, skip=[frozen, *paths])


def nested(depth):
    group = [torch.randn(1)]
    for _ in range(depth):
        group = [group, torch.randn(1)]
    return group


def nested_lists(depth):
    sides = nested(depth), nested(depth)
    return lambda: copy_into(*sides)


def a_loader_in_each_layer(count):
    sides = [nn.Sequential(*(DRESSES["fused"]() for _ in range(count))) for _ in range(2)]
    return lambda: copy_into(*sides, skip="0")


def events_in(call):
    events = itertools.count()
    call()
    sys.setprofile(lambda *_: next(events))
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(events)


@pytest.mark.parametrize(
    "case", [an_optimizer_for_each_layer, lists_with_skip, nested_lists, a_loader_in_each_layer]
)
def test_eight_times_the_input_is_eight_times_the_work(case):
    assert events_in(case(160)) < 9 * events_in(case(20))


def test_a_group_may_be_deeper_than_pythons_stack_but_not_endless():
    target, source = nested(3000), nested(3000)
    assert_same(copy_into(target, source)[0][0][1], source[0][0][1])
    endless = [nn.Linear(1, 1)]
    endless.append(endless)
    with pytest.raises(ValueError, match="holds itself"):
        copy_into(endless, endless)
