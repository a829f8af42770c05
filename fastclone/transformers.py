"""An exponential moving average for the `Trainer` of transformers."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._callbacks import shards, states, wrapping
from ._callbacks.run import Run, Saved
from ._ema import EMA
from ._internals import wrappers

try:
    import safetensors.torch
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fastclone.transformers needs {error.name}: pip install 'torch-fastclone[transformers]'",
        name=error.name,
    ) from error

__all__ = ["EMACallback"]

_FILE = "ema.safetensors"
# Where a callback of the user's own may have saved an EMA's state dict.
_STATE_DICT_FILE = "ema.pt"


class EMACallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Keeps an exponential moving average of the weights, and evaluates and saves it.

    The average is updated after each optimizer step, but for one that a `GradScaler` has skipped.
    `evaluate` and `predict` use it, and training never does. When `train` ends the model holds the
    average, so `save_model` saves what was evaluated. With `load_best_model_at_end` that is the
    best checkpoint's. Every callback's `on_train_end` sees it, and `save_model` saves the average
    during training and after an interrupt too. A further `train` goes on from the raw weights,
    unless you have changed the model's parameters in between or `model_init` makes a new model.

    Each checkpoint has the raw weights as usual, and the average beside them in `ema.safetensors`,
    under the model's own keys. For a PEFT model that file leaves out the frozen base. A run that
    resumes from a checkpoint with the optimizer's state goes on bit for bit. If the checkpoint
    has no average, a new average starts.

    It serves `Trainer` and its subclasses, on one device, with DDP and with FSDP2. FSDP1 and
    DeepSpeed ZeRO-3 raise a `CloneError` before the first step.

    Args:
        trainer: the trainer that the callback is then added to. A `Trainer` has no hook before an
            evaluation, so the callback wraps some methods of this one.
        decay: a number between 0 and 1, or a function that gives one for the number of updates so
            far, as in a warm-up.
        options: the other arguments of `EMA`, such as `update_every=10` or `device="cpu"`. With
            LoRA, `share=fastclone.frozen` copies the adapters alone.

    Examples:
        >>> import tempfile, transformers
        >>> from fastclone.transformers import EMACallback
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     arguments = transformers.TrainingArguments(folder)
        ...     trainer = transformers.Trainer(nn.Linear(2, 2), arguments)
        ...     trainer.add_callback(EMACallback(trainer, decay=0.999))
    """

    def __init__(
        self,
        trainer: transformers.Trainer,
        *,
        decay: float | Callable[[int], float],
        **options: Any,
    ) -> None:
        if not isinstance(trainer, transformers.Trainer):
            raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
        super().__init__()
        self._run = Run(decay, options)
        self._trainer: Any = trainer
        self._resumed_from: str | None = None
        # The step of the latest checkpoint that has the average.
        self._saved_step: int | None = None
        # The names of a PEFT model's parameters that have been frozen since training began.
        self._base: set[str] = set()
        self._is_checkpointing = False
        wrapping.surround(trainer, "_save_checkpoint", self._save_checkpoint)
        wrapping.surround(trainer, "train", self._train)
        wrapping.surround(trainer, "save_model", self._save_model)
        # No other method is handed the checkpoint's folder in every kind of run.
        wrapping.surround(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint)
        for name in ("evaluate", "predict", "evaluation_loop"):
            wrapping.surround(trainer, name, self._with_average)

    @property
    def ema(self) -> EMA | None:
        """The `EMA` of the latest `train`, in evaluation mode. It is None until training starts."""
        return self._run.ema

    def _is_added(self) -> bool:
        return self in self._trainer.callback_handler.callbacks

    def _progress(self) -> tuple[int, Any]:
        return self._trainer.state.global_step, self._trainer.accelerator.scaler

    def _train(self, trainer: Any, train: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = None
        # The raw weights must be back before DeepSpeed prepares the model and copies them.
        if self._is_added() and trainer.model_init is None:
            self._run.attach(trainer.model)
        try:
            return train(*args, **kwargs)
        finally:
            self._run.interrupt()

    def _note_checkpoint(self, trainer: Any, load: Any, /, checkpoint: str | None) -> Any:
        self._resumed_from = checkpoint
        return load(checkpoint)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        if state is not trainer.state:
            raise ValueError("this EMACallback was made for another trainer. Make one for each")
        if sum(isinstance(c, EMACallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError("a trainer takes one EMACallback. Call remove_callback on the other")
        wrapping.surround(trainer.callback_handler, "on_train_end", _finish_first)
        self._run.attach(trainer.model)
        self._base, self._saved_step = _frozen_base(trainer.model), None
        if (folder := self._resumed_from) is not None:
            self._resumed_from = None
            self._run.resume(saved := _read(Path(folder)))
            self._base.difference_update(saved.average if saved else ())
        self._run.start(*self._progress())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.advance(*self._progress())

    def _finish(self) -> None:
        args, state = self._trainer.args, self._trainer.state
        self._settle_optimizer()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            # A best checkpoint that has no average was judged by its raw weights.
            if saved := _read(Path(state.best_model_checkpoint)):
                self._run.load(saved)
            else:
                self._run.resume(None)
                self._run.ready()
        self._run.finish()

    def _with_average(self, trainer: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_added():
            return method(*args, **kwargs)
        # An earlier callback may get here after a step, before our `on_step_end` has run.
        self._run.advance(*self._progress())
        self._settle_optimizer()
        with self._run.lent(trainer.model):
            return method(*args, **kwargs)

    def _settle_optimizer(self) -> None:
        """A schedule-free optimizer moves the weights in `eval`, which must precede a swap."""
        if callable(to_eval := getattr(self._trainer.optimizer, "eval", None)):
            to_eval()

    def _save_checkpoint(self, trainer: Any, save: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A subclass may call `save_model` for its checkpoints just as a user does for a model."""
        self._is_checkpointing = True
        try:
            return save(*args, **kwargs)
        finally:
            self._is_checkpointing = False

    def _save_model(self, trainer: Any, save: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint gets both the average and the raw weights, and any other save the average.

        `on_save` would be too late for the average: uploads and deletions precede that hook.
        """
        folder = args[0] if args else kwargs.get("output_dir")
        if folder is None or not (self._is_checkpointing or kwargs.get("_internal_call")):
            return self._with_average(trainer, save, *args, **kwargs)
        if not (self._is_added() and self._run.serves(trainer.model)):
            return save(*args, **kwargs)
        self._write(Path(folder))
        with self._run.raw_weights():
            return save(*args, **kwargs)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A subclass may write its checkpoints without `save_model`.
        if self._saved_step != state.global_step:
            self._write(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def _write(self, folder: Path) -> None:
        trainer = self._trainer
        self._run.advance(*self._progress())
        average, count = self._run.saved()
        self._base &= _frozen_base(trainer.model)
        state = states.state_of(trainer.model) | average
        tensors = {n: v for n, v in state.items() if n not in self._base and _is_storable(v)}
        tensors = shards.gathered(tensors, trainer.args.should_save)
        if trainer.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            # A run that is killed while it writes must leave no half of a file to resume from.
            partial = folder / f"{_FILE}.partial"
            metadata = {"format": "pt", "n_averaged": str(count)}
            safetensors.torch.save_file(_untied(tensors), partial, metadata)
            os.replace(partial, folder / _FILE)
        self._saved_step = trainer.state.global_step


def _finish_first(handler: Any, on_train_end: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gives the model the average before any callback, such as a logger, saves a final model."""
    for callback in handler.callbacks:
        if isinstance(callback, EMACallback):
            callback._finish()
    return on_train_end(*args, **kwargs)


def _frozen_base(model: Any) -> set[str]:
    """The names of the parameters that a PEFT model's checkpoint leaves out."""
    model = wrappers.unwrap(model)
    if not hasattr(model, "peft_config"):
        return set()
    parameters = states.by_name(model, dict(model.named_parameters(remove_duplicate=False)))
    return {name for name, parameter in parameters.items() if not parameter.requires_grad}


def _is_storable(value: Any) -> bool:
    """safetensors takes only plain tensors. Other values are saved with the raw weights."""
    return type(shards.local(value)) is Tensor


def _untied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, or that have gaps."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        result[name] = (tensor.clone() if address in seen else tensor).contiguous()
        seen.add(address)
    return result


def _read(folder: Path) -> Saved | None:
    if (folder / _FILE).exists():
        with safetensors.safe_open(folder / _FILE, "pt") as file:
            count = int(file.metadata()["n_averaged"])
        return Saved(safetensors.torch.load_file(folder / _FILE), count)
    if (folder / _STATE_DICT_FILE).exists():
        return Saved.from_ema(torch.load(folder / _STATE_DICT_FILE, "cpu", weights_only=True))
    return None
