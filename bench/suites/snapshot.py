"""What a `Snapshot` saves, and what it costs: to take, to read first and to write."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fastclone
from bench import models
from bench.checks import check_copy, check_state, require
from bench.harness import Config, Contender, Outcome, Row, contest, duel, interleave
from bench.results import STANDARD, SUBJECT

_EAGER = "eager fastclone.clone"


def rows(config: Config) -> Iterator[Row]:
    yield Row(f"Snapshot.clone, {models.LLAMA}", partial(_clone, config))
    yield Row(f'Snapshot(drop="7.0.bias"), {models.BLOCKS}', partial(_dropping, config))
    yield Row(f"take a snapshot, {models.BERT}", partial(_take, config))
    yield Row(f"Snapshot((model, adam)) in a loop, {models.BERT}", partial(_take_again, config))
    if config.brief:
        return
    yield Row(f"copy and first forward pass, {models.BERT}", partial(_first_pass, config))
    yield Row(f"copy and write every weight, {models.BERT}", partial(_write_all, config))


def _clone(config: Config) -> Outcome:
    model = models.build(models.LLAMA, config)
    check = partial(check_copy, model)
    ours = Contender(fastclone.Snapshot(model).clone, check)
    return duel(ours, STANDARD, Contender(lambda: copy.deepcopy(model), check), 100, config)


def _dropping(config: Config) -> Outcome:
    model: Any = models.build(models.BLOCKS, config)
    expected = copy.deepcopy(model, {id(model[7][0].bias): None})
    take = partial(fastclone.Snapshot, model, drop="7.0.bias")
    ours = Contender(take, lambda taken: check_copy(expected, taken.clone()))
    theirs = Contender(lambda: copy.deepcopy(model), partial(check_copy, model))
    return duel(ours, STANDARD, theirs, 3, config)


def _take(config: Config) -> Outcome:
    model = models.build(models.BERT, config)
    check, timed = partial(check_copy, model), partial(Contender, fresh=models.nbytes(model))
    contenders = {
        SUBJECT: timed(lambda: fastclone.Snapshot(model), lambda taken: check(taken.clone())),
        _EAGER: timed(lambda: fastclone.clone(model), check),
        STANDARD: timed(lambda: copy.deepcopy(model), check),
    }
    return contest(contenders, {STANDARD: 1}, config)


def _take_again(config: Config) -> Outcome:
    model, optimizer = run = models.trained(models.build(models.BERT, config))
    optimizer.zero_grad()
    moments = models.optimizer_state(model, optimizer)

    def check_snapshot(taken: Any) -> None:
        check_copy(model, (saved := taken.clone())[0])
        check_state(moments, models.optimizer_state(*saved))

    def check_dicts(saved: Any) -> None:
        check_state(model.state_dict(), saved[0])
        check_state(optimizer.state_dict()["state"][0], saved[1]["state"][0])

    def idiom() -> Any:
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()))

    ours = Contender(partial(fastclone.Snapshot, run), check_snapshot, loops=config.loops(3))
    theirs = Contender(idiom, check_dicts, loops=config.loops(3))
    return duel(ours, "copy.deepcopy of both state dicts", theirs, 1.5, config)


def _first_pass(config: Config) -> Outcome:
    model = models.build(models.BERT, config)
    tokens = torch.arange(32).unsqueeze(0)

    @torch.no_grad()
    def forward(module: nn.Module) -> tuple[nn.Module, Tensor]:
        return module, module(tokens)[0]

    def check(result: tuple[nn.Module, Tensor]) -> None:
        check_copy(model, result[0])
        require(torch.allclose(result[1], expected, atol=1e-6), "the output differs")

    _, expected = forward(model)
    return _copy_then(forward, check, model, config)


def _write_all(config: Config) -> Outcome:
    model = models.build(models.BERT, config)

    @torch.no_grad()
    def negate(module: nn.Module) -> nn.Module:
        torch._foreach_neg_(list(module.parameters()))
        return module

    # A write that leaked into the snapshot would flip the sign of the next copy.
    return _copy_then(negate, partial(check_copy, negate(copy.deepcopy(model))), model, config)


def _copy_then(
    use: Callable[[nn.Module], object],
    check: Callable[[Any], None],
    model: nn.Module,
    config: Config,
) -> Outcome:
    """Copying and using are timed together: a snapshot's copy puts its work off until then."""
    snapshot = fastclone.Snapshot(model)
    timed = partial(Contender, check=check, fresh=models.nbytes(model))
    contenders = {
        SUBJECT: timed(lambda: use(snapshot.clone())),
        _EAGER: timed(lambda: use(fastclone.clone(model))),
        STANDARD: timed(lambda: use(copy.deepcopy(model))),
    }
    return interleave(contenders, config), []
