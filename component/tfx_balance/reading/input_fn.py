"""The two input functions."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfx_balance.batching import order, recipes
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.limits import MAX_BATCH_SIZE, MAX_SEED, MAX_START_STEP
from tfx_balance.reading import datasets
from tfx_balance.reading.pools import Pools
from tfx_balance.reading.sources import FilePattern, Sources
from tfx_balance.reading.tables import Tables

DEFAULT_MEMORY_BUDGET = 1 << 30


def balanced_input_fn(
    file_pattern: FilePattern,
    batches: recipes.Recipe,
    *,
    feature_spec: Mapping[str, Any] | None = None,
    seed: int = 0,
    start_step: int = 0,
    input_context: tf.distribute.InputContext | None = None,
    memory_budget: float = DEFAULT_MEMORY_BUDGET,
) -> tf.data.Dataset:
    """Returns an endless dataset of (features, y) in which every batch follows the recipe exactly.

    Each class's pool is read as a reshuffled cycle. No record comes again before all others of its class
    have come, and none is twice in a batch unless its pool is too small.

    Args:
        file_pattern: `fn_args.train_files`: one or more patterns `<artifact>/Split-<name>/*` of
            ClassBalancer's `balanced_examples`. Several are pooled.
        batches: A recipe, such as `Equal(640)`.
        feature_spec: As for `tf.io.parse_example`. The default is `ClassSummary.feature_spec`.
        seed: With the artifact, the recipe, the worker and the step, it determines each batch.
        start_step: The number of batches to skip. They are not read.
        input_context: From `distribute_datasets_from_function`. Each input pipeline gets a stream of its
            own, and the recipe's batch size is per replica.
        memory_budget: Bytes for record buffers. Larger pools are streamed. It never changes a batch.

    Raises:
        BalanceError: The recipe does not fit the classes, or an argument is out of range.
        ArtifactError: The pattern is not a whole ClassBalancer artifact.
    """
    worker = input_context.input_pipeline_id if input_context else 0
    key = order.stream_key(whole_number("seed", seed, 0, MAX_SEED), worker)
    start_step = whole_number("start_step", start_step, 0, MAX_START_STEP)
    if not isinstance(memory_budget, numbers.Real) or not 1 <= memory_budget < math.inf:
        raise BalanceError(f"memory_budget must be a number of bytes, such as 2e9, not {memory_budget!r}.")
    sources = Sources.open(file_pattern)
    drawn, schedule = recipes.resolve(batches, sources.classes)
    pools = Pools(sources, drawn)
    stream = order.Stream(schedule, pools.sizes, pools.block_rows, pools.y, key)
    return datasets.endless(
        pools, stream, start_step, Tables(_spec(sources, feature_spec)), int(memory_budget)
    )


def eval_input_fn(
    file_pattern: FilePattern, batch_size: int, *, feature_spec: Mapping[str, Any] | None = None
) -> tf.data.Dataset:
    """Returns one pass over the pools as (features, y): every kept, labelled record once, with no repeats.

    The order is fixed, and spreads each class evenly over the pass. The last batch may be short.
    """
    batch_size = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    sources = Sources.open(file_pattern)
    pools = Pools(sources, np.flatnonzero(sources.classes.pool_sizes))
    return datasets.one_pass(pools, batch_size, _spec(sources, feature_spec))


def _spec(sources: Sources, given: Mapping[str, Any] | None) -> dict[str, Any]:
    spec = sources.feature_spec() if given is None else given
    if not isinstance(spec, Mapping) or not spec:
        raise BalanceError(
            f"There is no feature to parse: the feature spec is {spec!r}. "
            "Pass feature_spec={name: tf.io.FixedLenFeature(...)}."
        )
    return dict(spec)
