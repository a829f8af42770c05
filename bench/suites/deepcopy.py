"""`fastclone.deepcopy` against every other copier, as the machine is and with less to lean on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from bench import models, system
from bench.copiers import Condition, Race
from bench.harness import Config, Outcome, Row
from bench.results import LIMIT, STANDARD, fastest_peer, speed_targets

TARGETS: dict[str, Mapping[str, float]] = {
    models.MLP: {STANDARD: 15},
    models.MANY: {STANDARD: 10},
    models.RESNET: {STANDARD: 5},
    models.BERT: {STANDARD: 4},
    models.LLAMA: {STANDARD: 3, LIMIT: 0.95},
}


def rows(config: Config) -> Iterator[Row]:
    def measure(name: str) -> Outcome:
        figures = race.run(name)
        return figures, speed_targets(figures, {fastest_peer(figures): 1, **TARGETS[name]})

    with Race(config) as race:
        yield from (Row(name, partial(measure, name)) for name in TARGETS)


def one_thread_rows(config: Config) -> Iterator[Row]:
    return _rows_under(partial(system.threads, 1), config)


def no_huge_pages_rows(config: Config) -> Iterator[Row]:
    return _rows_under(system.no_huge_pages, config)


def warm_heap_rows(config: Config) -> Iterator[Row]:
    return _rows_under(system.warm_heap, config)


def _rows_under(condition: Condition, config: Config) -> Iterator[Row]:
    def measure(name: str) -> Outcome:
        figures = race.run(name, condition)
        return figures, speed_targets(figures, {fastest_peer(figures): 1})

    # These rows only rank the copiers, which takes fewer rounds than a ratio does.
    with Race(replace(config, rounds=config.rounds or 3)) as race:
        yield from (Row(name, partial(measure, name)) for name in TARGETS)
