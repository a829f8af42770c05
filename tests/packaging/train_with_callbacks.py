"""A user's program: trains with each callback, and prints where fastclone was imported from."""

import lightning
import torch
import transformers

import fastclone.lightning
import fastclone.transformers


class Falling(lightning.LightningModule):
    """Each step takes 1 from its weight."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return {"loss": self.weight.sum()}

    training_step = forward

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


rows = [{"x": torch.ones(1)}] * 3
models = Falling(), Falling()

callback = fastclone.lightning.EMACallback(decay=0.5)
fitter = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], logger=False)
fitter.fit(models[0], torch.utils.data.DataLoader(rows))

options = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
arguments = transformers.TrainingArguments("out", max_steps=3, use_cpu=True, **options)
trainer = transformers.Trainer(models[1], arguments, train_dataset=rows)
trainer.add_callback(fastclone.transformers.EMACallback(trainer, decay=0.5))
trainer.train()

# The average of -1, -2 and -3.
assert [model.weight.item() for model in models] == [-2.25, -2.25]
print(fastclone.__file__)
