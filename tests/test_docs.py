"""Every example in the manual runs, and every link in it leads somewhere."""

import os
import pathlib
import re
import sys
from unittest import mock

import pytest

import fastclone

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# It needs several ranks, so tests/distributed runs it.
SHARDED = ROOT / "docs/recipes/sharded.md"


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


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
    return re.findall(r"^import (lightning|peft|transformers)\b", page.read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name(page), marks=[pytest.mark.slow] if libraries(page) else [])
        for page in PAGES
        if examples(page) and page != SHARDED
    ],
)
@pytest.mark.filterwarnings("error:fastclone")
@pytest.mark.usefixtures("no_trainer_left_behind")
def test_examples_run(page):
    for library in libraries(page):
        pytest.importorskip(library)
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{name(page)}, example {number}", "exec"), namespace)
    assert namespace["fastclone"] is fastclone


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_api_page_names_everything_public():
    listed = set(re.findall(r"`(\w+)[(`]", (ROOT / "docs/api.md").read_text()))
    assert set(fastclone.__all__) <= listed
    assert [name for name in dir(fastclone) if name[0] != "_"] == sorted(fastclone.__all__)
