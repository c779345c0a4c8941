"""The two input functions."""

from collections.abc import Mapping
from typing import Any, cast

import tensorflow as tf

from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream, Weights, wants_weights
from tfx_balance.errors import BalanceError
from tfx_balance.reading import choosing, keras_support, specs
from tfx_balance.reading.budget import DEFAULT_EVAL_MEMORY_BUDGET, DEFAULT_MEMORY_BUDGET
from tfx_balance.reading.choosing import Choice
from tfx_balance.reading.options import ReadOptions
from tfx_balance.reading.pooled_splits import FilePattern, PooledSplits
from tfx_balance.reading.start import Start
from tfx_balance.reading.tensorflow import datasets, resumable, strategies

_ENTRIES = (
    tf.io.FixedLenFeature,
    tf.io.FixedLenSequenceFeature,
    tf.io.VarLenFeature,
    tf.io.SparseFeature,
    tf.io.RaggedFeature,
)


def balanced_input_fn(
    file_pattern: FilePattern,
    batches: Recipe,
    *,
    feature_spec: Choice = None,
    seed: int = 0,
    start_step: Any = 0,
    input_context: tf.distribute.InputContext | None = None,
    memory_budget: float = DEFAULT_MEMORY_BUDGET,
    weights: Weights = None,
) -> tf.data.Dataset:
    """Returns an endless dataset of (features, y) in which every batch follows the recipe exactly.

    Each pool is read as a reshuffled cycle. No record comes again before all others of its pool have come,
    and none is twice in a batch unless its pool is too small. A new iterator goes on where the last one stopped.

    Args:
        file_pattern: `fn_args.train_files`: one or more patterns `<artifact>/Split-<name>/*` of
            ClassBalancer's `balanced_examples`. Several are pooled.
        batches: A recipe, such as `Equal(640)`.
        feature_spec: As for `tf.io.parse_example`, or a list of names. The default is
            `ClassSummary.feature_spec`. The label is never among the features.
        seed: With the artifacts and the recipe, it determines the stream.
        start_step: The number of batches that this worker skips, without reading them. Or a Keras optimizer,
            a variable or a function that gives the training steps done, which every new iterator reads.
        input_context: From `distribute_datasets_from_function`. The workers share out the one stream, and the
            recipe's batch size is per replica.
        memory_budget: Bytes by which reading may grow the process. It never changes a batch.
        weights: With "natural", a batch is (features, y, weight), and the weights restore the natural mix.

    Raises:
        BalanceError: The recipe does not fit the classes, or an argument is out of range.
        ArtifactError: The pattern is not a whole ClassBalancer artifact.
    """
    worker, workers, replicas = strategies.share_of(input_context)
    splits = PooledSplits.open(file_pattern)
    spec, in_sequence, options = _options(splits, feature_spec, memory_budget, worker, workers, weights)
    reader, addresses = options.stream(splits, batches, seed), splits.addresses
    start, batch_size = Start(start_step, cast(Stream, reader.order), replicas), reader.order.batch_size
    stages = datasets.Tensors(reader, spec, in_sequence, batch_size, wants_weights(weights)).stages(
        reader,
        lambda: options.stream(PooledSplits.at(addresses), batches, seed),
        options.digest(splits, batches, seed, start.first),
    )
    dataset = resumable.endless(stages, start)
    dataset.reader = reader
    reader.prepare(start.first)
    return strategies.Guard(batch_size, workers, batches).on(dataset)


def eval_input_fn(
    file_pattern: FilePattern,
    batch_size: int,
    *,
    feature_spec: Choice = None,
    input_context: tf.distribute.InputContext | None = None,
    memory_budget: float = DEFAULT_EVAL_MEMORY_BUDGET,
    weights: Weights = None,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Returns one pass over the pools as (features, y): every kept, labelled record once, with no repeats.

    The order is fixed, and spreads each class and span evenly over the pass. The last batch may be short. With
    an `input_context`, each record goes to one worker. The other arguments are those of `balanced_input_fn`.

    Args:
        weights: With "natural", a batch is (features, y, weight), and a weight is the number of real records
            that its record stands for. A split with `keep` or `weight_key` needs this, or "none".
        drop_remainder: Leave out the last few records, so that all workers have as many batches, all full.
    """
    worker, workers, _ = strategies.share_of(input_context)
    if keras_support.data_shard().slices > 1:
        keras_support.check_whole_batches(drop_remainder)
    splits = PooledSplits.open(file_pattern)
    spec, in_sequence, options = _options(splits, feature_spec, memory_budget, worker, workers, weights)
    reader, addresses = options.one_pass(splits, batch_size, drop_remainder), splits.addresses
    fixed_size = reader.order.batch_size if drop_remainder else None
    stages = datasets.Tensors(reader, spec, in_sequence, fixed_size, wants_weights(weights)).stages(
        reader,
        lambda: options.one_pass(PooledSplits.at(addresses), batch_size, drop_remainder),
        options.digest(splits, batch_size, drop_remainder),
    )
    dataset = resumable.finite(stages, reader.end or 0)
    dataset.reader = reader
    return strategies.Guard(batch_size, workers).on(dataset)


def _options(
    splits: PooledSplits,
    feature_spec: Choice,
    memory_budget: float,
    worker: int,
    workers: int,
    weights: Weights,
) -> tuple[dict[str, Any], set[str] | None, ReadOptions]:
    """The feature spec, the feature lists if the records are SequenceExamples, and the options."""
    chosen = choosing.choose(splits, feature_spec)
    if isinstance(feature_spec, Mapping):
        spec = {name: feature_spec[name] for name in chosen}
    else:
        spec = {name: specs.to_tensorflow(feature) for name, feature in chosen.items() if feature}
    for name, entry in spec.items():
        if not isinstance(entry, _ENTRIES):
            raise BalanceError(
                f"feature_spec has {name!r} as {entry!r}. Use a feature such as tf.io.FixedLenFeature."
            )
    plain = {name: feature for name, feature in chosen.items() if feature and choosing.is_plain(feature)}
    in_sequence = None
    if splits.spans[0].manifest.record_kind == "sequence_example":
        in_sequence = {name for name, feature in chosen.items() if feature is None or feature.in_sequence}
    whole_record, parsed = len(plain) < len(spec), choosing.parsed_if_streamed(splits, chosen)
    return (
        spec,
        in_sequence,
        ReadOptions(plain, whole_record, memory_budget, worker, workers, weights, parsed_if_streamed=parsed),
    )
