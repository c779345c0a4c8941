"""Brings arrays of grey images into a pipeline."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def example_gen(folder: Path, splits: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Any:
    """Writes each split's (images, labels) as the features `image` and `label`, and imports them."""
    import tensorflow as tf
    from tfx import v1 as tfx

    folder.mkdir()
    example = tf.train.Example()
    for name, (images, labels) in splits.items():
        with tf.io.TFRecordWriter(str(folder / f"{name}.tfrecord")) as writer:
            for image, label in zip(images, labels, strict=True):
                example.features.feature["image"].bytes_list.value[:] = [image.astype(np.uint8).tobytes()]
                example.features.feature["label"].int64_list.value[:] = [int(label)]
                writer.write(example.SerializeToString(deterministic=True))
    config = tfx.proto.Input(
        splits=[tfx.proto.Input.Split(name=name, pattern=f"{name}.*") for name in splits]
    )
    return tfx.components.ImportExampleGen(input_base=str(folder), input_config=config)
