"""`swap`, `average`, `EMA` and state dicts as targets, on each kind of distributed model."""

import copy

import torch
from torch.testing import assert_close

from fastclone import EMA, Snapshot, average, clone, copy_into, swap
from tests.distributed import kit
from tests.distributed.scenarios import each
from tests.distributed.scenarios.inplace import KINDS
from tests.inplace.models import mean


def _evaluated(kind, count):
    """So many distributed models, and the same ones whole."""
    models, references = zip(*(kit.pair(KINDS[kind], tied=True) for _ in range(count)), strict=True)
    for model in models:
        kit.evaluate(model)
    return models, references


@each(kind=KINDS)
def swap_and_swap_back(kind):
    (a, b), references = _evaluated(kind, 2)
    with kit.on_this_rank(1):
        swapped = swap(a, b)
    kit.assert_alike(a, references[1])
    kit.assert_alike(b, references[0])
    kit.evaluate(a), kit.evaluate(b)
    with kit.on_this_rank(1), swapped:
        pass
    kit.assert_alike(b, references[1])
    kit.assert_trains_alike(a, references[0])


@each(kind=KINDS)
def a_state_dict_and_a_list_as_targets(kind):
    (model, other), (reference, _) = _evaluated(kind, 2)
    best = clone(other.state_dict())
    shadows = clone(list(other.parameters()))
    kit.evaluate(other)
    with kit.on_this_rank(3):
        copy_into((best, shadows), (model, model))
        copy_into(other, best)
        copy_into(model, shadows)
    kit.assert_alike(other, reference)
    kit.assert_alike(model, reference)


@each(kind=KINDS, last_weight=(3, -1))
def average_of_shards(kind, last_weight):
    (a, b, c), references = _evaluated(kind, 3)
    weights, expected = [1, 2, last_weight], copy.deepcopy(references[0])
    expected.load_state_dict(mean([m.state_dict() for m in references], weights))
    sources = [a, b.state_dict(), Snapshot(c)]
    with kit.on_this_rank():
        result = average(iter(sources), weights=weights)
        average(sources, weights=weights, into=a)
    assert_close({key: kit.whole(tensor) for key, tensor in result.items()}, kit.weights(expected))
    kit.assert_trains_alike(a, expected)


@each(kind=KINDS)
def ema_is_evaluated_applied_and_resumed(kind):
    model, reference = kit.pair(KINDS[kind], tied=True)
    with kit.on_this_rank():
        ema = EMA(model, decay=0.75)
    step = torch.optim.swa_utils.get_ema_multi_avg_fn(0.75)
    expected = torch.optim.swa_utils.AveragedModel(reference, multi_avg_fn=step)
    for _ in range(3):
        kit.train(model, steps=1)
        kit.train(reference, steps=1)
        with kit.on_this_rank(1):
            ema.update(model)
        expected.update_parameters(reference)
        assert_close(kit.evaluate(ema), kit.evaluate(expected))
        before = kit.weights(model)
        with kit.on_this_rank(), ema.applied(model):
            pass
        with ema.applied(model):
            assert_close(kit.evaluate(model), kit.evaluate(expected))
        assert_close(kit.weights(model), before, rtol=0, atol=0)
        saved, ema = ema.state_dict(), EMA(model, decay=0.75)
        ema.load_state_dict(saved)
