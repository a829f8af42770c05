"""The core as an installed CMake package, linked by a program that has no Python."""

import shutil
import subprocess
import sys

import pytest
import torch
from sandbox import HERE, REPOSITORY

pytestmark = [
    pytest.mark.packaging,
    pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake"),
    pytest.mark.skipif(
        torch.version.cuda is not None, reason="a CUDA torch's CMake package needs its toolkit"
    ),
]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(source, folder, *prefixes):
    # conda keeps what its torch needs, protobuf and a newer libstdc++, under the prefix.
    search = ";".join(map(str, [torch.utils.cmake_prefix_path, sys.prefix, *prefixes]))
    options = [
        f"-DCMAKE_PREFIX_PATH={search}",
        f'-DCMAKE_EXE_LINKER_FLAGS="-L{sys.prefix}/lib" "-Wl,-rpath,{sys.prefix}/lib"',
        "-DCMAKE_BUILD_TYPE=None",  # optimising would only make this test slower
    ]
    run("cmake", "-S", source, "-B", folder, *options)
    run("cmake", "--build", folder)


def test_a_libtorch_program_links_the_installed_library(tmp_path):
    library, prefix, consumer = tmp_path / "library", tmp_path / "prefix", tmp_path / "consumer"
    build(REPOSITORY, library)
    run("cmake", "--install", library, "--prefix", prefix)
    shutil.rmtree(library)

    build(HERE / "consumer", consumer, prefix)
    assert run(consumer / "consumer") == "3 of 3 cloned\n"
    linked = [line.split()[0] for line in run("ldd", consumer / "consumer").splitlines()]
    assert "libtorch_cpu.so" in linked
    assert not [name for name in linked if "python" in name]
