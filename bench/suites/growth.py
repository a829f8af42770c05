"""Time and memory as models grow, in modules, bytes, views of one storage, selectors and groups."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fastclone
from bench import footprint, models
from bench.checks import DECAY, check_average, check_copy, require, spoil
from bench.harness import Config, Contender, Outcome, Row, interleave
from bench.results import Figures, at_most
from bench.worker import in_fresh_process

Skeleton = Callable[[int], nn.Module]
# Over a tenfold range, quadratic growth would read 10. The slack is for caches running out.
_LINEAR = 1.5


def rows(config: Config) -> Iterator[Row]:
    counts = (10, 100) if config.quick else (250, 2500) if config.brief else (1250, 5000, 12500)
    sizes = {f"{4 * count + 1:,} modules": count for count in counts}
    yield Row("modules", partial(_measure, models.blocks, sizes, config))

    width = 256 if config.quick else 2000 if config.brief else 5000
    counts = (5, 50) if config.quick or config.brief else (8, 32, 80)
    sizes = {f"{count * 4 * width**2 / 1e9:.2g} GB": count for count in counts}
    yield Row("bytes", partial(_measure, partial(models.slabs, width=width), sizes, config))

    for name, case in (
        ("ema_update, slices of a flat buffer", _slices),
        ("copy_into, columns of a matrix", _columns),
        ("share, paths", partial(_selecting, "share", "{}.0.weight")),
        ("drop, globs", partial(_selecting, "drop", "{}.*.weight")),
        ("skip, globs", partial(_selecting, "skip", "{}.0.w*")),
        ("restore, an optimizer for each layer", _optimizers),
        ("copy_into, lists of layers with skip", _lists_with_skip),
        ("copy_into, nested lists", _nested_lists),
    ):
        yield Row(name, partial(_tenfold, case, config))


def _tenfold(case: Callable[[int], Contender], config: Config) -> Outcome:
    counts = (2, 20) if config.quick else (100, 1000) if config.brief else (200, 2000)
    figures = interleave({f"{count:,}": case(count) for count in counts}, config)
    few, many = (figure["best"] for figure in figures.values())
    return figures, [at_most("time per unit, 10n over n", "ratio", many / few / 10, _LINEAR)]


def _views(whole: Tensor, parts: Iterable[Tensor], is_registered: bool) -> nn.Module:
    model = nn.ParameterList(map(nn.Parameter, parts))
    model.register_buffer("whole", whole if is_registered else None)
    return model


def _slices(count: int) -> Contender:
    target, source = (_views(w, w.split(16), True) for w in torch.randn(2, 16 * count) / 50)
    return Contender(
        partial(fastclone.ema_update, target, source, decay=DECAY),
        lambda _: check_average(target.parameters(), source.parameters()),
        lambda: spoil(target.parameters()),
    )


def _columns(count: int) -> Contender:
    wholes = [torch.randn(16, count) for _ in range(2)]
    target, source = (_views(whole, whole.unbind(1), False) for whole in wholes)
    return Contender(
        partial(fastclone.copy_into, target, source),
        lambda _: require(torch.equal(*wholes), "the columns differ"),
        partial(spoil, wholes[:1]),
    )


def _selecting(option: str, pattern: str, count: int) -> Contender:
    model, target = models.blocks(count), models.blocks(count)
    selector: Any = {option: [pattern.format(n) for n in range(count)]}
    call = partial(fastclone.copy_into, target) if option == "skip" else fastclone.clone

    def check(result: Any) -> None:
        for old, new in zip(model.children(), result, strict=True):
            old, new = old[0], new[0]  # type: ignore[index]
            is_copied = new.weight is not old.weight and new.weight is not None
            require(not (is_copied and torch.equal(new.weight, old.weight)), "a weight was copied")
            require(torch.equal(new.bias, old.bias), "a bias differs")

    return Contender(partial(call, model, **selector), check)


def _optimizers(count: int) -> Contender:
    model = models.slabs(count, 4)
    expected = copy.deepcopy(model)
    group = model, [torch.optim.SGD(layer.parameters()) for layer in model.children()]
    return Contender(
        partial(fastclone.Snapshot(group).restore, group),
        lambda _: check_copy(expected, model),
        lambda: spoil(model.parameters()),
    )


def _lists_with_skip(count: int) -> Contender:
    target, source = models.slabs(count, 4), models.slabs(count, 4)
    lists = list(target.children()), list(source.children())
    expected = copy.deepcopy(source)
    spoil([next(expected.parameters())])
    return Contender(
        partial(fastclone.copy_into, *lists, skip="0.weight"),
        lambda _: check_copy(expected, target),
        lambda: spoil(target.parameters()),
    )


def _nested_lists(count: int) -> Contender:
    target, source = models.slabs(count, 4), models.slabs(count, 4)
    nested: list[Any] = [[], []]
    for layers in zip(target.children(), source.children(), strict=True):
        nested = [[layer, inner] for layer, inner in zip(layers, nested, strict=True)]
    return Contender(
        partial(fastclone.copy_into, *nested),
        lambda _: check_copy(source, target),
        lambda: spoil(target.parameters()),
    )


def _measure(skeleton: Skeleton, sizes: Mapping[str, int], config: Config) -> Outcome:
    figures: Figures = {}
    for label, count in sizes.items():
        measure = partial(_one_size, label, skeleton, count, config)
        # Freed objects leave room in Python's heap that hides the next copy. Freed pages do not.
        figures |= (
            measure()
            if config.brief and skeleton is not models.blocks
            else in_fresh_process(measure)
        )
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
    timed = Contender(run, check, fresh=models.nbytes(model))
    return {**interleave({f"time, {label}": timed}, config), f"peak, {label}": peak}
