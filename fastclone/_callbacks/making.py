"""Makes a callback's `EMA`, for a model that is already wired into a trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from .._ema import EMA
from .._errors import CloneError
from .._graph import modules
from .._internals import classes
from .._select import flatten, select
from .._write.names import lineage

_SELECTORS = ("skip", "share", "drop")
# Checking these options would start the device, which a process that is about to fork must not do.
_PLACEMENTS = ("device", "pin_memory")

_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
# Parts of the run that a model may point at. Copying such a part would copy the whole run.
_PARTS_OF_A_RUN = (
    *(f"{package}.{name}" for package in _LIGHTNINGS for name in ("Trainer", "Callback")),
    *(f"{package}.LightningDataModule" for package in _LIGHTNINGS),
    *(f"{package}.loggers.Logger" for package in _LIGHTNINGS),
    "transformers.trainer.Trainer",
    "torch.utils.data.DataLoader",
)


class Maker:
    def __init__(self, decay: float | Callable[[int], float], options: dict[str, Any]) -> None:
        # A selector may be a generator, and each new EMA must read the selector again.
        self._selectors = {name: list(flatten(options.get(name), name)) for name in _SELECTORS}
        self._options = {name: value for name, value in options.items() if name not in _SELECTORS}
        self._options["decay"] = decay
        # Making an EMA of nothing checks the arguments now, and not when training starts.
        checked = {name: value for name, value in self._options.items() if name not in _PLACEMENTS}
        self.update_every = EMA(nn.Module(), **checked).update_every

    def make(self, model: nn.Module) -> EMA:
        _refuse_partitioned(model)
        skip, share, drop = (self._selectors[name] for name in _SELECTORS)
        skip, share = skip + _saving_metrics(model), share + _paths_into_the_run(model, drop)
        return EMA(model, skip=skip, share=share, drop=drop, **self._options).eval()


def _refuse_partitioned(model: nn.Module) -> None:
    """`EMA` refuses FSDP1 and ZeRO-3 too, but with advice that a trainer's user cannot follow."""
    for name, parameter in model.named_parameters():
        if refusal := modules.refusal(parameter):
            raise CloneError(
                f"EMACallback cannot average {name!r}: {refusal[0]}. Train with DDP, or shard the "
                "model with FSDP2 (fully_shard).",
                name,
            )


def _saving_metrics(model: nn.Module) -> list[str]:
    """The paths of the metrics that save their state, which is no weight and is not averaged."""
    return [
        path
        for path, module in model.named_modules()
        if classes.derives_from(type(module), "torchmetrics.Metric") and module.state_dict()
    ]


def _paths_into_the_run(model: nn.Module, drop: list[Any]) -> list[str]:
    """The paths at which the model points at a part of the run, for the average to share.

    Paths that `drop` touches are left out, and so is Lightning's `_trainer`, which no copy keeps.
    """
    kinds: list[Any] = list(filter(None, map(classes.loaded_class, _PARTS_OF_A_RUN)))
    places = select(model, kinds, "share")
    # A module that is a callback too has weights to average.
    found = {p.path for p in places if p.name != "_trainer" and not isinstance(p.value, nn.Module)}
    dropped = {place.path for place in select(model, drop, "drop")} if found else set()
    found.difference_update(*map(lineage, dropped))
    return [path for path in sorted(found) if dropped.isdisjoint(lineage(path))]
