"""`copy_into` and `ema_update` against the ways that torch itself refreshes a copy."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

import fastclone
from bench import models
from bench.checks import DECAY, check_average, check_copy, spoil, tensors
from bench.harness import Config, Contender, Outcome, Row, duel


def rows(config: Config) -> Iterator[Row]:
    for name, bound in ((models.MANY, 30), (models.LLAMA, 1.5)):
        yield Row(f"copy_into, {name}", partial(_copy_into, name, bound, config))
    for name, bound in ((models.MANY, 3), (models.BERT, 1)):
        yield Row(f"ema_update, {name}", partial(_ema_update, name, bound, config))


def _pair(name: str, config: Config) -> tuple[nn.Module, nn.Module]:
    # Both contenders write to one ordinary target, so neither gains from huge pages.
    source = models.build(name, config)
    return copy.deepcopy(source), source


def _copy_into(name: str, bound: float, config: Config) -> Outcome:
    target, source = _pair(name, config)
    saved = source.state_dict().keys()  # `load_state_dict` leaves the other buffers alone.
    timed = partial(
        Contender,
        check=lambda _: check_copy(source, target),
        prepare=partial(spoil, [t for key, t in tensors(target).items() if key in saved]),
        device=config.device,
    )
    ours = timed(lambda: fastclone.copy_into(target, source))
    theirs = timed(lambda: target.load_state_dict(source.state_dict()))
    return duel(ours, "load_state_dict", theirs, bound, config)


def _ema_update(name: str, bound: float, config: Config) -> Outcome:
    target, source = _pair(name, config)

    @torch.no_grad()
    def fused() -> None:
        torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), 1 - DECAY)

    timed = partial(
        Contender,
        check=lambda _: check_average(target.parameters(), source.parameters()),
        prepare=lambda: spoil(target.parameters()),
        device=config.device,
    )
    ours = timed(lambda: fastclone.ema_update(target, source, decay=DECAY))
    return duel(ours, "`_foreach_lerp_`", timed(fused), bound, config)
