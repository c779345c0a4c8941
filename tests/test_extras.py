"""The public names where an extra is missing. Each case hides the frameworks from a process of its own."""

import ast
import subprocess
import sys

import tfx_balance
from tests.support.imports import FRAMEWORKS, PACKAGE

NEED_TFX = ["ClassBalancer", "ClassFolderExampleGen", "ClassReport", "evaluator_config"]
NEED_TENSORFLOW = ["balanced_dataset", "balanced_input_fn", "eval_input_fn"]


def printed(code, hidden=FRAMEWORKS):
    hide = f"import sys; sys.modules.update(dict.fromkeys({sorted(hidden)}))\n"
    done = subprocess.run([sys.executable, "-c", hide + code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_name_says_which_extra_it_needs():
    attempt = "try: from tfx_balance import {}\nexcept ImportError as error: print(error)\n"
    lines = printed("".join(map(attempt.format, NEED_TFX + NEED_TENSORFLOW))).splitlines()
    assert [line.split()[0] for line in lines] == NEED_TFX + NEED_TENSORFLOW
    assert all(line.endswith("pip install 'tfx-balance[tfx]'") for line in lines)


def test_star_dir_and_help_give_the_core():
    code = """
from tfx_balance import *
import pydoc, tfx_balance
print([name for name in tfx_balance._MODULES if name not in globals()])
print([name for name in tfx_balance._MODULES if name not in dir(tfx_balance)])
print(pydoc.plain(pydoc.render_doc(tfx_balance)))
"""
    not_imported, not_listed, manual = printed(code).split("\n", 2)
    assert sorted(ast.literal_eval(not_imported)) == sorted(NEED_TFX + NEED_TENSORFLOW)
    assert not_listed == not_imported
    assert "class BalancedSampler" in manual


def test_tensorflow_alone_gives_the_readers(tmp_path):
    (tmp_path / "tensorflow.py").touch()
    code = f"sys.path.append({str(tmp_path)!r}); import tfx_balance; print(*tfx_balance.__all__)"
    names = printed(code, FRAMEWORKS - {"tensorflow"}).split()
    assert sorted(tfx_balance._MODULES.keys() - names) == NEED_TFX


def test_type_checkers_see_the_same_names():
    tree = ast.parse((PACKAGE / "__init__.py").read_text())
    exported = {
        alias.asname: node.module.removeprefix("tfx_balance.")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    assert exported == tfx_balance._MODULES
