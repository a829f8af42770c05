"""Runs the Triton kernel with no GPU: under the interpreter, on CPU or simulated tensors."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import os
import types
from unittest import mock

import pytest
import torch

from fastclone._write import captures
from fastclone._write.kernel import launch, status, tables
from tests import simulator

# As in tests/simulator/memory.cpp.
SIMULATED_ADDRESSES = 1 << 54


def fresh_program(interpreted):
    """Triton decides between the two when a function is defined."""
    pytest.importorskip("triton")
    spec = importlib.util.find_spec("fastclone._write.kernel.program")
    program = importlib.util.module_from_spec(spec)
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(interpreted))):
        spec.loader.exec_module(program)
    return program


interpreted_program = functools.cache(functools.partial(fresh_program, interpreted=True))


class Memory:
    """Stands between the interpreter and memory, to count bytes and to check what a GPU would."""

    def __init__(self, real, shift):
        self.real, self.shift, self.bytes_moved = real, shift, 0

    def __getattr__(self, name):
        return getattr(self.real, name)

    def load(self, pointers, mask, other, dtype):
        return self.real.load(self.located(pointers, mask, other.itemsize), mask, other, dtype)

    def store(self, pointers, values, mask):
        return self.real.store(self.located(pointers, mask, values.itemsize), values, mask)

    def located(self, pointers, mask, itemsize):
        if pointers.size == 1:
            return pointers  # a cell of the table
        if pointers.size == tables.BLOCK:
            assert mask.all() and pointers[0] % 16 == 0, "a wide access must be aligned"
        self.bytes_moved += int(mask.sum()) * itemsize
        return pointers - pointers.dtype.type(self.shift)


@contextlib.contextmanager
def interpreting(program=None, shift=0):
    """Gives the `Memory`."""
    program = program or interpreted_program()
    import numpy
    from triton.runtime import interpreter

    memory = Memory(interpreter._interpreter, shift)
    with (
        mock.patch.object(launch, "program", lambda: program),
        mock.patch.object(interpreter, "_interpreter", memory),
        numpy.errstate(all="ignore"),
    ):
        yield memory


@dataclasses.dataclass
class SimulatedKernel:
    """Is launched as a Triton kernel is. The simulator counts each launch as a `bitwise_or_`."""

    launches: list = dataclasses.field(default_factory=list)
    memory: Memory = None

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid) if grid[0] else lambda *_, **__: None

    def launch(self, grid, table, *arguments, **constants):
        assert table.device == torch.device("cuda", torch.cuda.current_device())
        # An operator makes the simulator carry out the upload.
        table.bitwise_or_(0)
        cells = bytearray(ctypes.string_at(table.data_ptr() - SIMULATED_ADDRESSES, table.nbytes))
        self.launches.append(constants["JOB"])
        on_host = torch.frombuffer(cells, dtype=torch.int64)
        interpreted_program().write[grid](on_host, *arguments, **constants)


@contextlib.contextmanager
def on_simulator():
    """fastclone takes the simulator for a build of torch that has Triton. Gives the kernel."""
    assert simulator.is_installed()
    kernel, triton = SimulatedKernel(), types.SimpleNamespace(JITFunction=SimulatedKernel)
    program = types.SimpleNamespace(write=kernel, tl=interpreted_program().tl, triton=triton)
    with (
        mock.patch.object(captures, "is_gpu_build", lambda: True),
        interpreting(program, SIMULATED_ADDRESSES) as kernel.memory,
    ):
        yield kernel


@contextlib.contextmanager
def as_never_used():
    tables.forget()
    with (
        mock.patch.multiple(status, _problem=None, _checked=set()),
        mock.patch.object(captures, "_counters", {}),
    ):
        yield
