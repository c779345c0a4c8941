"""A `preprocessing_fn` with each kind of thing that a Transform graph can hold."""

import tensorflow as tf
import tensorflow_transform as tft


def preprocessing_fn(inputs, custom_config):
    outputs = {"label": inputs["label"], "id": inputs["id"]}
    if "vocabulary" in custom_config:
        outputs["word"] = tft.compute_and_apply_vocabulary(inputs["word"])
    if "mean" in custom_config:
        outputs["size"] = tft.scale_to_z_score(inputs["size"])
    if "table" in custom_config:
        ids = tf.lookup.KeyValueTensorInitializer(custom_config["table"], tf.constant([0, 1], tf.int64))
        outputs["word"] = tf.lookup.StaticHashTable(ids, -1).lookup(inputs["word"])
        outputs["size"] = tf.map_fn(tf.math.log1p, tf.cast(inputs["size"], tf.float32))
    return outputs


def unchanged(inputs):
    return dict(inputs)
