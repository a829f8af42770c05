"""The real loader around a tiny native module and a mock torch, so that a build takes a moment."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
NO_KERNEL = """
from types import SimpleNamespace as Names
kernel = Names(status=Names(why_off=lambda: "there is no GPU", checked_gpus=tuple))
"""
COMMAND_LINE = ("__main__", "_info", "_version")
PRELUDE = "import os, sys\nfrom fastclone._native import load\n"
ANSWER = "print(load().answer)"
# Each isolated build installs setuptools anew, and would byte-compile all of it.
QUICK_PIP = {"PIP_COMPILE": "0"}

TORCH = """\
from types import SimpleNamespace
__version__ = {version!r}
version = SimpleNamespace(git_version={commit!r})
compiled_with_cxx11_abi = lambda: {abi}
get_num_threads = lambda: 3
"""

# Counts builds, and stands still while the file "hold" exists.
COMPILER = """\
#!/bin/sh
case "$*" in *core.cpp*) echo >> {root}/builds ;; esac
while [ -e {root}/hold ]; do sleep 0.02; done
exec {compiler} "$@"
"""


def user_environment(**variables):
    """This process's environment without the suite's own settings. None unsets a variable."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("FASTCLONE_") and name not in ("PYTHONPATH", "PYTHONWARNINGS")
    }
    merged = {**inherited, **variables}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run(*command, cwd, **variables):
    result = subprocess.run(
        command, cwd=cwd, env=user_environment(**variables), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


class Sandbox:
    def __init__(self, root):
        self.root = root
        self.site = root / "site"
        self.package = self.site / "fastclone"
        self.sources = self.package / "csrc"
        self.torch = self.site / "torch"
        self.cache = root / "home/.cache/fastclone"
        self.temporary_cache = root / f"tmp/fastclone-{os.geteuid()}"
        self.hold = root / "hold"
        self._processes = []

        shutil.copytree(HERE / "stand_in/csrc", self.sources)
        shutil.copytree(REPOSITORY / "fastclone/_native", self.package / "_native")
        write(self.package / "_internals/__init__.py", "")
        shutil.copy(REPOSITORY / "fastclone/_internals/forks.py", self.package / "_internals")
        for name in COMMAND_LINE:
            shutil.copy(REPOSITORY / f"fastclone/{name}.py", self.package)
        write(self.package / "__init__.py", "")
        write(self.package / "_patch.py", "is_patched = lambda: False")
        write(self.package / "_write/__init__.py", NO_KERNEL)
        self.install_torch()
        for header in ("ATen/ATen.h", "pybind11/pybind11.h"):
            write(self.torch / "include" / header, "")
        for library in ("c10", "torch_cpu", "torch_python"):
            write(self.torch / f"lib/lib{library}.a", "!<arch>\n")
        compiler = os.environ.get("CXX") or shutil.which("c++")
        write(root / "c++", COMPILER.format(root=shlex.quote(str(root)), compiler=compiler))
        (root / "c++").chmod(0o755)
        (root / "home").mkdir()
        (root / "tmp").mkdir()

    def install_torch(self, version="2.13.0", commit="abc", abi=True):
        write(self.torch / "__init__.py", TORCH.format(version=version, commit=commit, abi=abi))

    @property
    def builds(self):
        log = self.root / "builds"
        return len(log.read_text()) if log.exists() else 0

    def binary(self):
        (path,) = self.cache.glob("*/*.so")
        return path

    def start(self, code=ANSWER, *, command=None, **variables):
        """Starts `code`, or `python -m fastclone <command>`, in a process group of its own."""
        defaults = {
            "CXX": shlex.quote(str(self.root / "c++")),
            "HOME": self.root / "home",
            "PYTHONPATH": self.site,
            "TMPDIR": self.root / "tmp",
            "XDG_CACHE_HOME": None,
        }
        script = PRELUDE + textwrap.dedent(code)
        arguments = ["-m", "fastclone", command] if command else ["-c", script]
        process = subprocess.Popen(
            [sys.executable, "-B", *arguments],
            cwd=self.root,
            env=user_environment(**{**defaults, **variables}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def run(self, code=ANSWER, *, status=0, **options):
        return finish(self.start(code, **options), status)

    def start_held_build(self, code=ANSWER):
        """Returns once the process is in the compiler, where it stays until `release`."""
        self.hold.touch()
        process = self.start(code)
        wait_for(lambda: self.builds)
        return process

    def release(self):
        self.hold.unlink(missing_ok=True)

    def close(self):
        self.release()
        for process in self._processes:
            process.kill()
            process.wait()
            process.stdout.close()
            process.stderr.close()


def finish(process, status=0):
    """The process's stdout and stderr. A hang is a failure."""
    out, err = process.communicate(timeout=60)
    assert process.returncode == status, out + err
    return out.strip(), err.strip()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
