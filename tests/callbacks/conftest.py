import os
import sys
import warnings
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def no_trainer_left_behind():
    """A transformers `Trainer` sets accelerate up for the whole process."""
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "fastclone")
        yield
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
