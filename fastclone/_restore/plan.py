"""What a restore reads, and the writes that it gathers before it makes any."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from .._graph import objects as _graph
from .._graph.objects import item_name, join
from .._internals import classes as stock
from .._internals import forks as _forks
from .._internals import wrappers
from .._select import Selector
from .._update.run import Update
from .dropped import Filler


class Thaw(Protocol):
    def __call__(self, part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
        """Copies a part of a snapshot. `stand_ins` replace the objects with their `id`s."""


class Contents(NamedTuple):
    value: Any
    # Where a None in it stands for something that was dropped.
    holes: _graph.Holes
    thaw: Thaw
    # By the `id` of a module in it, the submodules' attributes that hold an optimizer or a
    # scheduler, as far as they have been looked for. None if it has no optimizer at all.
    holders: dict[int, list[tuple[str, str]]] | None


class Load(NamedTuple):
    path: str
    target: Any
    # Still made of the snapshot's own objects, and of `filler`'s stand-ins for them.
    state: Any
    filler: Filler
    # By `id`, the snapshot's objects in whose place the target keeps its own.
    links: dict[int, Any]


class Plan:
    """What a restore will do. Making it writes nothing."""

    def __init__(self, target: object, contents: Contents, skip: Selector | None) -> None:
        self.contents = contents
        self.update = Update(target, skip=skip, holes=contents.holes, thaw=contents.thaw)
        self.problems = self.update.problems
        self.loads: list[Load] = []
        # By its `id`, each of the snapshot's objects that is restored, with its target.
        self.restored: dict[int, tuple[Any, Any]] = {}

    @_forks.cached_property
    def counterparts(self) -> dict[int, Any]:
        """Ask only once the whole group is `restored`."""
        return dict(_counterparts(self.restored.values()))

    def has_module(self) -> bool:
        return any(isinstance(target, nn.Module) for _, target in self.restored.values())

    def thaw_loads(self) -> None:
        """A state may reach other members of the group, which must stay the real ones."""
        for path, target, state, filler, links in self.loads:
            members = self.counterparts
            # A scheduler keeps the tensors that it is given. Another loader may read them, which
            # it would do before they are restored.
            if not isinstance(target, LRScheduler):
                members = {k: live for k, live in members.items() if not isinstance(live, Tensor)}
            thawed = self.thaw(path, state, filler, members | links)
            self.update.first.append(functools.partial(target.load_state_dict, thawed))

    def thaw(self, path: str, state: Any, filler: Filler, links: dict[int, Any]) -> Any:
        stand_ins = filler.with_stand_ins(links) | filler.borrowed
        what = "what was dropped from it cannot be kept: let drop= select all of it"
        self.problems += ((join(path, at), what) for at in filler.unfilled(state, stand_ins))
        return self.contents.thaw(state, stand_ins=stand_ins)

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.update.last.append(functools.partial(action, *arguments))

    def dropped(self, holder: object, keys: Iterable[Any]) -> set[Any]:
        """Those of a holder's keys, indices or attributes whose values were dropped."""
        holes = self.contents.holes.get(id(holder))
        return {key for n, key in enumerate(keys) if item_name(n, key) in holes} if holes else set()


def _counterparts(restored: Iterable[tuple[Any, Any]]) -> Iterator[tuple[int, Any]]:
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
