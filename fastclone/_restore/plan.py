"""What a restore reads, and the writes that it gathers before it makes any."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor, nn

from .. import _graph
from .._graph import ABSENT, interface, item_name, join, modules
from .._internals import forks, wrappers
from .._update.members import Stored
from .._update.run import Update
from .._update.skip import Skip
from .dropped import Filler


class CopyOut(Protocol):
    def __call__(self, part: Any, *, stand_ins: dict[int, Any] | None = None) -> Any:
        """Copies a part of a snapshot. `stand_ins` replace the objects with their `id`s."""


class Contents(NamedTuple):
    value: Any
    # Where a None in it stands for something that was dropped.
    dropped_places: _graph.DroppedPlaces
    copy_out: CopyOut
    # By the `id` of a module in it, its submodules' attributes that hold something which is
    # restored with it, as far as they have been looked for. None if there is no such thing.
    holders: dict[int, list[tuple[str, str]]] | None
    # By `id`, for each member that is the process's own and so cannot be copied: a part of it that
    # holds its state, and a copy of that part.
    global_state: dict[int, tuple[Any, Any]]

    def stored(self, part: Any) -> Stored:
        return Stored(part, self.dropped_places, self.copy_out)


class Load(NamedTuple):
    path: str
    target: Any
    # Still made of the snapshot's own objects, and of `filler`'s stand-ins for them.
    state: Any
    filler: Filler
    # By `id`, the snapshot's objects in whose place the target keeps its own.
    links: dict[int, Any]
    # A loader may otherwise read the tensors that it is given, before those are restored.
    keeps_tensors: bool = False


class _Helper(Protocol):
    def __init__(self, plan: Plan) -> None: ...
    def finish(self) -> None: ...


_AnyHelper = TypeVar("_AnyHelper", bound=_Helper)


class Plan:
    """What a restore will do. Making it writes nothing."""

    def __init__(
        self,
        contents: Contents,
        skip: Skip | None,
        add: Callable[[Plan, str, Any, Any], None],
    ) -> None:
        self._add = add
        self._helpers: dict[type, Any] = {}
        self.contents = contents
        self.update = Update(skip=skip)
        self.problems = self.update.problems
        self.loads: list[Load] = []
        # By its `id`, each of the snapshot's objects that is restored, with its target.
        self.restored: dict[int, tuple[Any, Any]] = {}

    @forks.cached_property
    def counterparts(self) -> dict[int, Any]:
        """Ask only once the whole group is `restored`."""
        return dict(_counterparts(self.restored.values()))

    def has_module(self) -> bool:
        return any(isinstance(target, nn.Module) for _, target in self.restored.values())

    def add(self, path: str, live: Any, saved: Any) -> None:
        """Plans the restore of a member of any kind."""
        self._add(self, path, live, saved)

    def add_state(self, path: str, live: Any, saved: Any) -> set[str]:
        """As `copy_into` would. Returns the paths in it that are skipped."""
        return self.update.add(path, live, self.contents.stored(saved))

    def add_tensor(self, path: str, live: Any, saved: Any) -> None:
        self.update.add_tensors(lambda: [path], [live], [saved])

    def helper(self, cls: type[_AnyHelper]) -> _AnyHelper:
        """The one of its class that an adapter has for this restore."""
        if cls not in self._helpers:
            self._helpers[cls] = cls(self)
        found: _AnyHelper = self._helpers[cls]
        return found

    def load_of(self, path: str, live: Any, saved: Any) -> Load:
        """`saved` is an object like `live`, or a state dict."""
        filler = Filler(self.contents.dropped_places)
        if not is_same_kind(live, saved):
            state = (
                filler.filled(saved, live.state_dict()) if self.contents.dropped_places else saved
            )
            return Load(path, live, state, filler, {})
        # Its state may reach its optimizer or model, which must stay the real ones.
        ours = _graph.named_parts(live)
        links = {
            id(value): ours[name]
            for name, value, _ in _graph.parts(saved)
            if name in ours and isinstance(value, (nn.Module, *interface.referred_to))
        }
        state = filler.filled(saved, live).state_dict()
        return Load(path, live, state, filler, links | {id(saved): live})

    def finish(self) -> None:
        """Call it once the whole group is in the plan."""
        while self._helpers:
            self._helpers.popitem()[1].finish()
        for path, live, state, filler, links, keeps_tensors in self.loads:
            members = {} if _is_plain_data(state) else self.counterparts
            if not keeps_tensors:
                members = {key: m for key, m in members.items() if not isinstance(m, Tensor)}
            state = self.copy_out(path, state, filler, members | links)
            self.update.first.append(functools.partial(live.load_state_dict, state))

    def copy_out(self, path: str, state: Any, filler: Filler, links: dict[int, Any]) -> Any:
        stand_ins = filler.with_stand_ins(links) | filler.borrowed
        what = "what was dropped from it cannot be kept: let drop= select all of it"
        self.problems += ((join(path, at), what) for at in filler.unfilled(state, stand_ins))
        return self.contents.copy_out(state, stand_ins=stand_ins)

    def later(self, action: Callable[..., Any], *arguments: Any) -> None:
        self.update.last.append(functools.partial(action, *arguments))

    def dropped(self, holder: object, keys: Iterable[Any]) -> set[Any]:
        """Those of a holder's keys, indices or attributes whose values were dropped."""
        dropped_places = self.contents.dropped_places.get(id(holder))
        return (
            {key for n, key in enumerate(keys) if item_name(n, key) in dropped_places}
            if dropped_places
            else set()
        )


def is_same_kind(live: Any, saved: Any) -> bool:
    """By name, since a notebook makes a class anew each time that its cell runs."""
    return type(live).__qualname__ == type(saved).__qualname__


def can_load(live: Any, saved: Any) -> bool:
    """Whether `Plan.load_of` takes the two."""
    has_state = is_same_kind(live, saved) or isinstance(saved, dict)
    return has_state and hasattr(live, "load_state_dict")


def _is_plain_data(state: Any) -> bool:
    """As a scheduler's mostly is. It then refers to no other member."""
    found = _graph.reach([state], _graph.values_of)
    return all(type(obj) in (dict, list, tuple) or _graph.is_value(obj) for obj in found)


def _counterparts(restored: Iterable[tuple[Any, Any]]) -> Iterator[tuple[int, Any]]:
    """By the `id` of each, and of each module and tensor in a module, what it is restored into."""
    for saved, live in restored:
        yield id(saved), live
        if isinstance(saved, nn.Module) and isinstance(live, nn.Module):
            for old, new, *_ in _graph.walk_pairs(saved, live, parts_of=_registered):
                if new is not None and new is not ABSENT:
                    yield id(old), new
                    yield id(wrappers.unwrap(old)), wrappers.unwrap(new)


def _registered(obj: Any) -> list[_graph.Part]:
    tables = modules.registries(wrappers.unwrap(obj)) if isinstance(obj, nn.Module) else ()
    return [(name, v, True) for table in tables for name, v in table.items() if v is not None]
