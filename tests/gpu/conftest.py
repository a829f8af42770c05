import contextlib

import pytest
import torch

import fastclone
from fastclone import _native
from fastclone._write.kernel import launch, status
from tests import simulator
from tests.support import triton_kernel


@pytest.fixture(scope="package", autouse=True)
def kernel_checked():
    """On a real GPU, so that no test counts the wait and the memory of the kernel's first use."""
    if status.is_on():
        for gpu in range(torch.cuda.device_count()):
            fastclone.swap(*torch.zeros(2, 1, device=f"cuda:{gpu}"))


@pytest.fixture
def without_kernel(monkeypatch):
    """For a test of torch's operators, on a real GPU too."""
    monkeypatch.setattr(status, "_problem", "a test has turned it off")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, either_path):
    """A GPU, and the CPU standing in for one."""
    return torch.empty(0, device=request.param).device


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    return torch.device("cuda", 1)


@pytest.fixture
def kernel(request, monkeypatch):
    """The simulated kernel, or None on a real GPU. Only a `checking` test runs its self-check."""
    pytest.importorskip("triton")
    simulated = simulator.is_installed()
    with (
        triton_kernel.as_never_used(),
        triton_kernel.on_simulator() if simulated else contextlib.nullcontext() as kernel,
    ):
        if "checking" not in request.fixturenames:
            monkeypatch.setattr(status, "_check", lambda gpu, cases: None)
        yield kernel


@pytest.fixture
def checking(kernel):
    """The kernel has not been checked yet."""


@pytest.fixture
def jobs(monkeypatch):
    """Those of the launches so far."""
    launched, run = [], launch.run
    monkeypatch.setattr(launch, "run", lambda *args: (launched.append(args[2]["JOB"]), run(*args)))
    return launched


@pytest.fixture(params=["native", "python"])
def either_lister(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(_native, "_module", _native.load() and None)
    elif _native.load() is None:
        pytest.skip("needs the native module")
    return request.param
