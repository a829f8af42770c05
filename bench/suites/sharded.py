"""`ema_update` on an FSDP2 model over two gloo ranks, against a loop over its DTensors."""

import tempfile
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

import fastclone
from bench import models
from bench.checks import DECAY, check_average, spoil
from bench.harness import Config, Contender, Outcome, Row, duel
from bench.results import SUBJECT
from bench.worker import Worker

_LOOP = "a lerp_ loop over DTensors"
_contenders: dict[str, Contender] = {}  # Filled in each rank's process.


def rows(config: Config) -> Iterator[Row]:
    yield Row(f"ema_update, {models.MANY} over 2 ranks", partial(_measure, config))


def _measure(config: Config) -> Outcome:
    # One thread a rank, as under torchrun.
    rank = partial(Worker, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder, rank() as first, rank() as second:
        ranks = (first, second)

        def slowest(name: str) -> float:
            for worker in ranks:
                worker.submit(_sample, name)
            return max([float(worker.result()) for worker in ranks])

        for index, worker in enumerate(ranks):
            worker.submit(_join, index, len(ranks), f"file://{folder}/store", config)
        for worker in ranks:
            worker.result()
        ours, theirs = partial(slowest, SUBJECT), partial(slowest, _LOOP)
        return duel(ours, _LOOP, theirs, 3, config.in_new_process())


def _join(rank: int, size: int, store: str, config: Config) -> None:
    # Slow to import, and only the ranks need them.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store, rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    target, source = (models.build_anew(models.MANY, config) for _ in range(2))
    for model in (target, source):
        fully_shard(model, mesh=mesh)

    @torch.no_grad()
    def loop() -> None:
        for average, weight in zip(target.parameters(), source.parameters(), strict=True):
            average.lerp_(weight, 1 - DECAY)

    timed = partial(
        Contender,
        check=lambda _: check_average(_shards(target), _shards(source)),
        prepare=lambda: spoil(_shards(target)),
    )
    _contenders[SUBJECT] = timed(lambda: fastclone.ema_update(target, source, decay=DECAY))
    _contenders[_LOOP] = timed(loop)


def _sample(name: str) -> float:
    return _contenders[name]()


@torch.no_grad()
def _shards(model: nn.Module) -> list[Tensor]:
    return [parameter.to_local() for parameter in model.parameters()]  # type: ignore[attr-defined]
