"""Every example in the manual runs, and every link in it leads somewhere."""

import inspect
import os
import pathlib
import re
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import fastclone
from tests.support.distributed import scoped_group

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# It runs on one rank here, and on two in tests/distributed.
SHARDED = ROOT / "docs/guides/sharded.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{name(page)}, example {number}", "exec"), namespace)
    assert namespace["fastclone"] is fastclone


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
    imports = r"^(?:import|from) (lightning|peft|safetensors|transformers)\b"
    return re.findall(imports, page.read_text(), re.MULTILINE)


def is_slow(page):
    return any(library != "safetensors" for library in libraries(page))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name(page), marks=[pytest.mark.slow] if is_slow(page) else [])
        for page in PAGES
        if examples(page) and page != SHARDED
    ],
)
@pytest.mark.filterwarnings("error:fastclone")
@pytest.mark.usefixtures("no_trainer_left_behind")
def test_examples_run(page):
    for library in libraries(page):
        pytest.importorskip(library)
    run_examples(page)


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
    assert re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE) == nav
    assert sorted(ROOT / "docs" / path for path in nav) == PAGES[1:]


def test_every_make_target_is_described():
    phony = re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    described = re.findall(r"`make ([\w-]+)", (ROOT / "docs/contributing.md").read_text())
    assert phony and set(" ".join(phony).split()) <= set(described)


def test_the_reference_has_everything_public():
    text = (ROOT / "docs/reference.md").read_text()
    entries = re.findall(r"^### (\w+)\n\n`\1\b(?:.+\n)+\n::: fastclone\.\1$", text, re.MULTILINE)
    assert sorted(entries) == sorted(fastclone.__all__)
    names = {name for name in dir(fastclone) if name[0] != "_"}
    assert names - {"lightning", "transformers"} == set(fastclone.__all__)


def test_the_reference_gives_the_real_signatures():
    """They are written out for those who read the page as plain Markdown."""
    text = (ROOT / "docs/reference.md").read_text()
    written = dict(re.findall(r"^### (\w+)\n\n`\1(\([^`]*\))`", text, re.MULTILINE))
    assert set(written) == set(fastclone.__all__) - {"frozen", "CloneError"}
    options = list(inspect.signature(fastclone.clone).parameters)[1:]
    for call, arguments in written.items():
        real = inspect.signature(getattr(fastclone, call))
        kept = [p.replace(annotation=p.empty) for p in real.parameters.values()]
        if "**options" in arguments:
            assert set(options) <= set(real.parameters), call
            kept = [p for p in kept if p.name not in options]
            kept.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
        assert " ".join(arguments.replace('"', "'").split()) == str(inspect.Signature(kept))
