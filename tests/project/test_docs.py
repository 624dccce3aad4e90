"""The README, the docs and the docstrings run, and say what is true."""

import doctest
import pathlib
import re
import warnings
from xml.etree import ElementTree

import pytest

from scripts import api_reference

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page):
    if "flax" in "".join(snippets(page)):
        pytest.importorskip("flax")
    with warnings.catch_warnings():
        exec(compile("\n".join(snippets(page)), page.name, "exec"), {})


CALLABLE = {
    name: x for name, x in api_reference.public() if "(" in api_reference.signature(name, x)
}


# The example of a cache is its `zeros`.
@pytest.mark.parametrize("name", sorted(set(CALLABLE) - {"PagedKVCache", "LatentCache"}))
def test_docstring_example_runs(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(CALLABLE[name], name, globs={}):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to #{anchor}"


def test_api_reference_is_what_the_docstrings_say():
    page = api_reference.current_page()
    assert "### paged_decode" in page
    assert api_reference.PAGE.read_text() == page, "Run python -m scripts.api_reference."


def test_figures_are_from_the_current_run():
    from bench import chart, report

    for page, text in report.current_pages().items():
        assert page.read_text() == text, "Run python -m bench.report."
    drawn = ElementTree.parse(report.CHART).findtext(".//{*}description")
    assert drawn == chart.description(report.bars()), "Run python -m bench.report."


def test_support_table_is_what_the_code_says():
    from scripts import support_table

    assert "<!-- support -->" in support_table.current_page()
    assert support_table.PAGE.read_text() == support_table.current_page(), (
        "Run python -m scripts.support_table."
    )
