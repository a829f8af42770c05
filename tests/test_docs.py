"""Every example in the manual runs, and every link in it leads somewhere."""

import inspect
import os
import pathlib
import pkgutil
import re
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fastclone
from tests.support.distributed import scoped_group
from tests.test_docstrings import PUBLIC

ROOT = pathlib.Path(__file__).parents[1]
README, REFERENCE = ROOT / "README.md", ROOT / "docs/reference.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
# It runs on one rank here, and on two in tests/distributed.
SHARDED = ROOT / "docs/guides/sharded.md"
FRAMEWORKS = ("lightning", "transformers")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, **given):
    namespace = {"__name__": "example", **given}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{name(page)}, example {number}", "exec"), namespace)
    assert namespace["fastclone"] is fastclone
    return namespace


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def name(page):
    return str(page.relative_to(ROOT))


@pytest.fixture
def no_trainer_left_behind():
    """A transformers `Trainer` sets accelerate up for the whole process."""
    with mock.patch.dict(os.environ):
        yield
    if accelerate := sys.modules.get("accelerate"):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def libraries(page):
    """Those that it needs, and that the suite can run without."""
    imports = r"^(?:import|from) (lightning|peft|transformers)\b"
    return re.findall(imports, page.read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name(page), marks=[pytest.mark.slow] if libraries(page) else [])
        for page in PAGES
        if examples(page) and page not in (README, SHARDED)
    ],
)
@pytest.mark.filterwarnings("error:fastclone")
@pytest.mark.usefixtures("no_trainer_left_behind")
def test_examples_run(page, tmp_path, monkeypatch):
    for library in libraries(page):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:fastclone")
@pytest.mark.usefixtures("no_trainer_left_behind")
def test_the_readme_runs_with_what_its_reader_has_at_hand(tmp_path, monkeypatch):
    lightning, transformers = map(pytest.importorskip, FRAMEWORKS)
    monkeypatch.chdir(tmp_path)
    guide = {"__name__": "example", "torch": torch, "nn": torch.nn, "x": torch.randn(8, 4)}
    for example in examples(ROOT / "docs/guides/ema.md"):
        if "EMACallback" in example:
            exec(example, guide)
    model = transformers.GPT2LMHeadModel(guide["config"])
    hf_trainer = transformers.Trainer(model, guide["arguments"], train_dataset=guide["texts"])
    module, loader = guide["Regression"](), torch.utils.data.DataLoader(guide["x"])
    ran = run_examples(
        README, lightning=lightning, module=module, loader=loader, hf_trainer=hf_trainer
    )
    for callbacks in (ran["trainer"].callbacks, hf_trainer.callback_handler.callbacks):
        (ema,) = (callback.ema for callback in callbacks if hasattr(callback, "ema"))
        assert ema.n_averaged > 1


@pytest.mark.slow
@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
@pytest.mark.filterwarnings("error:fastclone")
def test_sharded_examples_run(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with scoped_group():
        dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
        run_examples(SHARDED)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_in_the_order_of_the_site():
    nav = re.findall(r"[\w/-]+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    assert re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", README.read_text(), re.MULTILINE) == nav
    assert sorted(ROOT / "docs" / path for path in nav) == PAGES[1:]


def test_every_make_target_is_described():
    phony = re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    described = re.findall(r"`make ([\w-]+)", (ROOT / "docs/contributing.md").read_text())
    assert phony and set(" ".join(phony).split()) <= set(described)


def signatures():
    """Each call that the reference spells out, and its arguments."""
    blocks = re.findall(r"^```py\n(.*?)^```$", REFERENCE.read_text(), re.DOTALL | re.MULTILINE)
    return dict(re.findall(r"^([\w.]+)(\([^)]*\))", "".join(blocks), re.MULTILINE))


def test_the_reference_has_everything_public():
    public = {name for name in PUBLIC if "EMACallback" not in name} - {"CloneError", "EMA.forward"}
    assert set(signatures()) == public | {f"{name}.EMACallback" for name in FRAMEWORKS}
    described = re.findall(r"^\| (.*?) \|", REFERENCE.read_text(), re.MULTILINE)
    assert set(fastclone.__all__) <= set(re.findall(r"`(\w+)`", " ".join(described)))
    names = {name for name in dir(fastclone) if name[0] != "_"}
    assert names - set(FRAMEWORKS) == set(fastclone.__all__)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(call, marks=[pytest.mark.slow] if call.startswith(FRAMEWORKS) else [])
        for call in signatures()
    ],
)
def test_the_reference_gives_the_real_signature(call):
    if call.startswith(FRAMEWORKS):
        pytest.importorskip(call.partition(".")[0])
    arguments = signatures()[call]
    real = inspect.signature(pkgutil.resolve_name(f"fastclone.{call}")).parameters
    kept = [p.replace(annotation=p.empty) for p in real.values() if p.name != "self"]
    if "**options" in arguments and "options" not in real:
        options = list(inspect.signature(fastclone.clone).parameters)[1:]
        assert set(options) <= set(real)
        kept = [p for p in kept if p.name not in options]
        kept.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    assert " ".join(arguments.replace('"', "'").split()) == str(inspect.Signature(kept))
