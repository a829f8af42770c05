"""The C++ under ASan, UBSan and TSan."""

import os
import pathlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

HERE = pathlib.Path(__file__).parent
REPOSITORY = HERE.parents[1]
TORCH = pathlib.Path(torch.__file__).parent
MEMORY_CHECKS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# The tests that work the walker and the bindings hardest.
PYTHON_TESTS = [
    "tests/deepcopy/test_memo.py",
    "tests/deepcopy/test_protocol.py",
    "tests/deepcopy/test_tensors.py",
    "tests/robustness/test_properties.py",
    "tests/robustness/test_interruptions.py",
]


def run(command, **variables):
    environment = {**os.environ, **variables}
    result = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=REPOSITORY, timeout=900
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-8000:]
    return result.stdout


def stress(folder, *flags, **variables):
    folder.mkdir(exist_ok=True)
    sources = [*sorted((REPOSITORY / "csrc").glob("*.cpp")), HERE / "stress.cpp"]
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    command = ["g++", "-std=c++20", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", *flags]
    command += [f"-I{REPOSITORY / 'csrc'}", "-isystem", TORCH / "include", folder / "all.cpp"]
    command += [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
    run([*command, "-o", folder / "stress"])
    return run(["setarch", "-R", folder / "stress"], **variables)


@pytest.mark.sanitized
def test_the_core_on_linux_and_on_its_portable_branch(tmp_path):
    variants = {"linux": [], "portable": ["-DFASTCLONE_PORTABLE"]}
    # The program replaces `operator new`, which ASan would take for a mismatch.
    options = "alloc_dealloc_mismatch=0"
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(stress, tmp_path / name, *MEMORY_CHECKS, *flags, ASAN_OPTIONS=options)
            for name, flags in variants.items()
        ]
    assert [future.result() for future in runs] == ["ok\n", "ok\n"]


@pytest.mark.sanitized
def test_the_python_module():
    # The C++ library is preloaded too, or ASan cannot intercept exceptions.
    libraries = [
        run(["g++", f"-print-file-name={n}"]).strip() for n in ("libasan.so", "libstdc++.so")
    ]
    build = {"FASTCLONE_CXXFLAGS": " ".join([*MEMORY_CHECKS, "-O0", "-g1"])}
    checked = {
        "LD_PRELOAD": " ".join(libraries),
        # CPython and torch keep memory until exit on purpose.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:alloc_dealloc_mismatch=0",
        "PYTHONMALLOC": "malloc",
        "FASTCLONE_REQUIRE_NATIVE": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-m", "not (slow or soak)"]
    assert " passed" in run([*command, *PYTHON_TESTS], **build, **checked)


@pytest.mark.race
def test_the_threaded_paths(tmp_path):
    options = {"TSAN_OPTIONS": "halt_on_error=1", "OMP_NUM_THREADS": "1"}
    assert stress(tmp_path, "-fsanitize=thread", "-O1", **options) == "ok\n"
