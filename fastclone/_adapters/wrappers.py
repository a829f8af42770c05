"""Modules that only wrap another: `torch.compile`'s and the data-parallel ones."""

from __future__ import annotations

from typing import Any

from torch import nn

from .handles import derives_from

_COMPILED = "_orig_mod"
PARALLEL_PREFIX = "module."


def is_wrapper(cls: type) -> bool:
    return _is_compiled(cls) or issubclass(
        cls, (nn.parallel.DistributedDataParallel, nn.DataParallel)
    )


def _is_compiled(cls: type) -> bool:
    return derives_from(cls, "torch._dynamo.eval_frame", "OptimizedModule")


def unwrap(module: Any) -> Any:
    while is_wrapper(type(module)):
        module = module._modules[_COMPILED if _is_compiled(type(module)) else "module"]
    return module


def without_compile_prefix(path: str) -> str:
    if _COMPILED not in path:
        return path
    return ".".join(name for name in path.split(".") if name != _COMPILED)
