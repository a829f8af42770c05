"""Which adapter copies a class under `clone`, where the copy protocol refuses or loses state."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from . import stock
from .handles import derives_from
from .sharding import FSDP2, is_dtensor

if TYPE_CHECKING:
    from .._policy import Policy

Adapter = Callable[["Policy", Any], Any]

STATE_HOOKS = ("__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__")


class _Entry(NamedTuple):
    module: str
    cls: str
    adapter: str
    # A subclass with a copy hook of its own is left to that hook.
    yields_to: tuple[str, ...] = ("__deepcopy__",)


# The first match wins.
_ENTRIES = (
    _Entry(f"{FSDP2}._fully_shard", "FSDPModule", "distributed.copy_fsdp_module"),
    _Entry(f"{FSDP2}._fsdp_state", "FSDPState", "distributed.copy_fsdp_state"),
    _Entry(f"{FSDP2}._fsdp_param_group", "FSDPParamGroup", "distributed.copy_fsdp_group"),
    _Entry(f"{FSDP2}._fsdp_param", "FSDPParam", "distributed.copy_fsdp_parameter"),
    _Entry("torch.nn.parallel", "DistributedDataParallel", "distributed.copy_ddp", STATE_HOOKS),
    _Entry("torch._dynamo.eval_frame", "OptimizedModule", "modules.copy_structure"),
    _Entry("torch.jit", "ScriptModule", "script.copy_module"),
    _Entry("torch._C", "ScriptMethod", "script.copy_method"),
    _Entry("torch._C", "ScriptObject", "script.copy_object", ()),
    _Entry("torch.fx.graph_module", "GraphModule", "fx.copy_module"),
    _Entry("torch.fx.graph", "Graph", "fx.copy_graph"),
    _Entry("torch.fx.node", "Node", "fx.copy_node"),
    _Entry("torch.ao.nn.quantized.modules.conv", "_ConvNd", "modules.copy_structure", STATE_HOOKS),
    _Entry("torch.nn", "TransformerDecoderLayer", "modules.copy_decoder_layer"),
    _Entry("torch.nn", "RNNBase", "modules.copy_rnn"),
    _Entry("torch.optim", "Optimizer", "optimizers.copy_optimizer", STATE_HOOKS),
    _Entry("torch", "Generator", "modules.copy_generator"),
    _Entry("torch", "UntypedStorage", "subclasses.copy_storage"),
    _Entry("_thread", "LockType", "standard.copy_lock"),
    _Entry("_thread", "RLock", "standard.copy_reentrant_lock"),
    _Entry("threading", "Condition", "standard.copy_condition"),
    _Entry("asyncio.locks", "Lock", "standard.copy_async_lock"),
    _Entry("asyncio.locks", "Condition", "standard.copy_condition"),
    _Entry("multiprocessing.synchronize", "Lock", "standard.copy_process_lock"),
    _Entry("multiprocessing.synchronize", "RLock", "standard.copy_process_lock"),
    _Entry("multiprocessing.synchronize", "Condition", "standard.copy_process_condition"),
    _Entry("weakref", "WeakValueDictionary", "standard.copy_weak_values", ()),
    _Entry("weakref", "WeakKeyDictionary", "standard.copy_weak_keys", ()),
    _Entry("torch.utils.weak", "WeakIdKeyDictionary", "standard.copy_weak_keys", ()),
    _Entry("weakref", "WeakSet", "standard.copy_weak_set"),
)


def find(cls: type) -> Adapter | None:
    if issubclass(cls, nn.Module) and is_parametrized(cls):
        return _load("modules.copy_parametrized")
    for entry in _ENTRIES:
        if derives_from(cls, entry.module, entry.cls):
            return None if stock.has_foreign_hook(cls, *entry.yields_to) else _load(entry.adapter)
    return None


def for_wrapper(cls: type) -> Adapter:
    """What copies the data of a tensor that has no storage of its own."""
    return _load("distributed.copy_dtensor" if is_dtensor(cls) else "subclasses.copy_wrapper")


def is_parametrized(cls: type) -> bool:
    """Whether parametrize made this class, for one module alone."""
    hook = stock.namespace_of(cls).get("__getstate__")
    return stock.defining_module(hook) == "torch.nn.utils.parametrize"


def _load(name: str) -> Adapter:
    module, _, function = name.partition(".")
    adapter: Adapter = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    return adapter
