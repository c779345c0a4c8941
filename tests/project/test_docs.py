"""The manual's links and limits, and the code of the pages that need no framework."""

import re

import pytest

from tests.support.docs import PAGES, README, given_records, pages_with_code, run_page
from tests.support.imports import ROOT
from tests.support.runs import without_beam
from tfx_balance import limits


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    return {"train_files": without_beam(tmp_path_factory.mktemp("artifact"), given_records()).pattern()}


@pytest.mark.parametrize("page", pages_with_code(in_the_core=True), ids=lambda page: page.name)
def test_the_code_prints_what_the_page_shows(page, given):
    run_page(page, given)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page == README or f"({page.relative_to(ROOT)})" in README.read_text()


def test_the_pages_that_the_source_names_exist():
    folders = ("benchmarks", "component", "experiments", "pipelines", "scripts", "tests")
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))
    named = {ROOT / path for path in re.findall(r"docs/[\w/-]+\.md", source)}
    assert named
    assert named <= set(PAGES)


def test_the_table_of_limits_is_current():
    table = (ROOT / "docs/reference/component.md").read_text().partition("## Limits")[2]
    assert f"| Classes, strata, or different sets of labels | {limits.MAX_CLASSES:,} |" in table
    assert f"| {limits.MAX_GROUPS:,}, and {limits.MAX_GROUP_CLASS_PAIRS:,} pairs" in table
    assert f"| Different feature names | {limits.MAX_FEATURES:,} |" in table
    assert f"| {limits.MAX_RECORD_BYTES >> 20} MiB |" in table
    assert f"| {limits.MAX_GROWTH} times or {limits.GROWTH_FROM_RECORDS:,} records" in table
