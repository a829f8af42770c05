"""What a restore reads, and the writes that it gathers before it makes any."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from torch import nn

from . import _graph
from ._graph import item_name
from ._pairing import Pair, Problem
from ._update import Commit, Update


class Thaw(Protocol):
    def __call__(self, part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
        """Copies a part of a snapshot. `stand_ins` replace the objects with their `id`s."""


class Contents(NamedTuple):
    value: Any
    # Where a None in it stands for something that was dropped.
    holes: _graph.Holes
    thaw: Thaw

    def update_of(self, target: nn.Module, saved: Any, **settings: Any) -> Update:
        """The update of a module from `saved`, which is `value` or a part of it."""
        return Update(target, saved, holes=self.holes, thaw=self.thaw, **settings)


class Load(NamedTuple):
    target: Any
    # Still made of the snapshot's own objects.
    state: Any
    stand_ins: dict[int, Any]


@dataclasses.dataclass
class Plan:
    """What a restore will do. Making it writes nothing."""

    contents: Contents
    # Calls of `load_state_dict`. These may refuse, so they go first.
    loads: list[Load] = dataclasses.field(default_factory=list)
    commits: list[Commit] = dataclasses.field(default_factory=list)
    # Tensors outside any module.
    pairs: list[Pair] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # Each of the snapshot's objects that is restored, with its target.
    restored: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def thawed_loads(self) -> list[Commit]:
        """A state may reach other members of the group, which must stay the real ones."""
        live = dict(_counterparts(self.restored)) if self.loads else {}
        thaw = self.contents.thaw
        return [
            functools.partial(target.load_state_dict, thaw(state, stand_ins=live | stand_ins))
            for target, state, stand_ins in self.loads
        ]

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.commits.append(functools.partial(action, *arguments))

    def dropped(self, holder: object, keys: Iterable[Any]) -> set[Any]:
        """Those of a holder's keys, indices or attributes whose values were dropped."""
        holes = self.contents.holes.get(id(holder), ())
        return {key for n, key in enumerate(keys) if item_name(n, key) in holes}


def _counterparts(restored: list[tuple[Any, Any]]) -> Iterator[tuple[int, Any]]:
    for saved, target in restored:
        yield id(saved), target
        if isinstance(saved, nn.Module) and isinstance(target, nn.Module):
            ours = dict(target.named_modules())
            yield from ((id(m), ours[name]) for name, m in saved.named_modules() if name in ours)
