"""Copies on an accelerator, and off it. With `--device cpu` it merely exercises the rows."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import nn

import fastclone
from bench import limit, models
from bench.checks import check_copy, require, tensors
from bench.copiers import Race
from bench.harness import Config, Contender, Outcome, Row, Unavailable, interleave, note
from bench.results import LIMIT, STANDARD, SUBJECT, speed_targets


def rows(config: Config) -> Iterator[Row]:
    def against_all(name: str) -> Outcome:
        figures = race.run(name)
        return figures, speed_targets(figures, {STANDARD: 5})

    with Race(config) as race:
        yield from (Row(name, partial(against_all, name)) for name in (models.RESNET, models.BERT))
    yield Row(models.LLAMA_7B, partial(_large, config))
    yield Row(f"to pinned host memory, {models.LLAMA}", partial(_pinned, config))


def _large(config: Config) -> Outcome:
    if config.on_cpu and not config.quick:
        raise Unavailable("it needs an accelerator with 56 GB")
    model = models.build(models.LLAMA_7B, config)
    timed = partial(Contender, check=partial(check_copy, model), device=config.device)
    contenders = {
        SUBJECT: timed(lambda: fastclone.deepcopy(model)),
        STANDARD: timed(lambda: copy.deepcopy(model)),
        LIMIT: limit.copy(models.nbytes(model), config, loops=1),
    }
    figures = interleave(contenders, config)
    return figures, speed_targets(figures, {LIMIT: 0.85})


def _pinned(config: Config) -> Outcome:
    if config.on_cpu:
        raise Unavailable("pinned memory needs an accelerator")
    model = models.build(models.LLAMA, config)
    run = partial(fastclone.clone, model, device="cpu", pin_memory=True)

    def check(result: nn.Module) -> None:
        require(all(tensor.is_pinned() for tensor in tensors(result).values()), "not pinned")
        check_copy(model, result, device="cpu")

    # A copy made and dropped beforehand leaves its pinned blocks in torch's cache.
    cached = Contender(run, check, prepare=run, device=config.device)
    contenders = {SUBJECT: cached, LIMIT: limit.pinned_transfer(models.nbytes(model), config)}
    if empty_cache := getattr(torch._C, "_host_emptyCache", None):
        contenders["fastclone with allocation"] = replace(cached, prepare=empty_cache)
    else:
        note("This torch cannot empty its pinned cache, so allocation was not timed.")
    figures = interleave(contenders, config)
    return figures, speed_targets(figures, {LIMIT: 0.85})
