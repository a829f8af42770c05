"""Copies DDP, DTensor and FSDP2 objects onto the same group or mesh, with no communication."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..._errors import Refusal
from ..._graph import closures as _callables
from ..._internals import classes as stock
from ..._internals import forks as _forks
from ..._internals.handles import derives_from
from . import shards as sharding

if TYPE_CHECKING:
    from ..._pipeline.cloner import Policy

# For each field that belongs to a step in progress: its value between steps, given the source's.
_Resets = dict[str, Callable[[Any], Any]]


def _none(_: Any) -> None:
    return None


def _new(value: Any) -> Any:
    return type(value)()


def _new_context(context: Any) -> Any:
    fresh = _new(context)
    fresh.is_last_backward = context.is_last_backward
    return fresh


_PREFETCH_LISTS = ("_states_to_forward_prefetch", "_states_to_backward_prefetch")

_STATE_RESETS: _Resets = {
    "_is_root": _none,
    "_state_ctx": _new_context,
    "_comm_ctx": _new,
    "_training_state": lambda state: type(state).IDLE,
    **dict.fromkeys(_PREFETCH_LISTS, _new),
}
_GROUP_RESETS: _Resets = {
    "comm_ctx": _new,
    "_training_state": lambda state: type(state).IDLE,
    "_sharded_state": lambda state: type(state).SHARDED,
    # Makes the first forward pass check each shard's padding.
    "_reset_sharded_params": lambda _: False,
    "_module_fqn": _none,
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
    "_sharded_post_forward_param": _none,
    "_sharded_post_forward_param_data": _none,
    "_extensions_data": _new,
    "_orig_param_uid": lambda _: _new_parameter_uid(),
}


def _new_parameter_uid() -> Any:
    """One model may hold both source and copy, and FSDP2 refuses two parameters with one uid."""
    module = _forks.import_module(f"{sharding.FSDP2}._fsdp_param")
    return module._get_orig_param_uid(torch.empty(0))


def _unknown_torch(missing: str) -> Refusal:
    return Refusal(
        f"in torch {torch.__version__} it has no {missing}",
        "Upgrade fastclone, or build a second model and load a state dict into it.",
    )


def _require(x: Any, fields: Any) -> None:
    if unknown := sorted(set(fields) - vars(x).keys()):
        raise _unknown_torch(", ".join(unknown))


def _copy_at_rest(policy: Policy, x: Any, resets: _Resets, omit: tuple[str, ...] = ()) -> Any:
    _require(x, resets)
    resets = {**resets, **{k: reset for k, reset in _OCCASIONAL_RESETS.items() if k in vars(x)}}
    y = policy.copy_structure(x, without=(*resets, *omit))
    vars(y).update({name: reset(vars(x)[name]) for name, reset in resets.items()})
    return y


def copy_fsdp_module(policy: Policy, x: Any) -> Any:
    """The class's `__deepcopy__` only raises, and its `__new__` makes an unsharded module."""
    if policy.selection.shared:
        _refuse_shared_modules(policy, x)
    y = policy.memo[id(x)] = object.__new__(type(x))
    if (roster := _roster(x)) is not None:
        policy.memo.setdefault(id(roster), set()).add(y)
    if not stock.has_foreign_hook(type(x), "__getstate__", "__setstate__"):
        return policy.copy_structure(x, into=y)
    state = x.__getstate__()
    policy.resume_survey(state)
    policy.set_state(x, y, policy.copy(state))
    return y


def _roster(module: Any) -> set[Any] | None:
    """Modules sharded as one list tick themselves off a set that only their hooks hold."""
    state = module._get_fsdp_state()
    _require(state, ("_modules", "_modules_to_run_forward"))
    if len(state._modules) == 1:
        return None
    members = set(state._modules)
    for held in _callables.reachable(module._forward_pre_hooks.values()):
        if type(held) is set and held is not state._modules_to_run_forward and held == members:
            return held
    raise _unknown_torch("set of the modules that it was sharded with")


def _refuse_shared_modules(policy: Policy, x: Any) -> None:
    """FSDP2 swaps a module's parameters as it runs, so two models cannot both be in charge."""
    managed = {id(m) for r in sharding.managed_parameters([x]) for m, _ in sharding.holders(r)}
    for module in x.modules():
        if id(module) in policy.selection.shared and any(
            id(part) in managed or sharding.is_fsdp2(type(part)) for part in module.modules()
        ):
            raise Refusal(
                "a module cannot be part of two FSDP2 models",
                "Share its parameters instead: share=module.parameters(), or fastclone.frozen.",
                culprit=module,
            )


def copy_fsdp_state(policy: Policy, x: Any) -> Any:
    if any(policy.is_dropped(module) for module in x._modules):
        raise Refusal("it was sharded in one list with a module that is dropped", "Drop them all.")
    y = _copy_at_rest(policy, x, _STATE_RESETS)
    # Emptied, not replaced: the hooks of a group of modules hold this very set.
    y._modules_to_run_forward.clear()
    register = _forks.import_module(sharding.MODULE_STATES)._insert_module_state
    for module in y._modules:
        register(module, y)
    _link_prefetches(policy, x)
    return y


def _link_prefetches(policy: Policy, x: Any) -> None:
    """Links states as they are copied. To follow the links would bring a block's siblings along."""
    memo = policy.memo
    waiting = memo.setdefault(__name__, {})
    for state in (x, *waiting.pop(id(x), ())):
        for name in _PREFETCH_LISTS:
            others = getattr(state, name)
            setattr(memo[id(state)], name, [memo[id(s)] for s in others if id(s) in memo])
    for name in _PREFETCH_LISTS:
        for other in getattr(x, name):
            waiting.setdefault(id(other), []).append(x)


def copy_fsdp_group(policy: Policy, x: Any) -> Any:
    _require(x, ("fsdp_params", "_partial_reduce_output"))
    if policy.options.grads and _has_unreduced_gradients(x):
        raise Refusal(
            "its gradients have yet to be reduced over the ranks",
            "Copy it after a backward pass that synchronises them, or leave out grads=True.",
        )
    kept = [
        record
        for record in x.fsdp_params
        if not all(policy.is_dropped(module) for module, _ in sharding.holders(record))
    ]
    if not kept:
        raise Refusal("FSDP2 would be left with no parameter to manage", "Drop less, or all of it.")
    resets: _Resets = {**_GROUP_RESETS, "fsdp_params": lambda _: policy.copy(kept)}
    if "_all_gather_output" in vars(x):
        # A placeholder. Made as the options want it, it needs no native call of its own.
        dtype, device = policy.stage.destination(x._all_gather_output)
        resets["_all_gather_output"] = lambda old: old.new_empty(0, dtype=dtype, device=device)
    return _copy_at_rest(policy, x, resets)


def _has_unreduced_gradients(group: Any) -> bool:
    return group._partial_reduce_output is not None or any(
        record.unsharded_accumulated_grad is not None
        or (hasattr(record, "_unsharded_param") and record._unsharded_param.grad is not None)
        for record in group.fsdp_params
    )


def copy_fsdp_parameter(policy: Policy, x: Any) -> Any:
    """`_sharded_param_data`, the padded shard that is gathered, must stay the shard's memory."""
    _require(x, ("sharded_param", "_sharded_param_data", "_module_info", "pin_memory"))
    # While it is gathered, `drop` has selected the stand-in that its module holds.
    if policy.is_dropped(getattr(x._module_info.module, x._module_info.param_name)):
        raise Refusal(
            "FSDP2 cannot run without a parameter that it manages",
            "Drop the module that holds it, or keep it.",
            culprit=x.sharded_param,
        )
    shard = id(x.sharded_param)
    is_shared = shard in policy.selection.shared or shard in policy.selection.aliased
    if is_shared:
        _refuse_moving_shard(x)
        padded = x._sharded_param_data
        # An empty shard's is all padding, which nobody asked to share.
        is_empty = sharding.local(x.sharded_param).numel() == 0
        policy.memo[id(padded)] = torch.zeros_like(padded) if is_empty else padded.detach()
    # A tie may lose some of its holders to `drop`, and the hooks that were on them.
    is_orphan = policy.is_dropped(x._module_info.module)
    resets = {**_PARAMETER_RESETS, **({"_post_load_hook_handle": _none} if is_orphan else {})}
    y = _copy_at_rest(policy, x, resets, omit=("_unsharded_param",))
    info = y._module_info
    (info.module, info.param_name), *ties = (h for h in sharding.holders(y) if h[0] is not None)
    info.shared_modules, info.shared_param_names = [m for m, _ in ties], [n for _, n in ties]
    if y.pin_memory and not is_shared:
        # The first forward pass moves the shard to pinned memory. If it finds the two tied, it
        # goes on gathering from the old place, and training has no effect.
        y._sharded_param_data = y._sharded_param_data.new_empty(0)
    return y


def _refuse_moving_shard(record: Any) -> None:
    """Before 2.10, each model moves an uneven shard to memory of its own when it first runs."""
    dim = record.fsdp_placement.dim
    if torch.__version__ < "2.10" and record._orig_size[dim] % record.mesh_info.shard_mesh_size:
        raise Refusal(
            f"torch {torch.__version__} cannot share a parameter that is unevenly sharded",
            "Leave it out of share=, or upgrade torch.",
            culprit=record.sharded_param,
        )


def copy_dtensor(policy: Policy, x: Any) -> Any:
    """Copies this rank's shard, and wraps it with the same placements."""
    shard, spec = policy.copy(sharding.local(x)), copy.copy(x._spec)
    if shard.dtype != spec.tensor_meta.dtype:
        spec.tensor_meta = spec.tensor_meta._replace(dtype=shard.dtype)
    return type(x)(shard, spec, requires_grad=shard.requires_grad)


_WITHOUT_DDP = "Clone its .module instead."
# Where a copy that was moved keeps the devices that its inputs and outputs had.
_HOME = "_fastclone_home"


def copy_ddp(policy: Policy, x: Any) -> Any:
    """Its `__getstate__` refuses any group but the default, and loses communication hooks."""
    if vars(x).get("_delay_all_reduce_all_params"):
        raise Refusal("it has no reducer, as all its gradients are delayed", _WITHOUT_DDP)
    _require(x, ("process_group", "reducer", "logger", "_comm_hooks", "device_ids"))
    if any(hasattr(p, "_in_backward_optimizers") for p in x.parameters()):
        raise Refusal("its reducer runs the optimizer", _WITHOUT_DDP)
    y = policy.memo[id(x)] = object.__new__(type(x))
    state = {name: value for name, value in vars(x).items() if name not in ("reducer", "logger")}
    policy.resume_survey(state)
    for _, hook_state in x._comm_hooks:
        _restart_power_sgd(policy, hook_state)
    state = policy.copy(state)
    # The new reducer has yet to see a step, and no `no_sync` block will end for the copy.
    state.update(_has_rebuilt_buckets=False, require_backward_grad_sync=True)
    if "_static_graph_delay_allreduce_enqueued" in state:
        state["_static_graph_delay_allreduce_enqueued"] = False
    if "forward_sync_buffers" in state:
        state["broadcast_buffers"] = state["forward_sync_buffers"]
    hooks, state["_comm_hooks"] = state["_comm_hooks"], []
    reduced = _parameters_to_reduce(policy, x, state["_modules"]["module"])
    _follow_move(state)
    # The reducer takes the parameters that need a gradient at this moment.
    thawed = [
        parameter.requires_grad_(True) for parameter in reduced if not parameter.requires_grad
    ]
    policy.set_state(x, y, state)
    for parameter in thawed:
        parameter.requires_grad_(False)
    for hook, hook_state in hooks:
        y.register_comm_hook(hook_state, hook)
    builtin = x._get_ddp_logging_data().get("comm_hook", "")
    private: Any = torch.distributed
    for kind in private.BuiltinCommHookType.__members__.values():
        if builtin == str(kind):
            y._register_builtin_comm_hook(kind)
    return y


def _parameters_to_reduce(policy: Policy, x: Any, module: Any) -> list[Any]:
    """Those that the source reduces, so that a frozen copy can be thawed, and any that train."""
    try:
        parameters = list(module.parameters())
    except AttributeError:
        raise Refusal(
            "it is reached from inside the module that it wraps",
            "Clone the wrapper itself, or select it with share= or drop=.",
        ) from None
    originals = [p for p in x.parameters() if p.requires_grad]
    # Reading the buckets allocates them anew, so only if something was frozen or thawed since.
    if len(originals) != len(x.reducer.get_backward_stats()):
        buckets = x.reducer._get_zeros_like_grad_buckets()
        originals = [parameter for bucket in buckets for parameter in bucket.parameters()]
    shared = set(map(id, x.parameters()))
    copies = {id(policy.memo.get(id(p))) for p in originals} - shared
    reduced = [p for p in parameters if p.requires_grad or id(p) in copies]
    if not reduced:
        raise Refusal("the copy would have no parameter to train", _WITHOUT_DDP)
    is_exclusive = x.static_graph or x.find_unused_parameters or x.gradient_as_bucket_view
    if is_exclusive and not shared.isdisjoint(map(id, reduced)):
        raise Refusal("with these settings, two reducers cannot share a parameter", _WITHOUT_DDP)
    return reduced


def _follow_move(state: dict[str, Any]) -> None:
    """A copy on another device leaves its inputs where they are, until it is copied back home."""
    names = ("device", "device_ids", "output_device")
    devices = [p.device for p in state["_module_parameters"] if p is not None]
    if devices and state["device"] not in devices:
        home = state.setdefault(_HOME, {name: state[name] for name in names})
        state.update(device=devices[0], device_ids=None, output_device=None)
        if home["device"] == devices[0]:
            state.update(state.pop(_HOME))


def _restart_power_sgd(policy: Policy, x: Any) -> None:
    """Pickling puts it on the default group, and its history is laid out by the old buckets."""
    module = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"
    if derives_from(type(x), module, "PowerSGDState"):
        history = ("error_dict", "p_memory_dict", "q_memory_dict")
        y = policy.memo.get(id(x))
        if y is None:
            y = policy.copy_structure(x, without=history)
        if y is not x:
            y.process_group, y.iter = x.process_group, 0
            for name in history:
                setattr(y, name, {})
