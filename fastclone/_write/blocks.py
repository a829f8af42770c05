"""Writes that a `with` block undoes at its end: `swap` and `EMA.applied`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._graph import overlap
from .._internals import memory
from .._pipeline.batch import Request, batchable_storages, copy_batch
from . import at_once, steps
from .backup import Structure
from .checks import is_same_tensor
from .copies import values_cloned
from .listing import Listing, ModuleListing, Source
from .members import members
from .mismatch import APPLYING
from .names import under
from .operation import SWAP, Operation, Verb
from .plan import Plan
from .roles import Role
from .skip import Skip

# The model keeps its own non-persistent buffers, which are mostly caches.
_EXACT = Operation(Verb.LERP, writes_caches=False, terms=APPLYING)


def _structure_of(listings: list[ModuleListing]) -> Structure:
    parts = itertools.chain.from_iterable(listing.modules.values() for listing in listings)
    return Structure(parts, (module for listing in listings for module in listing.managers))


def _undo(write_back: Callable[[], None], structure: Structure | None) -> None:
    """Runs `write_back` into the original weights, even if the block has replaced or cast them."""
    if structure is None:
        return write_back()
    structure.put_weights_back()
    try:
        write_back()
    except Exception:
        structure.roll_back(only_changed=True)
        write_back()


class Exchange:
    def __init__(self, a: Any, b: Any, skip: Skip) -> None:
        self._a, self._b, self._skip = a, Source(b), skip
        self._structure: Structure | None = None
        # The swaps so far. A plan sets `is_done` as it writes, so an interrupt cannot miscount
        # them.
        self._plans: list[Plan] = []

    def swap(self) -> None:
        self._plans.append(steps.plan_for(self._a, self._b, SWAP, self._skip))
        self._plans[-1].run()

    def note_structure(self) -> None:
        sides = (s for m in members("", self._a, self._b, []) for s in (m.target, m.source.value))
        self._structure = _structure_of(
            [ModuleListing(s) for s in sides if isinstance(s, nn.Module)]
        )

    def swap_back(self) -> None:
        if sum(plan.is_done for plan in self._plans) % 2:
            _undo(self.swap, self._structure)


def hand_over(model: nn.Module, lender: nn.Module, skip: Skip) -> None:
    """Writes what a `Loan` would, for good."""
    steps.write(model, Source(lender), _EXACT, skip)


class Loan:
    """Lends a model the values of another, and gives it its own back."""

    def __init__(self, model: nn.Module, lender: nn.Module, skip: Skip) -> None:
        self._model, self._lender, self._skip = model, lender, skip
        self._plan: Plan | None = None
        self._plain: tuple[list[Tensor], list[Tensor]] | None = None
        self._structure: Structure | None = None

    def begin(self) -> None:
        ours = ModuleListing(self._model, "", Role.SAVES)
        plan = steps.plan_for(self._model, Source(self._lender), _EXACT, self._skip)
        self._plain = None if self._skip else _plain_copies(ours, plan)
        if self._plain is None:
            theirs = ModuleListing(self._lender)
            skipped = self._skip.paths(self._model, self._lender, [("", ours, theirs)])
            self._own = _set_aside(ours.run_savers(), theirs, skipped)
        else:
            self._own = _listing_of(ours, dict(zip(ours.values, self._plain[1], strict=True)))
        self._plan = plan
        plan.run()
        self._structure = _structure_of([ours])

    def end(self) -> None:
        if self._plan is None or not self._plan.is_done:
            return
        try:
            if self._structure is not None:
                self._structure.put_memory_back()
            if not self._written_back_at_once():
                _undo(self._write_back, self._structure)
        except BaseException:
            # A loader has failed, and the weights must come back without it.
            self._write_back(runs_loaders=False)
            raise
        self._plan = self._structure = self._plain = None
        del self._own

    def _written_back_at_once(self) -> bool:
        if self._plain is None or self._structure is None:
            return False
        return self._structure.put_weights_back() and at_once.lists_written(*self._plain, _EXACT)

    def _write_back(self, runs_loaders: bool = True) -> None:
        own = self._own
        if runs_loaders:
            steps.write(self._model, Source(own), _EXACT, self._skip)
            return
        now = ModuleListing(self._model).values
        names = [n for n in own.values if n in now and now[n].shape == own.values[n].shape]
        steps.write([now[name] for name in names], Source([own.values[name] for name in names]))


def _plain_copies(ours: ModuleListing, plan: Plan) -> tuple[list[Tensor], list[Tensor]] | None:
    """The model's tensors and their copies, if the loan is no more than a write of each.

    With many small tensors, `_set_aside` and a write back by name would double its time.
    """
    if ours.savers or plan.calls or plan.last or plan.managers or not plan.all_ordinary:
        return None
    tensors = list(ours.values.values())
    lent = [source for pairs in plan.all_pairs() for source in pairs.sources]
    if not all(batchable_storages(tensors)) or overlap.candidates(tensors + lent):
        return None
    # An expanded tensor can be written only from one that is expanded alike.
    if any(0 in t.stride() for t in itertools.filterfalse(Tensor.is_contiguous, tensors)):
        return None
    device = _place_beside(lent)
    with memory.ordinary_tensors():
        return tensors, copy_batch([Request(t, None, device, Tensor, False) for t in tensors], None)


def _place_beside(lent: Iterable[Tensor]) -> torch.device | None:
    """Where the model's own weights wait: on the CPU if the lender is there."""
    return torch.device("cpu") if all(tensor.is_cpu for tensor in lent) else None


def _listing_of(ours: Listing, values: dict[str, Any]) -> Listing:
    own = Listing(ours.root)
    own.modules, own.metadata = ours.modules, ours.metadata
    own.values = own.saved = values
    own.parameters = {name: values[name] for name in ours.parameters}
    return own


def _set_aside(ours: Listing, theirs: Listing, skipped: set[str]) -> Listing:
    """A copy of what the lender's state will overwrite."""
    values = ours.values
    unwritten = under(skipped, values)
    common = [name for name in values if name in theirs.values and name not in unwritten]
    sides = [side[name] for side in (values, theirs.values) for name in common]
    tied = set(map(id, overlap.candidates(sides)))
    unwritten.update(
        n for n in common if id(values[n]) in tied and is_same_tensor(values[n], theirs.values[n])
    )
    device = _place_beside(theirs.values[name] for name in common)
    written = {name: value for name, value in values.items() if name not in unwritten}
    own = _listing_of(ours, values | values_cloned(written, device=device))
    if ours.saved is not values:
        made = {n: v for n, v in ours.saved.items() if not is_same_tensor(v, values.get(n))}
        own.saved = {name: own.values.get(name) for name in ours.saved} | values_cloned(made)
    return own
