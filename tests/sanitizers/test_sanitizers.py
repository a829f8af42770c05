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
# The stress program replaces `operator new`, which ASan would take for a mismatch.
OWN_NEW = {"ASAN_OPTIONS": "alloc_dealloc_mismatch=0"}

# The tests that work the walker and the bindings hardest.
PYTHON_TESTS = [
    "tests/protocol/test_memo.py",
    "tests/protocol/test_protocol.py",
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


def compile_stress(folder, *flags, cxx="g++", torch=TORCH):
    core = [p for p in sorted(REPOSITORY.glob("csrc/*/*.cpp")) if p.parent.name != "python"]
    sources = [*core, *sorted(HERE.glob("*.cpp"))]
    (folder / "all.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    command = [cxx, "-std=c++20", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", *flags]
    command += [f"-I{REPOSITORY / 'csrc'}", "-isystem", torch / "include", folder / "all.cpp"]
    command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
    run([*command, "-Wl,--wrap=sysconf,--wrap=fopen,--wrap=madvise", "-o", folder / "stress"])
    return folder / "stress"


def build(folder, *flags):
    """The command that runs the stress program."""
    return ["setarch", "-R", compile_stress(folder, *flags)]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    variants = {"linux": [], "portable": ["-DFASTCLONE_PORTABLE"]}
    with ThreadPoolExecutor() as pool:
        builds = {
            name: pool.submit(build, tmp_path_factory.mktemp(name), *MEMORY_CHECKS, *flags)
            for name, flags in variants.items()
        }
    return {name: future.result() for name, future in builds.items()}


@pytest.mark.sanitized
def test_the_core_on_linux_and_on_its_portable_branch(programs):
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run, program, **OWN_NEW) for program in programs.values()]
    assert [future.result() for future in runs] == ["ok\n", "ok\n"]


# The pages and the MiB to a task for 64 MiB and for 2 GiB, then the tasks that copy 257 MiB.
@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("page", "huge_page", "expected"),
    [
        pytest.param(4 << 10, 2 << 20, "huge 2, huge 2, 129 tasks", id="x86"),
        pytest.param(4 << 10, 1 << 20, "huge 2, huge 2, 129 tasks", id="small huge pages"),
        pytest.param(64 << 10, 4 << 20, "base 2, huge 4, 65 tasks", id="just enough huge pages"),
        pytest.param(16 << 10, 32 << 20, "base 2, huge 32, 129 tasks", id="Arm 16 KiB"),
        pytest.param(16 << 10, None, "base 2, huge 32, 129 tasks", id="Arm 16 KiB, no sysfs"),
        pytest.param(64 << 10, 512 << 20, "base 2, base 2, 129 tasks", id="Arm 64 KiB"),
    ],
)
def test_other_page_sizes(programs, page, huge_page, expected):
    sizes = {"PAGE_BYTES": page, "HUGE_PAGE_BYTES": huge_page}
    variables = {name: str(size) for name, size in sizes.items() if size}
    assert run(programs["linux"], **OWN_NEW, **variables).strip() == expected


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
    assert run(build(tmp_path, "-fsanitize=thread", "-O1"), **options) == "ok\n"
