"""Time and memory as models grow, in modules and in bytes. Each size has a fresh process."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import nn

import fastclone
from bench import footprint, models
from bench.checks import check_copy
from bench.harness import Config, Contender, Outcome, Row, interleave
from bench.results import Figures, at_most
from bench.worker import in_fresh_process

Skeleton = Callable[[int], nn.Module]
# Over a tenfold range, quadratic growth would read 10. The slack is for caches running out.
_LINEAR = 1.5


def rows(config: Config) -> Iterator[Row]:
    counts = (10, 100) if config.quick else (1250, 5000, 12500)
    sizes = {f"{4 * count + 1:,} modules": count for count in counts}
    yield Row("modules", partial(_measure, models.blocks, sizes, config))

    width, counts = (256, (1, 10)) if config.quick else (5000, (8, 32, 80))
    sizes = {f"{count * 4 * width**2 / 1e9:.2g} GB": count for count in counts}
    yield Row("bytes", partial(_measure, partial(models.slabs, width=width), sizes, config))


def _measure(skeleton: Skeleton, sizes: Mapping[str, int], config: Config) -> Outcome:
    figures: Figures = {}
    for label, count in sizes.items():
        figures |= in_fresh_process(_one_size, label, skeleton, count, config)
    smallest, *_, largest = sizes

    def growth(kind: str) -> float:
        ratio = figures[f"{kind}, {largest}"]["best"] / (
            figures[f"{kind}, {smallest}"]["best"] or 1
        )
        return ratio * sizes[smallest] / sizes[largest]

    return figures, [
        at_most(f"{kind} per unit, {largest} over {smallest}", "ratio", growth(kind), _LINEAR)
        for kind in ("time", "peak")
    ]


def _one_size(label: str, skeleton: Skeleton, count: int, config: Config) -> Figures:
    fastclone.deepcopy(skeleton(1))  # Loads the code, which is not the copy's memory.
    model = models.materialize(partial(skeleton, count), config.device)
    run, check = partial(fastclone.deepcopy, model), partial(check_copy, model)
    peak = footprint.measure(run, check)["peak"]
    return {**interleave({f"time, {label}": Contender(run, check)}, config), f"peak, {label}": peak}
