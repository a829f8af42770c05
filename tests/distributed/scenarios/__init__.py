"""What each of two ranks runs under torchrun. A module's public functions are its scenarios."""

import importlib.util
import inspect
import itertools

import torch

FILES = ["ddp", "dtensor", "fsdp", "inplace", "averages", "refusals", "recipe"]
if torch.__version__ >= "2.16":
    FILES.append("recent")
if all(map(importlib.util.find_spec, ("accelerate", "lightning", "transformers"))):
    FILES.append("callbacks")


def each(**choices):
    """Runs a scenario once for each combination of these arguments."""

    def mark(scenario):
        scenario.choices = choices
        return scenario

    return mark


def collect():
    """Each scenario's name, function and arguments, in the same order on every rank."""
    for file in FILES:
        module = importlib.import_module(f"{__name__}.{file}")
        for name, function in list(vars(module).items()):
            is_own = inspect.isfunction(function) and function.__module__ == module.__name__
            if is_own and not name.startswith("_"):
                choices = getattr(function, "choices", {})
                for values in itertools.product(*choices.values()):
                    label = "-".join([f"{file}.{name}", *map(str, values)])
                    yield label, function, dict(zip(choices, values, strict=True))
