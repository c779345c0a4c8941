"""The ways in which Keras training is cut up. test_training.py runs them on each backend."""

import itertools
import sys
from pathlib import Path

import keras
import numpy as np

from tests.support.docs import BLOCK
from tfx_balance import BalanceError, Equal, balanced_batches, balanced_input_fn, eval_batches, eval_input_fn

READING = Path(__file__).parents[2] / "docs/reference/reading.md"
STEPS, PRIME = 7, 1_000_003


class Witness(keras.layers.Layer):
    """Keeps a number that depends on which batches it was trained on, and in which order."""

    def build(self, shape):
        self.seen = self.add_weight((), "zeros", "int32", trainable=False)

    def call(self, ids, training=False):
        if training:
            self.seen.assign((self.seen * 31 + keras.ops.sum(ids)) % PRIME)
        return keras.ops.cast(ids, "float32") / 30_000


def new_model(*other_features, optimizer="sgd", outputs=4, **options):
    ids = keras.Input((1,), dtype="int32", name="id")
    others = {name: keras.Input((1,), name=name) for name in other_features}
    joined = keras.ops.concatenate([Witness(name="witness")(ids), *others.values()], axis=1)
    model = keras.Model({"id": ids, **others}, keras.layers.Dense(outputs)(joined))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    return model


def open_batches(read, pattern, **arguments):
    return read(pattern, Equal(6), feature_spec=["id"], **arguments)


def ids_of(batches, steps):
    return [np.asarray(features["id"]).ravel().tolist() for features, _ in itertools.islice(batches, steps)]


def witnessed(pattern, first, end):
    """What a model holds that was trained on exactly these steps of the stream."""
    seen = 0
    for ids in ids_of(open_batches(balanced_batches, pattern, start_step=first), end - first):
        seen = (seen * 31 + sum(ids)) % PRIME
    return seen


def seen_by(model):
    return int(model.get_layer("witness").seen.numpy())


def fit(model, batches, **arguments):
    return model.fit(batches, steps_per_epoch=STEPS, verbose=0, **arguments)


def a_loop_for_each_epoch(read, pattern, folder):
    batches, model = open_batches(read, pattern), new_model()
    for _ in range(3):
        for features, y in itertools.islice(batches, STEPS):
            model.train_on_batch({"id": np.asarray(features["id"])}, np.asarray(y))
    assert seen_by(model) == witnessed(pattern, 0, 3 * STEPS)


def a_fit_for_each_epoch_without_a_variable(read, pattern, folder):
    """Keras takes a few batches that it does not train on. Those are skipped, and none comes twice."""
    batches, model, first = open_batches(read, pattern), new_model(), 0
    for _ in range(3):
        model.get_layer("witness").seen.assign(0)
        fit(model, batches)
        (first,) = [
            at for at in range(first, first + 6) if witnessed(pattern, at, at + STEPS) == seen_by(model)
        ]
        first += STEPS


def a_fit_for_each_epoch(read, pattern, folder):
    model = new_model()
    batches = open_batches(read, pattern, start_step=model.optimizer.iterations)
    for _ in range(3):
        fit(model, batches, class_weight={0: 1, 1: 2, 2: 3})
    assert seen_by(model) == witnessed(pattern, 0, 3 * STEPS)


def initial_epoch(read, pattern, folder):
    model = new_model()
    fit(model, open_batches(read, pattern, start_step=model.optimizer.iterations), epochs=2)
    model.save(folder / "model.keras")
    model = keras.models.load_model(folder / "model.keras", {"Witness": Witness})
    fit(model, open_batches(read, pattern, start_step=model.optimizer.iterations), initial_epoch=2, epochs=4)
    assert seen_by(model) == witnessed(pattern, 0, 4 * STEPS)


class Crash(keras.callbacks.Callback):
    batches = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        if self.batches == 2 * STEPS + 3:
            raise InterruptedError


def backup_and_restore(read, pattern, folder, optimizer=keras.optimizers.SGD):
    def run(*callbacks):
        model = new_model(optimizer=optimizer())
        history = fit(
            model,
            open_batches(read, pattern, start_step=model.optimizer),
            validation_data=(eval_batches if read is balanced_batches else eval_input_fn)(
                pattern, 12_000, feature_spec=["id"]
            ),
            epochs=4,
            callbacks=[keras.callbacks.BackupAndRestore(str(folder / "backup")), *callbacks],
        )
        return model, history

    with np.testing.assert_raises(InterruptedError):
        run(Crash())
    model, history = run()
    assert history.epoch == [2, 3]
    assert min(history.history["val_loss"]) > 0
    assert seen_by(model) == witnessed(pattern, 0, 4 * STEPS)


def gradient_accumulation(read, pattern, folder):
    backup_and_restore(read, pattern, folder, lambda: keras.optimizers.SGD(gradient_accumulation_steps=4))
    with np.testing.assert_raises_regex(BalanceError, "tensor that cannot change"):
        open_batches(read, pattern, start_step=keras.optimizers.SGD(gradient_accumulation_steps=4).iterations)


def loss_scaling(read, pattern, folder):
    """The optimizer is refused, and the way out that the manual gives is exact although steps overflow."""
    code = next(
        block["code"] for block in BLOCK.finditer(READING.read_text()) if "EpochCounter" in block["code"]
    )
    exec(code, names := {"keras": keras})

    def run(*callbacks):
        model = new_model(
            optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**127),
            loss_weights=100.0,
        )
        with np.testing.assert_raises_regex(BalanceError, "does not count the batches whose gradients"):
            open_batches(read, pattern, start_step=model.optimizer)
        counter, backup = names["EpochCounter"](), keras.callbacks.BackupAndRestore(str(folder / "backup"))
        batches = open_batches(read, pattern, start_step=lambda: counter.epoch * STEPS)
        fit(model, batches, epochs=4, callbacks=[backup, counter, *callbacks])
        return model

    with np.testing.assert_raises(InterruptedError):
        run(Crash())
    model = run()
    assert int(model.optimizer.iterations.numpy()) < 4 * STEPS
    assert seen_by(model) == witnessed(pattern, 0, 4 * STEPS)


def weights_from_a_checkpoint(read, pattern, folder):
    """The dataset is made before the weights are loaded, and the run goes back to them later."""
    model = new_model()
    fit(model, open_batches(read, pattern, start_step=model.optimizer.iterations))
    model.save_weights(folder / "model.weights.h5")
    model = new_model()
    batches = open_batches(read, pattern, start_step=model.optimizer.iterations)
    model.optimizer.build(model.trainable_variables)
    for _ in range(2):
        model.load_weights(folder / "model.weights.h5")
        fit(model, batches)
        assert seen_by(model) == witnessed(pattern, 0, 2 * STEPS)


CASES = [
    a_loop_for_each_epoch,
    a_fit_for_each_epoch_without_a_variable,
    a_fit_for_each_epoch,
    initial_epoch,
    backup_and_restore,
    gradient_accumulation,
    loss_scaling,
    weights_from_a_checkpoint,
]

if __name__ == "__main__":
    runs = list(itertools.product((balanced_input_fn, balanced_batches), CASES))
    for read, case in runs:
        case(read, sys.argv[1], Path(sys.argv[2]))
    print(keras.backend.backend(), len(runs))
