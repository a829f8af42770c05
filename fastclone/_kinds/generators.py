"""The random generators of torch, NumPy and Python."""

from __future__ import annotations

import copy
import random
import types
from typing import Any

import torch

from .._graph.kind import Kind
from .._pipeline.cloner import Cloner


class TorchGenerator(Kind, of=["torch.Generator"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Applies no option, since a generator's state is a tensor that must stay on the CPU."""
        return copy.deepcopy(x)

    def inner_state(self, generator: Any) -> tuple[Any, Any]:
        return generator.get_state(), type(generator).set_state


class PythonGenerator(Kind, of=["random.Random"]):
    def inner_state(self, generator: Any) -> tuple[Any, Any]:
        return generator.getstate(), lambda live, state: live.setstate(state)


class LegacyNumpyGenerator(Kind, of=["numpy.random.RandomState"]):
    def inner_state(self, generator: Any) -> tuple[Any, Any]:
        return generator.get_state(legacy=False), type(generator).set_state


class NumpyGenerator(Kind, of=["numpy.random.Generator", "numpy.random.BitGenerator"]):
    def inner_state(self, generator: Any) -> tuple[Any, Any]:
        return _bits_of(generator).state, lambda live, state: setattr(
            _bits_of(live), "state", state
        )


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


class ImportedModule(Kind, of=["types.ModuleType"]):
    def global_state(self, module: types.ModuleType) -> Any:
        """The generators that the functions of `random`, `numpy.random` and `torch` draw from."""
        if module is random:
            return vars(module)["seed"].__self__
        if module.__name__ in ("numpy", "numpy.random"):
            return (module.random if module.__name__ == "numpy" else module).mtrand._rand
        # An accelerator has no generators until it has been initialised.
        if module in (torch, torch.random):
            on_devices = getattr(torch.get_device_module(), "default_generators", ())
            return (torch.default_generator, *on_devices)
        return torch.cuda.default_generators if module is torch.cuda else None


class SystemGenerator(Kind, of=["random.SystemRandom"]):
    """A SystemRandom draws from the operating system, and has no state to restore."""

    stays = True
