"""A Trainer that decodes and augments images after `balanced_input_fn`, so every repeat looks different."""

import json

import keras
import numpy as np
import tensorflow as tf
from tfx import v1 as tfx

from tfx_balance import ClassSummary, Equal, balanced_input_fn, eval_input_fn


def decode(contents: tf.Tensor, size: int) -> tf.Tensor:
    def one(content: tf.Tensor) -> tf.Tensor:
        image = tf.io.decode_image(content, channels=3, expand_animations=False)
        return tf.image.resize(image, (size, size)) / 255

    return tf.map_fn(one, contents[:, 0], fn_output_signature=tf.TensorSpec((size, size, 3)))


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    keras.utils.set_random_seed(0)
    size = fn_args.custom_config["size"]
    summary = ClassSummary.load(fn_args.train_files)
    model = keras.Sequential([keras.Input((size, size, 3))])
    for filters in (16, 32):
        model.add(keras.layers.Conv2D(filters, 3, activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dense(summary.num_outputs))
    model.compile(keras.optimizers.Adam(3e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    augment = keras.layers.RandomTranslation(0.08, 0.08, fill_mode="constant")
    train = (
        balanced_input_fn(fn_args.train_files, Equal(batch_size=60), start_step=model.optimizer)
        .map(lambda features, y: (augment(decode(features["content"], size), training=True), y))
        .prefetch(2)
    )
    model.fit(train, steps_per_epoch=fn_args.train_steps, verbose=0)
    model.export(fn_args.serving_model_dir)

    valid = eval_input_fn(fn_args.eval_files, 256).map(
        lambda features, y: (decode(features["content"], size), y)
    )
    actual, predicted = np.concatenate([[y, np.argmax(model(images), axis=1)] for images, y in valid], axis=1)
    recalls = {label: np.mean(predicted[actual == y] == y) for label, y in summary.y.items() if y in actual}
    with tf.io.gfile.GFile(f"{fn_args.model_run_dir}/scores.json", "w") as file:
        json.dump(recalls, file)
