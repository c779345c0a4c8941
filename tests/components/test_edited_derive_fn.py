"""A `derive_fn` whose file is edited while Python runs, as in a notebook."""

import importlib
import sys

import pytest

from tests.support.components import execute, tfx_channel, write_examples
from tests.support.records import record
from tfx_balance import BalanceError, ClassBalancer

SOURCE = "LIMIT = {}\n\n\ndef derive(rows):\n    return {{'label': rows['x'] >= LIMIT}}\n"


@pytest.fixture
def module_file(tmp_path, monkeypatch):
    """The file of the module `edited`, whose function the module `handed_on` imports."""
    (tmp_path / "edited.py").write_text(SOURCE.format(10))
    (tmp_path / "handed_on.py").write_text("from edited import derive\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("handed_on")
    yield tmp_path / "edited.py"
    del sys.modules["edited"], sys.modules["handed_on"]


@pytest.mark.parametrize("given", ["edited.derive", "handed_on.derive", "the function"])
def test_the_code_in_the_file_runs(module_file, tmp_path, given):
    derive_fn = sys.modules["edited"].derive if given == "the function" else given
    examples = write_examples(tmp_path / "in", {"train": [record(x=i) for i in range(40)]})
    for limit in (20, 30):
        module_file.write_text(SOURCE.format(limit))
        result = execute(examples, tmp_path / str(limit), derive_fn=derive_fn, per_class=None)
        assert result.counts() == {0: limit, 1: 40 - limit}


def test_a_component_that_runs_again_takes_the_edit_and_misses_the_cache(module_file):
    balancer = ClassBalancer(tfx_channel(), "label", derive_fn="edited.derive")
    before = balancer.exec_properties["derive_digest"]
    assert balancer.exec_properties["derive_digest"] == before
    module_file.write_text(SOURCE.format(200))
    assert balancer.exec_properties["derive_digest"] != before
    assert sys.modules["edited"].LIMIT == 200


def test_an_edit_that_breaks_the_module_is_refused(module_file):
    module_file.write_text("def derive(:\n")
    with pytest.raises(
        BalanceError, match=r"edited\.py has derive_fn, and fails since its edit: SyntaxError"
    ):
        ClassBalancer(tfx_channel(), "label", derive_fn="edited.derive")
