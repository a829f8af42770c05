"""Compiles the simulator, once for each state of its sources and each torch."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import torch

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "simulator"
# Unoptimised: compiling takes longer than running, and torch's kernels do the arithmetic.
FLAGS = ["-std=c++20", "-shared", "-fPIC", "-DAT_PER_OPERATOR_HEADERS"]
STRICT = ["-Wall", "-Wextra", "-Werror"]


def library():
    sources = sorted(HERE.glob("*.cpp"))
    contents = [path.read_bytes() for path in (*sources, HERE / "simulator.h", Path(__file__))]
    key = hashlib.sha256(repr((contents, torch.__version__, torch.__config__.show())).encode())
    binary = CACHE / f"{key.hexdigest()[:16]}.so"
    if not binary.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            compile_in(Path(scratch), sources).replace(binary)
    return binary


def compile_in(folder, sources):
    from torch.utils import cpp_extension  # Slow to import.

    # One unit, because parsing torch's headers is most of the time.
    unit, binary = folder / "all.cpp", folder / "all.so"
    unit.write_text("".join(f'#include "{path}"\n' for path in sources))
    command = [*shlex.split(os.environ.get("CXX", "c++")), *FLAGS, *STRICT, unit, "-o", binary]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    command += [f"-L{path}" for path in cpp_extension.library_paths()]
    subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True)
    return binary
