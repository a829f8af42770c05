"""Ships the C++ sources inside the package, and builds ahead where the user's torch is in reach.

Everything static is in pyproject.toml, and the recipe is in fastclone/_native/compiler.py.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

# pip overwrites these to hide the user's packages from a build.
HIDING = ("PYTHONPATH", "PYTHONNOUSERSITE")


def users_python() -> tuple[str, dict[str, str]]:
    """The interpreter and the environment in which the user's torch can be imported."""
    if "PIP_BUILD_TRACKER" not in os.environ:
        return sys.executable, dict(os.environ)
    environment = {name: value for name, value in os.environ.items() if name not in HIDING}
    # pip may run us in a virtual environment of its own. Only its process still knows the user's.
    pip = Path("/proc", str(os.getppid()))
    try:
        command, *_ = os.fsdecode((pip / "cmdline").read_bytes()).split("\0")
        entries = os.fsdecode((pip / "environ").read_bytes()).split("\0")
        folder = (pip / "cwd").readlink()
    except OSError:
        return sys.executable, environment
    original = dict(entry.partition("=")[::2] for entry in entries)

    def absolute(variable: str) -> str:
        return os.pathsep.join(str(folder / p) for p in original[variable].split(os.pathsep))

    environment |= {name: original[name] for name in HIDING if name in original}
    if original.get("PYTHONPATH"):
        environment["PYTHONPATH"] = absolute("PYTHONPATH")
    search = absolute("PATH") if "PATH" in original else os.defpath
    python = shutil.which(folder / command if os.sep in command else command, path=search)
    # An application that embeds Python can run pip too.
    if python is None or not Path(python).name.startswith("python"):
        python = sys.executable
    return python, environment


def build_ahead(tree: Path) -> list[Path]:
    """The binary for the package in `tree`, if any: first use can still build, so never fail."""
    if os.environ.get("FASTCLONE_DISABLE_NATIVE", "") not in ("", "0"):
        return []
    python, environment = users_python()
    # First on the path, even where PYTHONSAFEPATH leaves the working folder out.
    path = [str(tree), environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    command = [python, "-B", "-m", "fastclone", "build"]
    result = subprocess.run(command, cwd=tree, env=environment, stdout=subprocess.PIPE)
    if result.returncode != 0:
        print("fastclone will build its native module at first use instead.")
        return []
    return [Path(os.fsdecode(result.stdout.splitlines()[-1]))]


class BuildPy(build_py):
    """Collects the package from scratch: a file left by an earlier build would be compiled in."""

    def run(self) -> None:
        if not self.editable_mode:
            shutil.rmtree(Path(self.build_lib, "fastclone"), ignore_errors=True)
        super().run()


class BdistWheel(bdist_wheel):
    """Adds the binaries that it is given or can build. Only a wheel with one has a platform."""

    def run(self) -> None:
        self.run_command("build")
        tree = Path(self.get_finalized_command("build").build_lib).absolute()
        given = os.environ.get("FASTCLONE_BINARIES")  # a folder that scripts/wheels.py has filled
        binaries = list(Path(given).glob("*/*.so")) if given else build_ahead(tree)
        if given and not binaries:
            sys.exit(f"FASTCLONE_BINARIES names {given}, which holds no binary")
        for binary in binaries:
            folder = tree / "fastclone" / "_prebuilt" / binary.parent.name
            folder.mkdir(parents=True)
            shutil.copy(binary, folder)
            self.root_is_pure = False
            self.distribution.has_ext_modules = lambda: True
        super().run()


setup(
    packages=[*find_packages(include=["fastclone", "fastclone.*"]), "fastclone.csrc"],
    package_dir={"fastclone.csrc": "csrc"},
    package_data={
        "fastclone": ["py.typed", "*.pyi"],
        "fastclone.csrc": ["**/*.cpp", "**/*.h"],
    },
    include_package_data=False,
    cmdclass={"build_py": BuildPy, "bdist_wheel": BdistWheel},
)
