"""The Triton kernel compiles for real GPUs, by the call that launches it, into wide loads."""

import re
import types
from array import array

import pytest
import torch
from torch import bfloat16, float16, float32, float64

from fastclone._write.kernel import Lerp, Mean, launch, tables
from tests.support.triton_kernel import fresh_program

pytestmark = pytest.mark.slow

TARGETS = {"sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
# The assembly, and its loads and stores of 128 bits.
WIDE = {
    "sm_90": ("ptx", r"ld\.global\.(?:v4\.\w32|v2\.\w64)", r"st\.global\.(?:v4\.\w32|v2\.\w64)"),
    "gfx942": ("amdgcn", r"(?:global|buffer)_load_dwordx4", r"(?:global|buffer)_store_dwordx4"),
}


class Compiler:
    """Takes the place of the kernel and of Triton's driver, and stops short of each launch."""

    def __init__(self, name):
        self.name, self.program, self.kernels = name, fresh_program(interpreted=False), []

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget(*TARGETS[self.name])

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def __getitem__(self, grid):
        warmup = self.program.write.warmup
        return lambda *args, **options: self.kernels.append(warmup(*args, grid=grid, **options))

    def compiled(self, job, to, source, numbers, counts=(5,)):
        factors, arguments = launch.arguments_for(numbers, launch._math_type(job, to, source))
        rows = array("q", [cell for n in counts for cell in (n, 0, *[16] * (arguments[0] + 1))])
        table = tables.laid_out(rows.tobytes(), arguments[0], factors)
        launch.run(table, arguments, launch.constants.__wrapped__(job, to, source))
        return self.kernels[-1]


@pytest.fixture(params=TARGETS)
def compiler(request, monkeypatch, tmp_path):
    compiler = Compiler(request.param)
    program = types.SimpleNamespace(write=compiler, tl=compiler.program.tl)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler.program.triton.runtime.driver, "_active", compiler)
    monkeypatch.setattr(launch, "program", lambda: program)
    monkeypatch.setattr(torch.version, "hip", "6" if request.param == "gfx942" else None)
    return compiler


@pytest.mark.parametrize(
    ("job", "to", "source", "read", "written"),
    # The last two are bytes for each element, in the code for a whole block.
    [
        ("lerp", bfloat16, bfloat16, 4, 2),
        ("lerp", float32, bfloat16, 6, 4),
        ("lerp", float16, float32, 6, 2),
        ("lerp", float64, float64, 16, 8),
        # The first source and the loop over the rest, for the weights of each sign.
        ("mean", bfloat16, bfloat16, 8, 2),
        ("swap", float32, float32, 8, 8),
        ("swap", torch.bool, torch.bool, 2, 2),
        ("copy", bfloat16, float32, 4, 2),
    ],
    ids=str,
)
def test_whole_blocks_move_128_bits_at_a_time(compiler, job, to, source, read, written):
    kernel = compiler.compiled(job, to, source, Lerp())
    language, loads, stores = WIDE[compiler.name]
    assembly = kernel.asm[language]
    # Each of 256 threads has 16 elements, so it takes one access for each byte of an element.
    assert kernel.metadata.num_warps * kernel.metadata.warp_size * 16 == tables.BLOCK
    assert len(re.findall(loads, assembly)) >= read
    assert len(re.findall(stores, assembly)) == written
    assert ".ftz" not in assembly


def test_no_number_compiles_it_anew(compiler):
    for weight, step, counts in [(0.5, 0, [1]), (1e-3, 1, [16] * 16), (0.9, 1 << 40, [1 << 36, 3])]:
        compiler.compiled("lerp", float32, float32, Lerp(weight, step), counts)
    assert len(compiler.kernels) > 3 and len(set(map(id, compiler.kernels))) == 1
    for numbers in (Mean([1], 1, (1, 0)), Mean([1, 0.5] * 8, 2, (2, -1))):
        compiler.compiled("mean", float64, float64, numbers)
    assert len(set(map(id, compiler.kernels))) == 2
