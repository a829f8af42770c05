"""`swap`, `average` and `EMA` against the loops that people write."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

import fastclone
from bench import models
from bench.checks import DECAY, check_average, check_copy, require, spoil
from bench.harness import Config, Contender, Outcome, Row, duel
from bench.suites.inplace import measure

SWAP_LOOP, FUSED_SUM, AVERAGED = "a loop with a temporary", "`_foreach_add_`", "AveragedModel"
_WEIGHTS = [0.1, 0.15, 0.2, 0.25, 0.3]


def rows(config: Config) -> Iterator[Row]:
    for name, swap_bound, mean_bound in ((models.BERT, 2, 2.5), (models.MANY, 10, 5)):
        yield Row(f"swap, {name}", partial(measure, name, swapping, SWAP_LOOP, swap_bound, config))
        yield Row(f"average of 5 state dicts, {name}", partial(mean, name, mean_bound, config))
    yield Row(f"EMA.update, {models.MANY}", partial(ema, models.MANY, 10, config))
    applied = partial(measure, models.BLOCKS, _applying, "load_state_dict and back", 1, config)
    yield Row(f"EMA.applied, {models.BLOCKS}", applied)


def swapping(a: nn.Module, source: nn.Module) -> Any:
    b, spoiled = copy.deepcopy(source), copy.deepcopy(source)
    spoil(spoiled.parameters())

    @torch.no_grad()
    def loop() -> None:
        for ours, theirs in zip(a.state_dict().values(), b.state_dict().values(), strict=True):
            kept = ours.clone()
            ours.copy_(theirs)
            theirs.copy_(kept)

    @torch.no_grad()
    def prepare() -> None:
        spoil(a.parameters())
        torch._foreach_copy_(list(b.parameters()), list(source.parameters()))

    def check() -> None:
        check_copy(source, a)
        check_copy(spoiled, b)

    return lambda: fastclone.swap(a, b), loop, check, prepare


def mean(name: str, bound: float, config: Config) -> Outcome:
    model = models.build(name, config)
    state = model.state_dict()
    floats = {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
    sources = [{key: tensor + n for key, tensor in floats.items()} for n in range(len(_WEIGHTS))]
    shift = sum(n * weight for n, weight in enumerate(_WEIGHTS))

    def fused() -> dict[str, Tensor]:
        sums = torch._foreach_mul(list(sources[0].values()), _WEIGHTS[0])
        for source, weight in zip(sources[1:], _WEIGHTS[1:], strict=True):
            torch._foreach_add_(sums, list(source.values()), alpha=weight)
        return dict(zip(sources[0], sums, strict=True))

    def check(result: dict[str, Tensor]) -> None:
        for key, tensor in floats.items():
            require((result[key] - tensor).sub_(shift).abs_().max() < 1e-5, f"{key} differs")

    timed = partial(Contender, check=check, device=config.device, fresh=models.nbytes(model))
    ours = timed(lambda: fastclone.average(sources, weights=_WEIGHTS))
    return duel(ours, FUSED_SUM, timed(fused), bound, config)


def ema(name: str, bound: float, config: Config, device: str | None = None) -> Outcome:
    model = models.build(name, config)
    ours = fastclone.EMA(model, decay=DECAY, device=device)
    step = swa_utils.get_ema_multi_avg_fn(DECAY)
    theirs = swa_utils.AveragedModel(model, device and torch.device(device), multi_avg_fn=step)

    def timed(average: Any, update: Any) -> Contender:
        update(model)  # The first one copies.
        weights = list(average.module.parameters())
        return Contender(
            partial(update, model),
            lambda _: check_average(weights, model.parameters()),
            partial(spoil, weights),
            device=config.device,
        )

    rival = timed(theirs, theirs.update_parameters)
    return duel(timed(ours, ours.update), AVERAGED, rival, bound, config)


def _applying(model: nn.Module, source: nn.Module) -> Any:
    average, seen = fastclone.EMA(source, decay=DECAY), []
    first, spoiled = next(model.parameters()), copy.deepcopy(source)
    spoil(spoiled.parameters())

    def ours() -> None:
        with average.applied(model):
            seen.append(first.clone())

    def idiom() -> None:
        own = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        model.load_state_dict(average.module.state_dict())
        seen.append(first.clone())
        model.load_state_dict(own)

    def check() -> None:
        require(torch.equal(seen.pop(), next(source.parameters())), "it was not applied")
        check_copy(spoiled, model)

    return ours, idiom, check, lambda: spoil(model.parameters())
