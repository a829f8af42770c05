"""How the sources become a binary. This file is part of the key, so an edit here rebuilds."""

from __future__ import annotations

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from .._internals import forks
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
    "-fno-plt",  # small models spend their time in short calls to libpython
    "-pthread",
)
# Linked without a run path: the process has loaded its torch already, and no other may be found.
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python")


class Recipe:
    """The commands of one build. Creating it raises if a tool or a header is missing."""

    def __init__(self) -> None:
        compiler = _compiler()
        extra = _split(cache.extra_flags(), "FASTCLONE_CXXFLAGS")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        includes = [word for folder in _include_folders() for word in ("-isystem", str(folder))]
        self._units = _units()
        self._compile = {
            f"{unit}.o": [*compiler, *_FLAGS, abi, *includes, *extra, "-c", f"{unit}.cpp"]
            for unit in self._units
        }
        self._link = [*compiler, "-shared", "-pthread", *extra, *self._compile, "-o", "_C.so"]
        self._link += [f"-L{cache.TORCH / 'lib'}", *_LIBRARIES]
        if sys.platform == "darwin":
            self._link += ["-undefined", "dynamic_lookup"]

    def run(self, scratch: Path) -> Path:
        """Builds in the empty folder `scratch` and returns the binary."""
        for unit, files in self._units.items():
            lines = [b'#include "%s"\n' % os.fsencode(path) for path in files]
            (scratch / f"{unit}.cpp").write_bytes(b"".join(lines))
        if ninja := _ninja():
            (scratch / "build.ninja").write_bytes(os.fsencode(self._ninja_file()))
            _call([ninja, f"-j{len(self._compile)}"], scratch)
        else:
            with ThreadPoolExecutor(len(self._compile)) as pool:
                list(pool.map(lambda command: _call(command, scratch), self._compile.values()))
            _call(self._link, scratch)
        return scratch / "_C.so"

    def _ninja_file(self) -> str:
        steps = [(target, "", command) for target, command in self._compile.items()]
        steps.append(("_C.so", " ".join(self._compile), self._link))
        return "rule run\n  command = $line\n  description = $out\n" + "".join(
            f"build {target}: run {inputs}\n  line = {shlex.join(command).replace('$', '$$')}\n"
            for target, inputs, command in steps
        )


def _units() -> dict[str, list[Path]]:
    """Two translation units: parsing torch's headers is most of the time, so do it only twice."""
    bindings = cache.SOURCES / "python" / "bindings.cpp"
    if not bindings.is_file():
        raise BuildError(f"{bindings} is missing", fix="reinstall torch-fastclone")
    core = [path for path in cache.source_files("*.cpp") if path != bindings]
    return {"bindings": [bindings], "core": core}


def _compiler() -> list[str]:
    if chosen := _split(os.environ.get("CXX", ""), "CXX"):
        if path := shutil.which(chosen[0]):
            return [os.path.abspath(path), *chosen[1:]]
        raise BuildError(
            f"CXX names {chosen[0]!r}, which was not found", fix="correct or unset CXX"
        )
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return [os.path.abspath(path)]
    raise BuildError(
        "no C++ compiler was found",
        fix="install one (`apt install g++`, `dnf install gcc-c++`, `conda install gxx`)",
    )


def _ninja() -> str | None:
    """Ninja's Python package knows where it is even when the environment is not activated."""
    try:
        folder = forks.import_module("ninja").BIN_DIR
    except (ImportError, AttributeError):
        folder = None
    return (folder and shutil.which("ninja", path=folder)) or shutil.which("ninja")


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


def _split(text: str, variable: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BuildError(f"{variable} cannot be parsed: {error}", fix="correct it") from None


def _call(command: list[str], folder: Path) -> None:
    result = subprocess.run(
        command,
        cwd=folder,
        # The compiler's own files too: the temporary folder may be missing, or open to others.
        env={**os.environ, "TMPDIR": "."},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        fix = "correct what it reports or set CXX to another (it must support C++20)"
        raise BuildError("the compiler failed", fix, result.stdout)
