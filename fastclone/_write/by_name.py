"""Adds one member of a write to its plan by name: its tensors, and the modules that load."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Set
from typing import Any

from torch import Tensor, nn

from .._graph import is_a
from .._internals import loading, memory, wrappers
from . import checks, equality
from .checks import is_same_tensor
from .listing import DictListing, Listing, ModuleListing, Source
from .loads import Load
from .names import joined, nearest, outermost, split_by_owner, under
from .pairing import Keys, Pairing, pair_by_name
from .plan import Plan
from .roles import Role


class ByName:
    """Pairs one target with one source by name, in one or more parts."""

    def __init__(self, plan: Plan, path: str, source: Source) -> None:
        self._plan, self._path, self._source = plan, path, source
        # The mismatched keys of the write into the target, and of a swap's write into the source.
        self._keys, self._keys_back = Keys(path), Keys(path)
        self.loads: list[Load] = []

    def add(self, ours: Listing, theirs: Listing, skipped: Set[str]) -> None:
        plan, known = self._plan, len(self.loads)
        plan.all_ordinary = False
        there = self._pair(self._keys, ours, theirs, skipped)
        if not plan.operation.swaps:
            return there.add_to(plan, self._path, bool(ours.modules or theirs.modules))
        back = self._pair(self._keys_back, theirs, ours, skipped)
        for pairing in _as_exchanges(there, back):
            pairing.add_to(plan, self._path)
        # The plan checks the dtypes of the pairs that it writes, but not of those that loaders
        # write.
        for load in self.loads[known:]:
            for name in load.ours.values.keys() - load.skipped:
                a, b = ours.values.get(name), theirs.values.get(name)
                if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype != b.dtype:
                    self._complain(name, checks.type_complaint(a, b))

    def finish(self) -> None:
        """Hands the loads and the key errors to the plan. Call it once all parts are added."""
        if self.loads:
            self._plan.calls += (*(load.run for load in self.loads), self._report_keys)
        else:
            self._report_keys()

    def _report_keys(self) -> None:
        self._plan.problems += self._keys.problems() or self._keys_back.problems()

    def _complain(self, name: str, what: str) -> None:
        self._plan.problems.append((joined(self._path, name), what))

    def _pair(self, keys: Keys, ours: Listing, theirs: Listing, skipped: Set[str]) -> Pairing:
        plan = self._plan
        plan.managers += ours.managers
        if isinstance(theirs, DictListing) and isinstance(ours, ModuleListing):
            _fit_state_dict(keys, ours, theirs)
        ignored = self._ignored(ours, theirs, skipped)
        left_alone = ignored | skipped | theirs.dropped
        for name, what in (*ours.problems, *theirs.problems):
            if nearest(name, left_alone) is None:
                self._complain(name, what)
        if theirs.saved is not theirs.values:
            _excuse_what_savers_did(keys, ours, theirs, left_alone)
        if ours.loaders:
            ignored = ignored | self._add_loads(keys, ours, theirs, ignored, left_alone)
        return pair_by_name(plan, keys, ours, theirs, ignored, self._source.copy_out)

    def _ignored(self, ours: Listing, theirs: Listing, skipped: Set[str]) -> set[str]:
        """The names of what is skipped, dropped from the source, or a buffer that is kept."""
        ignored: set[str] = set()
        if skipped or theirs.dropped:
            sides = ours.tensors(), theirs.tensors()
            everything = {**sides[0], **sides[1]}
            if theirs.saved is not theirs.values:
                everything |= theirs.saved
            ignored = under(skipped, everything)
            spared = ((side[n], n) for side in sides for n in ignored if n in side)
            self._plan.spared += ((value, joined(self._path, name)) for value, name in spared)
            ignored |= under(theirs.dropped, everything)
        if self._plan.operation.buffers == "keep":
            ignored |= ours.tensors().keys() - ours.parameters.keys()
            if isinstance(theirs, ModuleListing):
                ignored |= theirs.values.keys() - theirs.parameters.keys() - ours.values.keys()
        return ignored

    def _add_loads(
        self, keys: Keys, ours: Listing, theirs: Listing, ignored: Set[str], left_alone: Set[str]
    ) -> set[str]:
        """Adds a Load for each outermost loader, and returns the names that those loaders write."""
        plan, found = self._plan, outermost(ours.loaders)
        owned, saved = split_by_owner(found, ours.values), split_by_owner(found, theirs.saved)
        taken = {name for parts in (owned, saved) for part in parts.values() for name in part}
        taken -= ours.caches.keys()
        is_live = isinstance(theirs, ModuleListing)
        for path, module in found.items():
            entries = {name: value for name, value in saved[path].items() if name in taken}
            names = owned[path].keys() | entries.keys()
            is_shared = is_live and wrappers.unwrap(module) is theirs.modules.get(path)
            if is_shared or nearest(path, left_alone) is not None or (names and names <= ignored):
                continue
            if problems := checks.unreadable(owned[path], module):
                plan.problems += ((joined(self._path, name), what) for name, what in problems)
                continue
            inside = ModuleListing(module, path, Role.SAVES | Role.LOADS)
            inside.loaders = inside.loaders or [(path, module)]
            load = Load(plan, keys, inside, theirs, entries, ignored)
            if load.has_nothing_to_do():
                continue
            self.loads.append(load)
            plan.guarded.append(module)
            plan.untouched.update(id(inside.values[name]) for name in load.shared)
        return taken


def _fit_state_dict(keys: Keys, ours: ModuleListing, theirs: DictListing) -> None:
    """Explains keys that are not the target's names by the target's own savers and upgraders."""
    if theirs.matches or theirs.values.keys() == ours.values.keys():
        return
    own = ours.as_saved
    if own.saved is not own.values and own.saved.keys() <= theirs.values.keys():
        omitted = own.values.keys() - own.saved.keys()
        keys.excused |= omitted
        # With no loader to take it back, a renamed tensor is known by its memory.
        loaders = outermost(ours.loaders)
        places = {_place_of(own.values[n]): n for n in omitted if nearest(n, loaders) is None}
        renamed = ((key, places.get(_place_of(own.saved[key]))) for key in own.saved)
        theirs.rename({key: name for key, name in renamed if name and key not in own.values})
    _note_made_keys(keys, own, ours, theirs)
    ours.note_upgraders(theirs.values.keys() ^ ours.values.keys())


def _place_of(value: Any) -> object:
    if is_a(value, Tensor) and not nn.parameter.is_lazy(value) and memory.is_strided(value):
        return memory.extent_in_memory(value), value.shape, value.stride()
    return id(value)


def _note_made_keys(keys: Keys, saver: Listing, ours: Listing, theirs: Listing) -> None:
    def is_saved_alike(name: str) -> bool:
        own = ours.as_saved.saved if isinstance(ours, ModuleListing) else ours.saved
        return name in own and equality.are_equal(own[name], theirs.saved.get(name))

    for name, path in _made_by_savers(saver):
        if type(ours.modules.get(path)) is type(saver.modules[path]):
            keys.made_by_savers[name] = functools.partial(is_saved_alike, name)


def _made_by_savers(listing: Listing) -> Iterator[tuple[str, str]]:
    """Each saved key that is no tensor's name, and the path of the module that it lies in."""
    for name in listing.saved.keys() - listing.values.keys():
        if (path := nearest(name.rpartition(".")[0], listing.modules)) is not None:
            yield name, path


def _excuse_what_savers_did(
    keys: Keys, ours: Listing, theirs: Listing, left_alone: Set[str]
) -> None:
    """Excuses a key that a source's hook has made, if all of the source's tensors find a place."""
    omitted = theirs.values.keys() - theirs.saved.keys()
    has_places = all(name in ours.values or name in left_alone for name in omitted)
    _note_made_keys(keys, theirs, ours, theirs)
    for name, path in _made_by_savers(theirs):
        module = theirs.modules[path]
        if not loading.saves_more_than_tensors(module):
            is_excused = has_places
        else:
            # The key is the module's own state, which is needed only if its weights are written.
            weights = [joined(path, local) for local, _ in module.named_parameters(recurse=False)]
            is_excused = bool(weights) and all(
                n in left_alone or is_same_tensor(ours.values.get(n), theirs.values[n])
                for n in weights
            )
        if is_excused:
            keys.excused.add(name)


def _as_exchanges(there: Pairing, back: Pairing) -> Iterator[Pairing]:
    """Splits a swap into the pairs that are exchanged and those that are written from copies."""
    exchanged = {
        name
        for name in set().union(*there[:3]).intersection(set().union(*back[:3]))
        if is_same_tensor(there.targets[name], back.sources[name])
        and is_same_tensor(there.sources[name], back.targets[name])
    }
    weights, buffers, caches = (list(filter(exchanged.__contains__, some)) for some in there[:3])
    yield Pairing(weights, buffers, caches, [], there.targets, there.sources)
    for way in (there, back):
        names = [
            name for name in (*way.weights, *way.buffers, *way.copies) if name not in exchanged
        ]
        yield Pairing([], [], [], names, way.targets, {n: _copied(way.sources[n]) for n in names})


def _copied(value: Any) -> Any:
    """A copy of a readable tensor. Anything else is left as it is, for the checks to report."""
    can_copy = is_a(value, Tensor) and not (nn.parameter.is_lazy(value) or memory.is_freed(value))
    return value.detach().clone() if can_copy else value
