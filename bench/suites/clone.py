"""Each way to make a copy, and each option, against what people write with `copy.deepcopy`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import fastclone
from bench import models
from bench.checks import check_copy, check_state, require, tensors
from bench.harness import Config, Contender, Outcome, Row, duel
from bench.results import STANDARD
from bench.worker import in_fresh_process

Case = Callable[[nn.Module], tuple[Callable[[], Any], Callable[[], Any], Callable[[Any], None]]]
_LAYERS = 48
_MEMO = "copy.deepcopy with a memo"


def rows(config: Config) -> Iterator[Row]:
    def row(call: str, name: str, case: Case, idiom: str, bound: float) -> Row:
        return Row(f"{call}, {name}", partial(_measure, name, case, idiom, bound, config))

    yield row("clone", models.MANY, _plain, STANDARD, 5)
    yield row("clone", models.RNNS, _plain, STANDARD, 1)
    yield row(f"clones(n={_LAYERS})", models.LAYER, _stack, "a copy.deepcopy loop", 8)
    yield row("clone(dtype=bf16)", models.BERT, _bfloat16, "copy.deepcopy().bfloat16()", 4)
    yield row("clone of a state dict", models.BERT, _state_dict, STANDARD, 1)
    yield row("clone(share=frozen, requires_grad=False)", models.LORA_LLAMA, _reference, _MEMO, 1)
    for call, case, idiom, bound in (
        ("clone(share=frozen)", partial(_sharing, fastclone.frozen), _MEMO, 4),
        ('clone(share="*.0.weight")', partial(_sharing, "*.0.weight"), _MEMO, 4),
        ("clone(share=a function)", partial(_sharing, _is_matrix), _MEMO, 1),
        ("clone(share=frozen, requires_grad=False)", _reference, _MEMO, 4),
        ("clone(share=nn.Linear)", _sharing_layers, _MEMO, 1),
        ('clone(drop="7.0.bias")', _dropping, _MEMO, 1),
        ("clone(requires_grad=False)", _freezing, "copy.deepcopy().requires_grad_()", 1),
        ("clone(grads=True)", _with_gradients, "copy.deepcopy and a loop", 1),
        ('clone(device="meta")', _to_meta, "copy.deepcopy().to()", 1),
        ("clone(share_memory=True)", _to_shared_memory, "copy.deepcopy().share_memory()", 1),
        ("clone of a model and its optimizer", _with_optimizer, STANDARD, 1),
        ("shared_clone", _replica, _MEMO, 1),
        ("audit", _audit, STANDARD, 1),
    ):
        yield row(call, models.BLOCKS, case, idiom, bound)
    for call in (fastclone.clone, fastclone.shared_clone, fastclone.audit):
        yield Row(f"{call.__name__}, a replay buffer", partial(_replay_buffer, call, config))
    compiled = partial(in_fresh_process, _after_compile, config)
    yield Row(f"clone after torch.compile, {models.BLOCKS}", compiled)


def _measure(name: str, case: Case, idiom: str, bound: float, config: Config) -> Outcome:
    model = models.build(name, config)
    *ways, check = case(model)
    timed = partial(Contender, check=check, device=config.device, fresh=models.nbytes(model))
    ours, theirs = map(timed, ways)
    return duel(ours, idiom, theirs, bound, config)


def _after_compile(config: Config) -> Outcome:
    """Dynamo wraps `Module.__setstate__` for the rest of the process."""
    torch.compile(nn.Linear(1, 1), backend="eager")(torch.ones(1))
    return _measure(models.BLOCKS, _plain, STANDARD, 1, config.in_new_process())


def _plain(model: nn.Module) -> Any:
    return lambda: fastclone.clone(model), lambda: copy.deepcopy(model), partial(check_copy, model)


def _stack(layer: nn.Module) -> Any:
    def check(stack: nn.ModuleList) -> None:
        require(len(stack) == _LAYERS, "layers are missing")
        check_copy(layer, *stack)

    return (
        lambda: fastclone.clones(layer, _LAYERS),
        lambda: nn.ModuleList(copy.deepcopy(layer) for _ in range(_LAYERS)),
        check,
    )


def _bfloat16(model: nn.Module) -> Any:
    return (
        lambda: fastclone.clone(model, dtype=torch.bfloat16),
        lambda: copy.deepcopy(model).bfloat16(),
        partial(check_copy, model, dtype=torch.bfloat16),
    )


def _state_dict(model: nn.Module) -> Any:
    return (
        lambda: fastclone.clone(model.state_dict()),
        lambda: copy.deepcopy(model.state_dict()),
        partial(check_state, model.state_dict()),
    )


def _is_matrix(path: str, obj: object) -> bool:
    return path.endswith(".0.weight")


def _half_frozen(model: nn.Module) -> tuple[nn.Module, set[str]]:
    """A copy whose matrices are frozen, unless it has frozen parameters already; their names."""
    model = copy.deepcopy(model)
    if all(parameter.requires_grad for parameter in model.parameters()):
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.dim() < 2)
    return model, {name for name, p in model.named_parameters() if not p.requires_grad}


def _sharing_frozen(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def _sharing(selector: Any, model: nn.Module) -> Any:
    model, names = _half_frozen(model)
    check = partial(check_copy, model, shared=names)
    return lambda: fastclone.clone(model, share=selector), lambda: _sharing_frozen(model), check


def _reference(model: nn.Module) -> Any:
    model, names = _half_frozen(model)
    return (
        lambda: fastclone.clone(model, share=fastclone.frozen, requires_grad=False),
        lambda: _sharing_frozen(model).requires_grad_(False),
        partial(check_copy, _sharing_frozen(model).requires_grad_(False), shared=names),
    )


def _sharing_layers(model: Any) -> Any:
    def idiom() -> Any:
        return copy.deepcopy(model, {id(m): m for m in model.modules() if isinstance(m, nn.Linear)})

    def check(result: Any) -> None:
        require(all(a[0] is b[0] for a, b in zip(model, result, strict=True)), "not shared")
        check_copy(*(nn.Sequential(*(block[1] for block in side)) for side in (model, result)))

    return lambda: fastclone.clone(model, share=nn.Linear), idiom, check


def _dropping(model: Any) -> Any:
    def idiom() -> Any:
        return copy.deepcopy(model, {id(model[7][0].bias): None})

    return lambda: fastclone.clone(model, drop="7.0.bias"), idiom, partial(check_copy, idiom())


def _freezing(model: nn.Module) -> Any:
    def idiom() -> nn.Module:
        return copy.deepcopy(model).requires_grad_(False)

    return lambda: fastclone.clone(model, requires_grad=False), idiom, partial(check_copy, idiom())


def _with_gradients(model: nn.Module) -> Any:
    model, _ = models.trained(model)

    def idiom() -> nn.Module:
        result = copy.deepcopy(model)
        for new, old in zip(result.parameters(), model.parameters(), strict=True):
            new.grad = copy.deepcopy(old.grad)
        return result

    def check(result: nn.Module) -> None:
        check_copy(model, result)
        check_state(*({n: p.grad for n, p in m.named_parameters()} for m in (model, result)))

    return lambda: fastclone.clone(model, grads=True), idiom, check


def _to_meta(model: nn.Module) -> Any:
    def check(result: nn.Module) -> None:
        shapes = {name: t.shape for name, t in tensors(result).items() if t.is_meta}
        require(shapes == {name: t.shape for name, t in tensors(model).items()}, "shapes differ")

    ours = partial(fastclone.clone, model, device="meta")
    return ours, lambda: copy.deepcopy(model).to("meta"), check


def _to_shared_memory(model: Any) -> Any:
    model = model[:100]  # Each tensor takes a file descriptor.

    def check(result: nn.Module) -> None:
        require(all(t.is_shared() for t in result.parameters()), "not in shared memory")
        check_copy(model, result)

    ours = partial(fastclone.clone, model, share_memory=True)
    return ours, lambda: copy.deepcopy(model).share_memory(), check


def _with_optimizer(model: nn.Module) -> Any:
    group = models.trained(model)

    def check(result: Any) -> None:
        check_copy(group[0], result[0])
        check_state(*(models.optimizer_state(*side) for side in (group, result)))

    return lambda: fastclone.clone(group), lambda: copy.deepcopy(group), check


def _sharing_all(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


def _replica(model: nn.Module) -> Any:
    check = partial(check_copy, model, shared=dict(model.named_parameters()))
    return lambda: fastclone.shared_clone(model), lambda: _sharing_all(model), check


def _audit(model: nn.Module) -> Any:
    other = copy.deepcopy(model)
    check = partial(require, problem="the audit failed")
    return lambda: fastclone.audit(model, other).ok, lambda: copy.deepcopy(model) is not None, check


def _replay_buffer(call: Any, config: Config) -> Outcome:
    agent = models.agent(10 if config.quick else 8000)

    def check(result: Any) -> None:
        for old, new in zip(agent.memory, result.memory, strict=True):
            require(old[0] is not new[0] and (old[0] == new[0]).all(), "the buffer differs")

    if call is fastclone.audit:
        ours, theirs, check = _audit(agent)
    else:
        ours = partial(call, agent)
        theirs = partial(copy.deepcopy if call is fastclone.clone else _sharing_all, agent)
    return duel(Contender(ours, check), STANDARD, Contender(theirs, check), 1, config)
