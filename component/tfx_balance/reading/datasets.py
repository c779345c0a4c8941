"""Turns an order of rows into a dataset of parsed batches, within a memory budget."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array
from tfx_balance.batching.order import Chunk
from tfx_balance.reading.pools import Pools
from tfx_balance.reading.tables import Tables

# Given a number of rows to compute at a time, yields the same batches from the start.
Order = Callable[[int], Iterator[Chunk]]

# Enough rows to hide the fixed cost of a chunk, and few enough for its arrays to stay in the CPU's cache.
_CHUNK_ROWS = 1 << 16
_MOST_CHUNK_ROWS = 1 << 20

# A table exists twice while it is made. When streaming, one more is in use and one may wait.
_COPIES_IN_MEMORY = 2
_COPIES_STREAMED = 4

_NUMBERS = tf.TensorSpec([None], tf.int64)


def batches(
    pools: Pools, tables: Tables, order: Order, batch_size: int, memory_budget: int, *, endless: bool
) -> tf.data.Dataset:
    """A dataset of (features, y). Unless it is endless, its last batch may be short."""

    def cut(rows: tf.Tensor, y: tf.Tensor) -> tf.data.Dataset:
        if endless:
            shape = [-1, batch_size]
            return tf.data.Dataset.from_tensor_slices((tf.reshape(rows, shape), tf.reshape(y, shape)))
        firsts = tf.data.Dataset.range(0, tf.size(rows, tf.int64), batch_size)
        return firsts.map(lambda i: (rows[i : i + batch_size], y[i : i + batch_size]))

    def gathered(table: Any, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(lambda rows, y: (tables.gather(table, rows), y))

    table_bytes = pools.most_bytes_in_all() + len(pools) * tables.bytes_beside_record
    if endless and _COPIES_IN_MEMORY * table_bytes <= memory_budget:
        with tf.device("/CPU:0"):
            table = tables.make(tf.constant(pools.read(np.arange(len(pools)))))
        chunks = tf.data.Dataset.from_generator(lambda: order(_CHUNK_ROWS), output_signature=(_NUMBERS,) * 2)
        return gathered(table, chunks.prefetch(1).flat_map(cut)).prefetch(2)

    most_bytes = memory_budget // _COPIES_STREAMED
    chunk_rows = int(np.clip(most_bytes * len(pools) // table_bytes, _CHUNK_ROWS, _MOST_CHUNK_ROWS))
    pieces = tf.data.Dataset.from_generator(
        lambda: _pieces(pools, tables, order(chunk_rows if endless else _CHUNK_ROWS), batch_size, most_bytes),
        output_signature=(tf.TensorSpec([None], tf.string), _NUMBERS, _NUMBERS),
    )
    pieces = pieces.map(lambda records, rows, y: (tables.make(records), rows, y)).prefetch(1)
    return pieces.flat_map(lambda table, rows, y: gathered(table, cut(rows, y))).prefetch(2)


def _pieces(
    pools: Pools, tables: Tables, chunks: Iterator[Chunk], batch_size: int, most_bytes: int
) -> Iterator[tuple[tf.Tensor, Array, Array]]:
    """Yields the records of as many batches as fit in `most_bytes`, at least one, with rows into them."""
    look_ahead = batch_size
    for rows, y in chunks:
        while len(rows):
            distinct, first_use, places = np.unique(rows[:look_ahead], return_index=True, return_inverse=True)
            row_bytes = pools.most_bytes(distinct) + tables.bytes_beside_record
            so_far = np.cumsum(np.bincount(first_use // batch_size, row_bytes, -(-len(places) // batch_size)))
            count = max(int(np.searchsorted(so_far, most_bytes, side="right")), 1) * batch_size
            needed = first_use < count
            places = (np.cumsum(needed) - 1)[places[:count]]
            with tf.device("/CPU:0"):
                records = tf.constant(pools.read(distinct[needed]))
            yield records, places, y[: len(places)]
            del records
            if count < len(rows):
                look_ahead = 2 * count
            rows, y = rows[count:], y[count:]
