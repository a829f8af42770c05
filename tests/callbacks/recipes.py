"""Callbacks that the first manual gave users to paste. They must go on working as they are."""

import contextlib

import lightning as L
import torch
import transformers

import fastclone


class EMACallback(L.Callback):
    def __init__(self, decay):
        self.decay, self.ema, self.saved = decay, None, None
        self.block = contextlib.ExitStack()

    def ema_of(self, module):
        # Made on first use, when the module is on its device.
        if self.ema is None:
            self.ema = fastclone.EMA(module, decay=self.decay)
        if self.saved:
            self.ema.load_state_dict(self.saved)
            self.saved = None
        return self.ema

    def on_train_batch_start(self, trainer, module, *_):
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer, module, *_):
        # While gradients accumulate, a batch ends with no step.
        if trainer.global_step > self.step:
            self.ema_of(module).update(module)

    def on_validation_start(self, trainer, module):
        self.block.enter_context(self.ema_of(module).applied(module))

    def on_validation_end(self, trainer, module):
        self.block.close()

    def on_exception(self, trainer, module, exception):
        self.block.close()

    def state_dict(self):
        return self.saved or (self.ema and self.ema.state_dict())

    def load_state_dict(self, state):
        self.saved = state


class EMATrainerCallback(transformers.TrainerCallback):
    def __init__(self, ema):
        self.ema = ema

    def on_train_begin(self, args, state, control, **_):
        if state.global_step:  # The run was resumed.
            self.ema.load_state_dict(torch.load(self.file(args, state), weights_only=True))

    def on_step_end(self, args, state, control, model, **_):
        self.ema.update(model)

    def on_save(self, args, state, control, **_):
        if args.should_save:
            torch.save(self.ema.state_dict(), self.file(args, state))

    def file(self, args, state):
        return f"{args.output_dir}/checkpoint-{state.global_step}/ema.pt"


class EMATrainer(transformers.Trainer):
    def __init__(self, *args, decay, **kwargs):
        super().__init__(*args, **kwargs)
        self.ema = fastclone.EMA(self.model, decay=decay)
        self.add_callback(EMATrainerCallback(self.ema))

    def evaluate(self, *args, **kwargs):
        with self.ema.applied(self.model):
            return super().evaluate(*args, **kwargs)
