"""Copy one model, check the copy and print the speed-up over copy.deepcopy."""

import argparse
import copy
import sys
from functools import partial

from torch import nn

import fastclone
from bench import models, system
from bench.checks import check_copy, tensors
from bench.harness import Config, Contender, interleave, notes
from bench.results import STANDARD, SUBJECT, speedup
from bench.tables import quantity


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.demo", description=__doc__)
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="a pretrained transformers model (default: BERT-base with random weights)",
    )
    name = parser.parse_args().model
    system.require_native()
    model = _pretrained(name) if name else models.build(models.BERT, Config())
    print(
        f"{name or models.BERT}: {len(list(model.modules()))} modules, "
        f"{len(tensors(model))} tensors, {quantity(models.nbytes(model), 'bytes')}",
        *notes,
        sep="\n",
        flush=True,
    )
    timed = partial(Contender, check=partial(check_copy, model))
    contenders = {
        STANDARD: timed(lambda: copy.deepcopy(model)),
        SUBJECT: timed(lambda: fastclone.deepcopy(model)),
    }
    figures = interleave(contenders, Config())
    print(file=sys.stderr)
    for contender, figure in figures.items():
        print(f"{contender:>15}  {quantity(figure['best'], 'seconds')}")
    print("Every copy was checked: equal to its source bit for bit, and sharing nothing with it.")
    print(f"fastclone.deepcopy ran at {speedup(figures, STANDARD):.1f}x the speed of {STANDARD}.")
    if system.busy():
        print("Other work is running on this machine, so distrust the times.")


def _pretrained(name: str) -> nn.Module:
    from transformers import AutoModel

    try:
        model: nn.Module = AutoModel.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load {name}: {error}") from None
    return model


if __name__ == "__main__":
    main()
