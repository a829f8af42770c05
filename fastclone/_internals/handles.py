"""Objects that stand for something outside the model, and so are shared by `clone`."""

from __future__ import annotations

import enum
import io
import types

import torch

from . import classes

_HANDLES = (
    "logging.Logger",
    "tempfile._TemporaryFileWrapper",
    "torch._C._profiler._RecordFunctionFast",
    "torch.autograd.profiler.profile",
    "torch.autograd.profiler.record_function",
    "torch.profiler.profiler._KinetoProfile",
    "torch.distributed.ProcessGroup",
    "torch.distributed.device_mesh.DeviceMesh",
    "torch._dynamo.eval_frame._TorchDynamoContext",
    "torch._library.custom_ops.CustomOpDef",
    "torch._ops.OperatorBase",
    "torch._ops.OpOverloadPacket",
    "torch._subclasses.fake_tensor.FakeTensorMode",
)
_ALWAYS_LOADED = (type, types.ModuleType, enum.Enum, torch.Stream, torch._C.ScriptFunction)


class Opaque:
    """A base for fastclone's own classes whose contents do not count as parts of their holder."""


@classes.per_class
def is_handle(cls: type) -> bool:
    is_file = classes.derives_from(cls, "_io._IOBase")
    return (
        issubclass(cls, _ALWAYS_LOADED)
        or (is_file and not issubclass(cls, (io.StringIO, io.BytesIO)))
        or any(classes.derives_from(cls, name) for name in _HANDLES)
    )


@classes.per_class
def is_opaque(cls: type) -> bool:
    """Whether looking inside an instance would lead away from the model."""
    is_graph = classes.derives_from(cls, "torch.fx.graph.Graph")
    return is_handle(cls) or is_graph or issubclass(cls, Opaque)
