"""Runs the code of the README and the manual, with the components that it defines in a real pipeline."""

import contextlib
import io
import re

import pytest
from tfx import v1 as tfx
from tfx.dsl.components.base.base_node import BaseNode

from tests.support.components import balance, outputs_in, run_pipeline
from tests.support.docs import BLOCK, PAGES, README
from tests.support.imports import ROOT
from tests.support.records import record, sorted_records, write_files, write_tfrecords
from tfx_balance import limits

COUNTS = {0: 160, 1: 40, 2: 10, 3: 10}


def given_names(folder):
    """The names that the pages take for granted."""
    records = [record(patient=i % 30, day=i % 20) + each for i, each in enumerate(sorted_records(COUNTS))]
    write_tfrecords(folder / "data/records.gz", records)
    user_code = (ROOT / "tests/modules/user_code.py").read_text()
    run_fn = "".join(block["code"] for block in BLOCK.finditer(README.read_text()) if "def " in block["code"])
    module_file = str(write_files(folder / "module", {"user.py": (user_code + run_fn).encode()}) / "user.py")
    photos = [f"{split}/{label}/{i}.png" for split in ("train", "eval") for label in "ab" for i in range(5)]
    write_files(folder / "photos", {path: path.encode() for path in photos})

    example_gen = tfx.components.ImportExampleGen(str(folder / "data"))
    statistics_gen = tfx.components.StatisticsGen(example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics_gen.outputs["statistics"])
    transform = tfx.components.Transform(
        example_gen.outputs["examples"], schema_gen.outputs["schema"], module_file
    )
    return {
        "example_gen": example_gen,
        "statistics_gen": statistics_gen,
        "schema_gen": schema_gen,
        "transform": transform,
        "module_file": module_file,
        "photos": folder / "photos/train",
        "split_photos": folder / "photos",
        "train_files": balance(folder / "artifact", records).pattern(),
    }


def output_of(code, names):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(code, names)
    return output.getvalue()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_code_runs_and_prints_what_the_page_shows(page, tmp_path):
    given = given_names(tmp_path)
    names = dict(given)
    for block in BLOCK.finditer(page.read_text()):
        assert output_of(block["code"], names) == (block["output"] or "")

    defined = {name: node for name, node in names.items() if isinstance(node, BaseNode) and name not in given}
    for name, node in defined.items():
        if [other.id for other in defined.values()].count(node.id) > 1:
            node.with_id(name)
    if defined:
        text = page.read_text()
        needed = 4 if "transform.outputs" in text else int("example_gen.outputs" in text)
        run_pipeline([*list(given.values())[:needed], *defined.values()], tmp_path / "root")
    for node in defined.values():
        for name in node.outputs if type(node).__module__.startswith("tfx_balance") else ():
            assert any(outputs_in(tmp_path / "root", node.id, name)[0].iterdir())
    if page == README:
        assert list(outputs_in(tmp_path / "root", "Trainer", "model")[0].glob("*/saved_model.pb"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
    assert page == README or f"(docs/{page.name})" in README.read_text()


def test_the_table_of_limits_is_current():
    table = (ROOT / "docs/component.md").read_text().partition("## Limits")[2]
    assert f"| Classes, strata, or different sets of labels | {limits.MAX_CLASSES:,} |" in table
    assert f"| {limits.MAX_GROUPS:,}, and {limits.MAX_GROUP_CLASS_PAIRS:,} pairs" in table
    assert f"| {limits.MAX_RECORD_BYTES >> 20} MiB |" in table
    assert f"| {limits.MAX_GROWTH} times or {limits.GROWTH_FROM_RECORDS:,} records" in table
