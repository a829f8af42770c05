"""Modules that only wrap another: for compiling, data parallelism or checkpointing."""

from __future__ import annotations

from typing import Any

from .handles import derives_from

_COMPILED = "_orig_mod"
_CHECKPOINTED = "_checkpoint_wrapped_module"
PARALLEL_PREFIX = "module."

# Each class, and its name for what it wraps.
_WRAPPERS = {
    ("torch._dynamo.eval_frame", "OptimizedModule"): _COMPILED,
    ("torch.nn.parallel", "DistributedDataParallel"): "module",
    ("torch.nn.parallel", "DataParallel"): "module",
    ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper"): (
        _CHECKPOINTED
    ),
}


def _inner_name(cls: type) -> str | None:
    return next((inner for name, inner in _WRAPPERS.items() if derives_from(cls, *name)), None)


def is_wrapper(cls: type) -> bool:
    return _inner_name(cls) is not None


def unwrap(module: Any) -> Any:
    while (inner := _inner_name(type(module))) is not None:
        module = module._modules[inner]
    return module


def without_wrappers(path: str) -> str:
    """Leaves `module`, which may as well be an ordinary name."""
    if _COMPILED not in path and _CHECKPOINTED not in path:
        return path
    return ".".join(name for name in path.split(".") if name not in (_COMPILED, _CHECKPOINTED))
