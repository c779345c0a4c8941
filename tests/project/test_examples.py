"""The example pipelines, run as a user runs them."""

import json
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tfx import v1 as tfx

from pipelines.taxi import trips
from tests.support.components import outputs_in, run_pipeline
from tests.support.imports import ROOT, imports, within
from tests.support.records import record, write_tfrecords
from tfx_balance import ClassBalancer


def run(name, output, *arguments, module="pipeline"):
    command = [sys.executable, "-m", f"pipelines.{name}.{module}", "--output", output, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
    return done


def last_figures(done):
    return [float(figure) for figure in re.findall(r"\d+\.\d+", done.stdout.splitlines()[-1])]


def test_shuttle(tmp_path):
    done = run("shuttle", tmp_path, "--folds", "2", "--steps", "500")
    assert len(done.stdout.splitlines()) < 30
    assert "/15] ClassBalancer_1" in done.stdout
    scored = re.findall(r"^\S+ +([\d,]+) +[\d.]+ +[\d.]+$", done.stdout, re.MULTILINE)
    assert sum(int(records.replace(",", "")) for records in scored) == 58_000
    assert done.stdout.splitlines()[-1].startswith("balanced accuracy")
    without, with_balancing = last_figures(done)
    assert with_balancing >= 0.85
    assert 0.4 < without < with_balancing - 0.1

    (pushed,) = tmp_path.glob("*/serving/*")
    model = tf.saved_model.load(str(pushed))
    common = record(**{f"V{i}": number for i, number in enumerate([37, 0, 76, 0, 28, 18, 40, 48, 8], 1)})
    outputs = model.signatures["serving_default"](examples=tf.constant([common]))
    best = np.argmax(outputs["scores"][0])
    assert outputs["all_classes"][0, best] == "Rad.Flow"
    assert outputs["probabilities"][0, best] >= outputs["scores"][0, best] > 0.5


def test_daily(tmp_path):
    printed = run("daily", tmp_path, "--payments", "8000", module="scheduler").stdout
    steps = re.findall(r"Trained from step (\d+) to (\d+)", printed)
    assert [(int(first) > 0, last) for first, last in steps] == [
        (False, "600"),
        (True, "600"),
        (False, "600"),
    ]
    # Each file from the second on repeats the day before with corrected labels.
    assert re.findall(r"replaced (\S+) payments", printed) == ["0", "8,000", "8,000"]
    # On the first day there is no baseline, and afterwards it does well on examples with another encoding.
    days = [line.split()[4:] for line in printed.splitlines() if line.startswith("all ")]
    assert [len(figures) for figures in days] == [1, 3, 3]
    assert all(float(baseline) > 0.15 for _, baseline, _ in days[1:])
    assert len(re.findall(r"^west ", printed, re.MULTILINE)) == printed.count("Blessed and pushed") == 3

    trained, evaluated, both = re.search(
        r"(\S+) values .* and (\S+) evaluated. In both: (\d+)", printed
    ).groups()
    assert int(trained.replace(",", "")) > 1000
    assert int(evaluated.replace(",", "")) > 300
    assert both == "0"

    assert 0.1 < float(re.search(r"(\S+)% are flagged", printed)[1]) <= 1
    served, true = map(float, re.search(r"probability is (\S+), and the true rate (\S+)\.", printed).groups())
    assert served == pytest.approx(true, rel=0.15)


def test_the_daily_pipeline_can_be_copied_without_the_rest():
    for name in ("pipeline.py", "module.py"):
        assert not [used for used in imports(ROOT / "pipelines/daily" / name) if within(used, ["pipelines"])]


def test_taxi(tmp_path):
    printed = run("taxi", tmp_path, "--trips", "3000", "--steps", "150").stdout
    rows = re.findall(r"^(before|after) +([\d,]+) +(\S+) +(\S+) +(\S+) +yes$", printed, re.MULTILINE)
    assert [row[0] for row in rows] == ["before", "after"]
    generated = trips.generate(3000)
    true_rate = np.mean(generated["tips"] > 0.3 * generated["fare"])
    _, records, rate, predicted, auc = rows[1]
    assert (records, float(rate)) == ("1,000", pytest.approx(true_rate, abs=1 / 1000))
    assert float(predicted) == pytest.approx(true_rate, rel=0.3)
    assert float(auc) > 0.85


def test_the_tuner_in_the_manual_finds_that_balance_helps(tmp_path):
    page = (ROOT / "docs/guides/pipelines.md").read_text()
    code = re.search(r"```python\n(import keras_tuner.*?)```", page, re.DOTALL)[1]
    module = tmp_path / "tuned.py"
    module.write_text((ROOT / "tests/modules/user_code.py").read_text() + code)
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    records = [record(label=label, x=rng.normal(2 * label)) for label in [0] * 1900 + [1] * 100]
    write_tfrecords(tmp_path / "data/records.gz", records)

    source = tfx.components.ImportExampleGen(str(tmp_path / "data"))
    balancer = ClassBalancer(source.outputs["examples"], "label", feature_statistics=False)
    tuner = tfx.components.Tuner(
        balancer.outputs["balanced_examples"],
        module_file=str(module),
        train_args=tfx.proto.TrainArgs(num_steps=2500),
    )
    run_pipeline([source, balancer, tuner], tmp_path)
    (best,) = outputs_in(tmp_path, "Tuner", "best_hyperparameters")[0].iterdir()
    assert json.loads(best.read_text())["values"]["power"] in (0, 0.5)


def test_class_folders(tmp_path):
    assert last_figures(run("class_folders", tmp_path))[0] > 0.75


def test_few_shot(tmp_path):
    before, after = last_figures(run("few_shot", tmp_path, "--steps", "400"))
    assert after > before + 0.2
