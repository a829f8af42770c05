"""Models that are not made of plain layers and tensors, and very small ones."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrizations

import fastclone
from bench import models
from bench.checks import check_copy, check_state, require, tensors
from bench.harness import Config, Contender, Outcome, Row, Unavailable, duel
from bench.results import STANDARD

# Gives the source, and the check of a copy of it.
Case = Callable[[Config], tuple[Any, Callable[[Any], None]]]
_WIDTH = 128


def rows(config: Config) -> Iterator[Row]:
    for name, case, bound in (
        ("torchao int8", partial(_converted, _torchao), 2.5),
        ("dynamically quantized", partial(_converted, torch.ao.quantization.quantize_dynamic), 2.5),
        ("parametrized", partial(_converted, _weight_normed), 2.5),
        ("80-layer Llama on meta", _on_meta, 3),
        ("KV cache", _kv_cache, 3),
        ("scripted", partial(_converted, torch.jit.script), 0.95),
        ("FX", partial(_converted, torch.fx.symbolic_trace), 0.95),
        ("exported", partial(_converted, _exported), 0.95),
    ):
        for copier in (fastclone.deepcopy, fastclone.clone):
            yield Row(
                f"{copier.__name__}, {name}", partial(_measure, copier, case, bound, 1, config)
            )
    for name, make, bound in (
        ("one Linear", partial(nn.Linear, 32, 32), 1.5),
        ("a small LSTM", partial(nn.LSTM, 16, 16), 1.5),
        ("one tensor", partial(torch.randn, 32), 1),
        (models.MLP, partial(models.build, models.MLP, config), 5),
    ):
        measure = partial(_measure, fastclone.clone, partial(_small, make), bound, 200, config)
        yield Row(f"clone, {name}", measure)


def _measure(copier: Any, case: Case, bound: float, loops: int, config: Config) -> Outcome:
    with warnings.catch_warnings():
        # Much of this is deprecated in torch.
        warnings.simplefilter("ignore")
        source, check = case(config)
        ours, theirs = (
            Contender(partial(way, source), check, loops=config.loops(loops))
            for way in (copier, copy.deepcopy)
        )
        return duel(ours, STANDARD, theirs, bound, config)


def _small(make: Callable[[], Any], _: Config) -> Any:
    if isinstance(source := make(), nn.Module):
        return source, partial(check_copy, source)
    return source, lambda result: check_state({"": source}, {"": result})


def _converted(convert: Callable[[Any], Any], config: Config) -> Any:
    layers = (nn.Linear(_WIDTH, _WIDTH) for _ in range(3 if config.quick else 100))
    model, x = convert(nn.Sequential(*layers)), torch.randn(2, _WIDTH)
    expected = model(x)

    def check(result: Any) -> None:
        require(torch.equal(result(x), expected), "the output differs")
        require({*map(id, model.modules())}.isdisjoint(map(id, result.modules())), "shared")
        addresses = [{t.data_ptr() for t in tensors(m).values()} - {0} for m in (model, result)]
        require(addresses[0].isdisjoint(addresses[1]), "memory is shared")

    return model, check


def _torchao(model: nn.Module) -> nn.Module:
    if not find_spec("torchao"):
        raise Unavailable("torchao is not installed")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


def _weight_normed(model: Any) -> nn.Module:
    return nn.Sequential(*map(parametrizations.weight_norm, model))


def _exported(model: nn.Module) -> nn.Module:
    return torch.export.export(model, (torch.randn(2, _WIDTH),)).module()


def _on_meta(config: Config) -> Any:
    model = models.deep_llama_on_meta(2 if config.quick else 80)

    def check(result: nn.Module) -> None:
        pairs = zip(tensors(model).items(), tensors(result).items(), strict=True)
        for (name, old), (new_name, new) in pairs:
            require(new.is_meta and new is not old, f"{name} is not a copy")
            require(
                (name, old.shape, old.dtype) == (new_name, new.shape, new.dtype), f"{name} differs"
            )

    return model, check


def _kv_cache(config: Config) -> Any:
    if not find_spec("transformers"):
        raise Unavailable("transformers is not installed")
    import transformers

    cache = transformers.DynamicCache()
    for layer in range(2 if config.quick else 32):
        cache.update(*(torch.randn(1, 8, 32, 64) for _ in range(2)), layer)

    def entries(cache: Any) -> dict[str, Any]:
        layers = enumerate(cache.layers)
        return {
            f"{n}.{name}": getattr(one, name) for n, one in layers for name in ("keys", "values")
        }

    return cache, lambda result: check_state(entries(cache), entries(result))
