"""Builds the tf.data pipelines: NumPy computes row numbers for many steps, and TensorFlow gathers them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tfx_balance.arrays import Array, ceil_div
from tfx_balance.batching import order
from tfx_balance.reading.numpy_stages import in_numpy, until_exit
from tfx_balance.reading.pools import Pools
from tfx_balance.reading.tables import STRING_OVERHEAD, Tables

Dataset: TypeAlias = tf.data.Dataset

# Rows computed at a time: few at first, so the first batch comes quickly, and then enough to hide the cost
# of a call. A streaming reader takes as many as fill its buffer, so that it reads a block once for them all.
_FIRST_CHUNK_ROWS = 1 << 12
_CHUNK_ROWS = 1 << 18
_LEAST_CHUNK_ROWS = 1 << 16
_MOST_CHUNK_ROWS = 1 << 20

# A table exists twice while it is made. When streaming, one more is in use and one may wait.
_COPIES_IN_MEMORY = 2
_COPIES_STREAMED = 4

# A tf.data function call costs as much as gathering a small batch, so several are gathered together.
_GATHER_BYTES = 8 << 20

# Batches parsed in parallel, where they cannot be parsed beforehand.
_PARSED_AT_ONCE = 4

_PASS_PART_BYTES = 16 << 20

_STEPS = tf.TensorSpec([None], tf.int64)
_RECORDS = tf.TensorSpec([None], tf.string)


def endless(pools: Pools, stream: order.Stream, start: int, tables: Tables, memory_budget: int) -> Dataset:
    """The stream's batches as (features, y), from one table if the pools fit the budget, else piece by piece."""
    table_bytes = pools.most_bytes_in_all() + len(pools) * tables.bytes_beside_record
    batch_bytes = ceil_div(table_bytes * stream.batch_size, len(pools))
    by_step = tf.TensorSpec([None, stream.batch_size], tf.int64)
    together = max(min(_GATHER_BYTES, memory_budget // 16) // batch_bytes, 1)

    def chunks(rows: int) -> Dataset:
        first, later = (max(each // stream.batch_size, 1) for each in (_FIRST_CHUNK_ROWS, rows))
        spans = Dataset.from_tensors((tf.constant(start, tf.int64), tf.constant(first, tf.int64)))
        spans = spans.concatenate(
            Dataset.counter(start + first, later).map(lambda s: (s, tf.constant(later, tf.int64)))
        )
        return until_exit(spans).map(in_numpy(stream.batches, [by_step, by_step]))

    def gather(table: Any, rows: tf.Tensor, y: tf.Tensor) -> Dataset:
        firsts = Dataset.range(0, tf.shape(rows, tf.int64)[0], together)
        return firsts.map(lambda i: (tables.gather(table, rows[i : i + together]), y[i : i + together]))

    if _COPIES_IN_MEMORY * table_bytes <= memory_budget:
        with tf.device("/CPU:0"):
            whole = tables.make(tf.constant(pools.read(np.arange(len(pools)))))
        dataset = chunks(_CHUNK_ROWS).prefetch(1).flat_map(lambda rows, y: gather(whole, rows, y))
    else:
        piece_bytes = memory_budget // _COPIES_STREAMED
        find_edges = in_numpy(lambda rows: _piece_edges(pools, tables, rows, piece_bytes), [_STEPS, _STEPS])
        read = in_numpy(lambda rows: _read_piece(pools, rows), [_RECORDS, by_step])

        def pieces(rows: tf.Tensor, y: tf.Tensor) -> Dataset:
            def piece(first: tf.Tensor, end: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
                records, places = read(rows[first:end])
                return tables.make(records), places, y[first:end]

            return until_exit(Dataset.from_tensor_slices(find_edges(rows))).map(piece)

        piece_rows = piece_bytes * len(pools) // table_bytes
        chunk_rows = int(np.clip(piece_rows, _LEAST_CHUNK_ROWS, _MOST_CHUNK_ROWS))
        dataset = until_exit(chunks(chunk_rows)).flat_map(pieces).prefetch(1).flat_map(gather)

    # Before the prefetch: a cancelled one ends early, and `ignore_errors` would skip that error forever.
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    dataset = dataset.prefetch(2).unbatch()
    if not tables.parse_first:
        dataset = dataset.map(lambda records, y: (tables.parse(records), y), _PARSED_AT_ONCE)
    # tf.data would add a last prefetch, sized by the machine's memory and not by the budget.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _piece_edges(pools: Pools, tables: Tables, rows: Array, most_bytes: int) -> tuple[Array, Array]:
    """Cuts batches into runs whose distinct records fit in `most_bytes`. A run has at least one batch."""
    edges, look_ahead = [0], 1
    while edges[-1] < len(rows):
        ahead = rows[edges[-1] : edges[-1] + look_ahead]
        distinct, first_use = np.unique(ahead, return_index=True)
        row_bytes = pools.most_bytes(distinct) + tables.bytes_beside_record
        so_far = np.bincount(first_use // rows.shape[1], row_bytes, len(ahead)).cumsum()
        fitting = max(int(np.searchsorted(so_far, most_bytes, side="right")), 1)
        if fitting < look_ahead:
            edges.append(edges[-1] + fitting)
        look_ahead = 2 * fitting
    return np.array(edges[:-1], np.int64), np.array(edges[1:], np.int64)


def _read_piece(pools: Pools, rows: Array) -> tuple[Array, Array]:
    """The distinct records of these batches, and the place of each row among them."""
    distinct, places = np.unique(rows, return_inverse=True)
    return np.array(pools.read(distinct), object), places.reshape(rows.shape)


def one_pass(pools: Pools, batch_size: int, feature_spec: Mapping[str, Any]) -> Dataset:
    """Every row once, as (features, y). The last batch may be short."""
    parts = ceil_div(pools.most_bytes_in_all() + len(pools) * STRING_OVERHEAD, _PASS_PART_BYTES)

    def read(part: int) -> tuple[Array, Array]:
        rows, y, mixed = order.part_of_pass(pools.sizes, pools.y, int(part), parts)
        return np.array(pools.read(rows), object)[mixed], y[mixed]

    return (
        until_exit(Dataset.range(parts))
        .map(in_numpy(read, [_RECORDS, _STEPS]))
        .prefetch(1)
        .rebatch(batch_size)
        .map(lambda records, y: (tf.io.parse_example(records, feature_spec), y))
        .apply(tf.data.experimental.assert_cardinality(ceil_div(len(pools), batch_size)))
        .prefetch(2)
    )
