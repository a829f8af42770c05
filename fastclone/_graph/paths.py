"""Every name of every part of an object, and the patterns that match those names."""

from __future__ import annotations

import enum
import functools
import re
import types
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _native
from .._internals import classes, torch_nn, wrappers
from .kind import kind_of
from .objects import SCALARS, is_a, is_ordinary_module, is_value, parts, registry_of

# An object is searched under at most this many of its names, since references in every direction
# could give it more paths than there is time for. Submodules are searched under all of their names.
_MOST_ALIASES = 8
# Objects of these types can be selected even in a private field.
_STATE = (nn.Module, Tensor, torch.ScriptObject)
# With more patterns than this, trying each on every path takes longer than an index.
_FEW_PATTERNS = 4


class Place(NamedTuple):
    path: str
    value: Any
    name: str
    holder: Place | None

    def way_here(self) -> list[Place]:
        way = [self]
        while holder := way[-1].holder:
            way.append(holder)
        return way[::-1]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(place.name for place in self.way_here()[1:])

    @property
    def holders(self) -> tuple[int, ...]:
        """The `id` of each object on the way to this place, from the root on."""
        return tuple(id(place.value) for place in self.way_here()[:-1])

    @property
    def is_constant(self) -> bool:
        """Whether to select the path, not the object: `0` or `F.relu` may be in many places."""
        value = self.value
        if type(value) is types.BuiltinFunctionType:
            return value.__self__ is None or is_a(value.__self__, (type, types.ModuleType))
        if type(value) is types.FunctionType:
            return not (value.__closure__ or classes.is_users(value))
        return is_value(value) or is_a(value, enum.Enum)


def places(
    root: object,
    enters: Callable[[str, Any], bool] | None = None,
    endings: tuple[str, ...] = ("",),
) -> list[Place]:
    """The root, then every public part under each of its names. No path passes an object twice.

    A scalar is left out unless its name has one of the `endings`.
    """
    start, settled = Place("", root, "", None), list[Place]()
    found = [start]
    entries: dict[int, int] = {}
    # A search that skips most of the tree is quicker without the native listing.
    core = None if enters else _native.load()
    rules = _hidden_names, *torch_nn.REGISTRIES, torch_nn.MODULE_FIELDS, endings, nn.Parameter
    for place in found:
        path, obj, _, _ = place
        if type(obj) in SCALARS or (enters and not enters(path, obj)):
            continue
        entries[id(obj)] = count = entries.get(id(obj), 0) + 1
        if count > _MOST_ALIASES and not _is_submodule(place):
            continue
        if core and _is_outermost_module(place) and (tree := core.places_in_tree(place, rules)):
            settled += tree[0]
            modules = {id(p.value) for p in tree[0]} if tree[1] else set()
            entries.update(dict.fromkeys(modules - entries.keys(), 1))
            parts_found = tree[1]
        else:
            prefix = path and path + "."
            parts_found = [
                Place(prefix + name, value, name, place)
                for name, value, _ in parts(obj, False)
                if type(value) not in SCALARS or name.endswith(endings)
            ]
        for part in parts_found:
            _, value, name, holder = part
            if name in _private_fields(type(holder.value)) and not is_a(value, _STATE):
                continue
            if id(value) not in entries or id(value) not in part.holders:
                found.append(part)
    return [start, *settled, *found[1:]]


def _is_outermost_module(place: Place) -> bool:
    """Whether the place is a module with no module above it for its tree to lead back to."""
    return is_a(place.value, nn.Module) and not any(
        is_a(p.value, nn.Module) for p in place.way_here()[:-1]
    )


def _hidden_names(cls: type) -> frozenset[str] | None:
    return _private_fields(cls) if is_ordinary_module(cls) else None


def _is_submodule(place: Place) -> bool:
    holder = place.holder and place.holder.value
    return is_a(holder, nn.Module) and registry_of(holder, place.name) == torch_nn.SUBMODULES


@classes.per_class
def _private_fields(cls: type) -> frozenset[str]:
    is_module = issubclass(cls, nn.Module)
    return kind_of(cls).private_fields | {torch_nn.COMPILED_CALL} if is_module else frozenset()


class Patterns:
    """Paths, in which `*` stands for anything. A path may leave out the steps through wrappers."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._all = dict.fromkeys(patterns)
        self._globs = [pattern for pattern in self._all if "*" in pattern]
        self._stems = {glob.partition("*")[0] for glob in self._globs}
        self._stem_lengths = set(map(len, self._stems))
        self.lead_everywhere = "" in self._stems
        stems = (pattern.partition("*")[0] for pattern in self._all)
        endings = {pattern.replace("*", ".").rpartition(".")[2] for pattern in self._all}
        self.endings = tuple(endings) if len(endings) <= _FEW_PATTERNS else ("",)
        self._above = {"", *(s[:end] for s in stems for end, c in enumerate(s) if c == ".")}

    def lead_below(self, path: str, or_to: bool) -> bool:
        return any(
            spelling in self._above
            or (or_to and spelling in self._all)
            or any(spelling[:length] in self._stems for length in self._stem_lengths)
            for spelling in {path, wrappers.without_wrappers(path)}
        )

    def match(self, among: list[Place]) -> dict[str, list[Place]]:
        """The places that each pattern matches."""
        found: dict[str, list[Place]] = {pattern: [] for pattern in self._all}
        named = [(place.path, place) for place in among if place.holder] if found else []
        if wrappers.has_wrapper("".join([path for path, _ in named])):
            bare = ((wrappers.without_wrappers(path), place) for path, place in named)
            named += [(path, place) for path, place in bare if path != place.path]
        if len(self._globs) < len(found):
            for path, place in named:
                if path in found and "*" not in path:
                    found[path].append(place)
        for glob, candidates in self._candidates(named).items():
            fits = _matcher(glob)
            found[glob] = [place for path, place in candidates if fits(path)]
        return found

    def _candidates(self, named: list[tuple[str, Place]]) -> dict[str, list[tuple[str, Place]]]:
        """For each glob, the paths that contain its rarest piece, and so may match it.

        Trying each of many globs on each path, as `fnmatch` would, takes quadratic time.
        """
        if len(self._globs) <= _FEW_PATTERNS:
            return dict.fromkeys(self._globs, named)
        pieces = {glob: set(re.split(r"[.*]", glob)) - {""} or {""} for glob in self._globs}
        uses = Counter(piece for own in pieces.values() for piece in own)
        rarest = {glob: min(own, key=lambda p: (uses[p], -len(p))) for glob, own in pieces.items()}
        holding: dict[str, list[tuple[str, Place]]] = {piece: [] for piece in rarest.values()}
        lengths = set(map(len, holding))

        @functools.cache
        def pieces_in(word: str) -> set[str]:
            return holding.keys() & {word[at : at + n] for n in lengths for at in range(len(word))}

        for entry in named:
            for piece in set[str]().union(*map(pieces_in, entry[0].split("."))):
                holding[piece].append(entry)
        return {glob: holding[piece] for glob, piece in rarest.items()}


def _matcher(glob: str) -> Callable[[str], bool]:
    """A test for `glob`. A regular expression would take longer to compile than to try."""
    first, *middle, last = glob.split("*")

    def fits(path: str) -> bool:
        if not (path.endswith(last) and path.startswith(first)):
            return False
        at, end = len(first), len(path) - len(last)
        for piece in middle:
            if (at := path.find(piece, at, end)) < 0:
                return False
            at += len(piece)
        return at <= end

    return fits
