"""The manual's examples run, and its links and its list of options are whole."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page):
    """The Python blocks that hold a test."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [block for block in blocks if "def test_" in block]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_pass(suite, page):
    for number, block in enumerate(examples(page)):
        suite.write(block, f"test_example_{number}.py", prelude="")
    run = suite.run()
    assert run.ret == 0
    assert len(run.tests) >= len(examples(page))


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_has_every_option_and_ini_key(suite):
    offered = set(re.findall(r"(?:--gpumem-|gpumem_)[a-z_-]*[a-z]", suite.run("--help").text))
    reference = (ROOT / "docs/reference.md").read_text()
    assert len(offered) > 20
    assert offered == set(re.findall(r"(?:--gpumem-|\bgpumem_)[a-z_-]*[a-z]", reference))


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
