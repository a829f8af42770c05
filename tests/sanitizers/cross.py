"""The core on aarch64, under qemu. `make cross` unpacks a torch for it, and names this file."""

import os
import subprocess

import pytest

from fastclone._native import compiler
from tests.sanitizers.test_sanitizers import REPOSITORY, compile_stress, run

TORCH = REPOSITORY / "build" / "aarch64" / "torch"
CXX = "aarch64-linux-gnu-g++"
QEMU = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64")
    # The wheel's Fortran library names zlib, which the toolchain lacks, but calls none of it.
    run([CXX, "-shared", "-xc", os.devnull, "-o", folder / "libz.so.1"])
    return compile_stress(folder, *compiler._FLAGS, cxx=CXX, torch=TORCH)


def test_the_neon_loops_are_built(program):
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", program], text=True)
    assert "stnp\tq" in code and "fmla\tv" in code


def test_the_core(program):
    assert run([*QEMU, "-E", f"LD_LIBRARY_PATH={program.parent}", program]) == "ok\n"
