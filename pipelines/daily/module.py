"""Transform and Trainer code for a rare label with one sigmoid output. `config` names the columns."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_transform as tft
from scipy import optimize, special
from tfx import v1 as tfx

from tfx_balance import ClassSummary, Equal, balanced_input_fn, choose_threshold, eval_input_fn

BATCHES = Equal(batch_size=512)
EPOCHS, STEPS_PER_EPOCH = 12, 50

Features = dict[str, tf.Tensor]


def dense(values: tf.SparseTensor, default: Any) -> tf.Tensor:
    """One value for each record, with the default where it is missing."""
    shape = [values.dense_shape[0], 1]
    return tf.sparse.to_dense(tf.SparseTensor(values.indices, values.values, shape), default)


def preprocessing_fn(inputs: dict[str, tf.SparseTensor], custom_config: dict[str, Any]) -> Features:
    config, outputs = custom_config, {}
    for name in config["numbers"]:
        # asinh tames outliers. In float64, the order in which Beam adds up does not change the float32 result.
        z_scores = tft.scale_to_z_score(tf.asinh(tf.cast(inputs[name].values, tf.float64)))
        scaled = inputs[name].with_values(tf.cast(z_scores, tf.float32))
        outputs[f"number/{name}"] = dense(scaled, 0.0)
        outputs[f"number/has_{name}"] = dense(scaled.with_values(tf.ones_like(scaled.values)), 0.0)
    night = dense(inputs[config["time"]], 0) % 86_400 < 5 * 3600
    outputs["number/night"] = tf.cast(night, tf.float32)
    for name in [*config["categories"], config["attribute"]]:
        outputs[f"category/{name}"] = tft.compute_and_apply_vocabulary(
            dense(inputs[name], ""), num_oov_buckets=1, vocab_filename=name
        )
    # The balancer needs the label, the id and the attribute, and the threshold the group. The model sees none.
    kept = {name: dense(inputs[name], "") for name in (config["id"], config["attribute"], config["group"])}
    return {**outputs, **kept, config["label"]: inputs[config["label"]]}


def build_model(names: list[str], transform: tft.TFTransformOutput) -> keras.Model:
    inputs, columns = {}, []
    for name in names:
        kind, _, column = name.partition("/")
        inputs[name] = keras.Input([1], dtype="float32" if kind == "number" else "int64")
        if kind == "number":
            columns.append(inputs[name])
        else:
            ids = transform.vocabulary_size_by_name(column) + 1
            columns.append(keras.layers.CategoryEncoding(ids, output_mode="multi_hot")(inputs[name]))
    hidden = keras.layers.Concatenate()(columns)
    # Each fraud comes again and again, so a model that can learn them by heart will, and then underrates new ones.
    hidden = keras.layers.Dense(16, "relu", kernel_regularizer=keras.regularizers.L2(0.003))(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    # At a constant rate, the last few batches would decide how high all the probabilities lie.
    rate = keras.optimizers.schedules.CosineDecay(0.01, EPOCHS * STEPS_PER_EPOCH)
    model.compile(keras.optimizers.Adam(rate), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def train(model: keras.Model, spec: dict[str, Any], fn_args: tfx.components.FnArgs) -> int:
    """Returns the step at which it began, which is 0 unless an earlier attempt left a backup."""
    # A retry has the same input, and no other run does.
    attempt = hashlib.sha256(repr(fn_args.train_files).encode()).hexdigest()[:16]
    backup = keras.callbacks.BackupAndRestore(f"{fn_args.custom_config['backups']}/{attempt}")
    batches = balanced_input_fn(fn_args.train_files, BATCHES, feature_spec=spec, start_step=model.optimizer)
    history = model.fit(
        batches, epochs=EPOCHS, steps_per_epoch=STEPS_PER_EPOCH, callbacks=[backup], verbose=0
    )
    return STEPS_PER_EPOCH * (EPOCHS - len(history.epoch))


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    keras.utils.set_random_seed(fn_args.custom_config["seed"])
    config, transform = fn_args.custom_config, tft.TFTransformOutput(fn_args.transform_graph_path)
    summary = ClassSummary.load(fn_args.train_files)
    spec = summary.spec(name for name in summary.feature_spec if name.startswith(("number/", "category/")))
    model = build_model(list(spec), transform)
    first_step = train(model, spec, fn_args)

    def logit(features: Features) -> tf.Tensor:
        """Training saw as much fraud as not in every region. The offset brings back each region's true odds."""
        balanced = model({name: features[name] for name in spec})
        return balanced + summary.sigmoid_offset(BATCHES, attributes=features)

    def scored(files: list[str]) -> list[np.ndarray]:
        """Each record's y, logit and group."""
        batches = [(y, logit(x), x[config["group"]]) for x, y in eval_input_fn(files, 4096)]
        return [np.concatenate(column).ravel() for column in zip(*batches, strict=True)]

    # Offsets are exact only for a model that fits freely. The penalty pulls the highest logits down, which costs about
    # a tenth of the mean probability. One more number, fitted on the natural mix of the train split, restores that.
    y, logits, _ = scored(fn_args.train_files)
    shift = optimize.brentq(lambda shift: special.expit(logits + shift).mean() - y.mean(), -20, 20)

    # The threshold is chosen on a split of its own, so that "eval" stays a fair test of it.
    y, logits, groups = scored(fn_args.eval_files)
    threshold = choose_threshold(y, special.expit(logits + shift), groups=groups, **config["target"]).value
    export(model, lambda features: tf.sigmoid(logit(features) + shift), threshold, transform, fn_args)

    scores = {"first_step": first_step, "last_step": int(model.optimizer.iterations), "threshold": threshold}
    with tf.io.gfile.GFile(f"{fn_args.model_run_dir}/scores.json", "w") as file:
        json.dump(scores, file)


def export(
    model: keras.Model,
    probability: Callable[[Features], tf.Tensor],
    threshold: float,
    transform: tft.TFTransformOutput,
    fn_args: tfx.components.FnArgs,
) -> None:
    """Saves a model that takes raw examples, and so can still be evaluated after the encoding has moved on."""
    module = tf.Module()
    module.model_variables = [variable.value for variable in model.variables]
    module.preprocess = transform.transform_features_layer()
    raw_spec = transform.raw_feature_spec()
    del raw_spec[fn_args.custom_config["label"]]

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(examples: tf.Tensor) -> Features:
        served = probability(module.preprocess(tf.io.parse_example(examples, raw_spec)))
        return {"probability": served, "flagged": tf.cast(served >= threshold, tf.int64)}

    tf.saved_model.save(module, fn_args.serving_model_dir, {"serving_default": serve})
