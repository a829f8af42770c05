"""The steps before and after setup.py that make a wheel with a binary for several torches."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TORCHES = (os.environ.get("TORCHES") or "2.13.0 2.14.1").split()

COMPILE = """
import pathlib, shutil, sys, warnings
warnings.filterwarnings("ignore", "Failed to initialize NumPy")
from fastclone._native import cache, find_or_build

folder = pathlib.Path(sys.argv[1], cache.release_key() or sys.exit("this torch is not a wheel"))
folder.mkdir(parents=True)
print(shutil.copy(find_or_build().__file__, folder))
"""


@contextlib.contextmanager
def python_with(*requirements: str | Path) -> Iterator[Path]:
    """The interpreter of a new environment. It is removed again, as a CUDA torch takes 5 GB."""
    with tempfile.TemporaryDirectory(prefix="fastclone-wheel-") as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        python = Path(folder).resolve() / "bin" / "python"
        install = [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, *requirements], check=True)
        yield python


def compile_binaries(folder: Path) -> None:
    """Leaves one `<key>/<binary>` in `folder` for each torch, in place of any earlier ones."""
    for binary in folder.glob("*/_C-*.so"):
        shutil.rmtree(binary.parent)
    for version in dict.fromkeys(TORCHES):
        # pip prefers the CPU build, where one of its indexes has it.
        with python_with(f"torch=={version}") as python:
            scratch = str(python.parents[1])
            # Flags are part of the key, and a cached binary may be another compiler's.
            settings = {"FASTCLONE_CXXFLAGS": "", "FASTCLONE_CACHE_DIR": scratch, "TMPDIR": scratch}
            command = [python, "-B", "-E", "-c", COMPILE, folder.absolute()]
            subprocess.run(command, cwd=REPOSITORY, env=os.environ | settings, check=True)


def tag(wheel: Path, folder: Path) -> None:
    """Copies `wheel` to `folder`, on Linux with the widest tag that auditwheel can confirm."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        tagged = wheel
        if sys.platform == "linux":
            without_torch = ["--exclude", "libc10.so", "--exclude", "libtorch*.so"]
            subprocess.run(
                ["auditwheel", "repair", *without_torch, "-w", scratch, wheel], check=True
            )
            (tagged,) = Path(scratch).iterdir()
        # A rewritten binary would no longer match the checksum in its name, and never be opened.
        if changed := libraries(tagged) - libraries(wheel):
            names = ", ".join(sorted(name for name, _ in changed))
            sys.exit(f"A binary may need only torch and the system, but auditwheel wrote {names}")
        shutil.copy(tagged, folder)


def libraries(wheel: Path) -> set[tuple[str, int]]:
    with zipfile.ZipFile(wheel) as archive:
        return {(file.filename, file.CRC) for file in archive.filelist if ".so" in file.filename}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("compile", help=compile_binaries.__doc__).add_argument("folder", type=Path)
    tagging = steps.add_parser("tag", help=tag.__doc__)
    tagging.add_argument("wheel", type=Path)
    tagging.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    try:
        if arguments.step == "compile":
            compile_binaries(arguments.folder)
        else:
            tag(arguments.wheel, arguments.folder)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # the command has said why


if __name__ == "__main__":
    main()
