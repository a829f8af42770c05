"""`load_state_dict` for a module, in which only those parts run that have code of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._errors import Refusal, note_failed_loader
from .._graph import is_a, modules
from .._internals import loading, wrappers
from .._pipeline.steps import plain_clone
from . import checks
from .listing import DictListing, Listing, ModuleListing, respelled
from .names import joined, nearest, outermost, prefix_of, split_by_owner
from .pairing import Keys, pair_by_name
from .plan import Plan
from .roles import Role


class Loader:
    """Writes plain modules in batches. What does not fit joins the plan's problems."""

    def __init__(self, plan: Plan, keys: Keys, source: Listing) -> None:
        self._plan, self._keys, self._source = plan, keys, source

    def _metadata_at(self, path: str, module: Any) -> dict[str, Any]:
        metadata = self._source.metadata_at(path)
        # With no version, a quantized module expects a format that torch no longer writes.
        return metadata or (loading.metadata_for(module) if loading.is_quantized(module) else {})

    def load_root(self, ours: ModuleListing, state: dict[str, Any]) -> None:
        inner = wrappers.unwrap(ours.root)
        if ours.path or not loading.takes_over_loading(inner):
            self._load(ours.path, ours.root, state, ours.has_wrappers)
        else:
            self._call_its_method(inner, ours, state)
        self._check_for_losses(ours, state)

    def _call_its_method(self, root: Any, ours: ModuleListing, state: dict[str, Any]) -> None:
        metadata = {path: self._metadata_at(path, module) for path, module in ours.modules.items()}
        if ours.has_wrappers:
            state = {respelled(root, "", name, True): value for name, value in state.items()}
            metadata = {
                respelled(root, "", prefix_of(p), True)[:-1]: m for p, m in metadata.items()
            }
        try:
            root.load_state_dict(loading.with_metadata(state, metadata))
        except Exception as error:
            if not loading.is_mismatch(error):
                raise
            self._complain("", str(error).splitlines()[1:], ours.values)

    def _load(self, path: str, module: Any, state: dict[str, Any], has_wrappers: bool) -> None:
        prefix, lists = prefix_of(path), (self._keys.missing, self._keys.unexpected)
        if has_wrappers:
            state = {respelled(module, prefix, name, True): value for name, value in state.items()}
        state, metadata = loading.with_metadata(state, {}), self._metadata_at(path, module)
        errors = self._run_step(path, module, loading.load_own, state, prefix, metadata, *lists)
        self._complain(path, errors, state)
        if has_wrappers:
            state = {respelled(module, prefix, name, False): value for name, value in state.items()}
        if inside := wrappers.layers_of(module)[1:]:
            self._load(path, inside[0], state, has_wrappers)
        elif modules.registries(module)[2]:
            self._load_children(path, module, state)
        self._run_step(path, module, loading.run_post_hooks, *lists)

    def _load_children(self, path: str, module: Any, state: dict[str, Any]) -> None:
        # Listed only now, since the module's loader may have changed its children.
        ours = ModuleListing(module, path, Role.LOADS)
        ours.caches = {}
        ours.note_upgraders(state.keys() ^ ours.values.keys())
        nested = outermost([(at, loader) for at, loader in ours.loaders if at != path])
        parts = split_by_owner(nested, state)
        others = {name for part in split_by_owner(nested, ours.values).values() for name in part}
        others.update(name for part in parts.values() for name in part)
        # The module's own loader has already handled every entry that is not for a child.
        own = (name for table in modules.registries(module)[:2] for name, _ in table.items())
        others.update(joined(path, name) for name in own)
        others.update(n for n in state.keys() - ours.values.keys() if _owner(n, ours) == path)
        step, theirs = Plan(), DictListing(state, None)
        step.managers, step.roots = ours.managers, [module]
        pair_by_name(step, self._keys, ours, theirs, others, plain_clone).add_to(
            step, self._keys.path
        )
        step.attempt()
        self._plan.problems += step.problems
        for at, loader in nested.items():
            self._load(at, loader, parts[at], ours.has_wrappers)

    def _run_step(self, path: str, module: Any, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(module, *arguments)
        except Exception as error:
            note_failed_loader(error, joined(self._keys.path, path), module)
            raise

    def _complain(self, path: str, errors: list[str], names: Iterable[str]) -> None:
        for error in errors:
            name = max((name for name in names if name in error), key=len, default=path)
            self._plan.problems.append((joined(self._keys.path, name), error.strip()))

    def _check_for_losses(self, ours: ModuleListing, state: dict[str, Any]) -> None:
        """Reports losses that torch allows: a target left on meta, or a lost imaginary part."""
        doubtful = [
            name
            for name, old in ours.values.items()
            if is_a(state.get(name), Tensor) and (old.is_meta or state[name].is_complex())
        ]
        loaded = ModuleListing(ours.root, ours.path).values if doubtful else {}
        for name in filter(loaded.__contains__, doubtful):
            try:
                checks.check_nothing_is_lost(loaded[name], state[name])
            except Refusal as refusal:
                self._plan.problems.append((joined(self._keys.path, name), str(refusal)))


def _owner(name: str, ours: ModuleListing) -> str:
    return nearest(name.rpartition(".")[0], ours.modules) or ours.path
