"""Objects that stand for something outside the model, and so are shared by `clone`."""

from __future__ import annotations

import enum
import io
import sys
import types

import torch

from . import classes as stock

# Named, not imported: a class whose module has not been loaded has no instances.
_HANDLES = (
    ("logging", "Logger"),
    ("tempfile", "_TemporaryFileWrapper"),
    ("torch.distributed", "ProcessGroup"),
    ("torch.distributed.device_mesh", "DeviceMesh"),
    ("torch._dynamo.eval_frame", "_TorchDynamoContext"),
    ("torch._library.custom_ops", "CustomOpDef"),
    ("torch._ops", "OperatorBase"),
    ("torch._ops", "OpOverloadPacket"),
    ("torch._subclasses.fake_tensor", "FakeTensorMode"),
)
_ALWAYS_LOADED = (type, types.ModuleType, enum.Enum, torch.Stream, torch._C.ScriptFunction)


class Opaque:
    """A base for this package's own classes, where what they hold is no part of their holder."""


def derives_from(cls: type, module: str, name: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and vars(loaded).get(name) in stock.bases_of(cls)


def is_handle(cls: type) -> bool:
    return (
        issubclass(cls, _ALWAYS_LOADED)
        or _is_file(cls)
        or any(derives_from(cls, *name) for name in _HANDLES)
    )


def _is_file(cls: type) -> bool:
    return derives_from(cls, "_io", "_IOBase") and not issubclass(cls, (io.StringIO, io.BytesIO))


def is_opaque(cls: type) -> bool:
    """Whether looking inside an instance would lead away from the model."""
    return cls not in (dict, list, tuple) and (
        is_handle(cls) or derives_from(cls, "torch.fx.graph", "Graph") or issubclass(cls, Opaque)
    )
