"""Transform and Trainer code for the taxi trips. Each entry point is here twice: as it was, and with the balancer."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf
import tensorflow_transform as tft
from tfx import v1 as tfx
from tfx_bsl.public import tfxio

from pipelines.preprocessing import dense, standardise
from pipelines.taxi.labels import LABEL, SHARE_OF_FARE
from tfx_balance import ClassSummary, Equal, balanced_input_fn

NUMBERS = ("fare", "trip_miles", "trip_seconds")
CATEGORIES = ("payment_type", "company", "trip_start_hour")
VOCABULARY = 24
BATCH_SIZE = 128

Features = dict[str, Any]


def encode(inputs: Features) -> Features:
    outputs = {name: dense(standardise(inputs[name]), 0.0) for name in NUMBERS}
    for name in CATEGORIES:
        values = dense(inputs[name], "" if inputs[name].dtype == tf.string else -1)
        outputs[name] = tft.compute_and_apply_vocabulary(values, top_k=VOCABULARY, num_oov_buckets=1)
    return outputs


def stock_preprocessing_fn(inputs: Features) -> Features:
    tips, fare = (dense(inputs[name], float("nan")) for name in ("tips", "fare"))
    return {**encode(inputs), LABEL: tf.cast(tips > SHARE_OF_FARE * fare, tf.int64)}


def preprocessing_fn(inputs: Features) -> Features:
    return {**encode(inputs), LABEL: dense(inputs[LABEL], 0)}


def stock_run_fn(fn_args: tfx.components.FnArgs) -> None:
    model = build_model(fn_args.train_steps)
    options = tfxio.TensorFlowDatasetOptions(BATCH_SIZE, label_key=LABEL)
    schema = tft.TFTransformOutput(fn_args.transform_graph_path).transformed_metadata.schema
    batches = fn_args.data_accessor.tf_dataset_factory(fn_args.train_files, options, schema)
    model.fit(batches, steps_per_epoch=fn_args.train_steps, verbose=0)
    export(model, 0.0, fn_args)


def run_fn(fn_args: tfx.components.FnArgs) -> None:
    model = build_model(fn_args.train_steps)
    recipe = Equal(BATCH_SIZE)
    batches = balanced_input_fn(fn_args.train_files, recipe, start_step=model.optimizer)
    model.fit(batches, steps_per_epoch=fn_args.train_steps, verbose=0)
    # Half of each batch had a big tip. The offset brings back the true odds.
    export(model, ClassSummary.load(fn_args.train_files).sigmoid_offset(recipe), fn_args)


def build_model(steps: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    numbers = {name: keras.Input([1]) for name in NUMBERS}
    categories = {name: keras.Input([1], dtype="int64") for name in CATEGORIES}
    one_hot = [
        keras.layers.CategoryEncoding(VOCABULARY + 1, "multi_hot")(each) for each in categories.values()
    ]
    hidden = keras.layers.Concatenate()([*numbers.values(), *one_hot])
    hidden = keras.layers.Dense(16, "relu", kernel_regularizer=keras.regularizers.L2(0.003))(hidden)
    model = keras.Model(numbers | categories, keras.layers.Dense(1)(hidden))
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps))
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def export(model: keras.Model, offset: float, fn_args: tfx.components.FnArgs) -> None:
    """Both signatures take raw examples. Evaluator gets the label from `transform_features`."""
    transform = tft.TFTransformOutput(fn_args.transform_graph_path)
    module = tf.Module()
    module.model_variables = [variable.value for variable in model.variables]
    module.preprocess = transform.transform_features_layer()
    raw_spec, names = transform.raw_feature_spec(), NUMBERS + CATEGORIES
    takes_examples = tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])

    def transformed(examples: tf.Tensor, raw_names: Iterable[str]) -> Features:
        return dict(
            module.preprocess(tf.io.parse_example(examples, {name: raw_spec[name] for name in raw_names}))
        )

    @takes_examples
    def serve(examples: tf.Tensor) -> Features:
        features = transformed(examples, names)
        return {"probability": tf.sigmoid(model({name: features[name] for name in names}) + offset)}

    @takes_examples
    def transform_features(examples: tf.Tensor) -> Features:
        return transformed(examples, raw_spec)

    signatures = {"serving_default": serve, "transform_features": transform_features}
    tf.saved_model.save(module, fn_args.serving_model_dir, signatures)
