"""The callback for Lightning against Lightning's own `EMAWeightAveraging`."""

import copy
import logging
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import nn

from bench import models
from bench.checks import DECAY, check_average, check_copy, require, spoil
from bench.harness import Config, Contender, Outcome, Row, Unavailable, duel

THEIRS = "EMAWeightAveraging"
_VALIDATION = ("start", "epoch_start", "epoch_end", "end")


class Fit(NamedTuple):
    """A fit that has taken its first step. The benchmark calls the hooks of the later ones."""

    trainer: Any
    module: Any
    callback: Any
    average: nn.Module


def rows(config: Config) -> Iterator[Row]:
    for name in (models.RESNET, models.BLOCKS):
        yield Row(f"a step's update, {name}", partial(measure, name, updating, 3, config))
        yield Row(f"a validation's swap, {name}", partial(measure, name, swapping, 1.5, config))


def measure(
    name: str, job: Callable[[Fit, nn.Module], Contender], bound: float, config: Config
) -> Outcome:
    if not find_spec("lightning"):
        raise Unavailable("it needs Lightning")
    from lightning.pytorch.callbacks import EMAWeightAveraging

    from fastclone.lightning import EMACallback

    model = models.build(name, config)
    # Both average the buffers, which is Lightning's default.
    ours, theirs = EMACallback(decay=DECAY, buffers="average"), EMAWeightAveraging(decay=DECAY)
    our_fit = Fit(*_started(model, ours), ours, ours.ema.module.net)
    their_fit = Fit(*_started(model, theirs), theirs, theirs._average_model.module.net)
    return duel(job(our_fit, model), THEIRS, job(their_fit, model), bound, config)


def _started(model: nn.Module, callback: Any) -> tuple[Any, Any]:
    import lightning

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    module = lightning.LightningModule()
    module.net = copy.deepcopy(model)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[callback], barebones=True)
    trainer.strategy.connect(module)
    module.trainer = trainer
    callback.setup(trainer, module, "fit")
    callback.on_train_start(trainer, module)
    _step(trainer, module, callback)
    return trainer, module


def _step(trainer: Any, module: Any, callback: Any) -> None:
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
    progress.optimizer.step.increment_completed()
    callback.on_train_batch_end(trainer, module, None, None, 0)


def updating(fit: Fit, source: nn.Module) -> Contender:
    weights = list(fit.average.parameters())
    return Contender(
        partial(_step, fit.trainer, fit.module, fit.callback),
        lambda _: check_average(weights, source.parameters()),
        partial(spoil, weights),
    )


def swapping(fit: Fit, source: nn.Module) -> Contender:
    """To the average and back."""
    model = fit.module.net
    spoil(model.parameters())
    raw, last = copy.deepcopy(model), [*model.parameters()][-1]
    hooks = [getattr(fit.callback, f"on_validation_{name}") for name in _VALIDATION]

    def validate() -> torch.Tensor:
        for hook in hooks[:2]:
            hook(fit.trainer, fit.module)
        seen = last.detach().clone()
        for hook in hooks[2:]:
            hook(fit.trainer, fit.module)
        fit.trainer.strategy.on_validation_end()
        return seen

    def check(seen: torch.Tensor) -> None:
        require(torch.equal(seen, [*source.parameters()][-1]), "the average was not applied")
        check_copy(raw, model)

    return Contender(validate, check, fresh=models.nbytes(model))
