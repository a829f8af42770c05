"""Peak and private memory, each row in a fresh process unless the run is brief."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

import fastclone
from bench import footprint, models, system
from bench.checks import check_copy
from bench.harness import Config, Outcome, Row
from bench.results import at_most, figure
from bench.suites.deepcopy import TARGETS
from bench.worker import in_fresh_process

Measure = Callable[[Config], Outcome]
_SNAPSHOT_COPIES = 20


def rows(config: Config) -> Iterator[Row]:
    def row(name: str, measure: Measure) -> Row:
        warmed = partial(_warmed, measure, config)
        return Row(name, warmed if config.brief else partial(in_fresh_process, warmed))

    for name in TARGETS:
        yield row(f"deepcopy, {name}", partial(_deepcopy, name))
    yield row(f"clone to bf16, {models.BERT}", _bfloat16)
    if find_spec("peft"):
        yield row(f"clone sharing frozen, {models.LORA}", _lora)
    yield row(f"{_SNAPSHOT_COPIES} snapshot copies, {models.BERT}", _snapshot_copies)


def _warmed(measure: Measure, config: Config) -> Outcome:
    # A miniature goes first, or the code that a first call loads would count as the copy's.
    measure(replace(config, quick=True))
    return measure(config)


def _deepcopy(name: str, config: Config) -> Outcome:
    model = models.build(name, config)
    figures = footprint.measure(partial(fastclone.deepcopy, model), partial(check_copy, model))
    figures["tensors"] = figure("bytes", models.nbytes(model))
    return figures, [footprint.peak_target(figures, "held")]


def _bfloat16(config: Config) -> Outcome:
    model = models.build(models.BERT, config)
    figures = footprint.measure(
        partial(fastclone.clone, model, dtype=torch.bfloat16),
        partial(check_copy, model, dtype=torch.bfloat16),
    )
    figures["tensors"] = figure("bytes", models.nbytes(copy.deepcopy(model).bfloat16()))
    return figures, [footprint.peak_target(figures, "tensors")]


def _lora(config: Config) -> Outcome:
    model = models.build(models.LORA, config)
    frozen = {name: p.nbytes for name, p in model.named_parameters() if not p.requires_grad}
    figures = footprint.measure(
        partial(fastclone.clone, model, share=fastclone.frozen),
        partial(check_copy, model, shared=frozen),
    )
    figures["tensors"] = figure("bytes", models.nbytes(model) - sum(frozen.values()))
    return figures, [footprint.peak_target(figures, "tensors")]


def _snapshot_copies(config: Config) -> Outcome:
    def private() -> int:
        system.settle()
        return system.memory("RssAnon", "VmPTE")  # Each mapping has page tables of its own.

    model = models.build(models.BERT, config)
    snapshot = fastclone.Snapshot(model)
    # The first clone moves the snapshot out of private memory, which would hide any growth.
    snapshot.clone()
    before = private()
    copies = [snapshot.clone() for _ in range(_SNAPSHOT_COPIES)]
    check_copy(model, *copies)  # Which reads each in full.
    grown, size = private() - before, models.nbytes(model)
    figures = {"private": figure("bytes", grown), "one model": figure("bytes", size)}
    return figures, [at_most("private (a fifth of one model)", "bytes", grown, size / 5)]
