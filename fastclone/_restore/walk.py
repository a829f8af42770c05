"""The paired walk: finds each saved object's counterpart, and what must be put in which place."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import deque
from collections.abc import Callable, Collection, Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _graph
from .._graph import ABSENT, closures, is_a, item_name, overlap
from .._graph.kind import kind_of
from .._internals import autograd, classes, handles, wrappers
from .._write import tables
from .._write.names import joined
from .._write.plan import Pairs, Plan
from .contents import Contents
from .pending import PendingCopies, PendingTuple, fits


class Scope(NamedTuple):
    """The rules that apply at the walk's current place."""

    # Whether only containers and records lie between this place and the group that the caller
    # passed.
    is_group: bool = False
    # Whether the tensors here are written in place wherever they fit, as an optimizer's are.
    owns_tensors: bool = False
    # Whether a group's tensors are written in place where they fit, with no other optimizer rule.
    takes_tensors: bool = False
    # Whether a loader at or above this place may resize its tensors.
    has_loader: bool = False
    # Given a key and a new tensor, converts the tensor to the dtype and device that it needs here.
    convert: Callable[[Any, Tensor], Tensor] | None = None


# Takes the place of `Walk.counterpart` in a container with rules of its own. Returning ABSENT
# leaves an entry out.
Matcher = Callable[[Any, Any, Scope, Any], Any]

_PLAIN = (*tables.MUTABLE, tuple)

Step = Callable[["Walk", Any, Any, Scope], None]


class Walk:
    """Pairs the target with the snapshot. It writes nothing itself, and only adds to the plan.

    The queues are taken in order, so that an object is first met in the place that says most about
    it: a weight under its own name, and a parameter before the state that is filed under it.
    """

    def __init__(self, plan: Plan, path: str, contents: Contents, enter: Step) -> None:
        """`enter` pairs the parts of an object and its counterpart."""
        self.plan, self.contents, self._enter = plan, contents, enter
        self.dropped_places = contents.source.dropped_places
        # By `id`, the counterpart of each saved object, and each live object that is one.
        self.links: dict[int, Any] = {}
        self.taken: dict[int, Any] = {}
        self.pending = PendingCopies(self.links, contents.source)
        self.modules: deque[tuple[Step, Any, Any, Scope]] = deque()
        self.others, self.optimizers, self.keyed = (self.modules.copy() for _ in range(3))
        self._writes = self._new_pairs(plan.buffers)
        # The containers that may have changed, what each is to hold, and the keys that stay.
        self._refills: list[tuple[Any, Any, Collection[Any]]] = []
        self._assignments: list[tuple[Callable[[Any], object], Any]] = []
        self._problems: list[tuple[Any, str, str]] = []
        self._path, self._paths = path, {id(None): ""}
        self._search = _graph.walk(contents.source.value)
        # Whether the target is the very run that the snapshot was taken of.
        self.is_same_run = False
        # False where optimizers are restored without their model.
        self.writes_weights = False
        # The (live, saved) objects that have loaders, and the modules that override `train`.
        self.loaders: list[tuple[Any, Any]] = []
        self.with_modes: list[nn.Module] = []
        # (holder, name, live, saved) for each member that is given in another form than it was
        # saved in.
        self.other_forms: list[tuple[Any, str, Any, Any]] = []

    def run(self) -> None:
        queues = self.modules, self.others, self.optimizers, self.keyed
        while queue := next(filter(None, queues), None) or self._new_containers():
            step, live, saved, scope = queue.popleft()
            step(self, live, saved, scope)

    def _new_containers(self) -> deque[tuple[Step, Any, Any, Scope]]:
        """Gives each plain container that has found no counterpart an empty one, to be filled."""
        for saved, scope in self.pending.take_containers():
            if id(saved) not in self.links:
                self.link(live := type(saved)(), saved)
                self.others.append((self._enter, live, saved, scope))
        return self.others

    def finish(self) -> None:
        """Makes the copies that are needed, and leaves the refills with the plan."""
        self.plan.problems += (
            (self.path_of(saved, name), what) for saved, name, what in self._problems
        )
        if self.plan.problems:
            return
        final = self.pending.copy_all(self.plan.all_pairs())
        for container, wanted, kept in self._refills:
            if type(wanted) is dict:
                contents: Any = {final(key): final(value) for key, value in wanted.items()}
            else:
                contents = list(map(final, wanted))
            self.plan.later(_refill, container, contents, kept)
        for assign, value in self._assignments:
            self.plan.later(assign, final(value))

    def close(self) -> None:
        """Breaks the cycle with the plan, which would keep both sides alive."""
        del self.plan, self._writes

    def complain(self, saved: Any, name: str, what: str) -> None:
        """Notes a problem with the part called `name` in the snapshot's object `saved`."""
        self._problems.append((saved, name, what))

    def path_of(self, saved: Any, name: str = "") -> str:
        """The path of a saved object. The search runs on demand, and only as far as it must."""
        while id(saved) not in self._paths and (found := next(self._search, None)):
            self._paths[id(found[1])] = wrappers.without_wrappers(found[0])
        return joined(self._path, joined(self._paths.get(id(saved), ""), name))

    def link(self, live: Any, saved: Any) -> None:
        self.links[id(saved)], self.taken[id(live)] = live, saved

    def is_at_its_root(self) -> bool:
        """Whether the current object is the only one that the walk has met."""
        return len(self.links) == 1 and not (self.modules or self.others or self.pending)

    def _new_pairs(self, among: list[Pairs]) -> Pairs:
        sources: list[Any] = []
        among.append(Pairs([], sources, functools.partial(map, self.path_of, sources)))
        return among[-1]

    def write(self, live: list[Any], saved: list[Any], all_ordinary: bool = False) -> None:
        self.plan.all_ordinary &= all_ordinary
        self._writes.targets.extend(live)
        self._writes.sources.extend(saved)

    def counterpart(self, live: Any, saved: Any, scope: Scope, key: Any = None) -> Any:
        """What is to stand in a place that has `live` now, and has `saved` in the snapshot."""
        cls = type(saved)
        if live is saved:
            return live
        may_lack_items = cls is tuple and self.dropped_places
        if (_graph.is_value(saved) and not may_lack_items) or handles.is_handle(cls):
            return live if _is_same_value(live, saved) else saved
        if issubclass(cls, nn.Module) and is_a(live, nn.Module):
            # The target keeps its own wrappers, whatever the snapshot has.
            inner, old = wrappers.unwrap(live), wrappers.unwrap(saved)
            if inner is not live or old is not saved:
                if self.counterpart(inner, old, scope) is inner:
                    self.links.setdefault(id(saved), live)
                    return live
                return self.pending.of(saved, live, scope, key)
        if (known := self.links.get(id(saved), ABSENT)) is not ABSENT:
            return known
        if id(saved) in self.contents.shared and not issubclass(cls, (nn.Module, Tensor)):
            return saved if live is ABSENT else live
        if issubclass(cls, tuple):
            return self._tuple(live, saved, scope)
        if id(live) in self.taken or id(live) in self.contents.shared:
            return self.pending.of(saved, live, scope, key)
        if issubclass(cls, Tensor) or overlap.is_array(saved):
            is_own = scope.owns_tensors or (scope.is_group and scope.takes_tensors)
            is_own = is_own or self.contents.originals.include(live, saved)
            if fits(live, saved) and (is_own or _is_trained(live)):
                return self.pair_block(live, saved, scope)
        elif _graph.is_like(live, saved) and not issubclass(cls, closures.CAPTURING):
            if _is_immutable(cls) and not (scope.is_group and dataclasses.is_dataclass(cls)):
                return self._immutable(live, saved, scope)
            if can_refill(cls):
                self.link(live, saved)
                queue = self.modules if issubclass(cls, nn.Module) else self.others
                queue.append((self._enter, live, saved, scope))
                return live
        return self.pending.of(saved, live, scope, key)

    def pair_block(self, live: Any, saved: Any, scope: Scope, is_weight: bool = False) -> Any:
        """Pairs a tensor or an array that is written in place."""
        self.link(live, saved)
        if is_a(live, Tensor):
            is_weight = scope.owns_tensors and (is_weight or isinstance(live, nn.Parameter))
            if is_weight and not self.writes_weights:
                return live
            self.write([live], [saved])
            if (
                not live.requires_grad
                and type(live) is Tensor
                and all(map(autograd.is_bare, (live, saved)))
            ):
                return live
        self.others.append((self._enter, live, saved, scope))
        return live

    def _tuple(self, live: Any, saved: tuple[Any, ...], scope: Scope) -> Any:
        ours = dict(enumerate(live)) if is_a(live, tuple) else {}
        items = self._items(ours, saved, saved, scope)
        return PendingTuple(saved, items, live if _graph.is_like(live, saved) else None)

    def _immutable(self, live: Any, saved: Any, scope: Scope) -> Any:
        """The live immutable object if it is equal or all of its parts stay. Otherwise a copy."""
        if not (dataclasses.is_dataclass(saved) or closures.is_holder(saved)):
            return (
                live if _is_same_value(live, saved) else self.pending.of(saved, live, scope, None)
            )
        self.link(live, saved)
        ours, theirs = _graph.named_parts(live), _graph.named_parts(saved)
        dropped = self.dropped_places.get(id(saved), ())
        scope = scope._replace(is_group=False)
        if ours.keys() == theirs.keys() and all(
            name in dropped or _is_live(self.counterpart(ours[name], part, scope), ours[name])
            for name, part in theirs.items()
        ):
            return live
        del self.links[id(saved)], self.taken[id(live)]
        return self.pending.of(saved, live, scope, None)

    def _items(
        self,
        ours: dict[int, Any],
        saved: Any,
        items: Any,
        scope: Scope,
        pair: Matcher | None = None,
    ) -> list[Any]:
        dropped, wanted = self.dropped_places.get(id(saved), ()), []
        for position, item in enumerate(items):
            held = ours.get(position, ABSENT)
            if str(position) in dropped or stays(item) or _is_kept(held, item):
                wanted += [held] if held is not ABSENT else [] if stays(item) else [None]
            else:
                wanted.append((pair or self.counterpart)(held, item, scope, position))
        return wanted + [held for at, held in ours.items() if at >= len(items) and _is_kept(held)]

    def pair_items(self, live: Any, saved: Any, scope: Scope, pair: Matcher | None = None) -> None:
        """Pairs the items of two lists, deques, sets or dicts."""
        ours, theirs = tables.contents_of(live), tables.contents_of(saved)
        # An optimizer's integers may be the `id`s of its parameters.
        is_literal = id(saved) not in self.dropped_places and not scope.owns_tensors
        if is_literal and _are_plain(theirs) and _are_plain(ours):
            if ours != theirs or _types_in(ours) != _types_in(theirs):
                self._refills.append((live, theirs, ()))
        elif type(theirs) is dict:
            self.pair_entries(live, saved, ours, theirs, scope, (), pair)
        elif is_a(saved, set):
            self._refill(live, [self._key(item, live, scope) for item in theirs], ())
        elif not tables.holds(live, list(map(self.links.get, map(id, theirs), theirs))):
            self._refill(live, self._items(dict(enumerate(ours)), saved, theirs, scope, pair), ())

    def pair_entries(
        self,
        table: Any,
        holder: Any,
        ours: dict[Any, Any],
        theirs: Mapping[Any, Any],
        scope: Scope,
        kept: Container[Any] = (),
        pair: Matcher | None = None,
    ) -> None:
        """Plans to refill `table` with the counterparts of the entries of the snapshot's `holder`.

        The entries whose keys are `kept` stay as they are, and so do those that were dropped.
        """
        dropped = self.dropped_places.get(id(holder), ())
        wanted, staying = {}, set()
        for position, (key, value) in enumerate(theirs.items()):
            own_key = key if type(key) is str else self._key(key, ours, scope)
            held = ours.get(own_key, ABSENT)
            if (
                key in kept
                or stays(value)
                or _is_kept(held, value)
                or (dropped and item_name(position, key) in dropped)
            ):
                if held is not ABSENT:
                    wanted[own_key] = held
                    staying.add(own_key)
            elif (found := (pair or self.counterpart)(held, value, scope, key)) is not ABSENT:
                wanted[own_key] = found
        for key in ours.keys() - wanted.keys():
            if key in kept or key in dropped or _is_kept(ours[key]):
                staying.add(key)
        if staying:
            wanted.update((key, held) for key, held in ours.items() if key in staying)
        self._refill(table, wanted, staying)

    def _key(self, key: Any, keys: Container[Any], scope: Scope) -> Any:
        if type(key) is int and scope.owns_tensors and is_a(self.links.get(key), Tensor):
            # An optimizer may know a parameter by its `id`.
            return id(self.links[key])
        if id(key) not in self.links and _is_immutable(type(key)) and key in keys:
            return key
        return self.counterpart(ABSENT, key, scope)

    def _refill(self, container: Any, wanted: Any, kept: Collection[Any]) -> None:
        if not tables.holds(container, wanted):
            self._refills.append((container, wanted, kept))

    def assign(self, setter: Callable[[Any], object], live: Any, wanted: Any) -> None:
        """Plans an assignment to a place that is in no container, such as a slot or a gradient."""
        if wanted is not live:
            self._assignments.append((setter, wanted))


def stays(obj: Any) -> bool:
    """Whether a restore leaves `obj` alone, as it does another snapshot or a (score, snapshot)."""
    if type(obj) is tuple and not _graph.is_value(obj):
        return all(is_a(item, handles.Opaque) or _graph.is_value(item) for item in obj)
    return type(obj) not in _graph.SCALARS and kind_of(type(obj)).stays


def _is_kept(live: Any, saved: Any = ABSENT) -> bool:
    """Whether `live` stays, or is a container of snapshots that would otherwise be discarded."""
    if stays(live):
        return True
    if not is_a(live, _graph.CONTAINERS) or is_a(live, nn.Module) or type(live) is type(saved):
        return False
    inside = _graph.reach([live], lambda o: _graph.values_of(o) if type(o) in _PLAIN else ())
    return any(is_a(obj, handles.Opaque) for obj in inside)


def _refill(container: Any, contents: Any, kept: Collection[Any]) -> None:
    # A loader may have refreshed the entries that are kept, so they are read only now.
    now = tables.contents_of(container) if kept else {}
    tables.refill(container, contents | {k: now[k] for k in kept if k in now} if kept else contents)


def _is_live(wanted: Any, live: Any) -> bool:
    return wanted is live or (type(wanted) is PendingTuple and wanted.is_unchanged())


def _is_trained(tensor: Any) -> bool:
    """Whether an optimizer may hold the tensor, which must then keep its identity."""
    return is_a(tensor, Tensor) and (tensor.requires_grad or isinstance(tensor, nn.Parameter))


def _is_same_value(a: Any, b: Any) -> bool:
    # A C++ object, such as packed weights, has an `==` that raises.
    if type(a) is not type(b) or handles.is_handle(type(a)) or type(a) is torch.ScriptObject:
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_is_same_value, a, b))
    return bool(a == b or (a != a and b != b))


def _are_plain(contents: Any) -> bool:
    return _graph.SCALARS.issuperset(_types_in(contents))


def _types_in(contents: Any) -> list[type]:
    return list(map(type, [*contents, *contents.values()] if type(contents) is dict else contents))


@classes.per_class
def _is_immutable(cls: type) -> bool:
    """Whether instances count as immutable: callables, and classes that are hashed by value."""
    if issubclass(cls, closures.HOLDERS):
        return True
    own_hash = classes.class_attribute(cls, "__hash__")
    is_by_value = own_hash is not None and not classes.is_from_object(cls, "__eq__")
    return is_by_value and not issubclass(cls, (nn.Module, Tensor))


def can_refill(cls: type) -> bool:
    """Whether all of an instance's state can be set in place."""
    return bool(
        issubclass(cls, (nn.Module, types.SimpleNamespace, *tables.MUTABLE))
        or kind_of(cls).inner_state
        or kind_of(cls).restore
        or classes.native_new(cls) is object.__new__
    )
