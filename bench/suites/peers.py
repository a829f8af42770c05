"""The libraries that people use for these jobs, each on its own job, with its fastest settings.

None is a dependency. A row whose library is missing is left out.
"""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn

import fastclone
from bench import models
from bench.checks import DECAY, check_average, check_state, require, spoil
from bench.harness import Config, Contender, Outcome, Row, Unavailable, duel

# Gives the update, and the tensors that it writes, in the order of the model's parameters.
Averager = Callable[[nn.Module], tuple[Callable[[], object], list[torch.Tensor]]]
_EXAMPLES = [10, 15, 20, 25, 30]


def rows(config: Config) -> Iterator[Row]:
    for name in (models.RESNET, models.BERT):
        for peer, ours, theirs in (
            ("timm's ModelEmaV3", _ema, _timm),
            ("diffusers' EMAModel", _ema, _diffusers),
            ("ema-pytorch", _ema, _ema_pytorch),
            ("tensordict's lerp_", _ema_update, _tensordict),
        ):
            yield Row(f"{peer}, {name}", partial(_averaging, name, peer, ours, theirs, config))
        yield Row(f"tensordict's clone, {name}", partial(_cloning, name, config))
        yield Row(f"Flower's aggregate, {name}", partial(_aggregating, name, config))


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable(f"{name} cannot be imported ({error})") from None


def _averaging(name: str, peer: str, ours: Averager, theirs: Averager, config: Config) -> Outcome:
    model = models.build(name, config)

    def timed(averager: Averager) -> Contender:
        update, written = averager(model)
        for _ in range(3):
            update()  # Some begin by copying.
        return Contender(
            update, lambda _: check_average(written, model.parameters()), partial(spoil, written)
        )

    rival = timed(theirs)
    return duel(timed(ours), peer, rival, 1, config)


def _ema(model: nn.Module) -> Any:
    ema = fastclone.EMA(model, decay=DECAY)
    return partial(ema.update, model), list(ema.module.parameters())


def _ema_update(model: nn.Module) -> Any:
    target = copy.deepcopy(model)
    return partial(fastclone.ema_update, target, model, decay=DECAY), list(target.parameters())


def _timm(model: nn.Module) -> Any:
    ema = _library("timm.utils").ModelEmaV3(model, decay=DECAY, foreach=True, exclude_buffers=True)
    return partial(ema.update, model), list(ema.module.parameters())


def _diffusers(model: nn.Module) -> Any:
    # On the CPU, `foreach=True` takes a temporary of the model's size, and is the slower.
    parameters = list(model.parameters())
    make = _library("diffusers.training_utils").EMAModel
    ema = make(parameters, decay=DECAY, min_decay=DECAY, foreach=False)
    return partial(ema.step, parameters), ema.shadow_params


def _ema_pytorch(model: nn.Module) -> Any:
    steady = {"beta": DECAY, "min_value": DECAY, "update_after_step": 0, "update_every": 1}
    ema = _library("ema_pytorch").EMA(model, use_foreach=True, **steady)
    return ema.update, list(ema.ema_model.parameters())


def _tensordict(model: nn.Module) -> Any:
    source = _flat_tensordict({key: p.detach() for key, p in model.named_parameters()})
    target = source.clone()
    return partial(target.lock_().lerp_, source.lock_(), 1 - DECAY), list(target.values())


def _flat_tensordict(tensors: dict[str, torch.Tensor]) -> Any:
    return _library("tensordict").TensorDict(tensors)


def _cloning(name: str, config: Config) -> Outcome:
    model = models.build(name, config)
    state = dict(model.state_dict())
    theirs = _flat_tensordict(state)
    timed = partial(
        Contender,
        check=lambda made: check_state(state, dict(made.items())),
        fresh=models.nbytes(model),
    )
    ours = timed(partial(fastclone.clone, state))
    return duel(ours, "tensordict's clone", timed(theirs.clone), 1, config)


def _aggregating(name: str, config: Config) -> Outcome:
    aggregate = _library("flwr.server.strategy.aggregate").aggregate
    model = models.build(name, config)
    weights = {key: p.detach() for key, p in model.named_parameters()}
    states = [{key: t + n for key, t in weights.items()} for n in range(len(_EXAMPLES))]
    # Flower's own form, so that it pays for no conversion.
    results = [([t.numpy() for t in s.values()], n) for s, n in zip(states, _EXAMPLES, strict=True)]
    shift = sum(n * count for n, count in enumerate(_EXAMPLES)) / sum(_EXAMPLES)

    def check(means: Any) -> None:
        for mean, weight in zip(means, weights.values(), strict=True):
            require((torch.as_tensor(mean) - weight - shift).abs().max() < 1e-5, "a mean differs")

    timed = partial(Contender, check=check, fresh=models.nbytes(model))
    ours = timed(lambda: fastclone.average(states, weights=_EXAMPLES).values())
    return duel(ours, "Flower's aggregate", timed(partial(aggregate, results)), 1, config)
