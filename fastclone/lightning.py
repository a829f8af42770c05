"""An exponential moving average for Lightning's `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ._callbacks import module_hook, shards, states, wrapping
from ._callbacks.run import Run, Saved
from ._ema import EMA
from ._errors import CloneError
from ._internals import forks
from ._internals.dynamo import untraced
from ._pipeline.options import Device
from ._select import Selector
from ._write.copies import values_cloned
from ._write.operation import Buffers

__all__ = ["EMACallback"]


def _callback_classes() -> list[type]:
    """Lightning comes as two packages, each with classes of its own."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    wanted = [name for name in packages if sys.modules.get(name)]
    if not (wanted := wanted or [name for name in packages if importlib.util.find_spec(name)][:1]):
        raise ModuleNotFoundError(
            "fastclone.lightning needs Lightning: pip install 'torch-fastclone[lightning]'",
            name="lightning",
        )
    return [forks.import_module(packages[name]).Callback for name in wanted]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", tuple(_callback_classes()), {"__module__": __name__})

# The keys of `WeightAveraging`, which puts the average in "state_dict".
_RAW, _COUNT = "current_model_state", "averaging_state"
# A second place for the average, for when a resume cannot read "state_dict": a sharding strategy
# hides that entry from callbacks, and a module's `on_save_checkpoint` may rewrite it.
_AVERAGE = "average_model_state"


class EMACallback(_Callback):  # type: ignore[misc]
    """Keeps an exponential moving average of the weights, and evaluates and saves it.

    The average is updated after each batch in which an optimizer has stepped: not while gradients
    accumulate, nor after a step that a `GradScaler` has skipped. Validation, testing and prediction
    use it, up to their last hook, such as `on_validation_end`. What they write to a buffer stays,
    and what they write to a parameter is undone. Training never uses it. From the first
    `on_train_end` on, the module holds the average. A further `fit` goes on from the raw weights,
    unless you have changed the module's parameters in between.

    Every checkpoint has the layout of Lightning's `WeightAveraging`: the average is its
    `"state_dict"`, which `load_from_checkpoint` reads, and the raw weights are its
    `"current_model_state"`. So checkpoints pass both ways, and load without fastclone. A run that
    resumes from one goes on bit for bit, and a checkpoint that has no average starts one. The
    module holds the average while its own `on_save_checkpoint` runs.

    It serves `lightning` and `pytorch_lightning`, on one device, with DDP and with FSDP2
    (`ModelParallelStrategy`). FSDP1 and DeepSpeed ZeRO-3 raise a `CloneError` before the first
    step.

    Args:
        decay: a number between 0 and 1, or a function that gives one for the number of updates so
            far, as in a warm-up.
        buffers: as for `EMA`. Pass `"average"` to match the default of `EMAWeightAveraging`.
        skip: as for `EMA`, like all the other arguments. Paths start at the `LightningModule`.

    Examples:
        >>> import lightning
        >>> from fastclone.lightning import EMACallback
        >>> trainer = lightning.Trainer(callbacks=[EMACallback(decay=0.999)], logger=False)
    """

    # The options are spelled out because `LightningCLI` accepts only what a signature names.
    def __init__(
        self,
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
        options = {
            "buffers": buffers,
            "update_every": update_every,
            "skip": skip,
            "device": device,
            "dtype": dtype,
            "requires_grad": requires_grad,
            "grads": grads,
            "share": share,
            "drop": drop,
            "pin_memory": pin_memory,
            "share_memory": share_memory,
        }
        self._run = Run(decay, options)
        self._global_step = 0
        # Steps of bare optimizers under manual optimization, which `global_step` does not count.
        self._manual_steps = 0
        self._step_hooks: list[Any] = []

    @property
    def ema(self) -> EMA | None:
        """The `EMA` of the latest `fit`, in evaluation mode.

        It is None until training starts, and in a process that only spawns those that train.
        """
        return self._run.ema

    @property
    def state_key(self) -> str:
        """The key of Lightning's own callback, so that each finds the other's state."""
        return "EMAWeightAveraging"

    def state_dict(self) -> dict[str, Any]:
        # Lightning's callback needs the step, and `update_every` marks the checkpoint as ours.
        return {"latest_update_step": self._global_step, "update_every": self._run.update_every}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        wrapping.surround(trainer, "save_checkpoint", _save_checkpoint)
        wrapping.surround(trainer.fit_loop, "on_run_end", _finish_first)
        for hook in ("on_validation_end", "on_test_end", "on_predict_end"):
            wrapping.surround(trainer.strategy, hook, _take_back_last)
        if stage == "fit":
            self._run.attach(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._run.start(*self._progress(trainer))
        if not pl_module.automatic_optimization:
            hooked = (o for o in trainer.optimizers if hasattr(o, "register_step_post_hook"))
            self._step_hooks = [o.register_step_post_hook(self._count_step) for o in hooked]

    @untraced
    def _count_step(self, *_: object) -> None:
        self._manual_steps += 1

    def _progress(self, trainer: Any) -> tuple[int, Any]:
        self._global_step = trainer.global_step
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        return self._global_step + self._manual_steps, scaler

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._run.advance(*self._progress(trainer))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._run.lend(pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.finish()

    # A `fit` that resumes a finished run takes no step, and has no `on_train_end`.
    on_fit_end = on_train_end

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        try:
            self._run.advance(*self._progress(trainer))
        finally:
            self.teardown(trainer, pl_module, "")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        while self._step_hooks:
            self._step_hooks.pop().remove()
        self._run.interrupt()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        with module_hook.without_stand_in(pl_module):
            # An earlier callback may save after a step, before our `on_train_batch_end` has run.
            self._run.advance(*self._progress(trainer))
            if self._run.serves(pl_module):
                self._add_both_weights(trainer, pl_module, checkpoint)

    def _add_both_weights(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "callbacks" in checkpoint:
            checkpoint["callbacks"][self.state_key] = self.state_dict()
        with self._run.raw_weights() as are_borrowed:
            raw = states.state_of(pl_module)
            raw = values_cloned(raw, device=torch.device("cpu")) if are_borrowed else raw
        average, count = self._run.saved()
        state_dict = checkpoint["state_dict"]
        if trainer.strategy.restore_checkpoint_after_setup:
            checkpoint[_RAW] = shards.gathered(raw, trainer.is_global_zero)
            whole = checkpoint[_AVERAGE] = shards.gathered(average, trainer.is_global_zero)
            average |= {n: v for n, v in whole.items() if not shards.is_sharded(state_dict.get(n))}
        else:
            checkpoint[_RAW] = states.overlaid(pl_module, state_dict, raw)
        checkpoint["state_dict"] = states.overlaid(pl_module, state_dict, average)
        checkpoint[_COUNT] = {"n_averaged": torch.tensor(count, device="cpu")}

    def _run_module_hook(
        self, trainer: Any, module: Any, loan: contextlib.ExitStack, checkpoint: dict[str, Any]
    ) -> None:
        """Calls the module's `on_save_checkpoint` while the module holds the average."""
        # For a checkpoint of weights only, Lightning calls no callback's hook.
        if not (can_resume := "callbacks" in checkpoint):
            self.on_save_checkpoint(trainer, module, checkpoint)
        if _RAW not in checkpoint or not module_hook.is_overridden(module):
            module.on_save_checkpoint(checkpoint)
            return
        if not self._run.is_in_model:
            # These are views of the weights that the loan overwrites.
            checkpoint[_RAW].update(values_cloned(checkpoint[_RAW], device=torch.device("cpu")))
        loan.enter_context(self._run.lent(module))
        before = dict(checkpoint.get("state_dict", {}))
        module.on_save_checkpoint(checkpoint)
        if can_resume and _RAW in checkpoint and _AVERAGE not in checkpoint:
            _keep_average(checkpoint, before)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = self._average_in(checkpoint, pl_module)
        if trainer.state.fn == "fit":
            self._run.resume(saved)
            if _RAW in checkpoint:
                _load_raw(pl_module, checkpoint)
        elif saved is not None:
            # Not every strategy, nor every checkpoint, has given the module the average.
            states.load(pl_module, saved.average)

    def _average_in(self, checkpoint: dict[str, Any], pl_module: Any) -> Saved | None:
        callbacks = checkpoint.get("callbacks", {})
        if _COUNT not in checkpoint:
            # A callback of the user's own may have kept an EMA's state dict as its state.
            own = callbacks.get("EMACallback", {})
            return Saved.from_ema(own) if "n_averaged" in own else None
        count = int(checkpoint[_COUNT]["n_averaged"])
        if count and "update_every" not in callbacks.get(self.state_key, {}):
            # Lightning counts the steps that averaged, and `EMA` counts every step.
            period = self._run.update_every
            count = (count - 1) * period + (checkpoint["global_step"] - 1) % period + 1
        average = {**checkpoint.get("state_dict", {}), **checkpoint.get(_AVERAGE, {})}
        return Saved(states.by_name(pl_module, average), count)


def _callback_of(trainer: Any) -> EMACallback | None:
    """Lightning allows a trainer only one, and a tuner sets all callbacks aside for its trials."""
    return next((c for c in trainer.callbacks if isinstance(c, EMACallback)), None)


def _finish_first(fit_loop: Any, on_run_end: Callable[[], None], /) -> None:
    """Gives the module the average before any `on_train_end` can save a final model."""
    if callback := _callback_of(fit_loop.trainer):
        callback._run.finish()
    on_run_end()


def _take_back_last(strategy: Any, hook: Callable[[], None], /) -> None:
    """The strategy's hook ends an evaluation, after the hooks of the callbacks and the module."""
    if callback := _callback_of(strategy.lightning_module.trainer):
        callback._run.take_back()
    hook()


def _save_checkpoint(trainer: Any, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    module, callback = trainer.lightning_module, _callback_of(trainer)
    if module is None or callback is None:
        return save(*args, **kwargs)
    # What the module's hook saves may be views of the weights, so the loan outlasts the write.
    with contextlib.ExitStack() as loan:
        hook = functools.partial(callback._run_module_hook, trainer, module, loan)
        with module_hook.StandIn(module, hook):
            save(*args, **kwargs)


def _keep_average(checkpoint: dict[str, Any], average: states.State) -> None:
    """Saves the average apart, if the module's hook has taken any of it out of "state_dict"."""
    rewritten, raw = checkpoint.get("state_dict", {}), checkpoint[_RAW]
    if all(states.is_same(value, rewritten.get(key)) for key, value in average.items()):
        return
    # A tensor that a checkpoint holds twice is written once, so equal tensors take no more room.
    checkpoint[_AVERAGE] = {
        key: next(v for v in (rewritten.get(key), raw.get(key), value) if states.is_same(value, v))
        for key, value in average.items()
    }


def _load_raw(module: Any, checkpoint: dict[str, Any]) -> None:
    """Overwrites the average, which Lightning has just loaded from "state_dict"."""
    raw = states.by_name(module, checkpoint[_RAW])
    if unused := states.load(module, raw):
        loaded = states.by_name(module, checkpoint.get("state_dict", {}))
        if missed := (loaded.keys() & states.state_of(module)) - raw.keys():
            raise CloneError(
                f"cannot resume from the raw weights: checkpoint[{_RAW!r}] lacks {min(missed)!r}, "
                f"and has {min(unused)!r}, which the module lacks. Let on_load_checkpoint change "
                f"checkpoint[{_RAW!r}] as it changes checkpoint['state_dict'].",
                min(missed),
            )
