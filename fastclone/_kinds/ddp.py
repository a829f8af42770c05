"""DistributedDataParallel, copied onto the same group with a new reducer and no communication."""

from __future__ import annotations

from typing import Any

import torch

from .._errors import Refusal, require_fields
from .._graph.kind import Kind
from .._internals import classes
from .._pipeline.cloner import Cloner

_WITHOUT_DDP = "Clone its .module instead."
# The attribute in which a moved copy keeps its original devices for inputs and outputs.
_ORIGINAL_DEVICES = "_fastclone_home"


class Ddp(Kind, of=["torch.nn.parallel.DistributedDataParallel"]):
    yields_to = classes.STATE_HOOKS

    def copy(self, cloner: Cloner, x: Any) -> Any:
        """Skips DDP's `__getstate__`, which refuses a non-default group and loses comm hooks."""
        if vars(x).get("_delay_all_reduce_all_params"):
            raise Refusal("it has no reducer, as all its gradients are delayed", _WITHOUT_DDP)
        require_fields(x, ("process_group", "reducer", "logger", "_comm_hooks", "device_ids"))
        if any(hasattr(p, "_in_backward_optimizers") for p in x.parameters()):
            raise Refusal("its reducer runs the optimizer", _WITHOUT_DDP)
        y = cloner.memo[id(x)] = object.__new__(type(x))
        state = {
            name: value for name, value in vars(x).items() if name not in ("reducer", "logger")
        }
        cloner.resume_survey(state)
        for _, hook_state in x._comm_hooks:
            _restart_power_sgd(cloner, hook_state)
        state = cloner.copy(state)
        # The new reducer has yet to see a step, and no `no_sync` block will end for the copy.
        state.update(_has_rebuilt_buckets=False, require_backward_grad_sync=True)
        if "_static_graph_delay_allreduce_enqueued" in state:
            state["_static_graph_delay_allreduce_enqueued"] = False
        if "forward_sync_buffers" in state:
            state["broadcast_buffers"] = state["forward_sync_buffers"]
        hooks, state["_comm_hooks"] = state["_comm_hooks"], []
        reduced = _parameters_to_reduce(cloner, x, state["_modules"]["module"])
        _follow_move(state)
        # The reducer takes the parameters that need a gradient at this moment.
        unfrozen = [
            parameter.requires_grad_(True) for parameter in reduced if not parameter.requires_grad
        ]
        cloner.set_state(x, y, state)
        for parameter in unfrozen:
            parameter.requires_grad_(False)
        for hook, hook_state in hooks:
            y.register_comm_hook(hook_state, hook)
        builtin = x._get_ddp_logging_data().get("comm_hook", "")
        private: Any = torch.distributed
        for kind in private.BuiltinCommHookType.__members__.values():
            if builtin == str(kind):
                y._register_builtin_comm_hook(kind)
        return y


def _parameters_to_reduce(cloner: Cloner, x: Any, module: Any) -> list[Any]:
    """The copy's parameters that train, or whose originals the source reduces.

    Including the latter lets a frozen copy be unfrozen later.
    """
    try:
        parameters = list(module.parameters())
    except AttributeError:
        raise Refusal(
            "it is reached from inside the module that it wraps",
            "Clone the wrapper itself, or select it with share= or drop=.",
        ) from None
    originals = [p for p in x.parameters() if p.requires_grad]
    # Reading the buckets allocates them anew, so it is done only if a parameter has been frozen or
    # unfrozen since the reducer was built.
    if len(originals) != len(x.reducer.get_backward_stats()):
        buckets = x.reducer._get_zeros_like_grad_buckets()
        originals = [parameter for bucket in buckets for parameter in bucket.parameters()]
    shared = set(map(id, x.parameters()))
    copies = {id(cloner.memo.get(id(p))) for p in originals} - shared
    reduced = [p for p in parameters if p.requires_grad or id(p) in copies]
    if not reduced:
        raise Refusal("the copy would have no parameter to train", _WITHOUT_DDP)
    is_exclusive = x.static_graph or x.find_unused_parameters or x.gradient_as_bucket_view
    if is_exclusive and not shared.isdisjoint(map(id, reduced)):
        raise Refusal("with these settings, two reducers cannot share a parameter", _WITHOUT_DDP)
    return reduced


def _follow_move(state: dict[str, Any]) -> None:
    """Stops a copy on another device from moving its inputs, until it is copied back again."""
    names = ("device", "device_ids", "output_device")
    devices = [p.device for p in state["_module_parameters"] if p is not None]
    if devices and state["device"] not in devices:
        home = state.setdefault(_ORIGINAL_DEVICES, {name: state[name] for name in names})
        state.update(device=devices[0], device_ids=None, output_device=None)
        if home["device"] == devices[0]:
            state.update(state.pop(_ORIGINAL_DEVICES))


def _restart_power_sgd(cloner: Cloner, x: Any) -> None:
    """Copies PowerSGD's state onto the same group, less its history of the old buckets."""
    module = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"
    if classes.derives_from(type(x), f"{module}.PowerSGDState"):
        history = ("error_dict", "p_memory_dict", "q_memory_dict")
        y = cloner.memo.get(id(x))
        if y is None:
            y = cloner.copy_structure(x, without=history)
        if y is not x:
            y.process_group, y.iter = x.process_group, 0
            for name in history:
                setattr(y, name, {})
