"""The example pipelines, run as a user runs them."""

import re
import subprocess
import sys

import tensorflow as tf

from tests.support import record


def run(name, output, *arguments, statuses=(0,)):
    command = [sys.executable, "-m", f"pipelines.{name}.pipeline", "--output", output, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in statuses, done.stderr
    assert done.stderr == ""
    return done


def last_figures(done):
    return [float(figure) for figure in re.findall(r"\d+\.\d+", done.stdout.splitlines()[-1])]


def test_shuttle(tmp_path):
    done = run("shuttle", tmp_path)
    assert len(done.stdout.splitlines()) < 30
    assert "[5/10] ClassBalancer" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("balanced accuracy")
    without, with_balancing = last_figures(done)
    assert with_balancing >= 0.93
    assert 0.5 < without != with_balancing

    (pushed,) = tmp_path.glob("*/serving/*")
    model = tf.saved_model.load(str(pushed))
    common = record(**{f"V{i}": number for i, number in enumerate([37, 0, 76, 0, 28, 18, 40, 48, 8], 1)})
    outputs = model.signatures["serving_default"](examples=tf.constant([common]))
    assert outputs["probabilities"][0, 0] >= outputs["scores"][0, 0] > 0.5


def test_class_folders(tmp_path):
    assert last_figures(run("class_folders", tmp_path))[0] > 0.75


def test_few_shot(tmp_path):
    before, after = last_figures(run("few_shot", tmp_path, "--steps", "400"))
    assert after > before + 0.2
