"""`copy_into`, `ema_update` and `restore` against the ways that torch itself refreshes a copy."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import fastclone
from bench import models
from bench.checks import DECAY, check_average, check_copy, check_state, require, spoil
from bench.harness import Config, Contender, Outcome, Row, duel

# Given a target and a source: fastclone's way, the other, the check, and what precedes a sample.
Case = Callable[[Any, Any], tuple[Any, Any, Any, Any]]
LOAD, LERP = "load_state_dict", "`_foreach_lerp_`"


def rows(config: Config) -> Iterator[Row]:
    def row(call: str, name: str, case: Case, idiom: str, bound: float) -> Row:
        return Row(f"{call}, {name}", partial(measure, name, case, idiom, bound, config))

    yield row("copy_into", models.MANY, from_module, LOAD, 30)
    yield row("ema_update", models.MANY, ema_of_module, LERP, 3)
    yield row("copy_into", models.LLAMA, from_module, LOAD, 1.5)
    yield row("ema_update", models.BERT, ema_of_module, LERP, 1)
    yield row("ema_update in bf16", models.BERT, _ema_in_bfloat16, LERP, 0.8)
    yield row("ema_update", models.MLP, ema_of_module, LERP, 1)
    for call, case, idiom, bound in (
        ("copy_into from a state dict", _from_state_dict, LOAD, 10),
        ("copy_into, one layer with a load hook", _with_hooked_layer, LOAD, 10),
        ('copy_into(skip="7")', _skipping, "load_state_dict of a filtered dict", 10),
        ("copy_into a state dict", _into_state_dict, "`_foreach_copy_`", 1),
        ("ema_update(skip=frozen)", _ema_of_trained, LERP, 1),
        ("ema_update of shadow weights", _ema_of_list, LERP, 1),
        ("ema_update of two lists", _ema_of_lists, LERP, 1),
        ("restore", restoring, LOAD, 1),
        ("restore((model, adam))", partial(_rolling_back, False), "load_state_dict of each", 8),
        (
            "restore((model, adam, scheduler))",
            partial(_rolling_back, True),
            "load_state_dict of each",
            1,
        ),
    ):
        yield row(call, models.BLOCKS, case, idiom, bound)


def measure(name: str, case: Case, idiom: str, bound: float, config: Config) -> Outcome:
    ours, theirs = contenders(name, case, config)
    return duel(ours, idiom, theirs, bound, config)


def contenders(name: str, case: Case, config: Config) -> list[Contender]:
    # Both contenders write to one ordinary target, so neither gains from huge pages.
    source = models.build(name, config)
    *ways, check, prepare = case(copy.deepcopy(source), source)
    return [Contender(way, lambda _: check(), prepare, device=config.device) for way in ways]


def _copying(target: nn.Module, source: nn.Module) -> tuple[Any, Any]:
    # `load_state_dict` leaves the other buffers alone.
    return partial(check_copy, source, target), partial(spoil, target.state_dict().values())


def from_module(target: nn.Module, source: nn.Module) -> Any:
    return (
        lambda: fastclone.copy_into(target, source),
        lambda: target.load_state_dict(source.state_dict()),
        *_copying(target, source),
    )


def _from_state_dict(target: nn.Module, source: nn.Module) -> Any:
    state = source.state_dict()
    ours = partial(fastclone.copy_into, target, state)
    return ours, partial(target.load_state_dict, state), *_copying(target, source)


def _with_hooked_layer(target: Any, source: Any) -> Any:
    def fold(layer: Any, _: object) -> None:
        layer.folded = 2 * layer.weight.detach()

    layer = target[7][0]
    layer.register_load_state_dict_post_hook(fold)
    ours, idiom, check_weights, prepare = from_module(target, source)

    def check() -> None:
        check_weights()
        require(torch.equal(vars(layer).pop("folded"), 2 * layer.weight), "the hook did not run")

    return ours, idiom, check, prepare


def restoring(target: nn.Module, source: nn.Module) -> Any:
    ours = partial(fastclone.Snapshot(source).restore, target)
    return ours, partial(target.load_state_dict, source.state_dict()), *_copying(target, source)


def _skipping(target: Any, source: Any) -> Any:
    def idiom() -> None:
        state = {k: v for k, v in source.state_dict().items() if not k.startswith("7.")}
        target.load_state_dict(state, strict=False)

    expected = copy.deepcopy(source)
    spoil(expected[7].parameters())
    return lambda: fastclone.copy_into(target, source, skip="7"), idiom, *_copying(target, expected)


def _into_state_dict(target: nn.Module, source: nn.Module) -> Any:
    best = target.state_dict()
    return (
        lambda: fastclone.copy_into(best, source),
        lambda: torch._foreach_copy_(list(best.values()), list(source.state_dict().values())),
        *_copying(target, source),
    )


@torch.no_grad()
def lerp(targets: Any, sources: Any) -> None:
    torch._foreach_lerp_(list(targets), list(sources), 1 - DECAY)


def _averaging(targets: Any, sources: Any) -> tuple[Any, Any]:
    targets = list(targets)
    return partial(check_average, targets, list(sources)), partial(spoil, targets)


def ema_of_module(target: nn.Module, source: nn.Module) -> Any:
    return (
        lambda: fastclone.ema_update(target, source, decay=DECAY),
        lambda: lerp(target.parameters(), source.parameters()),
        *_averaging(target.parameters(), source.parameters()),
    )


def _ema_in_bfloat16(target: nn.Module, source: nn.Module) -> Any:
    return ema_of_module(target.bfloat16(), copy.deepcopy(source).bfloat16())


def _ema_of_trained(target: Any, source: nn.Module) -> Any:
    for block in target:
        block[0].weight.requires_grad_(False)

    def trained() -> Any:
        pairs = zip(target.parameters(), source.parameters(), strict=True)
        return zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)

    ours = partial(fastclone.ema_update, target, source, decay=DECAY, skip=fastclone.frozen)
    return ours, lambda: lerp(*trained()), *_averaging(*trained())


def _ema_of_list(target: nn.Module, source: nn.Module) -> Any:
    shadow = [parameter.detach() for parameter in target.parameters()]
    return (
        lambda: fastclone.ema_update(shadow, source, decay=DECAY),
        lambda: lerp(shadow, source.parameters()),
        *_averaging(shadow, source.parameters()),
    )


def _ema_of_lists(target: nn.Module, source: nn.Module) -> Any:
    lists = list(target.parameters()), list(source.parameters())
    ours = partial(fastclone.ema_update, *lists, decay=DECAY)
    return ours, partial(lerp, *lists), *_averaging(*lists)


def _rolling_back(has_scheduler: bool, _: nn.Module, source: nn.Module) -> Any:
    model, optimizer = models.trained(source)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1)] if has_scheduler else []
    group: Any = (model, optimizer, *schedulers)
    snapshot, expected = fastclone.Snapshot(group), copy.deepcopy((model, optimizer))
    states: list[Any] = []

    def prepare() -> None:
        spoil([*model.parameters(), *models.optimizer_state(model, optimizer).values()])
        optimizer.param_groups[0]["lr"] = 1
        # An optimizer keeps the tensors that it loads, so each load needs a copy. It is not timed.
        states[:] = copy.deepcopy(saved)

    def idiom() -> None:
        for member, state in zip(group, states, strict=True):
            member.load_state_dict(state)

    def check() -> None:
        check_copy(expected[0], model)
        check_state(models.optimizer_state(*expected), models.optimizer_state(model, optimizer))
        require(optimizer.param_groups[0]["lr"] < 1, "the learning rate differs")

    saved = copy.deepcopy([member.state_dict() for member in group])
    return partial(snapshot.restore, group), idiom, check, prepare
