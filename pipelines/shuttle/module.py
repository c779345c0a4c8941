"""Transform and Trainer code for Shuttle."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_transform as tft
from tfx import v1 as tfx

from pipelines.preprocessing import standardise
from tfx_balance import ClassSummary, Equal, Tempered, balanced_input_fn, eval_input_fn

LABEL, ID = "Class", "id"
BATCH_SIZE = 448


def preprocessing_fn(inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    readings = {name: inputs[name] for name in sorted(inputs) if name != LABEL}
    outputs = {name: standardise(values, unit=10) for name, values in readings.items()}
    # No two rows have the same readings, so together these make an id, which no fitted constant can change.
    outputs[ID] = tf.strings.join([tf.strings.as_string(values) for values in readings.values()], " ")
    return {**outputs, LABEL: inputs[LABEL]}


def build_model(feature_spec: dict[str, Any], num_outputs: int) -> keras.Model:
    inputs = {name: keras.Input(feature.shape, name=name) for name, feature in feature_spec.items()}
    hidden = keras.layers.Concatenate()(list(inputs.values()))
    for _ in range(2):
        hidden = keras.layers.Dense(64, activation="relu")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(num_outputs)(hidden))
    model.compile(
        "adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), steps_per_execution=50
    )
    return model


def export(
    model: keras.Model,
    feature_spec: dict[str, Any],
    offsets: np.ndarray,
    path: str,
    transform: Any = None,
    classes: Sequence[Any] = (),
) -> None:
    """Saves a model that gives `scores` for the training mix, real-world `probabilities`, and their `all_classes`.

    It takes raw examples if there is a `transform`, both from clients and from Evaluator.
    """
    module = tf.Module()
    module.model_variables = [variable.value for variable in model.variables]
    module.preprocess = transform.transform_features_layer() if transform else dict
    raw_spec = dict(transform.raw_feature_spec() if transform else feature_spec)
    raw_spec.pop(LABEL, None)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        features = module.preprocess(tf.io.parse_example(examples, raw_spec))
        logits = model({name: features[name] for name in feature_spec})
        return {
            "scores": tf.nn.softmax(logits),
            "probabilities": tf.nn.softmax(logits + offsets),
            "all_classes": tf.broadcast_to(classes or tf.range(len(offsets)), tf.shape(logits)),
        }

    tf.saved_model.save(module, path, {"serving_default": serve})


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    keras.utils.set_random_seed(fn_args.custom_config["seed"])
    # Power 1 keeps the natural mix, for comparison.
    batches = Equal(BATCH_SIZE) if fn_args.custom_config["balanced"] else Tempered(BATCH_SIZE, power=1)
    summary = ClassSummary.load(fn_args.train_files)
    model = build_model(summary.feature_spec, summary.num_outputs)
    train = balanced_input_fn(fn_args.train_files, batches, start_step=model.optimizer)
    model.fit(train, steps_per_epoch=fn_args.train_steps, verbose=0)
    transform = tft.TFTransformOutput(fn_args.transform_graph_path)
    offsets = summary.logit_offsets(batches)
    export(model, summary.feature_spec, offsets, fn_args.serving_model_dir, transform, summary.classes)

    # By class name, how many eval records there are and how many of them the model gets right.
    batches_of_eval = eval_input_fn(fn_args.eval_files, 4096)
    y, predicted = np.concatenate([[y, np.argmax(model(x), axis=1)] for x, y in batches_of_eval], axis=1)
    scores = {
        name: {"records": int(np.sum(y == i)), "right": int(np.sum(predicted[y == i] == i))}
        for name, i in summary.y.items()
    }
    with tf.io.gfile.GFile(f"{fn_args.model_run_dir}/scores.json", "w") as file:
        json.dump(scores, file)
