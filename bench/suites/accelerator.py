"""Copies on an accelerator, and off it, beside torch's way and one flat copy of the same bytes."""

import copy
import gc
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
    """The main targets come first, since `make gpu` stops at a deadline."""

    def in_place(call: str, name: str, case: inplace.Case, idiom: str, bound: float) -> Row:
        return Row(f"{call}, {name}", partial(_in_place, name, case, idiom, bound, config))

    def main_rows(name: str, deepcopy_bounds: dict[str, float], lerp_bound: float) -> Iterator[Row]:
        yield Row(f"deepcopy, {name}", partial(_deepcopy, name, deepcopy_bounds, config))
        yield Row(f"deepcopy from a cold allocator, {name}", partial(_cold, name, config))
        yield in_place("ema_update", name, inplace.ema_of_module, inplace.LERP, lerp_bound)

    def averages(name: str) -> Iterator[Row]:
        yield Row(f"EMA.update, {name}", partial(averaging.ema, name, 2, config))
        yield Row(f"average of 5, {name}", partial(averaging.mean, name, 2, config))

    yield from main_rows(models.RESNET, {STANDARD: 10}, 2)
    yield from averages(models.RESNET)
    yield from main_rows(models.LLAMA_7B, {LIMIT: 0.9}, 1)
    yield from main_rows(models.BERT, {STANDARD: 5}, 1)
    yield from averages(models.BERT)
    for name in (models.BERT, models.RESNET):
        yield in_place("copy_into", name, inplace.from_module, inplace.LOAD, 1)
        yield in_place("restore", name, inplace.restoring, inplace.LOAD, 1)
        yield in_place("swap", name, averaging.swapping, averaging.SWAP_LOOP, 1)
        yield Row(f"EMA.update on the host, {name}", partial(averaging.ema, name, 1, config, "cpu"))
    # Checking a sample of these takes seconds.
    few = replace(config, rounds=config.rounds or 3)
    for call, measure in (
        ('clone(device="cpu")', partial(_to_host, fastclone.clone)),
        ('Snapshot(device="cpu")', partial(_to_host, fastclone.Snapshot)),
        ("clone(pin_memory=True)", _to_pinned),
        ("copy_into a CPU state dict", partial(_staging, False)),
        ("copy_into a pinned state dict, non_blocking", partial(_staging, True)),
    ):
        yield Row(f"{call}, {models.LLAMA}", partial(measure, few))


def _require_room(name: str, config: Config) -> None:
    """A row holds four times the model: two sides, and those of the flat copy."""
    if name != models.LLAMA_7B or config.quick:
        return
    measure = getattr(torch.get_device_module(config.device), "mem_get_info", None)
    if measure is None or measure(config.device)[1] < 56e9:
        raise Unavailable("it needs an accelerator with 56 GB")


def _in_place(name: str, case: inplace.Case, idiom: str, bound: float, config: Config) -> Outcome:
    _require_room(name, config)
    ours, theirs = inplace.contenders(name, case, config)
    flat = limits(name, config, [USED_LIMIT])
    return contest({SUBJECT: ours, idiom: theirs, **flat}, {idiom: bound}, config)


def _copiers(name: str, config: Config, is_all: bool) -> dict[str, Any]:
    _require_room(name, config)
    every = copiers(name, config) | limits(name, config, [LIMIT])
    return {key: one for key, one in every.items() if is_all or key in (SUBJECT, STANDARD, LIMIT)}


def _deepcopy(name: str, bounds: dict[str, float], config: Config) -> Outcome:
    """From the second round on, torch's allocator has the blocks that each copy asks for."""
    return contest(_copiers(name, config, is_all=name != models.LLAMA_7B), bounds, config)


def _cold(name: str, config: Config) -> Outcome:
    """As a program's first copy, each sample must get its memory from the driver."""
    if config.on_cpu:
        raise Unavailable("it needs an accelerator")

    def empty_cache() -> None:
        gc.collect()
        torch.get_device_module(config.device).empty_cache()

    warm = _copiers(name, config, is_all=False)
    cold = {key: replace(one, prepare=empty_cache) for key, one in warm.items()}
    # A copy made and dropped beforehand leaves its blocks in the cache.
    cold["fastclone, warm"] = replace(warm[SUBJECT], prepare=warm[SUBJECT].run)
    return contest(cold, {STANDARD: 1}, config)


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
