"""The frameworks are extras: fastclone imports them only when asked, and names what is missing."""

import doctest
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow

FRAMEWORKS = ("lightning", "pytorch_lightning", "transformers")


def import_anew(monkeypatch, name, *absent):
    for missing in absent:
        monkeypatch.setitem(sys.modules, missing, None)
    spec = importlib.util.find_spec(f"fastclone.{name}")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_fastclone_alone_imports_no_framework():
    code = f"import sys; from fastclone import *; assert not sys.modules.keys() & {FRAMEWORKS}"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_a_missing_framework_names_its_extra(monkeypatch, name):
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'torch-fastclone\[{name}\]'"):
        import_anew(monkeypatch, name, *FRAMEWORKS)


@pytest.mark.parametrize("absent", [(), ("lightning",)])
def test_it_is_a_callback_to_pytorch_lightning_too(monkeypatch, absent):
    package = pytest.importorskip("pytorch_lightning")
    callback = import_anew(monkeypatch, "lightning", *absent).EMACallback(decay=0.9)
    assert callback in package.Trainer(callbacks=callback, logger=False).callbacks


@pytest.mark.parametrize("name", ["lightning", "transformers"])
def test_the_example_runs(name):
    pytest.importorskip(name)
    text = importlib.import_module(f"fastclone.{name}").EMACallback.__doc__
    example = doctest.DocTestParser().get_doctest(text, {"nn": torch.nn}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
