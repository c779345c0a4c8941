"""One of two JAX processes that train under a Keras distribution. keras_processes.py starts them."""

import sys
from pathlib import Path

import jax

NUMBER, PORT, FOLDER = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
jax.distributed.initialize(f"127.0.0.1:{PORT}", 2, NUMBER, coordinator_bind_address=f"127.0.0.1:{PORT}")

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

from tests.support import keras_cases  # noqa: E402
from tests.support.fixtures import FORMAT_2  # noqa: E402
from tests.support.keras_cases import STEPS, fit, ids_of, new_model, open_batches, seen_by  # noqa: E402
from tfx_balance import (  # noqa: E402
    BalanceError,
    Episodes,
    Equal,
    balanced_batches,
    balanced_input_fn,
    eval_batches,
    eval_input_fn,
)

keras.utils.set_random_seed(0)
TRAIN = f"{FORMAT_2}/classes/Split-train/*"
SHARE = {
    balanced_batches: {"worker": NUMBER, "workers": 2},
    balanced_input_fn: {"input_context": tf.distribute.InputContext(2, NUMBER, 2)},
}


def crashed_and_resumed(read, validation_data=None, **arguments):
    def run(*callbacks):
        model, backup = new_model(), keras.callbacks.BackupAndRestore(str(FOLDER / "backup"))
        batches = open_batches(read, TRAIN, start_step=model.optimizer, **arguments)
        history = fit(
            model, batches, validation_data=validation_data, epochs=4, callbacks=[backup, *callbacks]
        )
        return model, history

    with np.testing.assert_raises(InterruptedError):
        run(keras_cases.Crash())
    model, history = run()
    assert history.epoch == [2, 3]
    return model


def sharded_by_keras(read, read_pass):
    model = crashed_and_resumed(read, read_pass(TRAIN, 100, feature_spec=["id"], drop_remainder=True))
    assert seen_by(model) == keras_cases.witnessed(TRAIN, 0, 4 * STEPS)

    kernel, bias = model.layers[-1].get_weights()
    features, y = next(iter(eval_batches(TRAIN, 400, feature_spec=["id"])))
    logits = features["id"] / 30_000 @ kernel + bias
    loss = np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(400), y])
    found = model.evaluate(read_pass(TRAIN, 100, feature_spec=["id"], drop_remainder=True), verbose=0)
    np.testing.assert_allclose(found, loss, rtol=1e-4)

    with np.testing.assert_raises_regex(BalanceError, "Pass drop_remainder=True"):
        model.evaluate(read_pass(TRAIN, 100, feature_spec=["id"]), verbose=0)
    with np.testing.assert_raises_regex(BalanceError, "breaks up records that belong together.*auto_shard"):
        fit(new_model(), read(TRAIN, Episodes(2, 1, 2), feature_spec=["id"]))
    with np.testing.assert_raises_regex(BalanceError, "Keras would shard them again"):
        fit(new_model(), read(TRAIN, Equal(6), feature_spec=["id"], **SHARE[read]))


def shared_by_hand(read):
    ids, seen = np.array(ids_of(open_batches(balanced_batches, TRAIN), 8 * STEPS)), 0
    for step in ids.reshape(4 * STEPS, -1):
        seen = (seen * 31 + step.sum()) % keras_cases.PRIME
    assert seen_by(crashed_and_resumed(read, **SHARE[read])) == seen


for reader, pass_reader in ((balanced_batches, eval_batches), (balanced_input_fn, eval_input_fn)):
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    sharded_by_keras(reader, pass_reader)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    shared_by_hand(reader)
print("resumed on", jax.process_count(), "processes")
