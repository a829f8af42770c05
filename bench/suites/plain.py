"""Plain data under `patch()`, which touches every copy in a process and so must cost it nothing."""

import copy
import datetime
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import fastclone
from bench.checks import check_data
from bench.harness import Config, Contender, Outcome, Row, interleave
from bench.results import STANDARD, SUBJECT, speed_targets

_AT_MOST_A_TENTH_SLOWER = 1 / 1.1


@dataclass
class Settings:
    name: str = "baseline"
    learning_rate: float = 3e-4
    steps: int = 10_000
    resume: str | None = None
    betas: tuple[float, float] = (0.9, 0.95)
    widths: list[int] = field(default_factory=lambda: [256, 512, 1024])
    labels: dict[int, str] = field(default_factory=lambda: {0: "negative", 1: "positive"})


class Split(enum.Enum):
    TRAIN = "train"


class Checkpoint(NamedTuple):
    split: Split
    day: datetime.date
    losses: list[float]


def rows(config: Config) -> Iterator[Row]:
    def row(name: str, value: object, loops: int, bound: float) -> Row:
        return Row(name, partial(_measure, value, config.loops(loops), bound, config))

    yield row("an int", 12345, 200_000, _AT_MOST_A_TENTH_SLOWER)
    yield row("a small dict", {"lr": 0.1, "epochs": 3, "name": "run", "amp": True}, 20_000, 1)
    yield row("a config object", Settings(), 5_000, _AT_MOST_A_TENTH_SLOWER)
    record = Checkpoint(Split.TRAIN, datetime.date(2026, 1, 1), [2.0, 1.5])
    yield row("a named tuple with an enum and a date", record, 5_000, 1)
    yield row("a lone enum member", Split.TRAIN, 50_000, 1)
    yield Row("a large nested JSON value", lambda: _measure(_document(config), 1, 1, config))


def _document(config: Config) -> object:
    return {
        "records": [
            {
                "id": index,
                "text": f"record {index}",
                "tags": ["train", None, index % 2 == 0],
                "spans": [{"start": start, "score": start / 7} for start in range(4)],
            }
            for index in range(10 if config.quick else 5_000)
        ]
    }


def _measure(value: object, loops: int, bound: float, config: Config) -> Outcome:
    # One function serves both: `patch()` works on a name that was imported earlier.
    timed = partial(Contender, partial(copy.deepcopy, value), partial(check_data, value))
    contenders = {
        SUBJECT: timed(prepare=fastclone.patch, loops=loops),
        STANDARD: timed(prepare=fastclone.unpatch, loops=loops),
    }
    try:
        figures = interleave(contenders, config)
    finally:
        fastclone.unpatch()
    return figures, speed_targets(figures, {STANDARD: bound})
