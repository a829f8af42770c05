"""Every module that torch's own tests construct."""

import pytest
import torch

import fastclone
from tests.support.parity import same_copy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def module_db():
    # Importing torch's test library forbids setting its backends' flags outside a `with` block.
    with torch.backends.__allow_nonbracketed_mutation():
        library = pytest.importorskip("torch.testing._internal.common_modules")
    return library.module_db


def test_every_module_in_every_configuration(module_db, either_path):
    assert len(module_db) > 50
    for info in module_db:
        samples = info.module_inputs_func(
            info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
        )
        # Samples often differ only in their inputs.
        arguments = [(s.constructor_input.args, s.constructor_input.kwargs) for s in samples]
        for label, (args, kwargs) in {repr(pair): pair for pair in arguments}.items():
            try:
                same_copy(info.module_cls(*args, **kwargs), copiers=[fastclone.deepcopy])
            except AssertionError as error:
                pytest.fail(f"{info.name}{label}: {error}")
