"""The race between all the ways to copy a whole model."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import fastclone
from bench import limit, models, system
from bench.checks import check_copy, tensors
from bench.harness import Config, Contender, Sampler, Unavailable, note
from bench.results import LIMIT, STANDARD, SUBJECT, USED_LIMIT
from bench.worker import shared_worker

Condition = Callable[[], AbstractContextManager[object]]
_HOT_LOOPS = {models.MLP: 200, models.RESNET: 5, models.BERT: 5}
# Settings that are read once, at start-up, and so need a process each.
HUGE_PAGES, WARM_HEAP = "THP_MEM_ALLOC_ENABLE=1", "copy.deepcopy, warm heap"
_NEVER = str(1 << 40)
_ENVIRONMENTS = {
    HUGE_PAGES: {"THP_MEM_ALLOC_ENABLE": "1"},
    WARM_HEAP: {"MALLOC_MMAP_THRESHOLD_": _NEVER, "MALLOC_TRIM_THRESHOLD_": _NEVER},
}


def copiers(
    name: str, config: Config, repeats: bool = False, condition: Condition = nullcontext
) -> dict[str, Sampler]:
    """Every copier of the named model. One that `repeats` is timed in `last = copier(model)`."""
    model = models.build(name, config)
    loops = config.loops(_HOT_LOOPS.get(name, 2)) if repeats else 1
    timed = partial(_contender, config, model, loops)
    samplers: dict[str, Sampler] = {
        SUBJECT: timed(fastclone.deepcopy),
        STANDARD: timed(copy.deepcopy),
    }
    for peer in ([WARM_HEAP] * repeats + [HUGE_PAGES]) if config.on_cpu else ():
        remote = shared_worker(**_ENVIRONMENTS[peer])
        samplers[peer] = partial(remote.call, _sample_standard, name, config, loops, condition)
    if find_spec("copium"):
        samplers["copium"] = timed(_copium())
    else:
        note("copium is not installed, so it was left out.")
    samplers["`_foreach_copy_`"] = timed(_through_seeded_memo)
    if not (repeats or config.brief):
        samplers["torch.save"] = timed(_through_bytes)
    return samplers


def limits(name: str, config: Config, wanted: Container[str]) -> dict[str, Sampler]:
    nbytes, found = models.nbytes(models.build(name, config)), dict[str, Sampler]()
    if USED_LIMIT in wanted:
        found[USED_LIMIT] = limit.into_used(nbytes, config, config.loops(_HOT_LOOPS.get(name, 2)))
    try:
        if LIMIT in wanted:
            found[LIMIT] = limit.into_fresh(nbytes, config)
    except Unavailable as reason:
        note(f"The limit was left out: {reason}.")
    return found


def _contender(
    config: Config, model: nn.Module, loops: int, copier: Callable[[nn.Module], nn.Module]
) -> Contender:
    run, check = partial(copier, model), partial(check_copy, model)
    fresh = models.nbytes(model) if loops == 1 else 0
    return Contender(run, check, loops=loops, device=config.device, fresh=fresh)


def _sample_standard(name: str, config: Config, loops: int, condition: Condition) -> float:
    contender = _contender(config, models.build(name, config), loops, copy.deepcopy)
    with condition():
        seconds = contender()
    system.settle()  # A warm heap would hold two copies while the others are timed.
    return seconds


def _copium() -> Callable[[nn.Module], nn.Module]:
    import copium

    # torch keeps its storages in the memo under a string key, which only a real dict takes.
    return lambda model: copium.deepcopy(model, {})


def _through_seeded_memo(model: nn.Module) -> nn.Module:
    """The best that plain torch offers: fused copies, then the standard library for the graph."""
    groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors(model).values():
        groups[tensor.dtype].append(tensor)
    memo: dict[int, Any] = {}
    with torch.no_grad():
        for sources in groups.values():
            targets = [torch.empty_like(source) for source in sources]
            torch._foreach_copy_(targets, sources)
            for source, target in zip(sources, targets, strict=True):
                wrap = isinstance(source, nn.Parameter)
                memo[id(source)] = nn.Parameter(target, source.requires_grad) if wrap else target
    return copy.deepcopy(model, memo)


def _through_bytes(model: nn.Module) -> nn.Module:
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded: nn.Module = torch.load(file, weights_only=False)
    return loaded
