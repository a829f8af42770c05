"""`audit`: what still ties a copy, made by anything, to its source."""

from __future__ import annotations

import dataclasses
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, Literal

from torch import Tensor, nn

from . import _graph
from . import _kinds as _kinds
from ._graph import ABSENT, Pair, backrefs, closures, is_a, join, modules, overlap
from ._graph.kind import kind_of
from ._internals import autograd, classes, composite, forks, memory, torch_nn
from ._internals.dynamo import untraced
from ._pipeline.index import Inventory
from ._select import Selector, select, selected_objects

FindingKind = Literal["shared", "reference", "autograd", "untied", "missing"]

# A finding without its full path: the part of the copy, the kind, the path inside that part, and
# the detail.
_Tie = tuple[Any, FindingKind, str, str]

_MOST_ROWS = 20


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: FindingKind
    path: str
    detail: str


@dataclasses.dataclass(frozen=True)
class Report:
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        # Without this, `assert audit(a, b)` could never fail.
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            return "ok: nothing ties the copy to its source"
        rows = [("kind", "path", "detail")]
        rows += ((f.kind, f.path or "(root)", f.detail) for f in self.findings[:_MOST_ROWS])
        width = max(len(path) for _, path, _ in rows)
        lines = [f"{kind:<9}  {path:<{width}}  {detail}" for kind, path, detail in rows]
        more = len(self.findings) - _MOST_ROWS
        return "\n".join(lines + [f"... and {more} more"] * (more > 0))


@untraced
def audit(source: object, copy: object, *, share: Selector | None = None) -> Report:
    """Lists what ties a copy, made by anything, to its source, and what it has lost.

    Values are not compared, so a trained copy can pass. The report has `.ok` and `.findings`, and
    prints as a table. Each finding has a `.path`, a `.detail` and a `.kind`:

    - `"shared"`: a module, a tensor or memory belongs to both;
    - `"reference"`: a callable or a weak reference in the copy, or a hook of a module in `share`,
      reaches the source;
    - `"autograd"`: the copy's gradients flow into the source;
    - `"untied"`: one object or piece of memory in the source is two in the copy;
    - `"missing"`: the copy lacks an attribute, a hook or a member, or is no copy at all.

    Args:
        source: the original.
        copy: its copy.
        share: selects in `source`, as for `clone`, the sharing that is intended.

    Examples:
        >>> model = nn.Linear(2, 2)
        >>> model.penalty = lambda weight=model.weight: weight.square().sum()
        >>> fastclone.audit(model, fastclone.deepcopy(model))
        kind       path     detail
        reference  penalty  reaches the source's 'weight' through the variable 'weight'
        >>> fastclone.audit(model, fastclone.clone(model)).ok
        True
    """
    intended = selected_objects(select(source, share, "share"))
    with memory.no_torch_function():
        return Report(list(dict.fromkeys(_Audit(source, copy, intended).findings())))


class _Audit:
    def __init__(self, source: object, copy: object, intended: dict[int, Any]) -> None:
        self._source, self._copy, self._intended = source, copy, intended
        ours = self._source_parts = Inventory(source, intended, notes_holders=True)
        self._in_source = ours.objects()
        for key in intended:
            self._in_source.pop(key, None)
        theirs = Inventory(copy, intended)
        keys = self._in_source.keys() & map(id, theirs.everything)
        common = map(self._in_source.__getitem__, keys)
        # What is shared whole is one finding, not one for each part.
        self._shared = _graph.by_id(obj for obj in common if is_a(obj, (nn.Module, Tensor)))
        self._copy_parts = Inventory(copy, intended | self._shared) if self._shared else theirs
        self._in_copy = self._copy_parts.objects()
        # The blocks stay alive throughout: unpacked weights are temporaries, whose addresses would
        # otherwise be reused.
        blocks = _Blocks(ours), _Blocks(self._copy_parts)
        overlapping = set(map(id, overlap.candidates(blocks[0].memory + blocks[1].memory)))
        self._source_blocks, self._copy_blocks = (
            [(block, obj) for block, obj in side if id(block) in overlapping] if overlapping else []
            for side in blocks
        )
        self._ties = backrefs.Source(
            owns=lambda obj: id(obj) in self._in_source,
            copy_owns=lambda obj: id(obj) in self._in_copy or id(obj) in intended,
            memory=lambda: (b for b in blocks[0] if not self._coverage.holds(b[0])),
            shared=intended,
        )

    @forks.cached_property
    def _coverage(self) -> overlap.Coverage:
        return overlap.Coverage(obj for obj in self._intended.values() if is_a(obj, Tensor))

    @forks.cached_property
    def _source_paths(self) -> dict[int, str]:
        walked = _graph.walk(self._source, lambda obj: id(obj) not in self._intended)
        return {id(obj): path for path, obj in walked}

    def _name(self, part: Any) -> str:
        path = self._source_paths.get(id(part))
        return f"the source's {path!r}" if path else "the source"

    def findings(self) -> Iterator[Finding]:
        found: dict[int, list[tuple[FindingKind, str, str]]] = defaultdict(list)
        for obj, kind, rest, detail in itertools.chain(self._sharing(), self._references()):
            found[id(obj)].append((kind, rest, detail))
        # Paths take longer to find than all the rest, so they are sought only for a finding.
        walked = _graph.walk(self._copy, lambda obj: id(obj) not in self._shared) if found else ()
        for path, obj in walked:
            for kind, rest, detail in found.pop(id(obj), ()):
                yield Finding(kind, join(path, rest) if rest else path, detail)
        yield from _missing_members(self._source, self._copy)
        overlapping = {id(obj) for _, obj in self._source_blocks}
        members = _instances(self._source_parts.everything, nn.Module, Tensor)
        matters = self._source_parts.leads_to([*overlapping, *self._intended, *map(id, members)])
        bare = set(map(id, self._source_parts.tensors)).difference(self._source_parts.annotated)
        yield from _lost_structure(self._source, self._copy, overlapping, bare, matters)

    def _sharing(self) -> Iterator[_Tie]:
        common = _graph.by_id(self._in_copy[key] for key in self._in_copy.keys() & self._in_source)
        has_table = any(is_a(obj, (dict, set)) for obj in common.values())
        holders = _instances(self._in_source.values() if has_table else (), nn.Module)
        tables = {k for m in holders for k in map(id, map(vars(m).get, torch_nn.MODULE_FIELDS))}
        for key, obj in common.items():
            if key in self._shared or (key in tables and is_a(obj, (dict, set))):
                yield obj, "shared", "", f"the source's own {type(obj).__qualname__}"
        for block, obj in self._copy_blocks:
            is_intended = self._intended_memory.find(block)
            if not is_intended and (part := self._ties.part_under(block)) is not None:
                yield obj, "shared", "", f"lies in the memory of {self._name(part)}"
        for tensor in itertools.filterfalse(autograd.is_leaf, self._copy_parts.tensors):
            leaves = (t for t in backrefs.leaves_behind(tensor) if id(t) in self._in_source)
            for leaf in itertools.islice(leaves, 1):
                yield tensor, "autograd", "", f"its gradient flows to {self._name(leaf)}"

    @forks.cached_property
    def _intended_memory(self) -> overlap.MemoryMap[bool]:
        shared = [o for o in self._intended.values() if is_a(o, Tensor) or overlap.is_array(o)]
        return overlap.MemoryMap((block, True) for block, _ in _Blocks(Inventory(shared, {})))

    def _references(self) -> Iterator[_Tie]:
        own = self._copy_parts.others_leading_out(self._intended)
        starts = [(obj, "", start) for obj in own for start in _callables_of(obj)]
        for tensor in self._copy_parts.annotated.values():
            hooks = (autograd.post_accumulate_hooks(tensor) or {}).items()
            starts += ((tensor, f"{autograd.POST_ACCUMULATE_HOOKS}.{n}", hook) for n, hook in hooks)
        starts += backrefs.run_by_shared(self._intended)
        starts = [start for start in starts if id(start[2]) not in self._intended]
        for at, (route, *_) in self._ties.ties([start for _, _, start in starts]):
            how = f" through {route.through}" if route.through else ""
            yield (
                starts[at][0],
                "reference",
                starts[at][1],
                f"reaches {self._name(route.target)}{how}",
            )


def _instances(objects: Collection[Any], *bases: type) -> Iterator[Any]:
    kinds = {cls for cls in set(map(type, objects)) if issubclass(cls, bases)}
    return itertools.compress(objects, map(kinds.__contains__, map(type, objects)))


class _Blocks:
    """Each tensor and array in an inventory, paired with the part that it is or belongs to."""

    def __init__(self, found: Inventory) -> None:
        holders = (*found.others, *found.tensors)
        hidden = [(block, obj) for obj in holders for block in composite.hidden_tensors(obj)]
        own = [*found.tensors, *found.arrays, *filter(overlap.is_array, found.others)]
        self.memory = own + [block for block, _ in hidden]
        self._parts = own + [obj for _, obj in hidden]

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.memory, self._parts, strict=True)


def _lost_structure(
    source: Any, copy: Any, overlapping: set[int], bare: set[int], matters: Callable[[Any], bool]
) -> Iterator[Finding]:
    """Finds the parts that the copy lacks, and the ties that have come apart.

    Only the parts whose `id` is in `overlapping` can have been tied by memory. The `bare` tensors
    have nothing but data, and so nothing to lose.
    """
    partners: dict[int, Pair] = {}

    def enters(old: Any, new: Any) -> bool:
        is_due = id(old) not in bare and partners[id(old)].new is new
        return old is not new and is_due and not is_a(old, (set, frozenset)) and matters(old)

    for pair in _graph.walk_pairs(source, copy, enters, _parts_to_compare):
        old, new = pair.old, pair.new
        if new is ABSENT:
            if pair.holders and _must_be_in_copy(pair.holders.old, pair):
                yield Finding("missing", pair.path, "not in the copy")
        elif (first := partners.setdefault(id(old), pair)) is not pair:
            # None is what `drop` leaves.
            if first.new is None:
                partners[id(old)] = pair
            elif new is not None and first.new is not new and is_a(old, (nn.Module, Tensor)):
                yield Finding("untied", pair.path, f"one object with {first.path!r} in the source")
        elif new is None or new is old or id(old) in bare:
            continue
        elif is_a(old, (nn.Module, Tensor, dict)):
            yield from _differences(pair)
    copied = (partners.get(key) for key in overlapping)
    yield from _untied_views([(p.path, p.old, p.new) for p in copied if p and p.old is not p.new])


def _parts_to_compare(obj: Any) -> list[_graph.Part]:
    """The object's parts, less a module's empty tables and its registries, which repeat names."""
    if not is_a(obj, nn.Module):
        return _graph.parts(obj)
    if _graph.is_ordinary_module(type(obj)):
        tables = [(name, table, False) for name, table in torch_nn.hook_tables(obj)]
        return _graph.parts(obj, with_private=False) + tables
    return [
        (name, value, is_public)
        for name, value, is_public in _graph.parts(obj)
        if is_public
        or (name not in torch_nn.REGISTRIES and not (is_a(value, (dict, set)) and not value))
    ]


def _differences(pair: Pair) -> Iterator[Finding]:
    old, new = pair.old, pair.new
    if _graph.attributes(old) is old and is_a(new, dict) and _graph.attributes(new) is not new:
        yield Finding("untied", pair.path, "its items are its attributes in the source")
    if type(old) is type(new) and is_a(old, nn.Module) and _has_own_class(type(old)):
        yield Finding("shared", pair.path, "its class, which torch edits for one module alone")
    is_activation = is_a(old, Tensor) and not autograd.is_leaf(old)
    # A post-accumulate hook rightly stays behind with its optimizer.
    tables = [] if is_activation else modules.hook_tables(old)
    tables = [found for found in tables if found[0] != autograd.POST_ACCUMULATE_HOOKS]
    theirs = dict(modules.hook_tables(new)) if tables else {}
    for name, before in tables:
        if (count := len(theirs.get(name, ()))) < len(before) and not (
            is_a(old, nn.Module) and classes.has_foreign_hook(type(old), *classes.STATE_HOOKS)
        ):
            kind = name.strip("_").replace("_", " ")
            yield Finding("missing", pair.path, f"has {count} of the source's {len(before)} {kind}")


def _callables_of(obj: Any) -> list[Any]:
    if closures.is_holder(obj) and not is_a(obj, (tuple, frozenset, *_graph.DICT_VIEWS)):
        return [obj]
    return [call] if (call := backrefs.call_of(type(obj))) else []


def _missing_members(source: Any, copy: Any) -> Iterator[Finding]:
    """Checks only the top level: further in, `drop` or a copy hook may have removed a member."""
    kinds = (nn.Module, Tensor)
    if _graph.is_value(source) != _graph.is_value(copy) or any(
        is_a(source, kind) and not is_a(copy, kind) for kind in kinds
    ):
        old, new = type(source).__qualname__, type(copy).__qualname__
        yield Finding("missing", "", f"{old} in the source, but {new} in the copy")
    elif is_a(source, _graph.CONTAINERS):
        theirs = _graph.named_parts(copy)
        for name, value, _ in _graph.parts(source):
            if name not in theirs and is_a(value, kinds):
                yield Finding("missing", name, "not in the copy")


@classes.per_class
def _has_own_class(cls: type) -> bool:
    return torch_nn.is_parametrized(cls) or classes.derives_from(cls, "torch.fx.GraphModule")


def _must_be_in_copy(holder: Any, part: Pair) -> bool:
    """Whether a copy that lacks `part` is at fault.

    A class's own copy hook may drop what it likes.
    """
    cls, old = type(holder), part.old
    if old is None or part.name in torch_nn.HOOK_TABLES or not issubclass(cls, (nn.Module, Tensor)):
        return False
    if issubclass(cls, Tensor):
        return part.is_public and not part.name.startswith(composite.SIZE_CACHES)
    # A TorchScript wrapper caches its C++ object's methods, which a copy need not have.
    if kind_of(cls).hidden_parts and callable(old) and not is_a(old, nn.Module):
        return type(old) is types.FunctionType
    hooks = *classes.STATE_HOOKS, "__setstate__"
    return part.is_public and not classes.has_foreign_hook(cls, *hooks)


def _untied_views(pairs: list[tuple[str, Any, Any]]) -> Iterator[Finding]:
    views = [
        (old, (path, new))
        for path, old, new in pairs
        if overlap.has_memory(old) and overlap.has_memory(new)
    ]
    for group in overlap.groups(views):
        first, (first_path, first_copy) = next((v for v in group if is_a(v[0], Tensor)), group[0])
        if is_a(first, Tensor) != is_a(first_copy, Tensor):
            continue
        for old, (path, new) in group:
            if _has_come_apart(first, first_copy, old, new):
                yield Finding("untied", path, f"shares memory with {first_path!r} in the source")


def _has_come_apart(tensor: Any, copy: Any, old: Any, new: Any) -> bool:
    """Views of different types cannot stay tied through a cast, nor an array through a move."""
    if is_a(old, Tensor) and is_a(new, Tensor):
        is_uncast = (old.dtype, tensor.dtype) == (new.dtype, copy.dtype)
        could_stay = (tensor.dtype == old.dtype or is_uncast) and new.device == copy.device
        if memory.storage_id(new) == memory.storage_id(copy):
            return False
    elif not is_a(tensor, Tensor):
        could_stay = True
    else:
        could_stay = (tensor.dtype, tensor.device) == (copy.dtype, copy.device)
    shifts = {
        overlap.extent(b).start - overlap.extent(a).start for a, b in ((tensor, copy), (old, new))
    }
    return could_stay and len(shifts) > 1
