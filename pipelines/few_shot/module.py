"""A prototypical network (Snell, Swersky and Zemel, 2017): a query belongs to the nearest support mean."""

import json

import keras
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx

from tfx_balance import Episodes, balanced_input_fn

EPISODES = Episodes(ways=5, shots=1, queries=4)


def build_encoder(side: int) -> keras.Model:
    encoder = keras.Sequential([keras.Input((side, side, 1)), keras.layers.Rescaling(1 / 255)])
    for filters in (32, 32, 64):
        encoder.add(keras.layers.Conv2D(filters, 3, padding="same", activation="relu"))
        encoder.add(keras.layers.MaxPooling2D())
    encoder.add(keras.layers.Flatten())
    return encoder


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    keras.utils.set_random_seed(0)
    side = fn_args.custom_config["side"]
    encoder, optimizer = build_encoder(side), keras.optimizers.Adam(2e-3)

    @tf.function
    def classify(features: dict[str, tf.Tensor], y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The queries' logits, and their true y."""
        pixels = tf.reshape(tf.io.decode_raw(features["image"], tf.uint8), (-1, side, side, 1))
        support, query = EPISODES.split(encoder(tf.cast(pixels, tf.float32)))
        prototypes = tf.reduce_mean(tf.reshape(support, (EPISODES.ways, EPISODES.shots, -1)), axis=1)
        return -tf.reduce_sum((query[:, None] - prototypes) ** 2, axis=-1), EPISODES.split(y)[1]

    @tf.function
    def train_step(features: dict[str, tf.Tensor], y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            logits, query_y = classify(features, y)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(query_y, logits))
        optimizer.apply(tape.gradient(loss, encoder.trainable_variables), encoder.trainable_variables)

    def accuracy() -> float:
        answers = (
            classify(*episode)
            for episode in balanced_input_fn(fn_args.eval_files, EPISODES).take(fn_args.eval_steps)
        )
        return float(np.mean([np.argmax(logits, axis=1) == y.numpy() for logits, y in answers]))

    before = accuracy()
    train = balanced_input_fn(fn_args.train_files, EPISODES, start_step=optimizer)
    for episode in train.take(fn_args.train_steps):
        train_step(*episode)
    encoder.export(fn_args.serving_model_dir)
    with tf.io.gfile.GFile(f"{fn_args.model_run_dir}/scores.json", "w") as file:
        json.dump({"before": before, "after": accuracy()}, file)
