"""The pages of the manual, and the code in them."""

import contextlib
import io
import re

import tfx_balance
from tests.support.imports import FRAMEWORKS, ROOT
from tests.support.records import record, sorted_records

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]

BLOCK = re.compile(r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<output>.*?)```\n)?", re.DOTALL)

_NEED_A_FRAMEWORK = {*FRAMEWORKS, *filter(tfx_balance._framework, tfx_balance._MODULES)}


def code_of(page):
    return [block["code"] for block in BLOCK.finditer(page.read_text())]


def pages_with_code(in_the_core):
    """Those whose code names nothing that needs a framework, or else the others."""
    words = {page: set(re.findall(r"\w+", "".join(code_of(page)))) for page in PAGES}
    return [
        page for page in PAGES if words[page] and words[page].isdisjoint(_NEED_A_FRAMEWORK) == in_the_core
    ]


def trainer_module():
    return next(code for code in code_of(README) if "def run_fn" in code)


def given_records():
    """The data that the pages take for granted, as `train_files` and as the input of `example_gen`."""
    records = sorted_records({0: 160, 1: 40, 2: 10, 3: 10})
    return [record(patient=i % 30, day=i % 20) + each for i, each in enumerate(records)]


def run_page(page, given):
    """Checks that each block prints what the page shows after it, and returns the names that the page made."""
    names = dict(given)
    for block in BLOCK.finditer(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(block["code"], names)
        assert output.getvalue() == (block["output"] or "")
    return {name: value for name, value in names.items() if name not in given}
