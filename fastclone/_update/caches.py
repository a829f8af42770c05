"""Non-persistent buffers in an in-place call. Most are caches that their module manages.

A cache such as a rotary table goes with plain attributes that describe it, such as the length that
it was computed for. A target must never be left with one but not the other.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._graph import is_a, join, modules, overlap
from .._internals import forks, loading, memory, torch_nn
from .operators import same_values
from .state import ModuleState, lineage

Action = Callable[[], object]

_ABSENT: Any = object()
_NUMBERS = frozenset({type(None), bool, int, float, complex, torch.dtype})


def differing_attributes(target: nn.Module, source: nn.Module) -> list[str]:
    """The plain numbers that differ, and the plain tensors, which would take a wait to compare."""
    ours, theirs = vars(target), vars(source)
    names = ours.keys() | theirs.keys() if type(target) is type(source) else ours.keys() & theirs
    return [
        name
        for name in names - torch_nn.MODULE_FIELDS
        if (old := ours.get(name, _ABSENT)) is not (new := theirs.get(name, _ABSENT))
        if _is_plain(old) and _is_plain(new)
        if _holds_tensor(old) or _holds_tensor(new) or old != new
    ]


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_plain, value))
    return type(value) in _NUMBERS or value is _ABSENT or is_a(value, Tensor)


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if type(value) is tuple else is_a(value, Tensor)


def _can_be_read(value: Any) -> bool:
    if not is_a(value, Tensor):
        return type(value) is not tuple or all(map(_can_be_read, value))
    return not (nn.parameter.is_lazy(value) or value.is_meta or memory.is_freed(value))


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
            elif loading.registers_buffers_late(type(source)):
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
        old, new = own.get(local), vars(source).get(local, _ABSENT)
        is_registered = name in self._ours.values or name in self._theirs.values
        if is_registered or self._is_ignored(name) or not _can_be_read(new):
            return
        if self._weights.find(old) is not None:
            return  # A view of a weight follows it.
        if new is _ABSENT:
            self.actions.append(functools.partial(own.pop, local, None))
        else:
            copy = self._copy(owner, old, new)
            self.actions.append(functools.partial(own.__setitem__, local, copy))

    def _copy(self, owner: str, old: Any, new: Any) -> Any:
        """Converted as the weights around it are."""
        if type(new) is tuple:
            return tuple(self._copy(owner, None, item) for item in new)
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
