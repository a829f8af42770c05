"""The GPU benchmark runs, and checks its copies. Simulated times mean nothing: none is shown."""

import pytest

from bench import results
from bench.__main__ import main
from bench.harness import Config
from bench.suites import accelerator

pytestmark = [pytest.mark.simulated, pytest.mark.smoke]


def test_every_row_of_the_gpu_benchmark_runs(tmp_path, capsys):
    path = tmp_path / "results.json"
    try:
        main(["--device", "cuda", "--quick", "--json", str(path)])
    finally:
        capsys.readouterr()
    rows = results.load(path)["rows"]
    assert [row["name"] for row in rows] == [row.name for row in accelerator.rows(Config("cuda"))]
    assert all(results.SUBJECT in row["figures"] and row["targets"] for row in rows)
