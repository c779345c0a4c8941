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
from tests.support.reports import by_region, measured, report_on, with_label_sets, with_numbers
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


def cells_of(page, table):
    return [row.split() for row in page.locator(f"{table} tbody tr").all_inner_texts()]


@pytest.mark.parametrize("width", [390, 1100])
def test_two_classes(browser, tmp_path, width):
    splits = {"train": measured({"no": 800, "yes": 20}), "eval": measured({"no": 400, "yes": 11}, seed=1)}
    result = report_on(tmp_path, splits, per_class=400)
    page = show(browser, result.html, width)
    assert cells_of(page, ".counts") == [
        ["no", "800", "97.6%", "400", "400", "400", "97.3%", "±5.0"],
        ["yes", "20", "2.4%", "20", "400", "11", "2.7%", "±30"],
    ]
    assert cells_of(page, "#splits")[0][:5] == ["train", "820", "400", "380", "800"]
    assert page.locator("#features tbody th").all_inner_texts()[-1] == "noise"
    first_screen = [page.get_by_text(finding["advice"]) for finding in result.json["findings"]]
    first_screen += [page.get_by_text("the recall of class yes is the least sure, at ±30 points")]
    assert len(first_screen) > 1
    assert all(
        each.bounding_box()["y"] < page.locator(".counts").bounding_box()["y"] < 800 for each in first_screen
    )
    if width > 390:
        rows = page.locator(".counts tbody tr")
        before, kept = (
            rows.first.locator(kind).bounding_box()["width"] for kind in (".natural", ".distinct")
        )
        assert before == pytest.approx(2 * kept, abs=1)


def test_a_long_tail_shows_its_repeats_and_every_class(browser, tmp_path):
    result = report_on(tmp_path, sorted_records({c: 1 + 300 // (c + 1) for c in range(2000)}), per_class=10)
    page = show(browser, result.html)
    assert page.evaluate("document.documentElement.scrollHeight") < 1600
    assert page.locator(".counts tbody th").all_text_contents() == list(map(str, range(2000)))
    box = page.locator(".chart").bounding_box()

    def drawn_at(x, y):
        point = [box["x"] + x * box["width"], box["y"] + (1 - y) * box["height"]]
        return page.evaluate("p => document.elementFromPoint(...p).getAttribute('class')", point)

    assert [drawn_at(0.002, y) for y in (0.3, 0.9)] == ["distinct", "natural"]
    assert [drawn_at(0.9, y) for y in (0.05, 0.3, 0.9)] == ["distinct", "written", None]


def test_the_page_is_bounded_beyond_some_thousands_of_classes(tmp_path):
    html = report_on(tmp_path, sorted_records(dict.fromkeys(range(6000), 3))).html
    assert len(html) < 600_000
    assert "1,000 more are in report.json" in html


def test_labels_stay_text(browser, tmp_path):
    key = "<b>key</b>"
    records = [record(**{key: label, "<i>x</i>": i}) for i, label in enumerate([*HOSTILE, b"\xff\x1b"] * 10)]
    result = report_on(tmp_path, records, label_key=key, per_class=1000)
    page = show(browser, result.html)
    assert page.locator("script, img, i").count() == 0
    assert page.title() == f"Class report: {key}"
    assert set(page.locator(".counts tbody th").all_inner_texts()) == {*HOSTILE, "\\xff\\x1b"}


@pytest.mark.parametrize("width", [390, 1100])
def test_label_against_attribute(browser, tmp_path, width):
    page = show(browser, report_on(tmp_path, by_region(), attributes=["region"]).html, width)
    assert page.locator(".grid thead th").all_inner_texts() == ["region", "ill", "well"]
    assert cells_of(page, ".grid") == [
        ["north", "100", "25%", "300", "75%"],
        ["south", "0", "0%", "100", "100%"],
        ["(missing)", "3", "10%", "27", "90%"],
    ]
    assert page.locator(".scarce").all_inner_texts() == ["0 0%", "3 10%"]
    colours = page.eval_on_selector_all(".share", "all => all.map(c => getComputedStyle(c).backgroundColor)")
    assert len(set(colours)) == 6


def test_attributes_stay_text(browser, tmp_path):
    records = [record(label=i % 2, id=i, **{"<i>x</i>": HOSTILE[i % 5]}) for i in range(100)]
    page = show(browser, report_on(tmp_path, records, attributes=["<i>x</i>"]).html)
    assert page.locator("script, img, i").count() == 0
    assert set(page.locator(".grid tbody th").all_inner_texts()) == set(HOSTILE)


def test_bins_and_labels(browser, tmp_path):
    page = show(browser, report_on(tmp_path / "bins", with_numbers(), bins=[0, 2.5, 5, 10]).html)
    assert page.locator(".counts tbody th").all_inner_texts() == ["[0, 2.5)", "[2.5, 5)", "[5, 10]"]
    page = show(browser, report_on(tmp_path / "labels", with_label_sets(), multi_label=True).html)
    assert cells_of(page, ".counts") == [["A", "70", "66.7%"], ["B", "40", "38.1%"]]


def test_labels_that_come_together_stay_text(browser, tmp_path):
    records = [record(label=HOSTILE[: i % 3], id=i) for i in range(30)]
    page = show(browser, report_on(tmp_path, records, multi_label=True).html, 390)
    assert cells_of(page, "#sizes") == [[str(labels), "10", "33.3%"] for labels in range(3)]
    assert set(page.locator("#pairs bdi").all_inner_texts()) == set(HOSTILE[:2])
    assert page.locator("script, img").count() == 0


def test_a_notebook_shows_the_report(request, tmp_path, monkeypatch):
    shell = InteractiveShell.instance()
    monkeypatch.setattr("builtins.__IPYTHON__", True, raising=False)
    write_examples(tmp_path / "in", {"train": sorted_records({HOSTILE[1]: 5, "b": 2})})
    context = InteractiveContext(pipeline_root=str(tmp_path), beam_pipeline_args=list(BEAM_ARGS))
    importer = tfx.dsl.Importer(
        str(tmp_path / "in"), standard_artifacts.Examples, properties={"split_names": '["train"]'}
    )
    context.run(importer.with_id("Importer"))
    balancer = ClassBalancer(importer.outputs["result"], "label", feature_statistics=False)
    context.run(balancer)
    with capture_output() as shown:
        context.show(balancer.outputs["class_report"])
    shell.clear_instance()
    html = shown.outputs[-1].data["text/html"]
    assert "<iframe sandbox" in html
    page = show(request.getfixturevalue("browser"), html)
    assert page.frame_locator("iframe").locator(".counts tbody th").all_inner_texts() == [HOSTILE[1], "b"]
