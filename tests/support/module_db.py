"""The modules that torch's own tests construct, with their inputs."""

import functools

import pytest
import torch


def samples():
    """For each configuration, a function that makes such a module, and one sample for it."""
    # Importing torch's test library forbids setting its backends' flags outside a `with` block.
    with torch.backends.__allow_nonbracketed_mutation():
        library = pytest.importorskip("torch.testing._internal.common_modules")
    assert len(library.module_db) > 50
    for info in library.module_db:
        found = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
        )
        # Samples often differ only in their inputs.
        given = {repr((s.constructor_input.args, s.constructor_input.kwargs)): s for s in found}
        for sample in given.values():
            made_with = sample.constructor_input
            yield functools.partial(info.module_cls, *made_with.args, **made_with.kwargs), sample
