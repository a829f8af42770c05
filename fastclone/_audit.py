"""`audit`: what still ties a copy, made by anything, to its source."""

from __future__ import annotations

import dataclasses
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

from torch import Tensor, nn

from ._adapters import script_parts as script
from ._graph import backrefs as _leaks
from ._graph import closures as _callables
from ._graph import objects as _graph
from ._graph import overlap as _overlap
from ._graph.objects import is_a
from ._internals import autograd, composite, handles, memory
from ._internals import classes as stock
from ._internals import forks as _forks
from ._internals.dynamo import untraced
from ._select import Selector, select, selected_objects

FindingKind = Literal["shared", "reference", "autograd", "untied", "missing"]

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
        # Or `assert audit(a, b)` could never fail.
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
    """Lists what ties `copy` to `source`, and what it has lost. Values are not compared.

    Args:
        share: selects, in `source`, the sharing that is intended.
    """
    intended = selected_objects(select(source, share, "share"))
    with memory.unobserved():
        found = _Audit(source, copy, intended).findings()
        return Report(list(dict.fromkeys(found)))


class _Audit:
    def __init__(self, source: object, copy: object, intended: dict[int, Any]) -> None:
        self._source, self._copy, self._intended = source, copy, intended
        walked = _graph.walk(source, lambda obj: id(obj) not in intended)
        self._in_source = {id(obj): (path, obj) for path, obj in walked if id(obj) not in intended}
        self._tables = {
            id(table)
            for _, obj in self._in_source.values()
            if is_a(obj, nn.Module)
            for name, table in _graph.attributes(obj).items()
            if name in stock.MODULE_FIELDS and is_a(table, (dict, set))
        }
        self._in_copy = {id(obj): (path, obj) for path, obj in _graph.walk(copy, self._is_own)}
        self._ties = _leaks.Source(
            owns=lambda obj: id(obj) in self._in_source,
            copy_owns=lambda obj: id(obj) in self._in_copy or id(obj) in intended,
            memory=self._source_memory,
        )

    def _source_memory(self) -> Iterator[tuple[Any, Any]]:
        for _, obj in self._in_source.values():
            yield from (
                (block, obj) for block in _memory_of(obj) if not self._coverage.holds(block)
            )

    @_forks.cached_property
    def _coverage(self) -> _overlap.Coverage:
        return _overlap.Coverage(obj for obj in self._intended.values() if is_a(obj, Tensor))

    @_forks.cached_property
    def _intended_memory(self) -> _overlap.Atlas[bool]:
        shared = (
            obj for obj in self._intended.values() if is_a(obj, Tensor) or _overlap.is_array(obj)
        )
        blocks = (b for obj in shared for _, inner in _graph.walk(obj) for b in _memory_of(inner))
        return _overlap.Atlas((block, True) for block in blocks)

    def _path_of(self, part: Any) -> str:
        return self._in_source[id(part)][0]

    def _is_own(self, obj: Any) -> bool:
        """What is shared whole is one finding, not one for each part."""
        is_shared_part = is_a(obj, (nn.Module, Tensor)) and id(obj) in self._in_source
        return id(obj) not in self._intended and not is_shared_part

    def findings(self) -> Iterator[Finding]:
        for key, (path, obj) in self._in_copy.items():
            if key not in self._intended:
                yield from self._sharing(path, obj)
                for start in _callables_of(obj):
                    yield from self._reference(path, start)
        for path, hook in self._hooks_of_intended():
            yield from self._reference(path, hook)
        yield from _missing_members(self._source, self._copy)
        yield from self._structure()

    def _sharing(self, path: str, obj: Any) -> Iterator[Finding]:
        is_sources = id(obj) in self._in_source
        if is_sources and (is_a(obj, (nn.Module, Tensor)) or id(obj) in self._tables):
            yield Finding("shared", path, f"the source's own {type(obj).__qualname__}")
        else:
            blocks = (b for b in _memory_of(obj) if self._intended_memory.find(b) is None)
            parts = map(self._ties.part_under, blocks)
            if (part := next((p for p in parts if p is not None), None)) is not None:
                other = self._path_of(part)
                yield Finding("shared", path, f"lies in the memory of the source's {other!r}")
        leaves = autograd.leaves_behind(obj) if is_a(obj, Tensor) and not is_sources else ()
        if (leaf := next((t for t in leaves if id(t) in self._in_source), None)) is not None:
            name = self._path_of(leaf)
            yield Finding("autograd", path, f"its gradient flows to the source's {name!r}")

    def _hooks_of_intended(self) -> Iterator[tuple[str, Any]]:
        """What is shared on purpose may still run a hook on the rest of the source."""
        for top_path, top in self._in_copy.values():
            if id(top) in self._intended:
                for path, obj in _graph.walk(top, lambda obj: id(obj) in self._intended):
                    for name, hook in _leaks.run_by(obj) if id(obj) in self._intended else ():
                        if id(hook) not in self._intended:
                            yield ".".join(filter(None, (top_path, path, name))), hook

    def _reference(self, path: str, start: Any) -> Iterator[Finding]:
        for part, through in self._ties.routes_from(start)[:1]:
            what = f"the source's {name!r}" if (name := self._path_of(part)) else "the source"
            how = f" through {through}" if through else ""
            yield Finding("reference", path, f"reaches {what}{how}")

    def _structure(self) -> Iterator[Finding]:
        """Walks the two in step, for what the copy lacks and for ties that have come apart."""
        partners: dict[int, tuple[str, Any, Any]] = {}
        queue = deque([("", self._source, self._copy)])
        # Positions say nothing where the keys are objects, so those wait for their keys' partners.
        keyed: list[tuple[str, Any, Any]] = []
        while queue or keyed:
            if not queue:
                queue += _values_by_partner(*keyed.pop(), partners)
                continue
            path, old, new = queue.popleft()
            # None is what `drop` leaves.
            if new is None or _graph.is_value(old):
                continue
            if id(old) in partners:
                first, _, partner = partners[id(old)]
                if partner is not new and is_a(old, (nn.Module, Tensor)):
                    yield Finding("untied", path, f"one object with {first!r} in the source")
                continue
            partners[id(old)] = path, old, new
            if old is new or is_a(old, (set, frozenset)):
                continue
            if is_a(old, dict) and is_a(new, dict):
                keyed.append((path, old, new))
                if _graph.attributes(old) is old and _graph.attributes(new) is not new:
                    yield Finding("untied", path, "its items are its attributes in the source")
            if type(old) is type(new) and is_a(old, nn.Module) and _has_own_class(old):
                yield Finding("shared", path, "its class, which torch edits for one module alone")
            theirs = _graph.named_parts(new)
            for part in _graph.parts(old):
                is_registry = part.name in stock.REGISTRIES and not part.public
                if is_registry or part.name.startswith(("keys().", "values().")):
                    continue
                if part.name in theirs:
                    queue.append((_graph.join(path, part.name), part.value, theirs[part.name]))
                elif _is_owed(old, part):
                    yield Finding("missing", _graph.join(path, part.name), "not in the copy")
            yield from _missing_hooks(path, old, new)
        yield from _untied_views([pair for pair in partners.values() if pair[1] is not pair[2]])


def _callables_of(obj: Any) -> list[Any]:
    if _callables.is_carrier(obj) and not is_a(obj, (tuple, frozenset)):
        return [obj]
    if call := _leaks.call_of(type(obj)):
        return [call]
    return list((autograd.post_accumulate_hooks(obj) or {}).values()) if is_a(obj, Tensor) else []


def _missing_members(source: Any, copy: Any) -> Iterator[Finding]:
    """Further in, None is what `drop` leaves, and a copy hook may have emptied a container."""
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


def _values_by_partner(
    path: str, old: Any, new: Any, partners: dict[int, tuple[str, Any, Any]]
) -> Iterator[tuple[str, Any, Any]]:
    theirs = {id(key): value for key, value in dict.items(new)}
    for position, (key, value) in enumerate(dict.items(old)):
        if id(key) in partners:
            mate = theirs.get(id(partners[id(key)][2]))
            yield _graph.join(path, f"values().{position}"), value, mate


def _memory_of(obj: Any) -> list[Any]:
    return list(filter(_overlap.has_memory, (obj, *composite.hidden_tensors(obj))))


def _has_own_class(module: object) -> bool:
    cls = type(module)
    return stock.is_parametrized(cls) or handles.derives_from(cls, "torch.fx", "GraphModule")


def _is_owed(holder: Any, part: _graph.Part) -> bool:
    """Whether a copy is the worse for lacking this. What a class's own hook drops is its affair."""
    if part.value is None or not is_a(holder, (nn.Module, Tensor)):
        return False
    if is_a(holder, Tensor):
        return part.public and not part.name.startswith(composite.SIZE_CACHES)
    if script.is_scripted(holder) and callable(part.value) and not is_a(part.value, nn.Module):
        return type(part.value) is types.FunctionType
    return not stock.has_foreign_hook(type(holder), *stock.STATE_HOOKS, "__setstate__")


def _missing_hooks(path: str, old: Any, new: Any) -> Iterator[Finding]:
    if is_a(old, Tensor) and is_a(new, Tensor) and autograd.is_leaf(old):
        before, after = autograd.gradient_hooks(old), autograd.gradient_hooks(new)
        tables = [(autograd.GRADIENT_HOOKS, before, after or ())]
    elif is_a(old, nn.Module) and not stock.has_foreign_hook(type(old), *stock.STATE_HOOKS):
        ours, theirs = _graph.attributes(old), _graph.attributes(new)
        tables = [(name, ours.get(name), theirs.get(name) or ()) for name in stock.HOOK_TABLES]
    else:
        return
    for name, before, after in tables:
        if before and len(after) < len(before):
            kind = name.strip("_").replace("_", " ")
            yield Finding("missing", path, f"has {len(after)} of the source's {len(before)} {kind}")


def _untied_views(pairs: list[tuple[str, Any, Any]]) -> Iterator[Finding]:
    views = [
        (old, (path, new))
        for path, old, new in pairs
        if _overlap.has_memory(old) and _overlap.has_memory(new)
    ]
    for group in _overlap.groups(views):
        first, (first_path, first_copy) = next((v for v in group if is_a(v[0], Tensor)), group[0])
        if not (is_a(first, Tensor) and is_a(first_copy, Tensor)):
            continue
        for old, (path, new) in group:
            if _has_come_apart(first, first_copy, old, new):
                yield Finding("untied", path, f"shares memory with {first_path!r} in the source")


def _has_come_apart(tensor: Tensor, copy: Tensor, old: Any, new: Any) -> bool:
    """Views of different types cannot stay tied through a cast, nor an array through a move."""
    if is_a(old, Tensor) and is_a(new, Tensor):
        is_uncast = (old.dtype, tensor.dtype) == (new.dtype, copy.dtype)
        could_stay = (tensor.dtype == old.dtype or is_uncast) and new.device == copy.device
        if memory.storage_id(new) == memory.storage_id(copy):
            return False
    else:
        could_stay = (tensor.dtype, tensor.device) == (copy.dtype, copy.device)
    shifts = {
        _overlap.extent(b).start - _overlap.extent(a).start for a, b in ((tensor, copy), (old, new))
    }
    return could_stay and len(shifts) > 1
