"""`make gpu`, with a stand-in for Python: no step can cost another its turn or its results."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not (shutil.which("timeout") and shutil.which("make")), reason="needs make and GNU's timeout"
)


@pytest.fixture
def make_gpu(tmp_path):
    def run(bench="true", pytest="true", deadlines="60 60 60"):
        python = tmp_path / "python"
        cases = f"bench) {bench};; pytest) {pytest};;"
        python.write_text(f'#!/bin/sh\necho "ran $*"\ncase $2 in {cases} esac\n')
        python.chmod(0o755)
        settings = {"GPU_RESULTS": str(tmp_path), "GPU_DEADLINES": deadlines, "MAKEFLAGS": ""}
        done = subprocess.run(
            ["make", "gpu", "ARGS=--only ResNet"],
            cwd=Path(__file__).parents[1],
            env=os.environ | settings | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            capture_output=True,
            timeout=100,
        )
        report = (tmp_path / "report.txt").read_text()
        steps = [line.split()[2] for line in report.splitlines() if line.startswith("ran ")]
        assert steps == ["fastclone", "bench", "pytest"]
        return done.returncode == 0, report

    return run


def test_the_arguments_go_to_the_benchmark(make_gpu):
    passed, report = make_gpu()
    assert passed and "bench.json --only ResNet\n" in report and " tests/gpu " in report


@pytest.mark.parametrize(("module", "name"), [("bench", "Benchmark"), ("pytest", "Tests")])
def test_a_step_that_fails_fails_the_run_and_stops_no_other(make_gpu, module, name):
    passed, report = make_gpu(**{module: "exit 1"})
    assert not passed and f"{name}: failed" in report and report.count(": passed") == 2


def test_a_step_that_hangs_is_stopped_with_its_children(make_gpu):
    passed, report = make_gpu(bench="sleep 300; true", deadlines="60 1 60")
    assert not passed and "Benchmark: stopped at its deadline" in report
    assert "Tests: passed" in report
