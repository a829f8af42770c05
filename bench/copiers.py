"""The race between all the ways to copy a whole model."""

import copy
import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import fastclone
from bench import limit, models
from bench.checks import check_copy, tensors
from bench.harness import Config, Contender, Sampler, Unavailable, interleave, note
from bench.results import LIMIT, STANDARD, SUBJECT, Figures
from bench.worker import Worker

Condition = Callable[[], AbstractContextManager[object]]
_HOT_LOOPS = {models.MLP: 200}


class Race(Worker):
    """Also the process for torch's huge-page switch, which torch reads only once."""

    def __init__(self, config: Config) -> None:
        super().__init__(THP_MEM_ALLOC_ENABLE="1")
        self._config = config

    def run(self, name: str, condition: Condition = nullcontext) -> Figures:
        """Time every copier on the named model. The limit takes part unless under a condition."""
        config = self._config
        model = models.build(name, config)
        timed = partial(_contender, name, config, model)
        samplers: dict[str, Sampler] = {
            SUBJECT: timed(fastclone.deepcopy),
            STANDARD: timed(copy.deepcopy),
        }
        if config.on_cpu:
            remote = partial(self.call, _sample_standard, name, config, condition)
            samplers["THP_MEM_ALLOC_ENABLE=1"] = remote
        if find_spec("copium"):
            samplers["copium"] = timed(_copium())
        else:
            note("copium is not installed, so it was left out.")
        samplers["`_foreach_copy_`"] = timed(_through_seeded_memo)
        samplers["torch.save"] = timed(_through_bytes)
        if condition is nullcontext:
            try:
                samplers[LIMIT] = limit.copy(models.nbytes(model), config, _loops(name, config))
            except Unavailable as reason:
                note(f"The limit was left out: {reason}.")
        with condition():
            return interleave(samplers, config)


def _loops(name: str, config: Config) -> int:
    return config.loops(_HOT_LOOPS.get(name, 1))


def _contender(
    name: str, config: Config, model: nn.Module, copier: Callable[[nn.Module], nn.Module]
) -> Contender:
    run, check = partial(copier, model), partial(check_copy, model)
    return Contender(run, check, loops=_loops(name, config), device=config.device)


_latest_model = lru_cache(maxsize=1)(models.build)


def _sample_standard(name: str, config: Config, condition: Condition) -> float:
    contender = _contender(name, config, _latest_model(name, config), copy.deepcopy)
    with condition():
        return contender()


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
