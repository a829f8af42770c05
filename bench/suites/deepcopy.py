"""`fastclone.deepcopy` against every other copier: once, in a loop, and with less to lean on."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from bench import models, system
from bench.copiers import WARM_HEAP, Condition, copiers, limits
from bench.harness import Config, Outcome, Row, contest, interleave
from bench.results import LIMIT, STANDARD, USED_LIMIT, fastest_peer, speed_targets

TARGETS: dict[str, Mapping[str, float]] = {
    models.MLP: {},
    models.MANY: {STANDARD: 10},
    models.RESNET: {STANDARD: 5},
    models.BERT: {STANDARD: 4},
    models.LLAMA: {STANDARD: 3, LIMIT: 0.95},
}
_LOOP_TARGETS: dict[str, Mapping[str, float]] = {
    models.MLP: {STANDARD: 15},
    models.MANY: {STANDARD: 10},
    models.RESNET: {STANDARD: 5},
    models.BERT: {STANDARD: 1.7, WARM_HEAP: 1.7, USED_LIMIT: 0.8},
    models.LLAMA: {USED_LIMIT: 0.95},
}


def rows(config: Config) -> Iterator[Row]:
    return (Row(name, partial(_first_copy, name, config)) for name in TARGETS)


def loop_rows(config: Config) -> Iterator[Row]:
    def measure(name: str) -> Outcome:
        bounds = _LOOP_TARGETS[name]
        wanted = bounds if config.brief else (LIMIT, USED_LIMIT)
        return contest(copiers(name, config, True) | limits(name, config, wanted), bounds, config)

    return (Row(name, partial(measure, name)) for name in _LOOP_TARGETS)


def one_thread_rows(config: Config) -> Iterator[Row]:
    return _rows_under(partial(system.threads, 1), config)


def no_huge_pages_rows(config: Config) -> Iterator[Row]:
    return _rows_under(system.no_huge_pages, config)


def _rows_under(condition: Condition, config: Config) -> Iterator[Row]:
    # These rows only rank the copiers, which takes fewer rounds than a ratio does.
    config = replace(config, rounds=config.rounds or (1 if config.brief else 3))
    return (Row(name, partial(_first_copy, name, config, condition)) for name in _ranked(config))


def _ranked(config: Config) -> Collection[str]:
    """The models on which fastclone races every other copier."""
    return [models.RESNET] if config.brief else TARGETS


def _first_copy(name: str, config: Config, condition: Condition = nullcontext) -> Outcome:
    bounds = TARGETS[name] if condition is nullcontext else {}
    wanted = [LIMIT] if condition is nullcontext and not config.brief else bounds
    samplers = copiers(name, config, condition=condition) | limits(name, config, wanted)
    if name not in _ranked(config):
        return contest(samplers, bounds or {STANDARD: 1}, config)
    with condition():
        figures = interleave(samplers, config)
    return figures, speed_targets(figures, {fastest_peer(figures): 1, **bounds})
