"""Why there is no native module."""

from __future__ import annotations

import shlex
import sys


class BuildError(RuntimeError):
    """The native module is unavailable: why, what to do about it, and the compiler's output."""

    def __init__(self, reason: str, fix: str = "", output: str = "") -> None:
        super().__init__(reason, fix, output)
        self.reason, self.fix, self.output = reason, fix, output

    @property
    def summary(self) -> str:
        command = f"run `{shlex.quote(sys.executable or 'python')} -m fastclone build`"
        steps = f"{self.fix}, then {command}" if self.fix else command
        return f"fastclone's native module is unavailable: {self.reason}. To fix it, {steps}."

    def __str__(self) -> str:
        return f"{self.output}\n{self.summary}".strip()
