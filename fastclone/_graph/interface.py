"""Which adapter copies a class under `clone`, where the copy protocol refuses or loses state."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from .._adapters.fsdp.shards import FSDP2, is_dtensor
from .._adapters.optimizers import state as optimizers
from .._internals import classes as stock
from .._internals import forks as _forks
from .._internals.classes import STATE_HOOKS
from .._internals.handles import derives_from

if TYPE_CHECKING:
    from .._pipeline.cloner import Policy

Adapter = Callable[["Policy", Any], Any]


class _Entry(NamedTuple):
    module: str
    cls: str
    adapter: str
    # A subclass with a copy hook of its own is left to that hook.
    yields_to: tuple[str, ...] = ("__deepcopy__",)


_REPLACING_HOOKS = ("__deepcopy__", "__reduce_ex__", "__reduce__")

# The first match wins.
_ENTRIES = (
    _Entry(f"{FSDP2}._fully_shard", "FSDPModule", "fsdp.copying.copy_fsdp_module"),
    _Entry(f"{FSDP2}._fsdp_state", "FSDPState", "fsdp.copying.copy_fsdp_state"),
    _Entry(f"{FSDP2}._fsdp_param_group", "FSDPParamGroup", "fsdp.copying.copy_fsdp_group"),
    _Entry(f"{FSDP2}._fsdp_param", "FSDPParam", "fsdp.copying.copy_fsdp_parameter"),
    _Entry("torch.nn.parallel", "DistributedDataParallel", "fsdp.copying.copy_ddp", STATE_HOOKS),
    _Entry("torch._dynamo.eval_frame", "OptimizedModule", "layers.copy_structure"),
    _Entry("torch.jit", "ScriptModule", "torchscript.copy_module"),
    _Entry("torch._C", "ScriptMethod", "torchscript.copy_method"),
    _Entry("torch._C", "ScriptObject", "torchscript.copy_object", ()),
    _Entry("torch.fx.graph_module", "GraphModule", "fx.copy_module"),
    _Entry("torch.fx.graph", "Graph", "fx.copy_graph"),
    _Entry("torch.fx.node", "Node", "fx.copy_node"),
    _Entry("torch.ao.nn.quantized.modules.conv", "_ConvNd", "layers.copy_structure", STATE_HOOKS),
    _Entry("torch.nn", "TransformerDecoderLayer", "layers.copy_decoder_layer"),
    _Entry("torch.nn", "RNNBase", "layers.copy_rnn"),
    _Entry("torch.optim", "Optimizer", "optimizers.copying.copy_optimizer", _REPLACING_HOOKS),
    _Entry("torch", "Generator", "storages.copy_generator"),
    _Entry("torch", "UntypedStorage", "storages.copy_storage"),
    _Entry("numpy", "ndarray", "storages.copy_array", ()),
    _Entry("_thread", "LockType", "locks.copy_lock"),
    _Entry("_thread", "RLock", "locks.copy_by_constructor"),
    _Entry("threading", "Condition", "locks.copy_condition"),
    _Entry("asyncio.locks", "Lock", "locks.copy_by_constructor"),
    _Entry("asyncio.locks", "Condition", "locks.copy_condition"),
    _Entry("multiprocessing.synchronize", "Lock", "locks.copy_process_lock"),
    _Entry("multiprocessing.synchronize", "RLock", "locks.copy_process_lock"),
    _Entry("multiprocessing.synchronize", "Condition", "locks.copy_process_condition"),
    _Entry("weakref", "WeakValueDictionary", "weak.copy_weak_values", ()),
    _Entry("weakref", "WeakKeyDictionary", "weak.copy_weak_keys", ()),
    _Entry("torch.utils.weak", "WeakIdKeyDictionary", "weak.copy_weak_keys", ()),
    _Entry("weakref", "WeakSet", "weak.copy_weak_set"),
)


def find(cls: type) -> Adapter | None:
    if issubclass(cls, nn.Module) and stock.is_parametrized(cls):
        return _load("layers.copy_parametrized")
    for entry in _ENTRIES:
        if derives_from(cls, entry.module, entry.cls):
            return None if stock.has_foreign_hook(cls, *entry.yields_to) else _load(entry.adapter)
    if optimizers.is_optimizer_class(cls) and not stock.has_foreign_hook(cls, *_REPLACING_HOOKS):
        return _load("optimizers.copying.copy_optimizer")
    return None


def for_wrapper(cls: type) -> Adapter:
    """What copies the data of a tensor that has no storage of its own."""
    return _load("fsdp.copying.copy_dtensor" if is_dtensor(cls) else "storages.copy_wrapper")


def _load(name: str) -> Adapter:
    module, _, function = name.rpartition(".")
    adapter: Adapter = getattr(_forks.import_module(f"fastclone._adapters.{module}"), function)
    return adapter
