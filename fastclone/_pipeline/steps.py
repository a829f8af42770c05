"""One `clone` from start to end: index, survey, batch, rebuild, and the checks that follow."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .. import _errors, _native
from .._adapters.fsdp import shards as sharding
from .._errors import CloneError, Refusal
from .._graph import closures as _callables
from .._graph.objects import is_a
from .._internals import autograd, memory
from .._protocol.error_path import locate
from . import drop as _drops
from . import warn as _leak_warning
from .batch import Copier, copy_orders
from .cloner import Context, Policy
from .index import Index, native_rules
from .options import Options
from .share import Selection
from .survey import Survey
from .tensors import TensorStage, views_within
from .user_hooks import results as _strays
from .user_hooks.memo import revisit_callables
from .user_hooks.ownership import Rebuilt


class Pipeline:
    """Makes `count` clones of `source` when run."""

    def __init__(
        self,
        source: Any,
        options: Options,
        selection: Selection,
        count: int = 1,
        copier: Copier = copy_orders,
        index: Index | None = None,
    ) -> None:
        # Of the source, once run. One that never changes can be given its earlier index.
        self.index = index
        self._source, self._options, self._selection = source, options, selection
        self._copier = copier
        self._seeds = selection.seeds()
        # For each replica, the data of each tensor's copy, by the source's `id`.
        self.tables: list[dict[int, Tensor]] = [{} for _ in range(count)]
        self._leaks: list[_leak_warning.Leak] = []
        self._warns = True
        # The paths of the tensors that the options could not reach.
        self._missed: list[str] = []
        self._callers_grad_mode = torch.is_grad_enabled()

    def run(self, warn: bool = True) -> list[Any]:
        self._warns = warn
        try:
            with memory.ordinary_tensors():
                copies = self._run() if self.tables else []
        except Refusal as refusal:
            raise _clone_error(refusal, self._source) from refusal.__cause__
        except (CloneError, RecursionError):
            raise
        except Exception as error:
            blamed = None
            with contextlib.suppress(Exception):
                path, culprit = locate(error, self._source)
                _errors.set_note(error, f"while copying {_errors.where(path, culprit)}.")
                blamed = _drops.blame(self._selection.drops, error, path, culprit)
            if blamed is not None:
                raise blamed from error
            raise
        if self._leaks:
            _leak_warning.warn(self._source, self._leaks)
        if warn and self._missed:
            _strays.warn(self._missed)
        return copies

    def _run(self) -> list[Any]:
        index = self.index = self.index or self._index()
        aliased = self._selection.aliased
        stage = TensorStage(index, self._options, self._copier)
        context = Context(index, self._options, self._selection, stage)
        for table in self.tables:
            table.update((key, stage.alias(tensor)) for key, tensor in aliased.items())
        tensors = Survey(index, stage)(self._source, self._seeds)
        stage.prepare(tensors, self.tables)
        first = self.tables[0]
        bare = [t for t in tensors if id(t) in first and id(t) not in index.adorned]
        bare = [t for t in bare if id(t) not in aliased] if aliased else bare
        return [self._replica(context, table, bare) for table in self.tables]

    def _index(self) -> Index:
        index = Index(self._source, {**self._seeds, **self._selection.aliased})
        if index.shards and self._selection.substitute(index.shards):
            self._seeds = self._selection.seeds()
            return self._index()
        if kept := [*self._selection.shared.values(), *self._selection.aliased.values()]:
            # A view of what is shared would come untied if it were copied.
            views = views_within(kept, [*index.tensors, *index.arrays])
            arrays = {id(view): view for view in views if not is_a(view, Tensor)}
            tensors = (view for view in views if id(view) not in arrays)
            self._selection.aliased.update(
                (id(t), t) for t in tensors if not self._options.changes(t)
            )
            if arrays:
                self._selection.shared.update(arrays)
                self._seeds = self._selection.seeds()
                return self._index()
        adorned = [t for t in index.tensors if id(t) in index.adorned] if index.adorned else []
        for obj in (*index.of_type(nn.Module), *adorned):
            if advice := sharding.obstacle(obj):
                raise Refusal(*advice, culprit=obj)
        return index

    def _replica(self, context: Context, table: dict[int, Tensor], bare: list[Tensor]) -> Any:
        recorded = autograd.operations_recorded()
        # Copy hooks run as the caller would have them, so what they derive from weights can train.
        with torch.set_grad_enabled(self._callers_grad_mode):
            result, policy = self._rebuild(context, table, bare)
            hooked, memo = (policy.hooked(), policy.memo) if policy else ([], {})
            if drops := self._selection.drops:
                result = _drops.finish(drops, self._source, result, hooked, memo)
            if policy and policy.ran_deepcopy_hook:
                revisit_callables(policy, result)
        if self._warns and table is self.tables[0]:
            callables = policy.callables if policy else []
            self._leaks = _leak_warning.find(
                context.index, self._selection, result, callables, memo.values()
            )
        if policy and hooked and (self._seeds or self._selection.aliased):
            self._selection.check_applied(self._source, result, table, policy.ran_deepcopy_hook)
        options = self._options
        has_options = options.converts or options.allocate or options.requires_grad is not None
        if has_options or autograd.operations_recorded() != recorded:
            known = self._known(context.index, table, policy)
            rebuilt = Rebuilt(self._source, result, hooked, set(map(id, memo.values())), known)
            # These references would pass for those of a holder outside the copy.
            memo.clear()
            del result
            self._missed = _strays.settle(context, rebuilt, self._copier)
            return rebuilt.result
        return result

    def _known(
        self, index: Index, table: dict[int, Tensor], policy: Policy | None
    ) -> dict[int, Any]:
        callables = (*index.others, *(y for _, y in (policy.callables if policy else ())))
        capturing = (obj for obj in callables if is_a(obj, _callables.CAPTURING))
        known = {id(obj): obj for obj in (*table.values(), *index.tensors, *capturing)}
        return {**known, **self._seeds}

    def _rebuild(
        self, context: Context, table: dict[int, Tensor], bare: list[Tensor]
    ) -> tuple[Any, Policy | None]:
        """The copy, and the policy if the walker needed one."""
        policies: list[Policy] = []

        def make_policy(walker: Any, memo: dict[Any, Any]) -> Policy:
            survey = Survey(context.index, context.stage)
            policies.append(Policy(walker, memo, context, table, survey))
            return policies[0]

        if core := _native.load():
            walker = core.Walker(native_rules(core), make_policy, dict(self._seeds) or None)
            try:
                walker.offer(bare, [table[id(tensor)] for tensor in bare])
                walker.offer(context.index.inert_functions, context.index.inert_functions)
                result = walker.copy(self._source)
            finally:
                walker.close()
        else:
            result = make_policy(None, dict(self._seeds)).copy(self._source)
        if not policies:
            return result, None
        (policy,) = policies
        # The walker is closed, so what is left goes down the general path.
        policy.walker = None
        return result, policy


def _clone_error(refusal: Refusal, source: object) -> CloneError:
    path, culprit = locate(refusal, source)
    way_out = refusal.way_out or (
        f"Pass share={path!r} to use the same object in the copy, or drop={path!r} for None."
        if path
        else "As part of something else, it can be selected with share= or drop=."
    )
    reason = str(refusal).rstrip(".")
    return CloneError(f"cannot copy {_errors.where(path, culprit)}: {reason}. {way_out}", path)
