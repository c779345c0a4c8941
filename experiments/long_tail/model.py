"""LeNet on Fashion-MNIST, by the recipe of Shi, Wei, Xiang and Li (NeurIPS 2023)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from experiments import training
from experiments.runs import Scores
from tfx_balance import Balanced, ClassSummary, Equal, Recipe


def decode(features: dict[str, Any]) -> tf.Tensor:
    pixels = tf.io.decode_raw(features["image"], tf.uint8)
    return tf.reshape(tf.cast(pixels, tf.float32) / 255, (-1, 28, 28, 1))


def lenet(narrow: bool) -> keras.Model:
    layers, he = keras.layers, {"kernel_initializer": "he_normal"}
    return keras.Sequential(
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


def train(
    data: Balanced, batches: Recipe, *, narrow: bool, balanced_softmax: bool, steps: int, seed: int
) -> tuple[Scores, Scores]:
    """The scores of the model as it is, and with the log of the natural shares taken from its logits."""
    # Up to a constant, which a softmax ignores.
    log_shares = ClassSummary.load(data.files("train")).logit_offsets(Equal(1))

    def loss(y: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        logits = logits + log_shares if balanced_softmax else logits
        return keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)

    training.start(seed)
    model = lenet(narrow)
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, steps))
    taken = training.fit(model, optimizer, loss, data, decode, batches, steps=steps, seed=seed)
    logits, actual, _ = training.predict(model, data, decode)

    def scores(logits: np.ndarray) -> Scores:
        right = logits.argmax(axis=1) == actual
        return {
            "steps": taken,
            "diverged": not np.isfinite(logits).all(),
            "accuracy": 100 * right.mean(),
            "recalls": 100 * np.bincount(actual, right) / np.bincount(actual),
        }

    return scores(logits), scores(logits - log_shares)
