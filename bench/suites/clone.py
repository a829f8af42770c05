"""`clone` and `clones` against what people write with `copy.deepcopy`."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import fastclone
from bench import models
from bench.checks import check_copy, require
from bench.harness import Config, Contender, Outcome, Row, duel
from bench.results import STANDARD

_LAYERS = 48


def rows(config: Config) -> Iterator[Row]:
    yield Row(f"clone, {models.MANY}", partial(_many_modules, config))
    yield Row(f"clones, {_LAYERS} of a {models.LAYER}", partial(_stack, config))
    yield Row(f"clone to bf16, {models.BERT}", partial(_bfloat16, config))


def _many_modules(config: Config) -> Outcome:
    model = models.build(models.MANY, config)
    timed = partial(Contender, check=partial(check_copy, model), device=config.device)
    ours, theirs = timed(lambda: fastclone.clone(model)), timed(lambda: copy.deepcopy(model))
    return duel(ours, STANDARD, theirs, 5, config)


def _stack(config: Config) -> Outcome:
    layer = models.build(models.LAYER, config)

    def check(stack: nn.ModuleList) -> None:
        require(len(stack) == _LAYERS, "layers are missing")
        check_copy(layer, *stack)

    timed = partial(Contender, check=check, device=config.device)
    ours = timed(lambda: fastclone.clones(layer, _LAYERS))
    theirs = timed(lambda: nn.ModuleList(copy.deepcopy(layer) for _ in range(_LAYERS)))
    return duel(ours, "a copy.deepcopy loop", theirs, 8, config)


def _bfloat16(config: Config) -> Outcome:
    model = models.build(models.BERT, config)
    check = partial(check_copy, model, dtype=torch.bfloat16)
    timed = partial(Contender, check=check, device=config.device)
    ours = timed(lambda: fastclone.clone(model, dtype=torch.bfloat16))
    theirs = timed(lambda: copy.deepcopy(model).bfloat16())
    return duel(ours, "copy.deepcopy().bfloat16()", theirs, 4, config)
