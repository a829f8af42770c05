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
    best checkpoint's. A further `train` goes on from the raw weights, unless you have changed the
    model's weights in between or `model_init` makes a new model.

    Each checkpoint has the raw weights as usual, and the average beside them in `ema.safetensors`,
    under the model's own keys. For a PEFT model that file leaves out the frozen base. A run that
    resumes from a checkpoint goes on bit for bit, and one that has no average starts one.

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
        wrapping.surround(trainer, "train", self._train)
        wrapping.surround(trainer, "save_model", self._save_model)
        # The one method that is handed the checkpoint's folder in every kind of run.
        wrapping.surround(trainer, "_load_optimizer_and_scheduler", self._note_checkpoint)
        for name in ("evaluate", "predict", "evaluation_loop"):
            wrapping.surround(trainer, name, self._evaluate)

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
        # Before the model is prepared, when DeepSpeed takes its own copy of the weights.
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
        self._run.attach(trainer.model)
        self._base, self._saved_step = _frozen_base(trainer.model), None
        if (folder := self._resumed_from) is not None:
            self._resumed_from = None
            self._run.resume(saved := _read(Path(folder)))
            self._base.difference_update(saved.average if saved else ())
        self._run.start(*self._progress())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run.advance(*self._progress())

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._settle_optimizer()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            # With no average in it, that checkpoint was judged by its raw weights.
            if saved := _read(Path(state.best_model_checkpoint)):
                self._run.load(saved)
            else:
                self._run.resume(None)
                self._run.ready()
        self._run.finish()

    def _evaluate(self, trainer: Any, evaluate: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_added():
            return evaluate(*args, **kwargs)
        # An earlier callback may evaluate after a step that this one has yet to hear of.
        self._run.advance(*self._progress())
        self._settle_optimizer()
        with self._run.lent(trainer.model):
            return evaluate(*args, **kwargs)

    def _settle_optimizer(self) -> None:
        """A schedule-free optimizer moves the weights in its `eval`, so that comes first."""
        if callable(to_eval := getattr(self._trainer.optimizer, "eval", None)):
            to_eval()

    def _save_model(self, trainer: Any, save: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Writing the average here, and not in `on_save`, comes before uploads and deletions."""
        folder = args[0] if args else kwargs.get("output_dir")
        is_checkpoint = kwargs.get("_internal_call") and self._is_added()
        if not (is_checkpoint and folder is not None and self._run.serves(trainer.model)):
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


def _frozen_base(model: Any) -> set[str]:
    """The names of the parameters that a PEFT model's checkpoint leaves out."""
    model = wrappers.unwrap(model)
    if not hasattr(model, "peft_config"):
        return set()
    parameters = states.by_name(model, dict(model.named_parameters(remove_duplicate=False)))
    return {name for name, parameter in parameters.items() if not parameter.requires_grad}


def _is_storable(value: Any) -> bool:
    """Anything else has no average, so the raw weights have it."""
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
