"""Copies on an accelerator, and off it, beside torch's way and one flat copy of the same bytes."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

import fastclone
from bench import limit, models
from bench.checks import check_copy, check_state, require, spoil, tensors
from bench.copiers import copiers, limits
from bench.harness import Config, Contender, Outcome, Row, Unavailable, contest, note
from bench.results import LIMIT, STANDARD, SUBJECT, USED_LIMIT
from bench.suites import averaging, inplace

_EACH = "a `copy_` for each tensor"


def rows(config: Config) -> Iterator[Row]:
    def beside_a_flat_copy(name: str, case: inplace.Case, idiom: str) -> Outcome:
        ours, theirs = inplace.contenders(name, case, config)
        flat = limits(name, config, [USED_LIMIT])
        return contest({SUBJECT: ours, idiom: theirs, **flat}, {idiom: 1}, config)

    for name in (models.RESNET, models.BERT):
        yield Row(f"deepcopy, {name}", partial(_deepcopy, name, config))
        for call, case, idiom in (
            ("ema_update", inplace.ema_of_module, inplace.LERP),
            ("copy_into", inplace.from_module, inplace.LOAD),
            ("restore", inplace.restoring, inplace.LOAD),
            ("swap", averaging.swapping, averaging.SWAP_LOOP),
        ):
            yield Row(f"{call}, {name}", partial(beside_a_flat_copy, name, case, idiom))
        yield Row(f"average of 5, {name}", partial(averaging.mean, name, 1, config))
        yield Row(f"EMA.update, {name}", partial(averaging.ema, name, 1, config))
        yield Row(f"EMA.update on the host, {name}", partial(averaging.ema, name, 1, config, "cpu"))
    yield Row(f"deepcopy, {models.LLAMA_7B}", partial(_large, config))
    for call, measure in (
        ('clone(device="cpu")', partial(_to_host, fastclone.clone)),
        ('Snapshot(device="cpu")', partial(_to_host, fastclone.Snapshot)),
        ("clone(pin_memory=True)", _to_pinned),
        ("copy_into a CPU state dict", partial(_staging, False)),
        ("copy_into a pinned state dict, non_blocking", partial(_staging, True)),
    ):
        yield Row(f"{call}, {models.LLAMA}", partial(measure, config))


def _deepcopy(name: str, config: Config) -> Outcome:
    return contest(copiers(name, config) | limits(name, config, [LIMIT]), {STANDARD: 5}, config)


def _large(config: Config) -> Outcome:
    if config.on_cpu and not config.quick:
        raise Unavailable("it needs an accelerator with 56 GB")
    every = copiers(models.LLAMA_7B, config) | limits(models.LLAMA_7B, config, [LIMIT])
    return contest(
        {name: every[name] for name in (SUBJECT, STANDARD, LIMIT)}, {LIMIT: 0.85}, config
    )


def _model_and_transfer(config: Config) -> tuple[nn.Module, dict[str, Contender]]:
    if config.on_cpu:
        raise Unavailable("it needs an accelerator")
    model = models.build(models.LLAMA, config)
    return model, {USED_LIMIT: limit.into_used(models.nbytes(model), config, pinned=True)}


def _to_host(call: Any, config: Config) -> Outcome:
    model, flat = _model_and_transfer(config)

    def check(result: Any) -> None:
        is_snapshot = isinstance(result, fastclone.Snapshot)
        check_copy(model, result.clone(device="cpu") if is_snapshot else result, device="cpu")

    timed, idiom = partial(Contender, check=check, device=config.device), "copy.deepcopy().cpu()"
    ours, theirs = (
        timed(lambda: call(model, device="cpu")),
        timed(lambda: copy.deepcopy(model).cpu()),
    )
    return contest({SUBJECT: ours, idiom: theirs, **flat}, {idiom: 1}, config)


def _to_pinned(config: Config) -> Outcome:
    model, flat = _model_and_transfer(config)
    run = partial(fastclone.clone, model, device="cpu", pin_memory=True)

    def check(result: nn.Module) -> None:
        require(all(tensor.is_pinned() for tensor in tensors(result).values()), "not pinned")
        check_copy(model, result, device="cpu")

    # A copy made and dropped beforehand leaves its pinned blocks in torch's cache.
    cached = Contender(run, check, prepare=run, device=config.device)
    contenders = {SUBJECT: cached, **flat}
    if empty_cache := getattr(torch._C, "_host_emptyCache", None):
        contenders["fastclone with allocation"] = replace(cached, prepare=empty_cache)
    else:
        note("This torch cannot empty its pinned cache, so allocation was not timed.")
    return contest(contenders, {USED_LIMIT: 0.85}, config)


def _staging(pinned: bool, config: Config) -> Outcome:
    model, flat = _model_and_transfer(config)
    # A tie is staged once, as the flat transfer has its bytes once.
    names = tensors(model).keys() & model.state_dict().keys()
    own = {name: tensor for name, tensor in model.state_dict().items() if name in names}
    staged = {name: torch.empty_like(t, device="cpu", pin_memory=pinned) for name, t in own.items()}

    def loop() -> None:
        state = model.state_dict()
        for name, tensor in staged.items():
            tensor.copy_(state[name], non_blocking=pinned)

    timed = partial(
        Contender,
        check=lambda _: check_state(own, staged),
        prepare=partial(spoil, staged.values()),
        device=config.device,
    )
    ours = timed(lambda: fastclone.copy_into(staged, model, non_blocking=pinned))
    bounds = {USED_LIMIT: 0.9} if pinned else {_EACH: 1}
    return contest({SUBJECT: ours, _EACH: timed(loop), **flat}, bounds, config)
