"""What a row of the benchmark yields, as stored in JSON. Reading it needs no torch."""

import json
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

Unit = Literal["seconds", "bytes", "ratio"]

SUBJECT = "fastclone"
STANDARD = "copy.deepcopy"
# The same bytes as one block: into fresh memory, and into memory that is in use.
LIMIT = "limit"
USED_LIMIT = "one `copy_`"


class Figure(TypedDict):
    unit: Unit
    best: float
    median: float
    spread: float  # How far the median lies above the best, as a fraction of the best.
    samples: list[float]


class Target(TypedDict):
    what: str
    unit: Unit
    value: float
    relation: Literal["at least", "at most"]
    bound: float
    met: bool


Figures = dict[str, Figure]


class Result(TypedDict):
    suite: str
    name: str
    figures: Figures
    targets: list[Target]


class Report(TypedDict):
    machine: dict[str, Any]
    notes: list[str]
    rows: list[Result]


def figure(unit: Unit, *samples: float) -> Figure:
    best, median = min(samples), statistics.median(samples)
    spread = median / best - 1 if best > 0 else 0.0
    return Figure(unit=unit, best=best, median=median, spread=spread, samples=list(samples))


def at_most(what: str, unit: Unit, value: float, bound: float) -> Target:
    met = value <= bound
    return Target(what=what, unit=unit, value=value, relation="at most", bound=bound, met=met)


def speedup(figures: Figures, against: str) -> float:
    """Best over best: noise on a shared machine only ever adds time."""
    return figures[against]["best"] / figures[SUBJECT]["best"]


def speed_targets(figures: Figures, bounds: Mapping[str, float]) -> list[Target]:
    """A verdict for each named contender that ran, given the least speed-up over it."""
    return [
        Target(
            what=f"speed against {name}",
            unit="ratio",
            value=speedup(figures, name),
            relation="at least",
            bound=bound,
            met=speedup(figures, name) >= bound,
        )
        for name, bound in bounds.items()
        if name in figures
    ]


def fastest_peer(figures: Figures) -> str:
    """The best of the other copiers. A limit is none: it makes no model."""
    return min(
        figures.keys() - {SUBJECT, LIMIT, USED_LIMIT}, key=lambda name: figures[name]["best"]
    )


def load(path: Path) -> Report:
    report: Report = json.loads(path.read_text(encoding="utf-8"))
    return report


def save(report: Report, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
