"""Run by test_training.py in processes of its own, since devices and clusters are set up once a process."""

import json
import os
import signal
import sys
from pathlib import Path

import tensorflow as tf

from tfx_balance import BalanceError, ClassBlocks, Episodes, Equal, balanced_input_fn


def distribute(strategy, pattern, recipe, **arguments):
    return strategy.distribute_datasets_from_function(
        lambda context: balanced_input_fn(pattern, recipe, input_context=context, **arguments)
    )


def mirrored(pattern, folder):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    import keras

    with strategy.scope():
        step = tf.Variable(0)
        inputs = {"x": keras.Input((1,))}
        # A fixed start and small steps, so that the loss falls by more than its noise after the first epoch.
        model = keras.Model(inputs, keras.layers.Dense(3, kernel_initializer="zeros")(inputs["x"]))
        model.compile(
            keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )

    dataset, ids = distribute(strategy, pattern, Equal(6), start_step=step), []
    for _ in range(3):
        for _, (features, _) in zip(range(10), dataset, strict=False):
            ids += [
                each.numpy().ravel().tolist() for each in strategy.experimental_local_results(features["id"])
            ]
            step.assign_add(1)

    def is_refused(dataset):
        try:
            next(iter(strategy.experimental_distribute_dataset(dataset)))
        except BalanceError as error:
            return "distribute_datasets_from_function" in str(error)
        return False

    episodes = Episodes(2, 1, 1)
    handed_straight = {
        "episodes": balanced_input_fn(pattern, episodes),
        "mapped episodes": balanced_input_fn(pattern, episodes)
        .map(lambda features, y: (features["x"], y))
        .prefetch(1),
        "odd blocks": balanced_input_fn(pattern, ClassBlocks(3, 4)),
        "even blocks": balanced_input_fn(pattern, ClassBlocks(2, 4)),
    }
    _, y = next(iter(distribute(strategy, pattern, episodes)))
    batches = balanced_input_fn(pattern, Equal(12), feature_spec=["x"], start_step=model.optimizer.iterations)
    result = {
        "ids": ids,
        "refused": {name: is_refused(each) for name, each in handed_straight.items()},
        "whole episodes": [each.numpy().tolist() for each in strategy.experimental_local_results(y)],
        "losses": model.fit(batches, steps_per_epoch=20, epochs=3, verbose=0).history["loss"],
    }
    (folder / "result.json").write_text(json.dumps(result))


def multi_worker(pattern, folder, killed_at):
    """Trains for 150 steps, with a checkpoint after every 50, and logs each step."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        step = tf.Variable(0, dtype=tf.int64)
    dataset = distribute(strategy, pattern, Equal(6), start_step=step)
    checkpoints = tf.train.CheckpointManager(tf.train.Checkpoint(step=step), str(folder), 1)
    checkpoints.restore_or_initialize()

    @tf.function
    def train_step(iterator):
        features, y = next(iterator)
        counts = strategy.run(lambda y: tf.reduce_sum(tf.one_hot(y, 3), axis=0), (y,))
        step.assign_add(1)
        return strategy.experimental_local_results(features["id"])[0], strategy.reduce(
            "SUM", counts, axis=None
        )

    iterator = iter(dataset)
    folder.mkdir(exist_ok=True)
    with open(folder / "log", "a") as log:
        for number in range(step.numpy(), 150):
            ids, counts = (each.numpy().ravel().tolist() for each in train_step(iterator))
            print(json.dumps({"step": number, "ids": ids, "counts": counts}), file=log, flush=True)
            if number + 1 == int(killed_at):
                os.kill(os.getpid(), signal.SIGKILL)
            if (number + 1) % 50 == 0:
                checkpoints.save()


if __name__ == "__main__":
    kind, pattern, folder, *rest = sys.argv[1:]
    {"mirrored": mirrored, "multi-worker": multi_worker}[kind](pattern, Path(folder), *rest)
