"""The example pipelines, run as a user runs them."""

import gzip
import json
import re
import subprocess
import sys

import numpy as np
import tensorflow as tf

from pipelines.long_tail import pipeline as long_tail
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


def test_long_tail_on_small_made_up_images(tmp_path):
    """The real experiment is `make long-tail`."""
    for part, each in (("train", 110), ("t10k", 5)):
        labels = np.tile(np.arange(10, dtype=np.uint8), each)
        images = (np.arange(784) // 79 == labels[:, None]).astype(np.uint8) * 255
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(bytes(8) + labels.tobytes())
    splits = long_tail.read_splits(tmp_path)
    assert np.bincount(splits["train"][1]).tolist() == [110] * 8 + [100, 60]

    done = run("long_tail", tmp_path, "--data", tmp_path, "--epochs", "0.05", statuses=(0, 1))
    natural, balanced = last_figures(done)
    assert done.returncode == (0 if balanced > natural else 1)
    (results,) = tmp_path.glob("*/results.json")
    runs = json.loads(results.read_text())
    assert [each["steps"] for each in runs] == [6, 24, 24, 24, 24] * 2
    assert max(np.mean(each["recalls"]) for each in runs) > 0.5
    assert results.with_name("recall.png").stat().st_size
