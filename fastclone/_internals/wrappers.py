"""Modules that only wrap another: for compiling, data parallelism or checkpointing."""

from __future__ import annotations

from collections.abc import Collection, Set
from typing import Any

from . import classes

_COMPILED = "_orig_mod"
_CHECKPOINTED = "_checkpoint_wrapped_module"
_PARALLEL = "module"

# Each wrapper class, and its name for the module that it wraps.
_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": _COMPILED,
    "torch.nn.parallel.DistributedDataParallel": _PARALLEL,
    "torch.nn.parallel.DataParallel": _PARALLEL,
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": _CHECKPOINTED,
}


@classes.per_class
def _inner_name(cls: type) -> str | None:
    names = (inner for name, inner in _WRAPPERS.items() if classes.derives_from(cls, name))
    return next(names, None)


def wraps_a_module(cls: type) -> bool:
    return _inner_name(cls) is not None


def unwrap(module: Any) -> Any:
    while (inner := _inner_name(type(module))) is not None:
        module = module._modules[inner]
    return module


def layers_of(module: Any) -> list[Any]:
    """The wrappers from the outside in, then the module that they wrap."""
    layers = [module]
    while (inner := _inner_name(type(layers[-1]))) is not None:
        layers.append(layers[-1]._modules[inner])
    return layers


def respelled(root: Any, key: str, with_wrappers: bool) -> str:
    """A key in the state dict of `root`, with or without the steps through its wrappers."""
    done, rest, module = [], key.split(".")[::-1], root
    while rest and module is not None:
        if (inner := _inner_name(type(module))) is None:
            done.append(rest.pop())
            # TorchScript's registry has no `get`.
            is_child = done[-1] in module._modules
            module = module._modules[done[-1]] if is_child else None
            continue
        # A checkpoint wrapper's own hooks leave its step out of the keys.
        if with_wrappers and inner != _CHECKPOINTED:
            done.append(inner)
        elif not with_wrappers and rest[-1] == inner:
            rest.pop()
        module = module._modules[inner]
    return ".".join(done + rest[::-1])


def has_wrapper(text: str) -> bool:
    return _COMPILED in text or _CHECKPOINTED in text


def without_wrappers(path: str) -> str:
    """The path without the steps through wrappers, except `module`: that may be any attribute."""
    if not has_wrapper(path):
        return path
    return ".".join(name for name in path.split(".") if name not in (_COMPILED, _CHECKPOINTED))


def without_parallel_wrappers(keys: Collection[str], known: Set[str]) -> dict[str, str]:
    """New names for a state dict's keys, without each `module` that `known` shows is a wrapper."""
    prefix = f"{_PARALLEL}."
    names = {key: key for key in keys}
    if all(key.startswith(prefix) for key in keys):
        bare = {key: key.removeprefix(prefix) for key in keys}
        if len(known & set(bare.values())) >= len(known & set(keys)):
            names = bare
    for key, name in names.items():
        if name not in known and (inner := name.replace(f".{prefix}", ".")) in known:
            names[key] = inner
    return names
