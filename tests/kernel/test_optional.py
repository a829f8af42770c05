"""Triton is imported only where a GPU has work for it."""

import subprocess
import sys

import pytest

import fastclone
from fastclone._write import captures

PROGRAM = """
import sys, torch, fastclone
torch.version.cuda = "13.0"
a, b = torch.nn.Linear(2, 2).bfloat16(), torch.nn.Linear(2, 2).bfloat16()
fastclone.ema_update(a, b, decay=0.5), fastclone.swap(a, b), fastclone.average([a, b])
torch.cuda.device_count = lambda: 0
print(fastclone.info().triton)
torch.cuda.device_count = lambda: 1
print("triton" in sys.modules, fastclone.info().triton, "triton" in sys.modules)
"""


def test_work_on_the_cpu_does_not_import_it(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("FASTCLONE_DISABLE_TRITON", raising=False)
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True)
    assert output.split() == ["False", "False", "True", "True"]


def test_info_says_why_a_cpu_build_has_no_kernel(monkeypatch):
    monkeypatch.setattr(captures, "is_gpu_build", lambda: False)
    assert not fastclone.info().triton
    assert "no (this torch is not built for CUDA or ROCm)" in str(fastclone.info())
