"""`EMA`: an exponential moving average of a model, over `clone` and `ema_update`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._graph import modules
from ._inplace import Buffers, checked_buffers, checked_decay, run_update
from ._internals import autograd, memory, wrappers
from ._internals.dynamo import untraced
from ._pipeline.options import Device, check_module, checked_options
from ._pipeline.share import Selection, resolve
from ._pipeline.steps import run_steps
from ._select import Selector, flatten, selected_objects
from ._update import checks
from ._update.copies import values_cloned
from ._update.members import Stored, are_tensors
from ._update.skip import Skip
from ._update.state import ModuleState, lineage, under


class EMA(nn.Module):
    """An exponential moving average of a model's weights. Calling it calls the average.

    Its state dict has the keys of `torch.optim.swa_utils.AveragedModel`, so checkpoints pass both
    ways, load with `weights_only=True`, and resume a warm-up.

    It takes the options of `clone`: `device="cpu"` keeps it off the GPU. What `share` selects keeps
    its type, so `share=frozen` averages only the adapters of a LoRA model. The buffers that go with
    it keep theirs too, unless they are averaged.

    Args:
        model: what to average. A DDP or `torch.compile` wrapper around it is left out.
        decay: a number between 0 and 1, or a function that gives one for the number of updates so
            far, as in a warm-up.
        buffers: as for `ema_update`.

    Attributes:
        module: the average. It is frozen, and float32 where the model is half precision.
        n_averaged: the number of updates so far.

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

    @untraced
    def __init__(
        self,
        model: nn.Module,
        *,
        decay: float | Callable[[int], float],
        buffers: Buffers = "copy",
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
        options = checked_options(device, dtype, requires_grad, grads, pin_memory, share_memory)
        # What is shared keeps its type, so `dtype` does not conflict with it.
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
        self._dropped = _names_of(selected_objects(selection.drops), model)
        with memory.ordinary_tensors():
            # On the CPU, where reading it waits for nothing.
            self.register_buffer("n_averaged", torch.tensor(0, device="cpu"))
        if share_memory:
            self.n_averaged.share_memory_()  # type: ignore[no-untyped-call]
        # For when `to` has moved it: which write of it was the last to be known, and of what.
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
        return self.module(*args, **kwargs)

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
        count, decay = self._last_count, 0.0
        if count:
            decay = checked_decay(self.decay(count) if callable(self.decay) else self.decay)
        names = self._names_in(model)
        source = Stored(model, {id(wrappers.unwrap(model)): names}) if names else model
        skip = Skip(None, self._dropped) if self._dropped else None
        run_update(self.module, source, decay, self._buffer_mode, skip)
        self._last_count = count + 1
        self._last_write = autograd.last_write_of(self.n_averaged.fill_(count + 1))

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Within a `with` block `model` holds the average, and afterwards its own weights again.

        Neither loses a bit: the model's weights wait in a copy, on the CPU if the average is there.
        The model keeps its own non-persistent buffers, which are mostly caches. If you average
        those too, evaluate the EMA itself.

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
        left_out = self._dropped | self._names_in(model)
        average, own = _set_aside(model, self.module, left_out)
        run_update(model, average, skip=Skip(None, left_out))
        try:
            yield
        finally:
            run_update(model, own, skip=Skip(None, left_out))

    def _apply(self, *args: Any, **kwargs: Any) -> EMA:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._note_count()
        return self

    def _note_count(self, *_: object) -> None:
        """A move or a load may wait for the device to read it, so that no update has to."""
        counter = self.n_averaged
        write = autograd.last_write_of(counter)
        if not counter.is_meta and (counter.is_cpu or write != self._last_write):
            self._last_write, self._last_count = write, int(counter)

    def _names_in(self, model: Any) -> set[str]:
        """A model may hold its own EMA as an attribute, which the average then lacks."""
        is_module = isinstance(model, nn.Module)
        children = modules.registries(wrappers.unwrap(model))[2] if is_module else None
        if not isinstance(children, dict) or self not in children.values():
            return set()
        return {name for name, child in children.items() if child is self}


def _without(prefix: str, selector: Selector | None, option: str) -> Selector:
    return [s.removeprefix(prefix) if isinstance(s, str) else s for s in flatten(selector, option)]


def _names_of(objects: dict[int, Any], model: nn.Module) -> set[str]:
    """Those of its modules and tensors that are among `objects`, which are given by `id`."""
    if not objects:
        return set()
    state = ModuleState(model, {})
    return {name for name, part in (state.modules | state.values).items() if id(part) in objects}


def _buffers_of_shared_halves(model: nn.Module, selection: Selection) -> frozenset[int]:
    """Their `id`s. A module with shared half-precision weights could not use them in float32."""
    kept = selection.shared | selection.aliased
    if not kept:
        return frozenset()
    state = ModuleState(model, {})
    halves = (name for name, p in state.parameters.items() if id(p) in kept and p.itemsize == 2)
    with_halves, with_weights = (
        {path for name in names for path in lineage(name)} for names in (halves, state.parameters)
    )
    # A module with no weights, such as a table of positions, goes with the nearest that has some.
    return frozenset(
        id(value)
        for path, module in state.modules.items()
        if next(filter(with_weights.__contains__, lineage(path)), None) in with_halves
        for _, value in (*modules.registries(module)[1].items(), *vars(module).items())
        if isinstance(value, Tensor)
    )


@untraced
def _set_aside(
    model: nn.Module, average: nn.Module, left_out: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The average's state, and a copy of what that will overwrite in the model.

    They are state dicts, which leave the model its own caches.
    """
    new, old = ModuleState(average, {}).saved(), ModuleState(model, {}).saved()
    unwritten = under(left_out, old)
    pairs = {name: (old[name], new[name]) for name in old.keys() & new.keys() - unwritten}
    pairs = {name: pair for name, pair in pairs.items() if are_tensors(pair)}
    unwritten.update(name for name, pair in pairs.items() if checks.is_same_tensor(*pair))
    is_on_host = all(theirs.is_cpu for _, theirs in pairs.values())
    written = {name: value for name, value in old.items() if name not in unwritten}
    return new, old | values_cloned(written, device=torch.device("cpu") if is_on_host else None)
