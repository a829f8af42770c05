"""TorchScript's entry points. torch 2.16 no longer exports them, but still has scripted modules."""

from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace

__all__ = ["freeze", "load", "save", "script", "trace"]
