"""A model large enough to be mapped, and what the system says of this process."""

import gc
import os
import sys
from pathlib import Path

import pytest
from torch import nn

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
maps_memory = pytest.mark.skipif(
    sys.platform != "linux" or "-DFASTCLONE_PORTABLE" in os.environ.get("FASTCLONE_CXXFLAGS", ""),
    reason="only Linux's build maps memory",
)
_IMAGE = "memfd:fastclone"


def large():
    return nn.Sequential(nn.Linear(4, 768), nn.BatchNorm1d(768), nn.Linear(768, 768))


def mappings():
    """The address range of each mapping of a snapshot's file."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if _IMAGE in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def is_mapped(tensor):
    return any(tensor.data_ptr() in addresses for addresses in mappings())


def private_bytes():
    """Of the pages that have been copied out of snapshots' files."""
    total, is_image = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, second, *_ = *line.split(), ""
        if not first.endswith(":"):
            is_image = _IMAGE in line
        elif is_image and first == "Anonymous:":
            total += int(second) << 10
    return total


def image_descriptors():
    return [int(e.name) for e in Path("/proc/self/fd").iterdir() if _IMAGE in os.path.realpath(e)]


def held():
    """How many mappings and descriptors of snapshots' files there are."""
    gc.collect()
    return len(mappings()), len(image_descriptors())
