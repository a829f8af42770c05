"""FSDP2. Each rank copies and writes its own shards, and a copy starts sharded, between steps.

Nothing here communicates or imports torch.distributed, and every verdict rests on what all ranks
know alike, so no rank is left waiting for another.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._errors import Refusal, require_fields, unknown_torch
from .._graph import closures
from .._graph.kind import Kind
from .._internals import classes, forks
from .._pipeline.cloner import Cloner
from .._restore.walk import Scope, Walk

_PACKAGE = "torch.distributed.fsdp._fully_shard"
_MODULE = f"{_PACKAGE}._fully_shard.FSDPModule"
_MODULE_STATES = "torch.distributed._composable_state"


def _is_managed(module: Any) -> bool:
    return classes.derives_from(type(module), _MODULE)


def _groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _managed_parameters(modules: Iterable[Any]) -> Iterator[Any]:
    """FSDP2's record of each parameter of these FSDP2 modules."""
    return (record for module in modules for g in _groups(module) for record in g.fsdp_params)


def _holders(record: Any) -> list[tuple[Any, str]]:
    """Each module that has this managed parameter, and its name for it."""
    info = record._module_info
    ties = zip(info.shared_modules, info.shared_param_names, strict=True)
    return [(info.module, info.param_name), *ties]


def _is_offloaded(group: Any) -> bool:
    return group.device.type != "cpu" and any(r.offload_to_cpu for r in group.fsdp_params)


def _must_be_told(group: Any) -> bool:
    """Whether it has read its shards for a forward pass, or may still be reading them."""
    return not group.is_sharded or group._all_gather_result is not None or _is_offloaded(group)


class InsideFsdp(Kind, of=["torch.nn.Module"]):
    def managers_above(self, root: Any) -> list[Any]:
        """The FSDP2 modules above `root` that must be told of a write to some parameter of it.

        A module does not know its parent, so this goes through torch's table of all such modules.
        """
        states = sys.modules.get(_MODULE_STATES)
        if states is None or not states._module_state_mapping or _is_managed(root):
            return []
        readers = [
            module
            for module in list(states._module_state_mapping)
            if _is_managed(module) and any(map(_must_be_told, _groups(module)))
        ]
        inside = set(map(id, root.modules())) if readers else set()
        return [
            module
            for module in readers
            if id(module) not in inside
            and any(id(m) in inside for r in _managed_parameters([module]) for m, _ in _holders(r))
        ]


class FsdpModule(Kind, of=[_MODULE]):
    def real_parameters(self, module: Any) -> dict[int, Any]:
        """Around a forward pass FSDP2 swaps each shard for a temporary."""
        return {
            id(temporary): record.sharded_param
            for group in _groups(module)
            if not group.is_sharded
            for record in group.fsdp_params
            for name in ("_unsharded_param", "_sharded_post_forward_param")
            if (temporary := getattr(record, name, None)) is not None
        }

    def before_write(self, module: Any) -> None:
        """Lets go of gathered parameters, so that the next forward pass gathers the new values."""
        # The next gather would wait for this event alone, and not for the writes that follow it.
        module._get_fsdp_state()._state_ctx.post_optim_event = None
        for group in _groups(module):
            if group._all_gather_result is not None:
                group.wait_for_unshard()
            group._to_sharded()
            if _is_offloaded(group):
                # FSDP2 does not wait for the uploads that read its shards on the host. By now,
                # the current stream follows them all.
                group.device_handle.current_stream(group.device).synchronize()

    def restore(self, walk: Walk, live: Any, saved: Any, scope: Scope) -> None:
        """While they are not synchronised, gradients pile up beside the gathered parameters."""

        def forget() -> None:
            for group in _groups(live):
                group._partial_reduce_output = None
            for record in _managed_parameters([live]):
                record.unsharded_accumulated_grad = None
                if hasattr(record, "_unsharded_param"):
                    record._unsharded_param.grad = None

        walk.plan.later(forget)

    def copy(self, cloner: Cloner, x: Any) -> Any:
        """The class's `__deepcopy__` only raises, and its `__new__` makes an unsharded module."""
        if cloner.selection.shared:
            _refuse_shared_modules(cloner, x)
        y = cloner.memo[id(x)] = object.__new__(type(x))
        if (roster := _roster(x)) is not None:
            cloner.memo.setdefault(id(roster), set()).add(y)
        if not cloner.obeys(type(x), "__getstate__", "__setstate__"):
            return cloner.copy_structure(x, into=y)
        state = x.__getstate__()
        cloner.resume_survey(state)
        cloner.set_state(x, y, cloner.copy(state))
        return y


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
    "grad_offload_event": _none,
}
# These exist only in some states, or in some versions of torch.
_OCCASIONAL_RESETS: _Resets = {
    "_post_backward_pending": lambda _: False,
    "_partial_reduce_output_layout": _new,
    "_fsdp_params_deferring_grad_upcast": _new,
    "_reduce_scatter_param_indices": _new,
    "unsharded_accumulated_grad": _none,
    "_sharding_spec_by_dtype": _new,
    "_all_gather_metadata": _none,
    "_extension_all_gather_output_layouts": _none,
    "_extension_layouts_by_key": _new,
    "_sharded_post_forward_param": _none,
    "_sharded_post_forward_param_data": _none,
    "_extensions_data": _new,
    "_orig_param_uid": lambda _: _new_parameter_uid(),
}


def _new_parameter_uid() -> Any:
    """One model may hold both source and copy, and FSDP2 refuses two parameters with one uid."""
    module = forks.import_module(f"{_PACKAGE}._fsdp_param")
    return module._get_orig_param_uid(torch.empty(0))


def _copy_at_rest(cloner: Cloner, x: Any, resets: _Resets, omit: tuple[str, ...] = ()) -> Any:
    require_fields(x, resets)
    resets = {**resets, **{k: reset for k, reset in _OCCASIONAL_RESETS.items() if k in vars(x)}}
    y = cloner.copy_structure(x, without=(*resets, *omit))
    vars(y).update({name: reset(vars(x)[name]) for name, reset in resets.items()})
    return y


def _roster(module: Any) -> set[Any] | None:
    """Modules sharded as one list tick themselves off a set that only their hooks hold."""
    state = module._get_fsdp_state()
    require_fields(state, ("_modules", "_modules_to_run_forward"))
    if len(state._modules) == 1:
        return None
    members = set(state._modules)
    for held in closures.reachable(module._forward_pre_hooks.values()):
        if type(held) is set and held is not state._modules_to_run_forward and held == members:
            return held
    raise unknown_torch("set of the modules that it was sharded with")


def _refuse_shared_modules(cloner: Cloner, x: Any) -> None:
    """FSDP2 swaps a module's parameters as it runs, so two models cannot both be in charge."""
    managed = {id(m) for r in _managed_parameters([x]) for m, _ in _holders(r)}
    for module in x.modules():
        if id(module) in cloner.selection.shared and any(
            id(part) in managed or _is_managed(part) for part in module.modules()
        ):
            raise Refusal(
                "a module cannot be part of two FSDP2 models",
                "Share its parameters instead: share=module.parameters(), or fastclone.frozen.",
                culprit=module,
            )


class FsdpState(Kind, of=[f"{_PACKAGE}._fsdp_state.FSDPState"]):
    stays = True

    def copy(self, cloner: Cloner, x: Any) -> Any:
        if any(cloner.is_dropped(module) for module in x._modules):
            raise Refusal(
                "it was sharded in one list with a module that is dropped", "Drop them all."
            )
        y = _copy_at_rest(cloner, x, _STATE_RESETS)
        if cloner.options.grads and getattr(x._state_ctx, "gradient_reduction_pending", False):
            raise Refusal(
                "its gradients are still being reduced over the ranks",
                "Wait on the handle from finalize_backward first, or leave out grads=True.",
            )
        # The blocks under a root share its context, but only the root may start with this set.
        if x._is_root is not False and getattr(x._state_ctx, "manual_backward_finalization", False):
            y._state_ctx.manual_backward_finalization = True
        # Emptied, not replaced: the hooks of a group of modules hold this very set.
        y._modules_to_run_forward.clear()
        register = forks.import_module(_MODULE_STATES)._insert_module_state
        for module in y._modules:
            register(module, y)
        _link_prefetches(cloner, x)
        return y


def _link_prefetches(cloner: Cloner, x: Any) -> None:
    """Links states as they are copied. To follow the links would bring a block's siblings along."""
    memo = cloner.memo
    waiting = memo.setdefault(__name__, {})
    for state in (x, *waiting.pop(id(x), ())):
        for name in _PREFETCH_LISTS:
            others = getattr(state, name)
            setattr(memo[id(state)], name, [memo[id(s)] for s in others if id(s) in memo])
    for name in _PREFETCH_LISTS:
        for other in getattr(x, name):
            waiting.setdefault(id(other), []).append(x)


class FsdpGroup(Kind, of=[f"{_PACKAGE}._fsdp_param_group.FSDPParamGroup"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        require_fields(x, ("fsdp_params", "_partial_reduce_output"))
        if cloner.options.grads and _has_unreduced_gradients(x):
            raise Refusal(
                "its gradients have yet to be reduced over the ranks",
                "Copy it after a backward pass that synchronises them, or leave out grads=True.",
            )
        kept = [
            record
            for record in x.fsdp_params
            if not all(cloner.is_dropped(module) for module, _ in _holders(record))
        ]
        if not kept:
            raise Refusal(
                "FSDP2 would be left with no parameter to manage", "Drop less, or all of it."
            )
        resets: _Resets = {**_GROUP_RESETS, "fsdp_params": lambda _: cloner.copy(kept)}
        if "_all_gather_output" in vars(x):
            # A placeholder. Made as the options want it, it needs no native call of its own.
            dtype, device = cloner.stage.destination(x._all_gather_output)
            resets["_all_gather_output"] = lambda old: old.new_empty(0, dtype=dtype, device=device)
        return _copy_at_rest(cloner, x, resets)


def _has_unreduced_gradients(group: Any) -> bool:
    return group._partial_reduce_output is not None or any(
        record.unsharded_accumulated_grad is not None
        or (hasattr(record, "_unsharded_param") and record._unsharded_param.grad is not None)
        for record in group.fsdp_params
    )


class FsdpParameter(Kind, of=[f"{_PACKAGE}._fsdp_param.FSDPParam"]):
    def copy(self, cloner: Cloner, x: Any) -> Any:
        """`_sharded_param_data`, the padded shard that is gathered, must stay tied to the shard."""
        require_fields(x, ("sharded_param", "_sharded_param_data", "_module_info", "pin_memory"))
        # While it is gathered, `drop` has selected the stand-in that its module holds.
        if cloner.is_dropped(getattr(x._module_info.module, x._module_info.param_name)):
            raise Refusal(
                "FSDP2 cannot run without a parameter that it manages",
                "Drop the module that holds it, or keep it.",
                culprit=x.sharded_param,
            )
        shard = id(x.sharded_param)
        is_shared = shard in cloner.selection.shared or shard in cloner.selection.aliased
        if is_shared:
            _refuse_moving_shard(x)
            padded = x._sharded_param_data
            # An empty shard's is all padding, which nobody asked to share.
            is_empty = x.sharded_param._local_tensor.numel() == 0
            cloner.memo[id(padded)] = torch.zeros_like(padded) if is_empty else padded.detach()
        # A tie may lose some of its holders to `drop`, and the hooks that were on them.
        is_orphan = cloner.is_dropped(x._module_info.module)
        resets = {**_PARAMETER_RESETS, **({"_post_load_hook_handle": _none} if is_orphan else {})}
        y = _copy_at_rest(cloner, x, resets, omit=("_unsharded_param",))
        info = y._module_info
        (info.module, info.param_name), *ties = (h for h in _holders(y) if h[0] is not None)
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
