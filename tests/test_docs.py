"""Every example in the manual runs, and every link in it leads somewhere."""

import pathlib
import re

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


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p != SHARDED], ids=name)
def test_examples_run(page):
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
