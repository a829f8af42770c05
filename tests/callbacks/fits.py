"""Small Lightning runs."""

import lightning as L
import torch
from torch import nn

from tests.callbacks.by_hand import weights

_generator = torch.Generator().manual_seed(0)
X, Y = torch.randn(32, 4, generator=_generator), torch.randn(32, 1, generator=_generator)
# Four batches an epoch.
BATCHES = torch.utils.data.DataLoader([*zip(X, Y, strict=True)], batch_size=8)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Steps:
    """A module's code, for the LightningModule of either package."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 1))
        # The weights at the end of each batch with a step, and in each evaluation.
        self.history, self.evaluated = [], []

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]).float(), batch[1].float())

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def on_train_batch_start(self, *_):
        self.step_before = self.global_step

    def on_train_batch_end(self, *_):
        if self.global_step > self.step_before:
            self.history.append(weights(self))

    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def on_validation_epoch_end(self):
        self.evaluated.append(weights(self))

    on_test_epoch_end = on_predict_epoch_end = on_validation_epoch_end

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


class Regression(Steps, L.LightningModule):
    pass


def trainer(folder, *callbacks, epochs=2, package=L, **options):
    options = {"accelerator": "cpu", "num_sanity_val_steps": 0, **QUIET, **options}
    return package.Trainer(
        max_epochs=epochs, callbacks=list(callbacks), default_root_dir=folder, **options
    )


def fit(folder, *callbacks, module=None, resume=None, **options):
    """Returns the trainer and the module."""
    fitter = trainer(folder, *callbacks, **options)
    fitter.fit(Regression() if module is None else module, BATCHES, BATCHES, ckpt_path=resume)
    return fitter, fitter.lightning_module


def last_checkpoint(fitter):
    return fitter.checkpoint_callback.best_model_path


def read(path):
    return torch.load(path, weights_only=True)
