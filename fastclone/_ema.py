"""`EMA`: an exponential moving average of a model, over `clone` and `ema_update`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from . import _graph
from ._inplace import Buffers, checked_buffers, checked_decay, run_update
from ._internals import autograd, memory, wrappers
from ._internals.dynamo import untraced
from ._pipeline.options import Device, Options, check_module, checked_options
from ._pipeline.share import Selection, resolve
from ._pipeline.steps import run_steps
from ._select import Selector, selected_objects
from ._update import checks
from ._update.run import Update
from ._update.skip import Skip
from ._update.state import ModuleState, State


class EMA(nn.Module):
    """An exponential moving average of a model's weights. Calling it calls the average.

    Its state dict has the keys of `torch.optim.swa_utils.AveragedModel`, so checkpoints pass both
    ways, load with `weights_only=True`, and resume a warm-up.

    It takes the options of `clone`: `device="cpu"` keeps it off the GPU. What `share` selects keeps
    its type, so `share=frozen` averages only the adapters of a LoRA model.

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
        uncast, model = options._replace(dtype=None), wrappers.unwrap(model)
        selection = resolve(model, share, drop, uncast)
        options = options._replace(dtype=dtype or torch.float32, only_widens=dtype is None)
        (replica,), _ = run_steps(
            model, options, selection, index=selection.index_of(model, uncast)
        )
        self.module = replica.result
        state = ModuleState(model, {}) if selection.drops else State(model)
        dropped = selected_objects(selection.drops)
        self._dropped = {
            n for n, part in (*state.modules.items(), *state.values.items()) if id(part) in dropped
        }
        with memory.ordinary_tensors():
            # On the CPU, where reading it waits for nothing.
            self.register_buffer("n_averaged", torch.tensor(0, device="cpu"))
        # For when it has been moved: which write of it was the last, and of what.
        self._last_count = (0, 0, 0)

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
        counter = self.n_averaged
        is_known = not counter.is_cpu and self._last_count[:2] == autograd.last_write_of(counter)
        count = self._last_count[2] if is_known else int(counter)
        decay = (
            checked_decay(self.decay(count) if callable(self.decay) else self.decay)
            if count
            else 0.0
        )
        run_update(Update(decay, self._buffer_mode, Skip(None, self._dropped)), self.module, model)
        counter.fill_(count + 1)
        self._last_count = (*autograd.last_write_of(counter), count + 1)

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Within a `with` block `model` holds the average, and afterwards its own weights again.

        Neither loses a bit: the model's weights wait in a copy, on the devices of the average.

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
        # State dicts leave the model its own caches.
        average, own = ModuleState(self.module, {}).saved(), _set_aside(model, self.module)
        run_update(Update(skip=Skip(None, self._dropped)), model, average)
        try:
            yield
        finally:
            run_update(Update(), model, own)


def _set_aside(model: nn.Module, average: nn.Module) -> dict[str, Any]:
    """A copy of the model's state, but for what it shares with the average."""
    state, other = ModuleState(model, {}).saved(), ModuleState(average, {}).values
    tensors = {
        n: t for n, t in state.items() if isinstance(t, Tensor) and isinstance(other.get(n), Tensor)
    }
    shared = _graph.by_id(t for name, t in tensors.items() if checks.is_same_tensor(t, other[name]))
    is_on_host = all(other[name].is_cpu for name in tensors) and not shared
    options = Options(device=torch.device("cpu") if is_on_host else None)
    (replica,), _ = run_steps(state, options, Selection(shared), warns=False)
    return replica.result  # type: ignore[no-any-return]
