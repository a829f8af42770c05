"""`EMA`: an exponential moving average of a model, over `clone` and `ema_update`."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import CloneError, set_note
from ._graph import modules
from ._inplace import checked_buffers, checked_decay, write
from ._internals import autograd, memory, signals, wrappers
from ._internals.dynamo import untraced
from ._pipeline.options import Device, check_module, checked_options
from ._pipeline.share import Selection, resolve
from ._pipeline.steps import run_steps
from ._select import Selector, flatten, frozen, selected_objects
from ._write import captures
from ._write.blocks import Loan
from ._write.listing import ModuleListing, Source
from ._write.mismatch import UPDATING
from ._write.names import lineage, under
from ._write.operation import Buffers, Operation, Verb
from ._write.roles import Role
from ._write.skip import Sides, Skip

_requires_grad = operator.attrgetter("requires_grad")

_DEPENDS_ON_COUNT = (
    "an EMA's first update, or one with update_every or a decay schedule: every replay would "
    "repeat this one step. Warm up with one update outside the capture, and use a constant decay"
)


class EMA(nn.Module):
    """An exponential moving average of a model's weights. Calling it calls the average.

    Its state dict has the keys of `torch.optim.swa_utils.AveragedModel`, so checkpoints pass both
    ways, load with `weights_only=True`, and resume a warm-up.

    It takes the options of `clone`: `device="cpu"` keeps it off the GPU. What `share` selects keeps
    its type, so `share=frozen` averages only the adapters of a LoRA model. The buffers that go with
    it keep theirs too, unless they are averaged. Once a shared parameter is unfrozen, `update`
    refuses: it has no average of its own.

    Args:
        model: what to average. A DDP or `torch.compile` wrapper around it is left out.
        decay: a number between 0 and 1, or a function that gives one for the number of updates so
            far, as in a warm-up.
        buffers: as for `ema_update`.
        update_every: only every so many calls of `update` average, from the first on, and with
            `decay` as it is given.
        skip: selects what is never updated. `applied` leaves the model its own. `frozen`
            selects a parameter until an update finds it unfrozen.

    Attributes:
        module: the average. It is frozen, and float32 where the model is half precision.
        n_averaged: the number of calls of `update` so far.

    Examples:
        >>> model = nn.Linear(2, 2).bfloat16()
        >>> ema = fastclone.EMA(model, decay=lambda n: min(0.999, (1 + n) / (10 + n)))
        >>> ema.update(model)
        >>> ema.module.weight.dtype, list(ema.state_dict())
        (torch.float32, ['n_averaged', 'module.weight', 'module.bias'])
    """

    __module__ = "fastclone"

    module: nn.Module
    n_averaged: Tensor
    # Defaults for an EMA that was pickled whole before it had these attributes.
    update_every = 1
    _skips_frozen = False
    # The parameters that have an average, which `skip=frozen` therefore no longer selects.
    _unfrozen: frozenset[str] = frozenset()
    _shared_frozen: Mapping[str, Tensor] = types.MappingProxyType({})

    @untraced
    def __init__(
        self,
        model: nn.Module,
        *,
        decay: float | Callable[[int], float],
        buffers: Buffers = "copy",
        update_every: int = 1,
        skip: Selector | None = None,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool | None = False,
        grads: bool = False,
        share: Selector | None = None,
        drop: Selector | None = None,
        pin_memory: bool = False,
        share_memory: bool = False,
    ) -> None:
        super().__init__()
        check_module(model, "model")
        self.decay = decay if callable(decay) else checked_decay(decay)
        self._buffer_mode = checked_buffers(buffers)
        self.update_every = _checked_period(update_every)
        options = checked_options(device, dtype, requires_grad, grads, pin_memory, share_memory)
        # What is shared keeps its type, so `dtype` is no conflict when `share` is resolved.
        uncast = options._replace(dtype=None)
        options = options._replace(dtype=dtype or torch.float32, only_widens=dtype is None)
        wrapped, model = model, wrappers.unwrap(model)
        prefix = next(f"{path}." for path, part in wrapped.named_modules() if part is model)
        share, drop = _without(prefix, share, "share"), _without(prefix, drop, "drop")
        selection = resolve(model, share, drop, uncast)
        index = selection.index_of(model, uncast)
        if dtype is None and buffers != "average":
            options = options._replace(uncast=_buffers_of_shared_halves(model, selection))
        (replica,), _ = run_steps(model, options, selection, index=index)
        self.module = replica.result
        skipping = Skip(_without(prefix, skip, "skip"))
        self._skips_frozen = skipping.asks_frozen
        # The paths of what is dropped or skipped.
        self._dropped = _names_of(selected_objects(selection.drops), model)
        self._dropped |= _paths_of(Skip(skipping.others), model)
        self._shared_frozen = _frozen_among(selection.shared, model, self._dropped)
        with memory.ordinary_tensors():
            # The count is on the CPU, so that reading it never waits for a device.
            self.register_buffer("n_averaged", torch.tensor(0, device="cpu"))
        if share_memory:
            self.n_averaged.share_memory_()  # type: ignore[no-untyped-call]
        # If `to` moves `n_averaged` to a device, updates use this copy of the count. The copy is
        # valid while `_last_write` identifies the latest write to `n_averaged`.
        self._last_write: tuple[int, int] | None = None
        self._last_count = 0
        self.register_load_state_dict_post_hook(EMA._note_count)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the average.

        Args:
            kwargs: passed on, as the positional arguments are.

        Examples:
            >>> fastclone.EMA(nn.Linear(2, 3), decay=0.9)(torch.ones(2)).shape
            torch.Size([3])
        """
        try:
            return self.module(*args, **kwargs)
        except RuntimeError as error:
            _note_other_input(error, self.module, (*args, *kwargs.values()))
            raise

    @untraced
    def update(self, model: nn.Module) -> None:
        """Moves the average towards `model`. The first update copies it.

        Args:
            model: the model, wrapped or not.

        Examples:
            >>> model = nn.BatchNorm1d(1)
            >>> ema = fastclone.EMA(model, decay=0.75)
            >>> for value in (4, 8):
            ...     _ = nn.init.constant_(model.bias, value)
            ...     ema.update(model)
            >>> ema.module.bias.item()
            5.0
        """
        self._note_count()
        count = self._last_count
        if not count or self.update_every > 1 or callable(self.decay):
            captures.refuse_if_capturing(_DEPENDS_ON_COUNT)
        is_due = count % self.update_every == 0
        weight = self._weight_after(count) if is_due else 0.0
        if any(map(_requires_grad, self._shared_frozen.values())):
            self._refuse_unfrozen()
        names = self._names_in(model)
        source = Source(model, {id(wrappers.unwrap(model)): names}) if names else model
        operation = Operation(Verb.LERP, weight, self._buffer_mode, step=count, terms=UPDATING)
        # The average and its count must move together.
        with signals.deferred():
            if is_due:
                write(self.module, source, operation, skip := self._skip())
                if self._skips_frozen:
                    self._unfrozen = frozenset(skip.unfrozen)
            self._last_count = count + 1
            self._last_write = autograd.last_write_of(self.n_averaged.fill_(count + 1))

    def _weight_after(self, count: int) -> float:
        if not count:
            return 1.0
        try:
            decay = self.decay(count) if callable(self.decay) else self.decay
        except Exception as error:
            set_note(error, f"decay is called with the number of updates so far: decay({count}).")
            raise
        return 1 - checked_decay(decay)

    def _skip(self, *more: str) -> Skip:
        """`frozen` is asked each time, so that a layer is averaged from when it is unfrozen."""
        return Skip(
            frozen if self._skips_frozen else None, self._dropped.union(more), self._unfrozen
        )

    def _refuse_unfrozen(self) -> None:
        name = next(name for name, shared in self._shared_frozen.items() if shared.requires_grad)
        raise CloneError(
            f"cannot update the average: it shares {name!r} with the model, which was frozen and "
            "is now trained. Make a new EMA, and let it load this one's state_dict().",
            name,
        )

    @untraced
    def applied(self, model: nn.Module) -> AbstractContextManager[object]:
        """Within a `with` block `model` holds the average, and afterwards its own weights again.

        Neither loses a bit: the model's weights wait in a copy, on the CPU if the average is there.
        The model keeps its own non-persistent buffers, which are mostly caches. If you average
        those too, evaluate the EMA itself. If the block adds, removes or resizes weights, that is
        undone too.

        Args:
            model: the model, wrapped or not.

        Examples:
            >>> model = nn.BatchNorm1d(1)
            >>> ema = fastclone.EMA(model, decay=0.9)
            >>> _ = nn.init.constant_(model.bias, 4)
            >>> with ema.applied(model):
            ...     model.bias.item()
            0.0
            >>> model.bias.item()
            4.0
        """
        check_module(model, "model")
        loan = Loan(model, self.module, self._skip(*self._names_in(model)))
        return signals.Block(loan.begin, loan.end)

    def _apply(self, *args: Any, **kwargs: Any) -> EMA:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._note_count()
        return self

    def _note_count(self, *_: object) -> None:
        """Reads `n_averaged` after a move or a load, so that no update waits for the device."""
        counter = self.n_averaged
        write = autograd.last_write_of(counter)
        if not counter.is_meta and (counter.is_cpu or write != self._last_write):
            self._last_write, self._last_count = write, int(counter)

    def _names_in(self, model: Any) -> set[str]:
        """The attributes in which the model holds this EMA. The average has no such attributes."""
        is_module = isinstance(model, nn.Module)
        children = modules.registries(wrappers.unwrap(model))[2] if is_module else None
        if not isinstance(children, dict) or id(self) not in map(id, children.values()):
            return set()
        return {name for name, child in children.items() if child is self}


def paths_not_applied(ema: EMA, model: nn.Module) -> set[str]:
    """The paths under which `applied` leaves the model its own values."""
    sides: Sides = [("", ModuleListing(model), ModuleListing(ema.module))]
    return ema._skip(*ema._names_in(model)).paths(model, ema.module, sides)


def skipped_as_frozen(ema: EMA, model: nn.Module) -> set[str]:
    """The names of the parameters that only `skip=frozen` keeps from being averaged."""
    if not ema._skips_frozen:
        return set()
    names = ModuleListing(model).parameters
    return (names.keys() & paths_not_applied(ema, model)) - under(ema._dropped, names)


def mark_as_averaged(ema: EMA, names: Iterable[str]) -> None:
    """From now on `skip=frozen` passes over these parameters."""
    ema._unfrozen = ema._unfrozen.union(names)


def _without(prefix: str, selector: Selector | None, option: str) -> Selector:
    return [s.removeprefix(prefix) if isinstance(s, str) else s for s in flatten(selector, option)]


def _names_of(objects: dict[int, Any], model: nn.Module) -> set[str]:
    """The names of the model's modules and tensors whose `id` is a key of `objects`."""
    if not objects:
        return set()
    state = ModuleListing(model)
    return {name for name, part in (state.modules | state.tensors()).items() if id(part) in objects}


def _paths_of(skip: Skip, model: nn.Module) -> set[str]:
    if not skip:
        return set()
    state = ModuleListing(model, "", Role.SAVES | Role.LOADS).run_savers()
    return skip.paths(model, model, [("", state, state)])


def _frozen_among(shared: dict[int, Any], model: nn.Module, skipped: set[str]) -> dict[str, Tensor]:
    parameters = ModuleListing(model).parameters if shared else {}
    names = parameters.keys() - under(skipped, parameters)
    found = {n: p for n, p in parameters.items() if n in names and id(p) in shared}
    return {name: parameter for name, parameter in found.items() if not parameter.requires_grad}


def _checked_period(period: Any) -> int:
    if isinstance(period, bool) or not hasattr(period, "__index__"):
        raise TypeError(f"update_every must be an integer, not {period!r}")
    if period < 1:
        raise ValueError(f"update_every must be at least 1, not {period}")
    return operator.index(period)


def _buffers_of_shared_halves(model: nn.Module, selection: Selection) -> frozenset[int]:
    """The `id`s of the buffers that go with shared half-precision weights.

    Such a buffer keeps its type, since its module could not mix float32 with those weights.
    """
    kept = selection.shared | selection.aliased
    if not kept:
        return frozenset()
    state = ModuleListing(model)
    halves = (name for name, p in state.parameters.items() if id(p) in kept and p.itemsize == 2)
    with_halves, with_weights = (
        {path for name in names for path in lineage(name)} for names in (halves, state.parameters)
    )
    # A module with no weights, such as a table of positions, goes with its nearest ancestor
    # that has weights.
    return frozenset(
        id(value)
        for path, module in state.modules.items()
        if next(filter(with_weights.__contains__, lineage(path)), None) in with_halves
        for _, value in (*modules.registries(module)[1].items(), *vars(module).items())
        if isinstance(value, Tensor)
    )


def _note_other_input(error: Exception, average: nn.Module, inputs: tuple[Any, ...]) -> None:
    """An input that suits the model may not suit an average that is wider, or kept elsewhere."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    for option, given in (("device", tensors), ("dtype", floats)):
        ours = dict.fromkeys(getattr(weight, option) for weight in average.parameters())
        others = [getattr(t, option) for t in given if getattr(t, option) not in ours]
        if ours and others:
            return set_note(
                error,
                f"the average has {option} {next(iter(ours))}, but an input has {others[0]}. Call "
                f"the model inside `with ema.applied(model):`, or pass EMA that {option}=.",
            )
