"""The training that the experiments share."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfx_balance import Balanced, Recipe, balance, balanced_input_fn, eval_input_fn

# From a batch's features to the model's input.
Encoder = Callable[[dict[str, Any]], Any]


def balanced(root: Path, data: Any, label_key: str, **arguments: Any) -> Balanced:
    """`balance`, into a new folder under `root`."""
    output = tempfile.mkdtemp(prefix="balanced-", dir=root)
    return balance(data, output, label_key, feature_statistics=False, progress=False, **arguments)


def start(seed: int) -> None:
    """Frees the last model, and seeds the next."""
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)


def fit(
    model: keras.Model,
    optimizer: keras.Optimizer,
    loss: Any,
    data: Balanced,
    encode: Encoder,
    batches: Recipe,
    *,
    steps: int,
    seed: int,
    **reading: Any,
) -> int:
    """Trains on the stream's first batches, and returns the number of steps that the optimizer took."""
    model.compile(optimizer, loss, steps_per_execution=steps)
    train = balanced_input_fn(data.files("train"), batches, seed=seed, start_step=optimizer, **reading)
    encoded = train.map(lambda features, *rest: (encode(features), *rest)).prefetch(2)
    options = tf.data.Options()
    # Otherwise each of the many runs may end with a wait of up to a minute for tf.data's tuning thread.
    options.autotune.enabled = False
    model.fit(encoded.with_options(options), steps_per_epoch=steps, verbose=0)
    return int(optimizer.iterations)


def predict(
    model: keras.Model, data: Balanced, encode: Encoder, *keep: str
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The model's outputs for the eval split, with `y` and the features named in `keep`."""
    batches = [
        (model(encode(features)), y, {name: features[name] for name in keep})
        for features, y in eval_input_fn(data.files("eval"), 1000)
    ]
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


def mlp(inputs: int, hidden: list[int], outputs: int, *, sparse: bool = False) -> keras.Model:
    layers = [keras.layers.Dense(width, "relu") for width in hidden]
    return keras.Sequential([keras.Input((inputs,), sparse=sparse), *layers, keras.layers.Dense(outputs)])


def adam(rate: float, steps: int) -> keras.Optimizer:
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
