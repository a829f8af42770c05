"""Reads the sources of an average as state dicts with the same keys."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..._errors import wrong_type
from ..._graph import is_a, overlap, walk
from ..._internals import loading, wrappers
from .. import checks, steps
from ..listing import DictListing, Listing, ModuleListing, Source
from ..members import are_tensors
from ..mismatch import AVERAGING_INTO, raise_if_any
from ..names import nearest, under
from ..operation import COPY
from ..plan import Plan
from ..roles import Role
from ..skip import Skip

State = dict[str, Any]


class Reader:
    """Gives each source in turn under the first one's keys, and writes their mean."""

    def __init__(self, into: Any, skip: Skip) -> None:
        self.into, self._skip = into, skip
        self._is_first = True
        # Keep the memory of the snapshots among the sources readable.
        self._leases: list[object] = []
        # The first source's keys, with None for values, and the formats of its modules.
        self._first = Listing(None)
        self.keys: list[str] = []
        # While this is true, `dict.values` gives each source's entries in the same order.
        self.have_same_keys = True
        # The paths that are skipped, the first source's keys under them, and what was dropped.
        self.skipped_paths: set[str] = set()
        self.skipped: set[str] = set()
        self._dropped: set[str] = set()
        # The tensors that a saver has left out, which are still written into a module.
        self.omitted: set[str] = set()

    def read(self, source: Source) -> State:
        given, listing = source.value, None
        self._leases.append(source.lease)
        if isinstance(given, nn.Module):
            saved, listing = self._read_module(source)
        elif isinstance(given, Mapping):
            saved = given
            self._dropped.update(source.dropped_places.get(id(given), ()))
        else:
            wanted = "sources must hold modules, state dicts or Snapshots"
            raise wrong_type(wanted, given, "Pass each as a dict of tensors, by their names")
        if listing is not None and self.omitted:
            saved = {
                **saved,
                **{n: listing.values[n] for n in self.omitted & listing.values.keys()},
            }
        state = self._start(given, saved, listing) if self._is_first else self._respelled(saved)
        if listing is not None:
            raise_if_any([p for p in listing.problems if nearest(p[0], self.skipped_paths) is None])
        return state

    def _respelled(self, saved: Mapping[str, Any]) -> State:
        # An OrderedDict's own iterators are several times as slow as those of the dict under it.
        if type(saved) in (dict, OrderedDict) and list(dict.keys(saved)) == self.keys:  # type: ignore[arg-type]
            return saved  # type: ignore[return-value]
        listing = DictListing(saved, self._first)
        # It may be the first source that has a wrapper's prefix.
        if not listing.values.keys() <= self._first.values.keys():
            listing.rename(DictListing(self._first.values, listing).keys)
        if listing.values.keys() == self._first.values.keys():
            return {key: listing.values[key] for key in self.keys}
        self.have_same_keys = False
        return listing.values

    def _read_module(self, source: Source) -> tuple[Mapping[str, Any], ModuleListing]:
        module = wrappers.unwrap(source.value)
        listing = ModuleListing(module, "", Role.SAVES, source.dropped_places)
        self._dropped |= listing.dropped
        unreadable = checks.unreadable(listing.values, module)
        listing.problems += unreadable
        if listing.savers:
            raise_if_any(unreadable)
            return source.save(module, ""), listing
        # `state_dict` is slow, and would make FSDP2 let go of what it has gathered. But only it
        # gives the keys as they are saved, with their formats.
        will_do = listing.managers or listing.values.keys() == self._first.values.keys()
        return listing.values if will_do else module.state_dict(), listing

    def _start(self, given: Any, saved: Mapping[str, Any], listing: ModuleListing | None) -> State:
        self._is_first, state = False, dict(saved)
        if listing is None:
            _refuse_checkpoint(saved)
        elif listing.savers and isinstance(self.into, nn.Module):
            self.omitted = listing.values.keys() - DictListing(saved, listing).values.keys()
            state.update((name, listing.values[name]) for name in self.omitted)
        self._first.values = self._first.saved = dict.fromkeys(state)
        self.keys = list(state)
        self._metadata = loading.metadata_of(saved)
        if self._skip:
            self.skipped = self._skipped_keys(given, state, listing)
        return state

    def _skipped_keys(self, given: Any, state: State, listing: Listing | None) -> set[str]:
        """`into` is the target of the selectors, or else the first source."""
        target = given if self.into is None else self.into
        if isinstance(target, nn.Module):
            ours: Listing = ModuleListing(target)
        else:
            ours = DictListing(target, listing)
        theirs = DictListing(state, ours)
        theirs.parameters = listing.parameters if listing else {}
        self.skipped_paths = paths = self._skip.paths(target, given, [("", ours, theirs)])
        return {theirs.keys.get(name, name) for name in under(paths, theirs.values)}

    def result_of(self, mean: State) -> State:
        return loading.with_metadata(mean, self._metadata)

    def plan_into(self, mean: State) -> Plan:
        """The plan that writes a mean, or a source in its place, into `into`."""
        saved = {key: value for key, value in mean.items() if key not in self.omitted}
        source: Any = self.result_of(saved)
        if self.omitted:
            source = DictListing(source, ModuleListing(self.into))
            source.values = source.saved | {key: mean[key] for key in self.omitted & mean.keys()}
        skip = Skip(None, self._dropped | self.skipped_paths)
        return steps.plan_for(self.into, Source(source), COPY._replace(terms=AVERAGING_INTO), skip)


def _refuse_checkpoint(state: Mapping[str, Any]) -> None:
    """Refuses a dict that nests a state dict, whose weights would pass for extra state."""
    if are_tensors(state.values()):
        return
    for key, value in state.items():
        # A quantized module saves its packed weights in a tuple.
        if isinstance(value, (Tensor, tuple)) or loading.is_extra_state(key):
            continue
        if any(is_a(part, Tensor) or overlap.is_array(part) for _, part in walk(value)):
            wanted = f"sources must hold state dicts of tensors, so {key!r} must be a tensor"
            raise wrong_type(wanted, value, "From a checkpoint, pass the model's state dict alone")
