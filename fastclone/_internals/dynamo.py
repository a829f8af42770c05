"""Keeps `torch.compile` out of the copier, without the second that importing Dynamo takes."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = vars(torch._C)["_dynamo"].eval_frame

is_tracing = torch.compiler.is_dynamo_compiling


def never_compile(code: types.CodeType) -> None:
    """Makes Dynamo run this code, and all that it calls, eagerly inside a compiled region."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip))


def untraced(function: _Function) -> _Function:
    """Makes a call to `function` from compiled code a graph break."""
    never_compile(function.__code__)
    vars(function)["_torchdynamo_disable"] = True
    return function


def update_wrapper_id(source: object, copy: object, attributes: dict[str, Any]) -> None:
    """Gives the copy its own `id`, by which Dynamo tells its wrappers from `functools.wraps`'s."""
    if attributes.get("_torchdynamo_wrapper_id") == id(source):
        attributes["_torchdynamo_wrapper_id"] = id(copy)
