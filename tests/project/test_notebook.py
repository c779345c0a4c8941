"""The notebook, run from top to bottom in a kernel of its own."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOK = Path(__file__).parent.parent.parent / "notebooks/from_arrays_to_a_pipeline.ipynb"


def test_the_notebook_runs_and_shows_what_its_text_says(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")

    def figures(start):
        return [float(each) for each in re.findall(r"[\d.]+", re.search(f"^{start}(.*)", printed, re.M)[1])]

    assert "[100 100 100] Equal" in printed
    natural, equal = figures("natural recall:"), figures("equal recall:")
    assert equal[2] > natural[2] + 0.3
    assert equal[0] < natural[0]
    assert re.search(r"^broken +80 +1\.0% +7,200 +20 ", printed, re.M)
    assert any("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert "['heat', 'noise'] [20 20 20]" in printed
    assert figures("true shares:") == [0.9, 0.09, 0.01]
    assert figures("mean probabilities:") == pytest.approx([0.9, 0.09, 0.01], rel=0.2)
    assert not list(tmp_path.iterdir())


def test_its_links_lead_somewhere():
    links = re.findall(r"\]\((\.\./[^)]+)\)", NOTEBOOK.read_text())
    assert links
    assert all((NOTEBOOK.parent / link).exists() for link in links)
