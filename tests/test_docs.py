"""The README, the docs and the docstrings run, and say what is true."""

import doctest
import pathlib
import re
import warnings

import pytest

import pallas_attn as pa

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text())


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page):
    with warnings.catch_warnings():
        exec(compile("\n".join(snippets(page)), page.name, "exec"), {})


@pytest.mark.parametrize("name", sorted(set(pa.__all__) - {"DecodePlan", "FallbackWarning"}))
def test_docstring_example_runs(name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(pa, name), name, globs={}):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_figures_are_from_the_current_run():
    from bench import report

    for page, text in report.current_pages().items():
        assert "<!-- results -->" in text
        assert page.read_text() == text, "Run python -m bench.report."


def test_support_table_is_what_the_code_says():
    from scripts import support_table

    assert "<!-- support -->" in support_table.current_page()
    assert support_table.PAGE.read_text() == support_table.current_page(), (
        "Run python -m scripts.support_table."
    )
