"""Non-persistent buffers in an in-place call. Most are caches that their module manages.

A cache such as a rotary table goes with plain attributes that describe it, such as the length that
it was computed for. A target must never be left with one but not the other.
"""

from __future__ import annotations

import functools
import numbers
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import _graph
from .._graph import ABSENT, bytecode, is_a, join, modules, overlap
from .._internals import autograd, classes, forks, loading, memory, torch_nn
from .operators import same_values
from .state import ModuleState, lineage

Action = Callable[[], object]

# A longer container is data of the module's, and no description of a cache.
_LONGEST_KEY = 16


def differing_attributes(target: nn.Module, source: nn.Module) -> list[str]:
    """The plain attributes that would arrive with a cache, and that differ.

    Tensors are taken to differ, since comparing them would wait for the device.
    """
    ours, theirs = vars(target), vars(source)
    names = ours.keys() | theirs.keys() if type(target) is type(source) else ours.keys() & theirs
    return [
        name
        for name in names - torch_nn.MODULE_FIELDS
        if (old := ours.get(name, ABSENT)) is not (new := theirs.get(name, ABSENT))
        if _is_data(old) and _is_data(new) and (_tensors_in(old) or _tensors_in(new) or old != new)
        if (_is_number(old) and _is_number(new) and new is not ABSENT)
        or _is_key(name, target, source)
    ]


def _is_number(value: Any) -> bool:
    if is_a(value, tuple):
        return all(map(_is_number, value))
    return value is None or value is ABSENT or is_a(value, (numbers.Number, Tensor))


def _is_data(value: Any) -> bool:
    if is_a(value, Tensor):
        # One that is being trained is a weight, which an optimizer knows by its identity.
        return not (value.requires_grad and autograd.is_leaf(value))
    if type(value) in (tuple, list, dict):
        return len(value) <= _LONGEST_KEY and all(map(_is_data, _graph.values_of(value)))
    return _graph.is_value(value) or _is_number(value)


def _tensors_in(value: Any) -> list[Tensor]:
    if type(value) in (tuple, list, dict):
        return [tensor for item in _graph.values_of(value) for tensor in _tensors_in(item)]
    return [value] if is_a(value, Tensor) else []


def _is_key(name: str, *sides: nn.Module) -> bool:
    """Whether the code that manages a cache assigns it too: a string, a type, a late attribute."""
    caches = [cache for module in sides for cache in loading.non_persistent(module)]
    return any(
        any(_is_among(cache, assigned) for cache in caches) and _is_among(name, assigned)
        for assigned in map(_assigned_by, classes.bases_of(type(sides[0])))
    )


@classes.per_class
def _assigned_by(cls: type) -> tuple[str, ...]:
    return tuple({name for method in bytecode.methods_of(cls) for name in method.assigned})


def _is_among(name: str, assigned: tuple[str, ...]) -> bool:
    # With a prefix too, as in `setattr(self, f"{layer}_length", length)`.
    return any(name == one or name.endswith("_" + one.lstrip("_")) for one in assigned)


def _registers_buffers_late(cls: type) -> bool:
    methods = (method for base in classes.bases_of(cls) for method in bytecode.methods_of(base))
    return any(m.attributes & {"register_buffer", "Buffer"} for m in methods)


def _can_be_read(value: Any) -> bool:
    return not any(
        nn.parameter.is_lazy(t) or t.is_meta or memory.is_freed(t) for t in _tensors_in(value)
    )


class Caches:
    """Plans how the non-persistent buffers of a source module arrive. Writes nothing."""

    def __init__(
        self, ours: ModuleState, theirs: ModuleState, is_ignored: Callable[[str], bool]
    ) -> None:
        self._ours, self._theirs, self._is_ignored = ours, theirs, is_ignored
        # They replace buffers and attributes.
        self.actions: list[Action] = []
        # The names that the actions see to.
        self.replaced: set[str] = set()
        # The buffers that attributes arrive with, and that so cannot be averaged.
        self.copied: set[str] = set()
        # For each buffer that is to be written in place, what plans to replace it instead.
        self.alternatives: dict[str, Callable[[], Action]] = {}
        # By the `id` of a source's tensor, so that ties arrive too.
        self._copies: dict[int, Tensor] = {}
        by_owner = defaultdict(list)
        for name in sorted(ours.non_persistent | (theirs.non_persistent - ours.values.keys())):
            if not is_ignored(name):
                by_owner[ours.owner_of(name)].append(name.rpartition(".")[2])
        for owner, names in by_owner.items():
            target, source = ours.modules.get(owner), theirs.modules.get(owner)
            if target is not None and source is not None and target is not source:
                self._add(owner, target, source, names)

    def _add(self, owner: str, target: Any, source: Any, names: list[str]) -> None:
        planned, in_place = len(self.actions), {}
        for local in names:
            name = join(owner, local)
            old, new = self._ours.values.get(name), self._theirs.values.get(name)
            if old is new or not _can_be_read(new):
                continue
            replace = functools.partial(self._replacement, owner, local, old, new)
            if old is not None and new is not None and old.shape == new.shape:
                in_place[name] = old, new
                self.alternatives[name] = replace
            elif new is not None or local in modules.registries(source)[1]:
                self.actions.append(replace())
                self.replaced.add(name)
            elif _registers_buffers_late(type(source)):
                self.actions.append(functools.partial(loading.remove_buffer, target, local))
                self.replaced.add(name)
        attributes = differing_attributes(target, source)
        if attributes and (len(self.actions) > planned or any(map(_changes, in_place.values()))):
            self.copied.update(in_place)
            for local in attributes:
                self._carry(owner, local, target, source)

    def _replacement(self, owner: str, local: str, old: Any, new: Any) -> Action:
        module = self._ours.modules[owner]
        copy = self._copy(owner, old, new)
        return functools.partial(loading.put_non_persistent, module, local, copy)

    def _carry(self, owner: str, local: str, target: Any, source: Any) -> None:
        name, own = join(owner, local), vars(target)
        old, new = own.get(local), vars(source).get(local, ABSENT)
        is_registered = name in self._ours.values or name in self._theirs.values
        if is_registered or self._is_ignored(name) or not _can_be_read(new):
            return
        if self._weights.find(old) is not None:
            return  # A view of a weight follows it.
        if new is ABSENT:
            self.actions.append(functools.partial(own.pop, local, None))
        else:
            copy = self._copy(owner, old, new)
            self.actions.append(functools.partial(own.__setitem__, local, copy))

    def _copy(self, owner: str, old: Any, new: Any) -> Any:
        """Converted as the weights around it are."""
        if type(new) in (tuple, list):
            return type(new)(self._copy(owner, None, item) for item in new)
        if type(new) is dict:
            return {key: self._copy(owner, None, item) for key, item in new.items()}
        if is_a(new, Tensor) and id(new) not in self._copies:
            like = old if is_a(old, Tensor) and not old.is_meta else new
            device = self._converted(owner, new.device) or like.device
            dtype = self._converted(owner, new.dtype) if new.is_floating_point() else None
            if not self._conversions and like.is_floating_point() and new.is_floating_point():
                dtype = like.dtype
            with memory.ordinary_tensors():
                self._copies[id(new)] = new.detach().to(device, dtype, copy=True)
        return self._copies.get(id(new), new)

    def _converted(self, owner: str, kind: object) -> Any:
        found = (self._conversions.get((path, kind)) for path in lineage(owner))
        return next((conversion for conversion in found if conversion is not None), None)

    @forks.cached_property
    def _conversions(self) -> dict[tuple[str, object], Any]:
        """For each path, the target's device or type for those of the source's parameters."""
        found: dict[tuple[str, object], Any] = {}
        for name, old in self._ours.parameters.items():
            if (new := self._theirs.parameters.get(name)) is not None:
                for path in lineage(name):
                    found.setdefault((path, new.device), old.device)
                    if old.is_floating_point():
                        found.setdefault((path, new.dtype), old.dtype)
        return found

    @forks.cached_property
    def _weights(self) -> overlap.Atlas[str]:
        values, caches = self._ours.values, self._ours.non_persistent
        return overlap.Atlas((value, name) for name, value in values.items() if name not in caches)


def _changes(pair: tuple[Tensor, Tensor]) -> bool:
    old, new = pair
    return not (_can_be_read(old) and same_values(old, new))
