"""Run by test_training.py in processes of its own, since devices and clusters are set up once a process."""

import json
import sys

import tensorflow as tf

from tfx_balance import Equal, balanced_input_fn


def main(kind, pattern, output):
    if kind == "mirrored":
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    dataset = strategy.distribute_datasets_from_function(
        lambda context: balanced_input_fn(pattern, Equal(6), input_context=context)
    )

    @tf.function
    def step(features, y):
        counts = strategy.run(lambda y: tf.reduce_sum(tf.one_hot(y, 3), axis=0), (y,))
        return strategy.experimental_local_results(features["id"]), strategy.reduce("SUM", counts, axis=None)

    iterator = iter(dataset)
    steps = [step(*next(iterator)) for _ in range(30)]
    result = {
        "ids": [replica.numpy().ravel().tolist() for ids, _ in steps for replica in ids],
        "global_counts": [counts.numpy().tolist() for _, counts in steps],
    }
    if kind == "mirrored":
        import keras

        with strategy.scope():
            inputs = {"x": keras.Input((1,))}
            # A fixed start and small steps, so that the loss falls by more than its noise after the first epoch.
            model = keras.Model(inputs, keras.layers.Dense(3, kernel_initializer="zeros")(inputs["x"]))
            model.compile(
                keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            )
        batches = balanced_input_fn(
            pattern, Equal(12), feature_spec={"x": tf.io.FixedLenFeature([1], tf.float32)}
        )
        result["losses"] = model.fit(batches, steps_per_epoch=20, epochs=3, verbose=0).history["loss"]
    with open(output, "w") as file:
        json.dump(result, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
