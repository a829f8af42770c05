"""Results as Markdown tables: `python -m bench.tables results.json`."""

import argparse
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from bench import results
from bench.results import SUBJECT, Figure, Figures, Report, Result, Unit

_LEGEND = (
    "Times are the best of interleaved rounds, +% is how far the median lies above the best, and "
    "a ratio is fastclone's speed-up over that contender. Each sample starts with garbage "
    "collected and free heap pages returned to the system."
)
_SCALES = {
    "seconds": ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")),
    "bytes": ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")),
}


def quantity(value: float, unit: Unit) -> str:
    if unit == "ratio":
        return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}x"
    scales = _SCALES[unit]
    scale, suffix = next((pair for pair in scales if value >= pair[0]), scales[-1])
    return f"{float(f'{value / scale:.3g}'):g} {suffix}"


def machine_line(report: Report) -> str:
    return ", ".join(f"{key}: {value}" for key, value in report["machine"].items() if value)


def figures_table(row: Result) -> str:
    """One row's figures, a line each."""
    cells = [[name, _cell(row["figures"], name)] for name in row["figures"]]
    return _table([row["name"], "Measured"], cells)


def summary(report: Report) -> str:
    """Every target, met or missed, and the caveats."""
    judged = [(row, target) for row in report["rows"] for target in row["targets"]]
    cells = [
        [
            f"{row['suite']}: {row['name']}",
            target["what"],
            quantity(target["value"], target["unit"]),
            f"{target['relation']} {quantity(target['bound'], target['unit'])}",
            "met" if target["met"] else "MISSED",
        ]
        for row, target in judged
    ]
    table = _table(["Row", "What", "Measured", "Target", "Verdict"], cells)
    tally = f"{sum(target['met'] for _, target in judged)} of {len(judged)} targets met."
    return "\n\n".join([table, tally, _LEGEND, *report["notes"]])


def markdown(report: Report) -> str:
    parts = [machine_line(report)]
    for suite, rows in groupby(report["rows"], key=lambda row: row["suite"]):
        parts.append(f"### {suite}")
        # Neighbours with the same contenders share a table.
        for names, alike in groupby(rows, key=lambda row: list(row["figures"])):
            cells = [[row["name"], *(_cell(row["figures"], n) for n in names)] for row in alike]
            parts.append(_table(["", *names], cells))
    return "\n\n".join([*parts, "### Targets", summary(report)])


def _cell(figures: Figures, name: str) -> str:
    text = _measurement(figures[name])
    if name == SUBJECT or SUBJECT not in figures:
        return text
    return f"{text}, {quantity(results.speedup(figures, name), 'ratio')}"


def _measurement(figure: Figure) -> str:
    text = quantity(figure["best"], figure["unit"])
    return f"{text} +{figure['spread']:.0%}" if len(figure["samples"]) > 1 else text


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads as well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("results", type=Path)
    print(markdown(results.load(parser.parse_args().results)))


if __name__ == "__main__":
    main()
