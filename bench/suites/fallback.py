"""The path with no native module, which is all that there is on Windows."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import fastclone
from bench import models
from bench.checks import check_copy, require
from bench.harness import Config, Contender, Outcome, Row, duel
from bench.results import STANDARD
from bench.suites import inplace
from bench.worker import Worker


def rows(config: Config) -> Iterator[Row]:
    config = config.in_new_process()
    for name in (models.MANY, models.BERT):
        for call, measure in (
            ("deepcopy", partial(_copying, "deepcopy", name, 1)),
            ("clone", partial(_copying, "clone", name, 0.8)),
            ("copy_into", partial(inplace.measure, name, inplace.from_module, inplace.LOAD, 1)),
            (
                "ema_update",
                partial(inplace.measure, name, inplace.ema_of_module, inplace.LERP, 0.5),
            ),
        ):
            yield Row(f"{call}, {name}", partial(_without_native, measure, config))


def _without_native(measure: Any, config: Config) -> Outcome:
    with Worker(FASTCLONE_DISABLE_NATIVE="1", FASTCLONE_REQUIRE_NATIVE="0") as worker:
        return worker.call(_checked, measure, config)


def _checked(measure: Any, config: Config) -> Outcome:
    require(not fastclone.info().native, "the native module is in use")
    outcome: Outcome = measure(config)
    return outcome


def _copying(call: str, name: str, bound: float, config: Config) -> Outcome:
    model = models.build(name, config)
    timed = partial(Contender, check=partial(check_copy, model), fresh=models.nbytes(model))
    ours, theirs = (timed(partial(way, model)) for way in (getattr(fastclone, call), copy.deepcopy))
    return duel(ours, STANDARD, theirs, bound, config)
