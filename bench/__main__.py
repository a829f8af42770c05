"""Time fastclone against the alternatives, checking every copy, and judge it by its targets."""

import argparse
import sys
import traceback
from pathlib import Path

import torch

from bench import results, system, tables
from bench.harness import Config, Row, Unavailable, note, notes
from bench.results import Report, Result
from bench.suites import ANY_DEVICE, LINUX_ONLY, SUITES


def main(argv: list[str] | None = None) -> None:
    arguments, config = _parse(argv)
    system.require_native()
    if config.quick:
        note("A --quick run uses miniatures: its figures and verdicts mean nothing.")
    if config.brief:
        note("A --brief run has few rounds: confirm a verdict with a full run of its row.")
    report = Report(machine=system.describe(config.device), notes=notes, rows=[])
    print(tables.machine_line(report), end="\n\n", flush=True)
    problems: list[str] = []
    try:
        for suite in arguments.suites:
            for row in SUITES[suite](config):
                if any(text.lower() in row.name.lower() for text in arguments.only or [""]):
                    _add_row(report, suite, row, problems, arguments.json)
            if system.busy():
                note(f"Other work was running during the {suite} suite: distrust its times.")
    except KeyboardInterrupt:
        problems.append("The run was interrupted, so later rows are missing.")
    if not config.on_cpu:
        note(system.kernel_verdict())
    for problem in problems:
        note(problem)
    if report["rows"]:
        results.save(report, arguments.json)
        print(tables.summary(report), f"Written to {arguments.json}", sep="\n\n")
    if problems or not report["rows"]:
        none = "no row was measured; --only takes part of a row's name"
        raise SystemExit("\n".join(problems) or none)


def _add_row(report: Report, suite: str, row: Row, problems: list[str], path: Path) -> None:
    """A row that fails does not cost the later ones."""
    try:
        result = _measure(suite, row)
    except Exception as error:
        traceback.print_exc()
        problems.append(f"FAILED {suite}: {row.name} ({error!r}).")
        return
    if result:
        print(tables.figures_table(result), end="\n\n", flush=True)
        report["rows"].append(result)
        results.save(report, path)  # Each time, so a run that is killed is kept.


def _measure(suite: str, row: Row) -> Result | None:
    print(f"{suite}: {row.name} ", end="", file=sys.stderr, flush=True)
    try:
        if suite in LINUX_ONLY and not system.LINUX:
            raise Unavailable("it needs Linux")
        figures, targets = row.measure()
    except Unavailable as reason:
        print(f"skipped: {reason}", file=sys.stderr)
        note(f"Skipped {suite}: {row.name} ({reason}).")
        return None
    finally:
        print(file=sys.stderr)
    return Result(suite=suite, name=row.name, figures=figures, targets=targets)


def _parse(argv: list[str] | None) -> tuple[argparse.Namespace, Config]:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"{', '.join(SUITES)} (default: all that fit)")
    add("--only", action="append", metavar="TEXT", help="rows whose name holds TEXT; may repeat")
    add("--device", default="cpu", help=f"for the suites {', '.join(ANY_DEVICE)}")
    add("--rounds", type=int, metavar="N", help="samples of each contender (default: by row)")
    add("--brief", action="store_true", help="every target, in few rounds")
    add("--quick", action="store_true", help="one round on miniatures, to try the benchmark out")
    add("--json", type=Path, default=Path("build/bench.json"), metavar="PATH")
    arguments = parser.parse_intermixed_args(argv)
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        torch.empty(0, device=arguments.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device {arguments.device} cannot be used: {error}")
    rounds = arguments.rounds or (1 if arguments.quick else None)
    config = Config(arguments.device, rounds, arguments.quick, arguments.brief)
    allowed = list(SUITES) if config.on_cpu else ANY_DEVICE
    for suite in arguments.suites:
        if suite not in allowed:
            parser.error(f"no suite {suite!r} on {config.device}; choose from {', '.join(allowed)}")
    on_cpu = [suite for suite in SUITES if suite != "accelerator"]
    arguments.suites = arguments.suites or (on_cpu if config.on_cpu else ["accelerator"])
    return arguments, config


if __name__ == "__main__":
    main()
