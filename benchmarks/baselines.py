"""The fastest ways that we know to get batches with tf.data alone."""

import functools
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from benchmarks import data

Dataset: TypeAlias = tf.data.Dataset

GATHERED_BATCHES = 64


class Baselines:
    """All read the natural data at `root`, and parse whole batches into (features, label)."""

    def __init__(self, root: Path, feature_spec: dict[str, Any]) -> None:
        self._spec = {**feature_spec, "label": tf.io.FixedLenFeature([], tf.int64)}
        self._root, self._files = root, data.split_files(root)
        self._records = next(iter(self._read(self._files).batch(2**22)))
        labels = data.labels_of(self._records).numpy()
        self._counts, self._by_class = np.bincount(labels), np.argsort(labels, kind="stable")

    @functools.cached_property
    def _class_files(self) -> list[str]:
        found = []
        for number, rows in enumerate(np.split(self._by_class, self._counts.cumsum()[:-1])):
            records = tf.gather(self._records, rows).numpy()
            found += data.split_files(data.write_examples(self._root / f"class-{number}", records, len(rows)))
        return found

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

    def parse_once(self, batch_size: int) -> Dataset:
        """Dense features, parsed once. Draws equally from each class, with replacement, for many batches at a time."""
        table = self._parse(tf.gather(self._records, self._by_class))
        classes = np.arange(batch_size) % len(self._counts)
        sizes, firsts = (
            tf.constant(each[classes]) for each in (self._counts, self._counts.cumsum() - self._counts)
        )

        def gather(seed: tf.Tensor) -> Any:
            draws = tf.random.stateless_uniform([GATHERED_BATCHES, batch_size], [seed, 0], 0, 2**62, tf.int64)
            rows = firsts + draws % sizes
            return tf.nest.map_structure(lambda column: tf.gather(column, rows), table)

        return Dataset.counter().map(gather).prefetch(2).unbatch()

    def plain(self, batch_size: int, shuffle_buffer: int = 10_000) -> Dataset:
        """Not balanced. The files are read in turn: a parallel read hands over record by record, and is slower."""
        return self._batched(self._read(self._files).repeat().shuffle(shuffle_buffer), batch_size)

    def one_pass(self, batch_size: int) -> Dataset:
        return self._parsed(self._read(self._files).batch(batch_size))

    def file_per_class(self, batch_size: int, run_length: int) -> Dataset:
        """Cached and interleaved."""

        def one_class(path: tf.Tensor) -> Dataset:
            return self._read(path).cache().shuffle(1000).repeat()

        paths = Dataset.from_tensor_slices(self._class_files)
        return self._batched(paths.interleave(one_class, len(self._counts), run_length), batch_size)
