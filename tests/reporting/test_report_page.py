"""report.html in headless Chromium."""

import os
import shutil

import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from playwright.sync_api import sync_playwright
from tfx import v1 as tfx
from tfx.orchestration.experimental.interactive.interactive_context import InteractiveContext
from tfx.types import standard_artifacts

from tests.support.components import BEAM_ARGS, write_examples
from tests.support.records import record, sorted_records
from tests.support.reports import by_region, report_on, with_label_sets, with_numbers
from tfx_balance import ClassBalancer

HOSTILE = ["<script>document.title='x'</script>", '"><img src=missing.png>', "{{ 7*7 }}", "&amp;", "W" * 300]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


def show(browser, html, width=1100):
    """Opens the page, and checks that it fits and asks for nothing."""
    page, requests = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", requests.append)
    page.set_content(html)
    assert not requests
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [390, 1100])
def test_two_classes(browser, tmp_path, width):
    result = report_on(
        tmp_path, sorted_records({"yes": 2, "no": 800, None: 3}), per_class=400, feature_statistics=True
    )
    page = show(browser, result.html, width)
    assert page.locator("dd").all_inner_texts() == ["805", "402", "400", "3", "398", "800", "400 : 1 → 1 : 1"]
    rows = page.locator("section tbody tr")
    assert [row.split() for row in rows.all_inner_texts()] == [
        ["no", "800", "400", "400", "0", "400"],
        ["yes", "2", "2", "0", "398", "400"],
    ]
    before, kept = (rows.first.locator(kind).bounding_box()["width"] for kind in (".before", ".kept"))
    assert before == pytest.approx(2 * kept, abs=1)
    assert rows.last.locator(".before").is_visible()
    for finding in result.json["findings"]:
        assert page.get_by_text(finding["advice"]).is_visible()
    assert page.get_by_text("Features that differ most").is_visible()


def test_ten_thousand_classes(browser, tmp_path):
    html = report_on(
        tmp_path, sorted_records({c: 2 + 3000 // (c + 1) for c in range(10_000)}), per_class=4
    ).html
    assert len(html) < 100_000
    page = show(browser, html)
    assert page.evaluate("document.documentElement.scrollHeight") < 1600
    before, after = (
        page.eval_on_selector_all(f".chart .{when}", "bars => bars.map(b => b.offsetHeight)")
        for when in ("before", "after")
    )
    assert before == sorted(before, reverse=True)
    assert before[0] > after[0] == after[-1] > before[-1] > 0
    assert page.get_by_text("9,984 more classes").is_visible()


def test_labels_stay_text(browser, tmp_path):
    key = "<b>key</b>"
    records = [record(**{key: label, "<i>x</i>": i}) for i, label in enumerate([*HOSTILE, b"\xff\x1b"])]
    result = report_on(tmp_path, records, label_key=key, per_class=100, feature_statistics=True)
    page = show(browser, result.html)
    assert page.locator("script, img, i").count() == 0
    assert page.title() == f"Class report: {key}"
    assert set(page.locator("section tbody th").all_inner_texts()) == {*HOSTILE, "\\xff\\x1b"}


def cells_of(page, table):
    return [row.split() for row in page.locator(f"table.{table} tbody tr").all_inner_texts()]


@pytest.mark.parametrize("width", [390, 1100])
def test_label_against_attribute(browser, tmp_path, width):
    page = show(browser, report_on(tmp_path, by_region(), attributes=["region"]).html, width)
    assert page.locator(".grid thead th").all_inner_texts() == ["region", "ill", "well"]
    assert cells_of(page, "grid") == [
        ["north", "100", "25%", "300", "75%"],
        ["south", "0", "0%", "100", "100%"],
        ["(missing)", "3", "10%", "27", "90%"],
    ]
    assert page.locator(".scarce").all_inner_texts() == ["0 0%", "3 10%"]
    colours = page.eval_on_selector_all(".share", "all => all.map(c => getComputedStyle(c).backgroundColor)")
    assert len(set(colours)) == 6


def test_attributes_stay_text(browser, tmp_path):
    records = [record(label=i % 2, id=i, **{"<i>x</i>": HOSTILE[i % 5]}) for i in range(100)]
    page = show(browser, report_on(tmp_path, records, attributes=["<i>x</i>"], feature_statistics=True).html)
    assert page.locator("script, img, i").count() == 0
    assert set(page.locator(".grid tbody th").all_inner_texts()) == set(HOSTILE)


def test_bins_and_labels(browser, tmp_path):
    page = show(browser, report_on(tmp_path / "bins", with_numbers(), bins=[0, 2.5, 5, 10]).html)
    assert page.locator("section tbody th").all_inner_texts() == ["[0, 2.5)", "[2.5, 5)", "[5, 10]"]
    page = show(browser, report_on(tmp_path / "labels", with_label_sets(), multi_label=True).html)
    assert cells_of(page, "labels") == [["A", "70", "66.67%"], ["B", "40", "38.10%"]]


def test_a_notebook_shows_the_report(request, tmp_path, monkeypatch):
    shell = InteractiveShell.instance()
    monkeypatch.setattr("builtins.__IPYTHON__", True, raising=False)
    write_examples(tmp_path / "in", {"train": sorted_records({HOSTILE[1]: 5, "b": 2})})
    context = InteractiveContext(pipeline_root=str(tmp_path), beam_pipeline_args=list(BEAM_ARGS))
    importer = tfx.dsl.Importer(
        str(tmp_path / "in"), standard_artifacts.Examples, properties={"split_names": '["train"]'}
    )
    context.run(importer.with_id("Importer"))
    balancer = ClassBalancer(importer.outputs["result"], "label")
    context.run(balancer)
    with capture_output() as shown:
        context.show(balancer.outputs["class_report"])
    shell.clear_instance()
    html = shown.outputs[-1].data["text/html"]
    assert "<iframe sandbox" in html
    page = show(request.getfixturevalue("browser"), html)
    assert page.frame_locator("iframe").locator("section tbody th").all_inner_texts() == [HOSTILE[1], "b"]
