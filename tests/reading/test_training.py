"""The input functions under Keras and tf.distribute."""

import itertools
import json
import os
import signal
import subprocess
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from pipelines.shuttle import module
from scripts.processes import LOOPBACK, free_ports
from tests.support import keras_cases
from tests.support.docs import trainer_module
from tests.support.recipe_cases import counts_by_step
from tests.support.records import record
from tests.support.runs import take, without_beam
from tfx_balance import (
    BalanceError,
    ClassSummary,
    Equal,
    Tempered,
    balanced_batches,
    balanced_input_fn,
    eval_batches,
    eval_input_fn,
)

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
    return without_beam(tmp_path_factory.mktemp("gaussians"), records, per_class=None).pattern()[0]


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


@pytest.mark.parametrize("case", keras_cases.CASES, ids=lambda case: case.__name__)
def test_training_goes_on_exactly_on_tensorflow(pattern, tmp_path, case):
    case(balanced_input_fn, pattern, tmp_path)


def test_training_on_numpy_batches_resumes_exactly_on_tensorflow(pattern, tmp_path):
    keras_cases.backup_and_restore(balanced_batches, pattern, tmp_path)


@pytest.mark.parametrize("in_sequence", [False, True])
def test_keras_on_tensorflow_takes_numpy_batches_whose_width_changes(tmp_path, in_sequence):
    def with_words(i):
        words = [1] * (37 if i == 77 else 2)
        if not in_sequence:
            return record(id=i, label=i % 2, words=words)
        example = tf.train.SequenceExample(
            context=tf.train.Example.FromString(record(id=i, label=i % 2)).features
        )
        for word in words:
            example.feature_lists.feature_list["words"].feature.add().int64_list.value.append(word)
        return example.SerializeToString()

    pattern = without_beam(tmp_path, list(map(with_words, range(200)))).pattern()
    words = keras.Input((None, 1) if in_sequence else (None,), name="words")
    total = keras.ops.reshape(keras.ops.sum(words, axis=1), (-1, 1))
    model = keras.Model({"words": words}, keras.layers.Dense(1, kernel_initializer="ones")(total))
    model.compile(keras.optimizers.SGD(0.0), lambda y, found: found)
    chosen = {"feature_spec": ["words"], "lengths": False}
    history = model.fit(
        balanced_batches(pattern, Equal(4), start_step=model.optimizer, **chosen),
        validation_data=eval_batches(pattern, 4, **chosen),
        steps_per_epoch=50,
        verbose=0,
    ).history
    assert history["loss"] == history["val_loss"] == pytest.approx([(199 * 2 + 37) / 200])


def test_tf_keras_resumes_from_a_dataset_and_is_refused_numpy_batches_that_may_be_stale(pattern, stream):
    tf_keras = pytest.importorskip("tf_keras")
    seen = []

    class Model(tf_keras.Model):
        def call(self, features):
            return features["id"]

        def train_step(self, batch):
            seen.append(batch[0]["id"].numpy().ravel().tolist())
            return {}

    model = Model()
    model.compile("sgd", run_eagerly=True)
    restore = tf_keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: model.optimizer.iterations.assign(16)
    )

    def fit(read, start_step):
        batches = read(pattern, Equal(6), feature_spec=["id"], start_step=start_step)
        model.fit(batches, steps_per_epoch=3, callbacks=[restore], verbose=0)

    fit(balanced_input_fn, model.optimizer)
    fit(balanced_batches, 19)
    with pytest.raises((TypeError, tf.errors.OpError), match="With tf_keras, use balanced_input_fn"):
        fit(balanced_batches, model.optimizer)
    assert seen == stream[16:22]


def test_training_goes_on_exactly_on_jax(pattern, tmp_path):
    command = [sys.executable, "-m", "tests.support.keras_cases", pattern, tmp_path]
    done = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "jax"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "jax 16\n"), done.stderr


def test_the_trainer_module_of_the_manual_resumes_exactly(pattern, tmp_path):
    fn_args = types.SimpleNamespace(train_files=[pattern], eval_files=[pattern], custom_config=None)
    fn_args.model_run_dir, fn_args.serving_model_dir = str(tmp_path), str(tmp_path / "model")

    def run(crash_after):
        optimizer, steps = keras.optimizers.SGD(gradient_accumulation_steps=3), itertools.count(1)
        model = keras_cases.new_model("x", optimizer=optimizer, outputs=3)
        model.make_train_function()
        train = model.train_function

        def crashing(iterator):
            if next(steps) == crash_after:
                raise InterruptedError
            return train(iterator)

        model.train_function = crashing
        exec(trainer_module(), names := {})
        names["build_model"] = lambda spec, outputs: model
        names["run_fn"](fn_args)
        return keras_cases.seen_by(model), next(steps) - 1

    whole, steps = run(None)
    with pytest.raises(InterruptedError):
        run(steps // 2)
    assert run(None) == (whole, steps * 3 // 5)


@pytest.fixture(scope="module")
def stream(pattern):
    return take(balanced_input_fn(pattern, Equal(6)), 60)[0].tolist()


def next_ids(iterator, steps=1):
    return [next(iterator)[0]["id"].numpy()[:, 0].tolist() for _ in range(steps)]


def test_an_older_iterator_does_not_set_a_newer_one_back(pattern, stream):
    dataset = balanced_input_fn(pattern, Equal(6), start_step=2)
    assert next_ids(old := iter(dataset)) + next_ids(iter(dataset), 5) == stream[2:8]
    assert next_ids(old) == stream[3:4]
    assert next_ids(iter(dataset)) == stream[8:9]


def test_a_variable_is_read_before_a_training_step_can_count_itself(pattern, stream):
    step = tf.Variable(4)
    dataset = balanced_input_fn(pattern, Equal(6), start_step=step).map(
        lambda features, _: features["id"][:, 0]
    )

    @tf.function
    def train_step(iterator):
        step.assign_add(1)
        return next(iterator)

    assert [train_step(iter(dataset)).numpy().tolist() for _ in range(4)] == stream[4:8]
    counted = balanced_input_fn(pattern, Equal(6), start_step=lambda: 2 * step)
    assert next_ids(iter(counted)) == stream[16:17]


@pytest.mark.parametrize("start_step", [lambda: 3, lambda: tf.Variable(3)], ids=["number", "variable"])
def test_an_iterator_is_saved_in_a_checkpoint(pattern, stream, tmp_path, start_step):
    spec = {"id": tf.io.FixedLenFeature([1], tf.int64), "x": tf.io.VarLenFeature(tf.float32)}

    def new_iterator():
        return iter(
            balanced_input_fn(
                pattern, Equal(6), feature_spec=spec, start_step=start_step(), memory_budget=10**5
            )
        )

    first, second = new_iterator(), new_iterator()
    assert next_ids(first, 20) == stream[3:23]
    saved = tf.train.Checkpoint(batches=first).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(batches=second).restore(saved).assert_consumed()
    assert next_ids(second, 37) == next_ids(first, 37) == stream[23:]


def test_a_pass_is_saved_in_a_checkpoint(pattern, tmp_path):
    first, second = (iter(eval_input_fn(pattern, 4000)) for _ in range(2))
    next_ids(first, 3)
    tf.train.Checkpoint(batches=second).restore(
        tf.train.Checkpoint(batches=first).save(tmp_path / "checkpoint")
    )
    assert next_ids(second, 5) == next_ids(first, 5)
    assert list(second) == []


def test_a_snapshot_knows_one_artifact_from_another(pattern, tmp_path, monkeypatch):
    """Each Python function in a graph goes by a number, which the next process gives to another."""
    registry = tf.numpy_function.__wrapped__.__globals__["_py_funcs"]
    other = without_beam(tmp_path, [record(id=-i, label=i % 3, x=0.0) for i in range(30_000)], per_class=None)
    monkeypatch.setattr(registry, "_next_unique_token", lambda: "the same in every process")
    for each, sign in ((pattern, 1), (other.pattern(), -1)):
        snapshot = eval_input_fn(each, 30_000).snapshot(str(tmp_path / "snapshots"))
        assert [np.sign(features["id"].numpy().sum()) for features, _ in snapshot] == [sign]


def test_a_dataset_for_remote_workers_is_refused(pattern):
    """ParameterServerStrategy's coordinator traces the function that makes a worker's dataset."""
    with pytest.raises(BalanceError, match=r"ParameterServerStrategy.* MultiWorkerMirroredStrategy"):
        tf.function(lambda: balanced_input_fn(pattern, Equal(6)), autograph=False).get_concrete_function()


def start_worker(kind, pattern, folder, *arguments, **environment):
    command = [sys.executable, "-m", "tests.support.distributed_worker", kind, pattern, folder, *arguments]
    return subprocess.Popen(command, env={**os.environ, **environment})


def test_mirrored_strategy_on_two_devices(pattern, stream, tmp_path):
    assert start_worker("mirrored", pattern, tmp_path).wait(timeout=300) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["ids"] == stream
    assert result["losses"][-1] < result["losses"][0]
    assert result["refused"] == {
        "episodes": True,
        "mapped episodes": True,
        "odd blocks": True,
        "even blocks": False,
    }
    assert result["whole episodes"] == [[0, 1, 0, 1]] * 2


def test_two_worker_processes_are_killed_and_resumed(pattern, tmp_path):
    def run(killed_at):
        cluster = {"worker": [f"{LOOPBACK}:{port}" for port in free_ports(2)]}
        configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
        workers = [
            start_worker("multi-worker", pattern, tmp_path / str(i), str(killed_at), TF_CONFIG=config)
            for i, config in enumerate(configs)
        ]
        try:
            return [worker.wait(timeout=300) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()

    assert -signal.SIGKILL in run(killed_at=73)
    assert run(killed_at=-1) == [0, 0]
    logs = [list(map(json.loads, (tmp_path / str(i) / "log").read_text().splitlines())) for i in range(2)]
    for log in logs:
        steps = [entry["step"] for entry in log]
        assert steps[:72] + steps[-100:] == [*range(72), *range(50, 150)]
        assert log[50:72] == log[-100:-78]
        assert all(entry["counts"] == [4, 4, 4] for entry in log)
    ids = np.hstack([[entry["ids"] for entry in log[:50] + log[-100:]] for log in logs])
    assert (counts_by_step(CLASS_OF_ID[ids.reshape(-1, 6)], 3) == 2).all()
    # 150 steps of 4 are one whole round of the smallest class.
    assert sorted(ids[CLASS_OF_ID[ids] == 2]) == np.flatnonzero(CLASS_OF_ID == 2).tolist()
    assert len(set(ids.ravel())) == ids.size
