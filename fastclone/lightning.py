"""An exponential moving average for Lightning's `Trainer`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ._callbacks import shards, states, wrapping
from ._callbacks.run import Run, Saved
from ._ema import EMA
from ._internals import forks
from ._internals.dynamo import untraced
from ._write.copies import values_cloned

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
# A strategy that loads "state_dict" itself shows it to no callback, so the average is here too.
_AVERAGE = "average_model_state"


class EMACallback(_Callback):  # type: ignore[misc]
    """Keeps an exponential moving average of the weights, and evaluates and saves it.

    The average is updated after each batch in which an optimizer has stepped: not while gradients
    accumulate, nor after a step that a `GradScaler` has skipped. Validation, testing and prediction
    use it, and training never does. When `fit` ends the module holds the average. A further `fit`
    goes on from the raw weights, unless you have changed the module's weights in between.

    Every checkpoint has the layout of Lightning's `WeightAveraging`: the average is its
    `"state_dict"`, which `load_from_checkpoint` reads, and the raw weights are its
    `"current_model_state"`. So checkpoints pass both ways, and load without fastclone. A run that
    resumes from one goes on bit for bit, and a checkpoint that has no average starts one.

    It serves `lightning` and `pytorch_lightning`, on one device, with DDP and with FSDP2
    (`ModelParallelStrategy`). FSDP1 and DeepSpeed ZeRO-3 raise a `CloneError` before the first
    step.

    Args:
        decay: a number between 0 and 1, or a function that gives one for the number of updates so
            far, as in a warm-up.
        options: the other arguments of `EMA`, such as `update_every=10`, `device="cpu"` or
            `share=fastclone.frozen`. Paths start at the `LightningModule`. `buffers="average"`
            is what `EMAWeightAveraging` does by default.

    Examples:
        >>> import lightning
        >>> from fastclone.lightning import EMACallback
        >>> trainer = lightning.Trainer(callbacks=[EMACallback(decay=0.999)], logger=False)
    """

    def __init__(self, *, decay: float | Callable[[int], float], **options: Any) -> None:
        super().__init__()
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
        """That of Lightning's own callback, so that each finds the other's state."""
        return "EMAWeightAveraging"

    def state_dict(self) -> dict[str, Any]:
        # Lightning's callback needs the step, and `update_every` marks the checkpoint as ours.
        return {"latest_update_step": self._global_step, "update_every": self._run.update_every}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        wrapping.surround(trainer, "save_checkpoint", _save_checkpoint)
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

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._run.take_back()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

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
        # An earlier callback may save after a step that this one has yet to hear of.
        self._run.advance(*self._progress(trainer))
        if not self._run.serves(pl_module):
            return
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

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved = self._average_in(checkpoint, pl_module)
        if trainer.state.fn == "fit":
            self._run.resume(saved)
            if _RAW in checkpoint:
                states.load(pl_module, states.by_name(pl_module, checkpoint[_RAW]))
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
            # Lightning counts the steps that averaged, and `EMA` those in between too.
            period = self._run.update_every
            count = (count - 1) * period + (checkpoint["global_step"] - 1) % period + 1
        average = checkpoint[_AVERAGE if _AVERAGE in checkpoint else "state_dict"]
        return Saved(states.by_name(pl_module, average), count)


def _save_checkpoint(trainer: Any, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """For a checkpoint of weights only, Lightning calls the module's hook and no callback's."""
    if (module := trainer.lightning_module) is None:
        return save(*args, **kwargs)
    own = vars(module).get("on_save_checkpoint")

    def put_back() -> None:
        vars(module).pop("on_save_checkpoint", None)
        if own is not None:
            module.on_save_checkpoint = own

    def ours_first(checkpoint: dict[str, Any]) -> None:
        put_back()
        if "callbacks" not in checkpoint:
            for callback in (c for c in trainer.callbacks if isinstance(c, EMACallback)):
                callback.on_save_checkpoint(trainer, module, checkpoint)
        module.on_save_checkpoint(checkpoint)

    module.on_save_checkpoint = ours_first
    try:
        save(*args, **kwargs)
    finally:
        put_back()
