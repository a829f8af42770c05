"""How the sources become a binary. This file is part of the cache key, so an edit rebuilds."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from . import cache
from .error import BuildError

_FLAGS = (
    "-std=c++20",
    "-O3",
    "-DNDEBUG",
    "-fno-trapping-math",  # lets the casting loops vectorise
    "-ffp-contract=off",  # no fused multiply-add, so every CPU rounds alike
    "-fvisibility=hidden",
    "-fPIC",
    "-pthread",
)
# Small models spend their time in short calls to libpython, so skip the PLT. Mach-O has none, and
# its linker must be told that those symbols come from the process.
_NO_PLT = () if sys.platform == "darwin" else ("-fno-plt",)
_LINK_FLAGS = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-pthread",)
# Linked without a run path: the process has loaded its torch already, and no other may be found.
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python")


class Recipe:
    """The commands of one build. Creating it raises if a tool or a header is missing."""

    def __init__(self) -> None:
        compiler, extra = _compiler(), _words("FASTCLONE_CXXFLAGS")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        includes = [word for folder in _include_folders() for word in ("-isystem", str(folder))]
        self._compile = [*compiler, *_FLAGS, *_NO_PLT, abi, *includes, *extra, "-c"]
        self._link = [*compiler, "-shared", *_LINK_FLAGS, *extra, "bindings.o", "core.o"]
        self._link += ["-o", "_C.so", f"-L{cache.TORCH / 'lib'}", *_LIBRARIES]
        bindings = cache.SOURCES / "python" / "bindings.cpp"
        if not bindings.is_file():
            raise BuildError(f"{bindings} is missing", fix="reinstall torch-fastclone")
        # Two translation units: parsing torch's headers is most of the time, so do it only twice.
        core = [path for path in cache.source_files("*.cpp") if path != bindings]
        self._units = {"bindings.cpp": [bindings], "core.cpp": core}

    def run(self, scratch: Path) -> Path:
        """Builds in the empty folder `scratch` and returns the binary."""
        for unit, files in self._units.items():
            lines = [b'#include "%s"\n' % os.fsencode(path) for path in files]
            (scratch / unit).write_bytes(b"".join(lines))
        _run_in_parallel([[*self._compile, unit] for unit in self._units], scratch)
        _run_in_parallel([self._link], scratch)
        return scratch / "_C.so"


def _compiler() -> list[str]:
    chosen = _words("CXX")
    for name in chosen[:1] or ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [os.path.abspath(path), *chosen[1:]]
    if chosen:
        raise BuildError(f"CXX names {chosen[0]!r}, which was not found", "correct or unset CXX")
    commands = "`apt install g++`, `dnf install gcc-c++`, `conda install gxx`"
    raise BuildError("no C++ compiler was found", fix=f"install one ({commands})")


def _include_folders() -> list[Path]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise BuildError(
            f"Python.h is not in {python}",
            fix="install Python's headers (`apt install python3-dev`, `dnf install python3-devel`)",
        )
    # A wheel bundles every header. conda-forge and Linux distributions keep torch's under the
    # prefix, and pybind11's there or in its Python package.
    bundled = cache.TORCH / "include"
    places = [bundled, *(prefix / "include" for prefix in cache.TORCH.parents[3:4])]
    if (pybind11 := importlib.util.find_spec("pybind11")) and pybind11.origin:
        places.append(Path(pybind11.origin).parent / "include")
    folders = []
    for header, package in (("ATen/ATen.h", "torch"), ("pybind11/pybind11.h", "pybind11")):
        folder = next((place for place in places if (place / header).is_file()), None)
        if folder is None:
            raise BuildError(f"{header} was not found", fix=f"install {package} with its headers")
        folders.append(folder)
    folders += [folders[0] / "torch/csrc/api/include", bundled, python]
    # Naming the compiler's own folder again breaks its `#include_next`.
    return [folder for folder in dict.fromkeys(folders) if folder != Path("/usr/include")]


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be parsed: {error}", fix="correct it") from None


def _run_in_parallel(commands: list[list[str]], folder: Path) -> None:
    """Runs the commands in parallel.

    It uses no thread, as none can start while the interpreter exits.
    """
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(
                command,
                cwd=folder,
                # The compiler's temporary files go here too, since the system's temporary folder
                # may be missing, or not private.
                env={**os.environ, "TMPDIR": "."},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)  # in case the wait is interrupted
        output = "".join(process.communicate()[0] for process in processes)
    if any(process.returncode for process in processes):
        fix = "correct what it reports or set CXX to another (it must support C++20)"
        raise BuildError("the compiler failed", fix, output)
