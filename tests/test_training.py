"""The input functions under Keras and tf.distribute."""

import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from pipelines.shuttle import module
from tests.recipe_cases import check_cycles, counts_by_step
from tests.support import balance, free_port, record
from tfx_balance import ClassSummary, Equal, Tempered, balanced_input_fn, eval_input_fn

PRIORS = np.array([0.9, 0.08, 0.02])
MEANS = np.array([-1.0, 0.5, 2.0])
SIZES = (PRIORS * 30_000).astype(int)
CLASS_OF_ID = np.repeat(np.arange(3), SIZES)
X_ONLY = {"x": tf.io.FixedLenFeature([1], tf.float32)}


@pytest.fixture(scope="module")
def pattern(tmp_path_factory):
    """Three unit Gaussians with known priors."""
    x = np.random.default_rng(0).normal(MEANS[CLASS_OF_ID])
    records = [record(id=i, label=int(c), x=float(x[i])) for i, c in enumerate(CLASS_OF_ID)]
    return balance(tmp_path_factory.mktemp("gaussians"), records, per_class=None).pattern()[0]


@pytest.mark.parametrize("batches", [Equal(600), Tempered(600, 0.5)])
def test_the_exported_probabilities_are_calibrated(pattern, tmp_path, batches):
    keras.utils.set_random_seed(0)
    summary = ClassSummary.load(pattern)
    model = module.build_model(X_ONLY, summary.num_outputs)
    train = balanced_input_fn(pattern, batches, feature_spec=X_ONLY)
    valid = eval_input_fn(pattern, 4096, feature_spec=X_ONLY)
    model.fit(train, validation_data=valid, steps_per_epoch=200, epochs=3, verbose=0)
    module.export(model, X_ONLY, summary.logit_offsets(batches), str(tmp_path))

    rng = np.random.default_rng(1)
    x = rng.normal(MEANS[rng.choice(3, 4000, p=PRIORS)])
    served = tf.saved_model.load(str(tmp_path))
    outputs = served.signatures["serving_default"](
        examples=tf.constant([record(x=float(each)) for each in x])
    )
    truth = PRIORS * np.exp(-((x[:, None] - MEANS) ** 2) / 2)
    truth /= truth.sum(axis=1, keepdims=True)
    assert np.abs(outputs["probabilities"] - truth).mean() < 0.01
    assert np.abs(outputs["scores"] - truth).mean() > 0.05


def test_fit_with_augmentation_and_class_weights(pattern):
    keras.utils.set_random_seed(0)
    batches = Tempered(128, 0.5)
    train = balanced_input_fn(pattern, batches, memory_budget=200_000)
    train = train.map(lambda features, y: (features["x"] + tf.random.normal([128, 1], stddev=0.1), y))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(3)])
    model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(
        train, steps_per_epoch=300, class_weight=ClassSummary.load(pattern).class_weights(batches), verbose=0
    )
    assert np.argmax(model(MEANS[:, None]), axis=1).tolist() == [0, 1, 2]


def run_workers(kind, pattern, folder, environments):
    outputs = [folder / f"{i}.json" for i in range(len(environments))]
    command = [sys.executable, "-m", "tests.distributed_worker", kind, pattern]
    workers = [
        subprocess.Popen([*command, output], env={**os.environ, **environment})
        for output, environment in zip(outputs, environments, strict=True)
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()
    results = [json.loads(output.read_text()) for output in outputs]
    for result in results:
        ids = np.array(result["ids"])
        assert (counts_by_step(CLASS_OF_ID[ids], 3) == 2).all()
        check_cycles(SIZES, CLASS_OF_ID[ids], ids)
        assert result["global_counts"] == [[4, 4, 4]] * 30
    return results


def test_mirrored_strategy_on_two_devices(pattern, tmp_path):
    (result,) = run_workers("mirrored", pattern, tmp_path, [{}])
    assert len(result["ids"]) == 60
    assert result["losses"][-1] < result["losses"][0]


def test_two_worker_processes(pattern, tmp_path):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    configs = [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}})}
        for i in range(2)
    ]
    first, second = run_workers("multi-worker", pattern, tmp_path, configs)
    assert len(set(np.ravel(first["ids"])) & set(np.ravel(second["ids"]))) < 30
