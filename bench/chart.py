"""The README's chart of first and repeated copies: `python -m bench.chart results.json out.svg`."""

import argparse
from collections.abc import Iterator
from html import escape
from pathlib import Path

from bench import results
from bench.results import STANDARD, SUBJECT, Figures, Report
from bench.tables import quantity

# There is no background, and these middle tones stand out from both white and near-black.
_INK, _ACCENT = "#767e88", "#e2552c"
_SERIES = (  # Label, colour, opacity.
    (SUBJECT, _ACCENT, 1.0),
    ("fastest other copier", _INK, 0.85),
    (STANDARD, _INK, 0.4),
)
_PANELS = {"deepcopy": "First copy", "loop": "In a loop"}
_WIDTH, _LEFT, _PANEL, _LONGEST, _TOP, _BAR, _GAP = 800, 130, 335, 225, 84, 15, 14


def draw(report: Report) -> str:
    rows = {(row["suite"], row["name"]): row for row in report["rows"] if row["suite"] in _PANELS}
    names = list(dict.fromkeys(name for _, name in rows))
    if not names or len(rows) < len(names) * len(_PANELS):
        raise SystemExit(f"rows are missing: run `python -m bench {' '.join(_PANELS)}` first")
    scale = _LONGEST / max(speed for row in rows.values() for speed, _ in _bars(row["figures"]))
    title, bold = f"Speed relative to {STANDARD} (longer is better)", 'font-weight="600"'
    parts = [f"<title>{title}</title>", _text(_LEFT, 12, title, bold), *_legend()]
    lefts = {suite: _LEFT + column * _PANEL for column, suite in enumerate(_PANELS)}
    parts += (_text(x, _TOP - 14, _PANELS[suite], bold) for suite, x in lefts.items())
    y = _TOP
    for name in names:
        parts.append(_text(_LEFT - 10, y + 1.5 * _BAR, name, 'text-anchor="end"'))
        for suite, x in lefts.items():
            parts += _group(x, y, rows[suite, name]["figures"], scale)
        y += len(_SERIES) * _BAR + _GAP
    machine = report["machine"]
    footer = f"{machine['cpu']}, {machine['threads']} threads, torch {machine['torch']}"
    parts.append(_text(_LEFT, y + 4, footer, 'font-size="11"'))
    size = f'width="{_WIDTH}" height="{y + 16}" viewBox="0 0 {_WIDTH} {y + 16}"'
    font = f'font-family="system-ui, sans-serif" font-size="13" fill="{_INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


def _group(x: float, y: float, figures: Figures, scale: float) -> Iterator[str]:
    for (speed, seconds), (_, colour, alpha) in zip(_bars(figures), _SERIES, strict=True):
        label = f"{speed:.1f}x · {quantity(seconds, 'seconds')}"
        yield _bar(x, y, speed * scale, colour, alpha)
        yield _text(x + speed * scale + 6, y + _BAR / 2, label, f'font-size="12" fill="{colour}"')
        y += _BAR


def _bars(figures: Figures) -> list[tuple[float, float]]:
    """Relative speed and seconds, for each series."""
    times = [figures[name]["best"] for name in (SUBJECT, results.fastest_peer(figures), STANDARD)]
    return [(figures[STANDARD]["best"] / seconds, seconds) for seconds in times]


def _legend() -> Iterator[str]:
    x = _LEFT
    for label, colour, alpha in _SERIES:
        yield _bar(x, 28, 13, colour, alpha)
        yield _text(x + 19, 28 + _BAR / 2, label)
        x += 44 + 7 * len(label)


def _bar(x: float, y: float, length: float, colour: str, alpha: float) -> str:
    shape = f'x="{x}" y="{y + 1}" width="{length:.1f}" height="{_BAR - 2}" rx="2"'
    return f'<rect {shape} fill="{colour}" opacity="{alpha}"/>'


def _text(x: float, middle: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4:.1f}" {style}>{escape(words)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    arguments.svg.write_text(draw(results.load(arguments.results)), encoding="utf-8")


if __name__ == "__main__":
    main()
