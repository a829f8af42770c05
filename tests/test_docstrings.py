"""Each public call explains its arguments, and has an example that runs."""

import doctest
import inspect

import pytest
import torch

import fastclone

PUBLIC = {name: getattr(fastclone, name) for name in fastclone.__all__}
PUBLIC |= {
    f"{name}.{method}": member
    for name, cls in PUBLIC.items()
    if inspect.isclass(cls)
    for method, member in vars(cls).items()
    if inspect.isfunction(member) and not method.startswith("_")
}
each_call = pytest.mark.parametrize("call", PUBLIC.values(), ids=PUBLIC)


@each_call
def test_the_example_runs(call):
    scope = {"torch": torch, "nn": torch.nn, "fastclone": fastclone}
    example = doctest.DocTestParser().get_doctest(call.__doc__, scope, call.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@each_call
def test_every_argument_is_typed_and_explained(call):
    if call is fastclone.CloneError:
        return
    text = call.__doc__ + fastclone.clone.__doc__ * ("options of `clone`" in call.__doc__)
    for name, parameter in inspect.signature(call).parameters.items():
        if name != "self" and parameter.kind is not parameter.VAR_POSITIONAL:
            assert f" {name}: " in text
            assert parameter.annotation is not parameter.empty
