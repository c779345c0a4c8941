"""The ways to get batches with tf.data alone, each written for speed."""

from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from benchmarks import data

Dataset: TypeAlias = tf.data.Dataset


class Baselines:
    """All read the natural data at `root`, and parse whole batches into (features, label)."""

    def __init__(self, root: Path, feature_spec: dict[str, Any]) -> None:
        self._spec = {**feature_spec, "label": tf.io.FixedLenFeature([], tf.int64)}
        self._files = data.split_files(root)
        self._records = next(iter(self._read(self._files).batch(2**22)))
        labels = data.labels_of(self._records).numpy()
        self._counts = np.bincount(labels)
        self._class_files = []
        for number, rows in enumerate(
            np.split(np.argsort(labels, kind="stable"), self._counts.cumsum()[:-1])
        ):
            records = tf.gather(self._records, rows).numpy()
            self._class_files += data.split_files(
                data.write_examples(root / f"class-{number}", records, len(rows))
            )

    def _read(self, files: Any) -> Dataset:
        return tf.data.TFRecordDataset(files, "GZIP")

    def _parse(self, records: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        features = tf.io.parse_example(records, self._spec)
        label = features.pop("label")
        return features, label

    def _parsed(self, batches: Dataset) -> Dataset:
        return batches.map(self._parse, num_parallel_calls=tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)

    def _batched(self, records: Dataset, batch_size: int) -> Dataset:
        return self._parsed(records.batch(batch_size, drop_remainder=True))

    def parsing_alone(self, batch_size: int) -> Dataset:
        """Batches that lie ready in memory."""
        return self._parsed(
            Dataset.from_tensor_slices(self._records).batch(batch_size, True).cache().repeat()
        )

    def plain(self, batch_size: int) -> Dataset:
        """Not balanced. The files are read in turn: a parallel read hands over record by record, and is slower."""
        return self._batched(self._read(self._files).repeat().shuffle(10_000), batch_size)

    def file_per_class(self, batch_size: int, run_length: int, cached: bool) -> Dataset:
        def one_class(path: tf.Tensor) -> Dataset:
            records = self._read(path)
            return (records.cache() if cached else records).shuffle(1000).repeat()

        paths = Dataset.from_tensor_slices(self._class_files)
        return self._batched(paths.interleave(one_class, len(self._counts), run_length), batch_size)

    def sample_from_datasets(self, batch_size: int) -> Dataset:
        classes = [self._read(path).shuffle(1000).repeat() for path in self._class_files]
        return self._batched(Dataset.sample_from_datasets(classes), batch_size)

    def _labelled(self) -> Dataset:
        return self._read(self._files).repeat().batch(1024).map(lambda r: (r, data.labels_of(r))).unbatch()

    def filter_per_class(self, batch_size: int) -> Dataset:
        def one_class(wanted: tf.Tensor) -> Dataset:
            return self._labelled().filter(lambda _, label: label == wanted).map(lambda record, _: record)

        return self._batched(
            Dataset.range(len(self._counts)).interleave(one_class, len(self._counts)), batch_size
        )

    def rejection_resample(self, batch_size: int) -> Dataset:
        natural = (self._counts / self._counts.sum()).astype(np.float32)
        equal = np.full_like(natural, 1 / len(natural))
        kept = self._labelled().rejection_resample(lambda _, label: tf.cast(label, tf.int32), equal, natural)
        return self._batched(kept.map(lambda _, pair: pair[0]), batch_size)
