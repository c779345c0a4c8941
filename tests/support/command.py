"""The installed command, in a process of its own."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

from tests.support.runs import examples_in

COMMAND = Path(sysconfig.get_path("scripts"), "tfx-balance")


def command(folder, line, **environment):
    """Runs in `folder`, and checks that standard error stays short and no temporary file is left."""
    (folder / "tmp").mkdir(exist_ok=True)
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), **environment}
    done = subprocess.run(
        [COMMAND, *shlex.split(line)], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert len(done.stderr.splitlines()) <= 25
    assert "Traceback" not in done.stderr
    assert not os.listdir(folder / "tmp")
    return done


def balanced(folder, line):
    """Runs `tfx-balance run`, which must succeed, and opens what it wrote."""
    done = command(folder, f"run {line} --output out")
    assert done.returncode == 0, done.stderr
    return examples_in(folder / "out/balanced_examples")
