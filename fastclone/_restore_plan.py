"""What a restore reads, and the writes that it gathers before it makes any."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from . import _graph
from ._adapters import stock, wrappers
from ._graph import item_name, join
from ._holes import Filler
from ._pairing import Pair, Problem
from ._update import Commit, Update, raise_if_any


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
    path: str
    target: Any
    # Still made of the snapshot's own objects, and of `filler`'s stand-ins for them.
    state: Any
    filler: Filler
    # By `id`, the snapshot's objects in whose place the target keeps its own.
    links: dict[int, Any]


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
        members = dict(_counterparts(self.restored)) if self.loads else {}
        holders = {key: live for key, live in members.items() if not isinstance(live, Tensor)}
        commits: list[Commit] = []
        for path, target, state, filler, links in self.loads:
            # A scheduler keeps the tensors that it is given. Another loader may read them, which
            # it would do before they are restored.
            live = members if isinstance(target, LRScheduler) else holders
            stand_ins = filler.with_stand_ins(live | links) | filler.borrowed
            what = "what was dropped from it cannot be kept: let drop= select all of it"
            raise_if_any([(join(path, at), what) for at in filler.unfilled(state, stand_ins)])
            thawed = self.contents.thaw(state, stand_ins=stand_ins)
            commits.append(functools.partial(target.load_state_dict, thawed))
        return commits

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.commits.append(functools.partial(action, *arguments))

    def dropped(self, holder: object, keys: Iterable[Any]) -> set[Any]:
        """Those of a holder's keys, indices or attributes whose values were dropped."""
        holes = self.contents.holes.get(id(holder), ())
        return {key for n, key in enumerate(keys) if item_name(n, key) in holes}


def _counterparts(restored: list[tuple[Any, Any]]) -> Iterator[tuple[int, Any]]:
    """By the `id` of each, and of each module and tensor in a module, what it is restored into."""
    pending, seen = list(restored), set()
    while pending:
        saved, target = pending.pop()
        if saved is None or target is None or id(saved) in seen:
            continue
        seen.add(id(saved))
        if not isinstance(saved, nn.Module) or not isinstance(target, nn.Module):
            yield id(saved), target
            continue
        if wrappers.wraps_a_module(type(saved)):
            yield id(saved), target
        saved, target = wrappers.unwrap(saved), wrappers.unwrap(target)
        yield id(saved), target
        for registry in stock.REGISTRIES:
            ours = dict(getattr(target, registry).items())
            pending += ((part, ours.get(name)) for name, part in getattr(saved, registry).items())
