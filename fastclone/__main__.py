"""`python -m fastclone info` and `python -m fastclone build`."""

from __future__ import annotations

import argparse
import sys

from . import _native
from ._info import info
from ._native.error import BuildError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fastclone")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    commands.add_parser("build", help="build the native module if need be, and print its path")
    command = parser.parse_args().command
    try:
        print(info() if command == "info" else _native.find_or_build().__file__)
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
