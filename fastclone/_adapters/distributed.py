"""Copies DDP, DTensor and FSDP2 objects onto the same group or mesh, with no communication."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .._errors import Refusal
from . import sharding, stock

if TYPE_CHECKING:
    from .._policy import Policy

# For each field that belongs to a step in progress: its value between steps, given the source's.
_Resets = dict[str, Callable[[Any], Any]]


def _none(_: Any) -> None:
    return None


def _new(value: Any) -> Any:
    return type(value)()


_STATE_RESETS: _Resets = {
    "_is_root": _none,
    "_state_ctx": _new,
    "_comm_ctx": _new,
    "_training_state": lambda state: type(state).IDLE,
}
_GROUP_RESETS: _Resets = {
    "comm_ctx": _new,
    "_training_state": lambda state: type(state).IDLE,
    "_sharded_state": lambda state: type(state).SHARDED,
    # Makes the first forward pass check each shard's padding.
    "_reset_sharded_params": lambda _: False,
    "_post_forward_indices": _new,
    "_all_gather_result": _none,
    "_post_reduce_event": _none,
    "_reshard_after_forward_event": _none,
    "_partial_reduce_output": _none,
    "_all_reduce_state": _none,
}
_PARAMETER_RESETS: _Resets = {
    "sharded_state": lambda state: type(state).SHARDED,
    "all_gather_outputs": _new,
    "_unsharded_inner_tensors": _new,
    "unsharded_accumulated_grad": _none,
    "grad_offload_event": _none,
}
# These exist only in some states, or in some versions of torch.
_OCCASIONAL_RESETS: _Resets = {
    "_all_gather_output": lambda buffer: buffer.new_empty(0),
    "_sharded_post_forward_param": _none,
    "_sharded_post_forward_param_data": _none,
    "_extensions_data": _new,
    "_orig_param_uid": lambda _: _new_parameter_uid(),
}


def _new_parameter_uid() -> Any:
    """One model may hold both source and copy, and FSDP2 refuses two parameters with one uid."""
    module = importlib.import_module(f"{sharding.FSDP2}._fsdp_param")
    return module._get_orig_param_uid(torch.empty(0))


def _require(x: Any, fields: Any) -> None:
    if unknown := sorted(set(fields) - vars(x).keys()):
        raise Refusal(
            f"in torch {torch.__version__} it has no {', '.join(unknown)}",
            "Upgrade fastclone, or build a second model and load a state dict into it.",
        )


def _copy_at_rest(policy: Policy, x: Any, resets: _Resets, omit: tuple[str, ...] = ()) -> Any:
    _require(x, resets)
    resets = {**resets, **{k: reset for k, reset in _OCCASIONAL_RESETS.items() if k in vars(x)}}
    y = policy.copy_structure(x, without=(*resets, *omit))
    vars(y).update({name: reset(vars(x)[name]) for name, reset in resets.items()})
    return y


def copy_fsdp_module(policy: Policy, x: Any) -> Any:
    """The class's `__deepcopy__` only raises, and its `__new__` makes an unsharded module."""
    if not stock.has_foreign_hook(type(x), "__getstate__"):
        return policy.copy_structure(x)
    y = policy.memo[id(x)] = object.__new__(type(x))
    state = x.__getstate__()
    policy.resume_survey(state)
    policy.set_state(x, y, policy.copy(state))
    return y


def copy_fsdp_state(policy: Policy, x: Any) -> Any:
    y = _copy_at_rest(policy, x, _STATE_RESETS)
    # Emptied, not replaced: the hooks of a group of modules hold this very set.
    y._modules_to_run_forward.clear()
    register = importlib.import_module("torch.distributed._composable_state")._insert_module_state
    for old, new in zip(x._modules, y._modules, strict=True):
        if new is not old and new is not None:
            register(new, y)
    return y


def copy_fsdp_group(policy: Policy, x: Any) -> Any:
    return _copy_at_rest(policy, x, _GROUP_RESETS)


def copy_fsdp_parameter(policy: Policy, x: Any) -> Any:
    _require(x, ("sharded_param", "_sharded_param_data"))
    shard = id(x.sharded_param)
    if shard in policy.selection.shared or shard in policy.selection.aliased:
        policy.memo[id(x._sharded_param_data)] = x._sharded_param_data
    y = _copy_at_rest(policy, x, _PARAMETER_RESETS, omit=("_unsharded_param",))
    if y.sharded_param is None:
        raise Refusal("FSDP2 cannot run without a parameter that it manages", "Do not drop it.")
    return y


def copy_dtensor(policy: Policy, x: Any) -> Any:
    """The data alone."""
    shard, spec = policy.copy(sharding.local(x)), copy.copy(x._spec)
    if shard.dtype != spec.tensor_meta.dtype:
        spec.tensor_meta = spec.tensor_meta._replace(dtype=shard.dtype)
    return type(x)(shard, spec, requires_grad=False)


def copy_ddp(policy: Policy, x: Any) -> Any:
    """Its `__getstate__` refuses any group but the default, and loses communication hooks."""
    _require(x, ("process_group", "reducer", "logger", "_comm_hooks"))
    device = policy.options.device
    if device is not None and any(p.device != device for p in x.module.parameters()):
        raise Refusal("its process group is bound to its device", "Clone its .module instead.")
    y = policy.memo[id(x)] = object.__new__(type(x))
    state = {name: value for name, value in vars(x).items() if name not in ("reducer", "logger")}
    policy.resume_survey(state)
    state = policy.copy(state)
    # The new reducer has yet to see a step.
    for flag in ("_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued"):
        if flag in state:
            state[flag] = False
    if "forward_sync_buffers" in state:
        state["broadcast_buffers"] = state["forward_sync_buffers"]
    hooks, state["_comm_hooks"] = state["_comm_hooks"], []
    # The reducer insists on something to train.
    parameters = list(state["_modules"]["module"].parameters())
    is_frozen = not any(parameter.requires_grad for parameter in parameters)
    thawed = [
        p
        for p in parameters
        if is_frozen and p.is_floating_point() and id(p) not in policy.selection.shared
    ]
    for parameter in thawed:
        parameter.requires_grad_(True)
    policy.set_state(x, y, state)
    for parameter in thawed:
        parameter.requires_grad_(False)
    for hook, hook_state in hooks:
        y.register_comm_hook(hook_state, hook)
    return y
