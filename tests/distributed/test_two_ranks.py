"""Launches the scenarios once, on two gloo ranks over loopback, and reports each as a test."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs torch.distributed with gloo", allow_module_level=True)

from tests.distributed import scenarios

pytestmark = pytest.mark.slow

DEADLINE = 400
RANKS = 2
LOOPBACK = "127.0.0.1"


def launch(folder, names):
    """Returns what the ranks printed."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += [f"--master-addr={LOOPBACK}", f"--local-addr={LOOPBACK}", f"--master-port={port}"]
    command += ["-m", "tests.distributed.worker", str(folder), *names]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    log = folder / "log"
    with log.open("w") as output:
        launcher = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], env=environment, stdout=output, stderr=output
        )
        try:
            launcher.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            print(f"stopped after {DEADLINE} s", file=output, flush=True)
        finally:
            # On SIGTERM torchrun stops its ranks. SIGKILL would leave them running.
            launcher.terminate()
            launcher.wait()
    return log.read_text()


@pytest.fixture(scope="module")
def run(request, tmp_path_factory):
    """Each rank's verdicts on the selected scenarios, and the log."""
    selected = [item for item in request.session.items if item.module is request.module]
    folder = tmp_path_factory.mktemp("ranks")
    log = launch(folder, [item.callspec.params["name"] for item in selected])
    reports = [path.read_text().splitlines() for path in sorted(folder.glob("rank*.jsonl"))]
    assert len(reports) == RANKS, log
    return [dict(map(json.loads, lines)) for lines in reports], log


@pytest.mark.parametrize("name", [name for name, *_ in scenarios.collect()])
def test_scenario(run, name):
    verdicts, log = run
    failures = [
        f"rank {rank}: {failure}"
        for rank, own in enumerate(verdicts)
        if (failure := own.get(name, f"did not finish it\n{log[-3000:]}"))
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
