"""State that only a module's own saver and loader know: extra state, packed weights, resizing."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import composite, torch_nn

_SAVERS = ("_save_to_state_dict", "get_extra_state", "set_extra_state")
_savers_of = operator.attrgetter(*_SAVERS)
EXTRA_STATE = "_extra_state"


def _overrides(cls: type, method: str) -> bool:
    return getattr(cls, method) is not getattr(nn.Module, method)


def has_outside_state(cls: type) -> bool:
    return bool(_savers_of(cls) != _savers_of(nn.Module))


def saves_as_torch_does(root: nn.Module) -> bool:
    """Whether its `state_dict` only lists the registered tensors, with no one else's code run."""
    methods, modules, seen = ("state_dict", *_SAVERS), [root], {id(root), id(None)}
    for module in modules:
        children = vars(module).get(torch_nn.SUBMODULES)
        if not isinstance(children, dict):
            return False
        modules += [child for child in children.values() if id(child) not in seen]
        seen.update(map(id, children.values()))
    return not (
        any(_overrides(cls, name) for cls in set(map(type, modules)) for name in methods)
        or any(m._state_dict_hooks or m._state_dict_pre_hooks for m in modules)
        or not all(vars(m).keys().isdisjoint(methods) for m in modules)
    )


def is_extra_state(key: object) -> bool:
    return isinstance(key, str) and key.endswith(EXTRA_STATE)


def has_own_loader(cls: type) -> bool:
    return _overrides(cls, "_load_from_state_dict")


def _takes_over_loading(module: Any) -> bool:
    return has_own_loader(type(module)) or bool(module._load_state_dict_pre_hooks)


def can_load(module: Any) -> bool:
    """Whether it has any way to take back what it saves beyond parameters and buffers."""
    return _takes_over_loading(module) or _overrides(type(module), "set_extra_state")


def non_persistent(module: Any) -> Collection[str]:
    """The names of the buffers that its state dict leaves out."""
    names: Collection[str] = vars(module).get(torch_nn.NON_PERSISTENT, ())
    return names


def put_non_persistent(module: Any, name: str, tensor: Tensor | None) -> None:
    """Registers a buffer, past the class's own `__setattr__` and any registration hook."""
    vars(module).pop(name, None)
    module._buffers[name] = tensor
    module._non_persistent_buffers_set.add(name)


def remove_buffer(module: Any, name: str) -> None:
    del module._buffers[name]
    module._non_persistent_buffers_set.discard(name)


def outside_state(module: Any) -> dict[str, Any]:
    """What its state dict has beyond its parameters and buffers."""
    if not has_outside_state(type(module)):
        return {}
    saved: dict[str, Any] = {}
    module._save_to_state_dict(saved, "", True)
    registered = module._parameters.keys() | module._buffers.keys()
    return {name: value for name, value in saved.items() if name not in registered}


def version_of(module: Any) -> int:
    return int(module._version)


def saved_version(state_dict: Any, path: str) -> int | None:
    version: int | None = getattr(state_dict, "_metadata", {}).get(path, {}).get("version")
    return version


def with_versions_of(state_dict: Any, values: dict[str, Any]) -> dict[str, Any]:
    """As a state dict that tells each loader which format it is in, if `state_dict` does."""
    if not hasattr(state_dict, "_metadata"):
        return values
    result: Any = OrderedDict(values)
    result._metadata = OrderedDict((path, dict(own)) for path, own in state_dict._metadata.items())
    return result  # type: ignore[no-any-return]


def packed_shapes(module: Any, state: Any) -> list[torch.Size]:
    """A quantized module's loader takes weights of any shape, without a word."""
    is_quantized = any(cls.__module__.startswith("torch.ao.nn.") for cls in type(module).__mro__)
    return [tensor.shape for tensor in composite.packed_tensors(state)] if is_quantized else []


class _Outcome(NamedTuple):
    unexpected: list[str]
    errors: list[str]
    # Keys that the loader made for its submodules, whose loaders `load_state_dict` would run next.
    passed_on: set[str]


class Load(NamedTuple):
    """Entries for one module's loader, by their names in that module."""

    module: Any
    entries: dict[str, Any]
    version: int

    def run(self) -> None:
        """Call it once the module's other tensors are written: the loader gets those back."""
        if self.entries.keys() == {EXTRA_STATE} and not _takes_over_loading(self.module):
            # torch's own loader would also rewrite tensors that are to be left alone.
            self.module.set_extra_state(self.entries[EXTRA_STATE])
        elif errors := self._run_on(self.module).errors:
            raise RuntimeError("\n".join(errors))

    def rejected(self) -> list[str]:
        """The entries that the loader does not take, found by trying them on a stand-in."""
        stand_in = _stand_in(self.module)
        try:
            unexpected, errors, passed_on = self._run_on(stand_in)
            if passed_on:
                # It may supply defaults, whatever the entries are.
                passed_on -= self._replace(entries={})._run_on(_stand_in(self.module)).passed_on
        except Exception:
            return list(self.entries)
        loaded = {**stand_in._parameters, **stand_in._buffers}
        misfits = [
            name
            for name, value in self.entries.items()
            if name in unexpected
            or (loaded.get(name) is not None and loaded[name].shape != value.shape)
        ]
        return misfits or (list(self.entries) if errors or passed_on else [])

    def _run_on(self, module: Any) -> _Outcome:
        state: dict[str, Any] = {}
        module._save_to_state_dict(state, "", False)
        state.update(self.entries)
        given = set(state)
        unexpected: list[str] = []
        errors: list[str] = []
        metadata = {"version": self.version}
        module._load_from_state_dict(state, "", metadata, True, [], unexpected, errors)
        passed_on = {k for k in state.keys() - given if k.partition(".")[0] in module._modules}
        return _Outcome(unexpected, errors, passed_on)


def _stand_in(module: Any) -> Any:
    """A module like this one, with parameters and buffers that a trial may overwrite."""
    stand_in = object.__new__(type(module))
    parameters, buffers = module._parameters, module._buffers
    vars(stand_in).update(
        vars(module),
        _parameters={k: p if p is None else _spare(p) for k, p in parameters.items()},
        _buffers={k: b if b is None else b.clone() for k, b in buffers.items()},
    )
    return stand_in


def _spare(parameter: Tensor) -> Tensor:
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
