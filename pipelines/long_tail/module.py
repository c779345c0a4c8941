"""LeNet on Fashion-MNIST, by the recipe of Shi, Wei, Xiang and Li (NeurIPS 2023)."""

import json

import keras
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx

from tfx_balance import Equal, Tempered, balanced_input_fn, eval_input_fn

BATCH_SIZE = 128


def decode(features: dict[str, tf.Tensor], y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    pixels = tf.io.decode_raw(features["image"], tf.uint8)
    return tf.reshape(tf.cast(pixels, tf.float32) / 255, (-1, 28, 28, 1)), y


def build_model(narrow: bool, steps: int) -> keras.Model:
    layers, he = keras.layers, {"kernel_initializer": "he_normal"}
    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(6, 5, padding="same", activation="relu", **he),
            layers.MaxPooling2D(),
            layers.Conv2D(16, 5, activation="relu", **he),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(120, activation="relu", **he),
            layers.Dense(84, activation="relu", **he),
            *([layers.Dense(2, **he)] if narrow else []),
            layers.Dense(10, **he),
        ]
    )
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, steps))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    config = fn_args.custom_config
    keras.utils.set_random_seed(config["seed"])
    batches = Equal(BATCH_SIZE) if config["power"] == 0 else Tempered(BATCH_SIZE, config["power"])
    train = balanced_input_fn(fn_args.train_files, batches, seed=config["seed"]).map(decode).prefetch(2)
    model = build_model(config["narrow"], fn_args.train_steps)
    history = model.fit(train, steps_per_epoch=fn_args.train_steps, verbose=0)
    model.export(fn_args.serving_model_dir)

    test = eval_input_fn(fn_args.eval_files, 1000).map(decode)
    actual, predicted = np.concatenate([[y, np.argmax(model(images), axis=1)] for images, y in test], axis=1)
    recalls = [np.mean(predicted[actual == y] == y) for y in range(10)]
    with tf.io.gfile.GFile(f"{fn_args.model_run_dir}/scores.json", "w") as file:
        json.dump({"recalls": recalls, "diverged": not np.isfinite(history.history["loss"][-1])}, file)
