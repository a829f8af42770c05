import pytest
import torch

import fastclone
from fastclone._write.kernel import status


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
