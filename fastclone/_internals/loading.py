"""How torch saves and loads a module, and which modules have code of their own for that."""

from __future__ import annotations

import operator
import types
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys, _WrappedHook

from . import classes, torch_nn

EXTRA_STATE = "_extra_state"

SAVE_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
# torch looks these up on the instance, and those for extra state on the class.
SAVE_METHODS = ("state_dict", "_save_to_state_dict")
LOAD_METHODS = ("_load_from_state_dict",)

_methods_of = operator.attrgetter(
    *SAVE_METHODS, *LOAD_METHODS, "get_extra_state", "set_extra_state"
)
_PLAIN_METHODS = _methods_of(nn.Module)

# The loaders and hooks in these files only upgrade old checkpoints.
_UPGRADERS = frozenset(
    f"torch.nn.{name}"
    for name in (
        "modules.batchnorm",
        "modules.instancenorm",
        "utils.parametrizations",
        "utils.spectral_norm",
    )
)
# Hooks from these packages need not be called, because their work is done in other ways: by looking
# through the wrapper, by FSDP2's kind, and by an EMA's next update.
_HANDLED_ELSEWHERE = (
    "torch.distributed.algorithms._checkpoint.",
    "torch.distributed.fsdp._fully_shard.",
    __name__.partition(".")[0] + ".",
)

# By a module's path, what `state_dict` notes of its format.
Metadata = dict[str, dict[str, Any]]


def _overrides(cls: type, method: str) -> bool:
    return classes.class_attribute(cls, method) is not vars(nn.Module)[method]


def _written_in(hook: Any) -> str:
    """The module in which a hook's code was written."""
    hook = hook.hook if type(hook) is _WrappedHook else hook
    hook = hook.__func__ if type(hook) is types.MethodType else hook
    return classes.defining_module(hook) or type(hook).__module__


def is_inert_hook(hook: Any) -> bool:
    """Whether state in today's format can be written without calling `hook`."""
    return (home := _written_in(hook)) in _UPGRADERS or home.startswith(_HANDLED_ELSEWHERE)


def hooks_of(module: Any, tables: Collection[str]) -> list[Any]:
    own = vars(module)
    hooks = (hook for table in tables for hook in own.get(table, {}).values())
    return [hook for hook in hooks if not is_inert_hook(hook)]


def has_plain_methods(cls: type) -> bool:
    """A quick test for a module class that neither saves nor loads for itself."""
    return bool(_methods_of(cls) == _PLAIN_METHODS)


def class_saves(cls: type) -> bool:
    return any(_overrides(cls, method) for method in (*SAVE_METHODS, "get_extra_state"))


def class_loads(cls: type) -> bool:
    return _overrides(cls, "set_extra_state") or _has_own_loader(cls)


def _has_own_loader(cls: type) -> bool:
    loaders = (classes.namespace_of(b).get(LOAD_METHODS[0]) for b in classes.bases_of(cls))
    own = (loader for loader in loaders if loader and loader is not nn.Module._load_from_state_dict)
    return any(_written_in(loader) not in _UPGRADERS for loader in own)


def instance_saves(module: Any) -> bool:
    return any(map(vars(module).__contains__, SAVE_METHODS)) or bool(hooks_of(module, SAVE_HOOKS))


def instance_loads(module: Any) -> bool:
    return any(map(vars(module).__contains__, LOAD_METHODS)) or bool(hooks_of(module, LOAD_HOOKS))


def sees_entries(module: Any) -> bool:
    """Whether the module's own code is handed the loaded tensors, and so may keep or edit them."""
    has_loader = _has_own_loader(type(module)) or LOAD_METHODS[0] in vars(module)
    return has_loader or bool(hooks_of(module, LOAD_HOOKS[:1]))


def may_upgrade(module: Any) -> bool:
    """Whether the module may accept the keys of an old checkpoint."""
    return _overrides(type(module), LOAD_METHODS[0]) or bool(vars(module).get(LOAD_HOOKS[0]))


def takes_over_loading(root: Any) -> bool:
    """Whether `root` has a `load_state_dict` of its own. torch calls that on the root alone."""
    return _overrides(type(root), "load_state_dict") or "load_state_dict" in vars(root)


def is_mismatch(error: Exception) -> bool:
    """Whether `load_state_dict` raised `error` for keys or shapes that do not fit."""
    return type(error) is RuntimeError and str(error).startswith("Error(s) in loading state_dict")


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.rpartition(".")[2] == EXTRA_STATE


def may_have_extra_state(keys: list[Any]) -> bool:
    """A quick test of all keys in one search, several times as fast as `is_extra_state` on each."""
    try:
        return EXTRA_STATE in "".join(keys)
    except TypeError:
        return True


def saves_more_than_tensors(module: Any) -> bool:
    """Whether the module itself, and not a hook, may put more in its state dict."""
    return any(_overrides(type(module), name) for name in (SAVE_METHODS[1], "get_extra_state"))


def is_quantized(module: Any) -> bool:
    """Whether the module is quantized, and so saves packed weights and loads them in any shape."""
    return any(base.__module__.startswith("torch.ao.nn.") for base in type(module).__mro__)


def saves_as_torch_does(root: nn.Module) -> bool:
    """Whether `root.state_dict()` only lists the registered tensors, and runs only torch's code."""
    modules, seen = [root], {id(root), id(None)}
    for module in modules:
        children = vars(module).get(torch_nn.SUBMODULES)
        if not isinstance(children, dict):
            return False
        modules += [child for child in children.values() if id(child) not in seen]
        seen.update(map(id, children.values()))
    return not (
        any(map(class_saves, set(map(type, modules))))
        or any(m._state_dict_hooks or m._state_dict_pre_hooks for m in modules)
        or not all(vars(m).keys().isdisjoint(SAVE_METHODS) for m in modules)
    )


def non_persistent(module: Any) -> Collection[str]:
    """The names of the buffers that the module's state dict leaves out."""
    names: Collection[str] = vars(module).get(torch_nn.NON_PERSISTENT, ())
    return names


def metadata_for(module: Any) -> dict[str, Any]:
    return {"version": module._version}


def metadata_of(state_dict: Any) -> Metadata | None:
    return getattr(state_dict, "_metadata", None)


def with_metadata(values: Mapping[str, Any], metadata: Metadata | None) -> dict[str, Any]:
    """`values` as a state dict, with the metadata that tells each loader its format, if known."""
    if metadata is None:
        return dict(values)
    result: Any = OrderedDict(values)
    # The entries are copied, because `load_state_dict(assign=True)` writes into them.
    result._metadata = dict(zip(metadata, map(dict, metadata.values()), strict=True))
    return result  # type: ignore[no-any-return]


def save(module: Any, prefix: str) -> Mapping[str, Any]:
    """The module's part of a model's state dict, in which its keys have this prefix."""
    if not prefix:
        return module.state_dict()  # type: ignore[no-any-return]
    destination = with_metadata({}, {})
    module.state_dict(destination=destination, prefix=prefix, keep_vars=False)
    return destination


def load_own(
    module: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    missing: list[str],
    unexpected: list[str],
) -> list[str]:
    """Runs the module's pre hooks and its loader, which may edit `state`. Returns their errors."""
    errors: list[str] = []
    module._load_from_state_dict(state, prefix, metadata, True, missing, unexpected, errors)
    return errors


def run_post_hooks(module: Any, missing: list[str], unexpected: list[str]) -> None:
    """Runs the module's load post hooks, which may take keys off the two lists."""
    for hook in list(vars(module).get(LOAD_HOOKS[1], {}).values()):
        hook(module, _IncompatibleKeys(missing, unexpected))


def callables_of_loader(module: Any) -> Iterator[Any]:
    """The hooks and the instance's own methods that run when the module is loaded."""
    for hook in hooks_of(module, LOAD_HOOKS):
        yield hook.hook if type(hook) is _WrappedHook else hook
    yield from filter(None, map(vars(module).get, LOAD_METHODS))
