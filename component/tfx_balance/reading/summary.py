"""What a Trainer module needs to know about the classes."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tfx_balance import labels as label_rules
from tfx_balance.arrays import Array, Counts, Floats
from tfx_balance.batching import label_columns, recipes
from tfx_balance.batching.population import LabelPairs, Population, divided
from tfx_balance.batching.recipes import Recipe
from tfx_balance.batching.stream import Stream
from tfx_balance.errors import BalanceError, to_weight, whole_number
from tfx_balance.labels import AttributeValue, Label, StratumName
from tfx_balance.limits import MAX_OUTPUTS, MAX_START_STEP
from tfx_balance.reading import feature_specs
from tfx_balance.reading.feature_specs import FeatureSpec
from tfx_balance.reading.pooled_splits import FilePattern, PooledSplits

_USE_WEIGHTS = "To restore the natural mix, read with weights='natural'."

# Shares that were typed with two decimals, such as three times 0.33, still count as a whole.
_ROUNDING = 0.011

# The codes of what is not one of an attribute's known values.
_MISSING = -1
_UNSEEN = -2

Method = TypeVar("Method", bound=Callable[..., Any])


def _plain_python(method: Method) -> Method:
    """Keeps AutoGraph from rewriting all that a `tf.function` reaches through the method. It needs no TensorFlow."""
    method.autograph_info__ = None  # type: ignore[attr-defined]
    return method


class ClassSummary:
    """The classes and features of one or more splits. Make one with `ClassSummary.load`.

    Where shares change, `step` chooses those of one batch, counted over all workers. The default is the last.
    Without a recipe, the methods describe the rows in `Split-*/`, or all rows of labels in memory. With
    `weight_key`, every natural count is a sum of weights.
    """

    def __init__(
        self, population: Population, splits: PooledSplits | None, pairs: LabelPairs | None = None
    ) -> None:
        self._population, self._strata = population, population.strata
        self._splits, self._given_pairs = splits, pairs

    @classmethod
    def load(cls, file_pattern: FilePattern) -> "ClassSummary":
        """Reads the summary of `fn_args.train_files` or the like. It reads no records."""
        splits = PooledSplits.open(file_pattern)
        return cls(splits.population, splits)

    @classmethod
    def from_labels(
        cls,
        labels: Any,
        *,
        multi_label: bool = False,
        classes: Iterable[Label] | None = None,
        ignore_labels: Iterable[Label] = (),
    ) -> "ClassSummary":
        """The summary of labels in memory, as `BalancedSampler` takes them. It knows no features."""
        labelled = label_columns.read(labels, multi_label, classes, ignore_labels)
        return cls(labelled.population, None, labelled.pairs)

    @property
    def classes(self) -> list[Label]:
        """The labels in order of y, including those that only other splits have. Bins count from 0."""
        return list(self._strata.labels)

    @property
    def y(self) -> dict[Label, int]:
        """What the model sees for each label or, with `multi_label`, its place in y."""
        return dict(zip(self.classes, self._strata.y, strict=True))

    @property
    def counts(self) -> dict[Label, float]:
        """The natural count of each label, before balancing."""
        return dict(zip(self.classes, self._population.label_totals.tolist(), strict=True))

    @property
    def strata(self) -> dict[StratumName, float]:
        """The natural count of each stratum, by the name that `Ratios` knows it by."""
        return dict(zip(self._strata.names, self._population.natural.tolist(), strict=True))

    @property
    def attributes(self) -> list[str]:
        """The features whose values follow the label in a stratum's name."""
        return list(self._strata.attributes)

    @property
    def edges(self) -> list[float]:
        """The rising edges of the bins, one more than there are bins. Empty without `bins`."""
        return list(self._strata.edges)

    @property
    def num_outputs(self) -> int:
        """The width of a model's last layer: the largest y plus 1, or 1 for a binned number."""
        return 1 if self._strata.task == "bins" else self._strata.y[-1] + 1

    @property
    def feature_spec(self) -> FeatureSpec:
        """The stored schema without the label, dense wherever a feature has one length."""
        return self.spec()

    @_plain_python
    def spec(self, names: Iterable[str] | None = None, *, fill_missing: bool = False) -> FeatureSpec:
        """The feature spec of these features, or of all.

        With `fill_missing`, a feature that is sometimes missing is dense, with 0 or "" in its place.
        """
        if self._splits is None:
            raise BalanceError("A summary of labels knows no features. Use ClassSummary.load on an artifact.")
        return feature_specs.stored_spec(self._splits, names, fill_missing)

    def steps_per_epoch(self, batches: Recipe, *, seed: int = 0, workers: int = 1) -> int:
        """The fewest steps in which the workers together see every record of every drawn stratum.

        Where classes take turns, the last round's order counts, so pass the input function's `seed`.
        """
        return Stream(self._population, batches, seed=seed, workers=workers).steps_per_epoch()

    @_plain_python
    def shares(self, batches: Recipe | None = None, *, step: int | None = None) -> dict[Label, float]:
        """For each label, the share of the records in these batches that have it."""
        return dict(zip(self.classes, self._by_label(self._shares(batches, step)).tolist(), strict=True))

    @_plain_python
    def class_weights(
        self,
        batches: Recipe | None = None,
        *,
        step: int | None = None,
        prior: Mapping[Any, float] | None = None,
    ) -> dict[int, float]:
        """By y, for the drawn classes, the loss weights that give each the same say, or its share of `prior`."""
        if self._strata.task != "classes":
            raise BalanceError(
                f"class_weights needs a y that is one class, which {self._strata.task} does not give. "
                f"{_USE_WEIGHTS} For weights of your own, `shares` has each label's share of the batches."
            )
        shares = self._by_label(self._shares(batches, step))
        drawn = np.flatnonzero(shares)
        wanted = np.ones(len(drawn)) if prior is None else self._real_shares(prior)[drawn]
        weights = wanted / wanted.sum() / shares[drawn]
        return {self._strata.y[c]: weight for c, weight in zip(drawn, weights.tolist(), strict=True)}

    @_plain_python
    def logit_offsets(
        self,
        batches: Recipe | None = None,
        *,
        step: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        prior: Mapping[Any, float] | None = None,
    ) -> Any:
        """By y, log(natural share) - log(share in these batches), as `num_outputs` float32 values.

        Add them to the logits of a model trained on these batches for real-world probabilities. A y that
        is never drawn gets 0, since the model has learned nothing about it that could be corrected. With
        `multi_label` the outputs are sigmoids, and each offset is a difference of log odds.

        Args:
            attributes: A dict with the values of the strata's attributes, such as a batch of features. The
                shares are then those among the records with the same values, and each record gets a row.
                Values that training never drew together get the offsets of all records. Tensors give a
                tensor, also in a serving signature. Where strata have no attributes, it is ignored.
            prior: By label, its known share of the real world, in place of the natural one. The classes that
                it leaves out share the rest in their natural proportions.
        """
        if self._strata.task == "bins":
            raise BalanceError(f"With bins, y is a number, so there are no logits to correct. {_USE_WEIGHTS}")
        if self.num_outputs > MAX_OUTPUTS:
            raise BalanceError(
                f"The largest y is {self.num_outputs - 1:,}, and logit_offsets stops at {MAX_OUTPUTS:,} "
                "outputs. Give ClassBalancer classes=[...], so that y counts from 0."
            )
        shares = self._shares(batches, step)
        in_batches, in_nature = self._by_label(shares), self._real_shares(prior)
        _refuse_weightless(self.classes, in_batches, in_nature)
        overall = np.zeros(self.num_outputs, np.float32)
        overall[self._strata.y] = _log_ratio(in_nature, in_batches)
        if self._strata.task == "multi_label":
            # A label that is in all drawn records, but for rounding, has no odds to correct.
            uncertain = (in_batches > 0) & (in_batches < 1 - 1e-12)
            overall[self._strata.y] -= _log_ratio(1 - in_nature, 1 - in_batches)
            overall[self._strata.y] *= uncertain
        return (
            self._by_attributes(shares, in_nature, overall, attributes)
            if self._strata.attributes
            else overall
        )

    @_plain_python
    def sigmoid_offset(
        self,
        batches: Recipe | None = None,
        *,
        step: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        prior: Mapping[Any, float] | None = None,
    ) -> Any:
        """What to add to the logit of one sigmoid output for y 0 and 1. Its last dimension is 1, like the logit's.

        The arguments are those of `logit_offsets`.
        """
        if self._strata.task != "classes" or self._strata.y != [0, 1]:
            raise BalanceError(
                f"sigmoid_offset is for two classes with y 0 and 1, but the labels are "
                f"{label_rules.listed(self.classes)}, as {self._strata.task}. Use logit_offsets."
            )
        offsets = self.logit_offsets(batches, step=step, attributes=attributes, prior=prior)
        return offsets[..., 1:] - offsets[..., :1]

    def _real_shares(self, prior: Mapping[Any, float] | None) -> Floats:
        """By class, the share of the real world's records that have its label."""
        shares = self._population.label_shares()
        if prior is None:
            return shares
        if not isinstance(prior, Mapping):
            raise BalanceError(
                f"prior must be a dict of label to share, such as {{1: 0.002}}, not {prior!r}."
            )
        labels = label_rules.distinct("prior", prior)
        named = [self._strata.class_of[members[0]] for members in self._strata.named("prior", labels)]
        given = [float(to_weight("A share of prior", share)) for share in prior.values()]
        if not all(0 < share < 1 for share in given):
            raise BalanceError(f"Each share of prior must be above 0 and below 1, but it is {dict(prior)}.")
        if self._strata.task == "classes":
            total, others = math.fsum(given), np.delete(shares, named).sum()
            if total >= 1 if others else abs(total - 1) > _ROUNDING:
                needed = (
                    "less than 1, to leave a share for the classes that it does not name" if others else "1"
                )
                raise BalanceError(f"The shares of prior add up to {total:g}. They must add up to {needed}.")
            shares *= (1 - total) / others if others else 0
        shares[named] = given
        return shares

    def _by_attributes(
        self, shares: Floats, real_shares: Floats, overall: Floats, features: Mapping[str, Any] | None
    ) -> Any:
        strata = self._strata
        # A prior changes how common a class is, and not the mix of attributes within it.
        natural = (
            self._population.natural * divided(real_shares, self._population.label_totals)[strata.class_of]
        )
        if features is None:
            raise BalanceError(
                f"The offsets depend on each record's {label_rules.listed(strata.attributes)}. Pass "
                "attributes=features, a dict that has those values."
            )
        _refuse_weightless(strata.names, shares, natural)
        known = list(dict.fromkeys(strata.values[stratum] for stratum in np.flatnonzero(shares)))
        if (len(known) + 1) * len(overall) > MAX_OUTPUTS:
            raise BalanceError(
                f"{len(overall):,} outputs for {len(known):,} combinations of attributes are more than "
                f"{MAX_OUTPUTS:,} offsets. {_USE_WEIGHTS}"
            )
        number = {values: i for i, values in enumerate(known)}
        row = np.array([number.get(values, len(known)) for values in strata.values])
        in_batches, in_nature = (np.bincount(row, each, len(known) + 1) for each in (shares, natural))
        # A class that has no record with these values was sampled there as it was in all.
        rate = divided(np.bincount(strata.class_of, natural, len(strata.y)), self._by_label(shares))
        table = np.zeros((len(known) + 1, len(overall)), np.float32)
        table[:, strata.y] = _log_ratio(np.outer(in_batches, rate), in_nature[:, None])
        found = np.flatnonzero(natural)
        table[row[found], self._population.y[found]] = _log_ratio(
            natural * in_batches[row], shares * in_nature[row]
        )[found]
        table[-1] = overall
        return _look_up(table, strata.attributes, known, features)

    def _shares(self, batches: Recipe | None, step: int | None) -> Floats:
        """By stratum."""
        if batches is None:
            if step is not None:
                raise BalanceError(
                    "step chooses a batch of a recipe. Pass that recipe too, or leave out step."
                )
            rows = (
                self._splits.total(lambda split: split.written) if self._splits else self._population.natural
            )
            return divided(rows, rows.sum())
        drawn, schedule = recipes.resolve(batches, self._population)
        shares = np.zeros(len(self._strata))
        shares[drawn] = schedule.shares
        if step is not None:
            step = whole_number("step", step, 0, MAX_START_STEP)
            shares[drawn] = schedule.shares_at(step, np.arange(len(drawn)))
        return shares

    def _by_label(self, shares: Floats) -> Floats:
        if self._strata.task != "multi_label":
            return np.bincount(self._strata.class_of, shares, len(self._strata.labels))
        pairs = self._pairs
        of_pair = shares[pairs.strata] * pairs.counts / self._natural_records[pairs.strata]
        return np.bincount(pairs.classes, of_pair, len(self._strata.labels))

    @property
    def _natural_records(self) -> Counts:
        """By stratum, its records before balancing, whatever their weights."""
        return self._splits.total(lambda split: split.natural) if self._splits else self._population.natural

    @functools.cached_property
    def _pairs(self) -> LabelPairs:
        pairs = self._splits.label_pairs() if self._splits else self._given_pairs
        assert pairs is not None
        return pairs


def _refuse_weightless(names: Sequence[Any], drawn: Floats, natural: Floats) -> None:
    if weightless := [names[i] for i in np.flatnonzero((drawn > 0) & (natural == 0))]:
        raise BalanceError(
            f"The records of {label_rules.listed(weightless)} are trained on, but all their weights are 0, and no "
            "finite offset gives a probability of 0. Pass a recipe that does not draw them, and train on its "
            "batches, or give some of them a weight above 0."
        )


def _log_ratio(natural: Floats, drawn: Floats) -> Floats:
    """0 where either is 0."""
    both = (natural > 0) & (drawn > 0)
    return np.log(np.where(both, natural, 1)) - np.log(np.where(both, drawn, 1))


def _look_up(
    table: Floats, names: Sequence[str], known: Sequence[tuple[AttributeValue, ...]], features: Any
) -> Any:
    """For each record, the row of `table` for its combination of values, or the last row if that is not known.

    The result is a tensor if a feature is one, and has no batch dimension if all features are single values.
    Where no stratum has the value 0 or "", that counts as missing, since `fill_missing` gives it.
    """
    if not isinstance(features, Mapping) or any(name not in features for name in names):
        raise BalanceError(
            f"attributes must be a dict that has {label_rules.listed(names)}, such as a batch of features."
        )
    columns = [features[name] for name in names]
    tf = sys.modules.get("tensorflow")
    in_graph = tf is not None and any(map(tf.is_tensor, columns))
    # Each attribute in turn narrows down the record's combination: a transition table for each.
    state: Any = 0
    states = np.zeros(len(known), np.int64)
    for i, (name, column) in enumerate(zip(names, columns, strict=True)):
        values = list(dict.fromkeys(each[i] for each in known if each[i] is not None))
        code = {value: number for number, value in enumerate(values)}
        width = len(values) - _UNSEEN
        own = np.array([code.get(each[i], _MISSING) - _UNSEEN for each in known])
        steps, states = np.unique(states * width + own, return_inverse=True)
        codes = _tensor_codes(column, values) if in_graph else _codes(name, column, values)
        state = _find(steps, state * width + codes - _UNSEEN, tf if in_graph else None)
    ordered = np.vstack([table[np.argsort(states)], table[-1:]])
    return tf.gather(ordered, state) if tf and in_graph else ordered[state]


def _find(ascending: Array, wanted: Any, tf: Any) -> Any:
    """The position of each wanted number, or `len(ascending)` if it is not there."""
    padded = np.append(ascending, -1)
    if tf is None:
        at = np.searchsorted(ascending, wanted)
        return np.where(padded[at] == wanted, at, len(ascending))
    at = tf.searchsorted(ascending, tf.reshape(wanted, [-1]), out_type=tf.int64)
    at = tf.reshape(at, tf.shape(wanted))
    return tf.where(tf.gather(padded, at) == wanted, at, len(ascending))


def _codes(name: str, column: Any, values: Sequence[Any]) -> Array:
    code = {"": _MISSING, "0": _MISSING if isinstance([*values, 0][0], int) else _UNSEEN}
    code |= {str(value): number for number, value in enumerate(values)}
    given = np.asarray(column, object)
    if given.ndim > 1 and given.size != len(given):
        raise BalanceError(
            f"The attribute {name!r} needs one value a record, but has the shape {given.shape}."
        )
    found = (label_rules.in_memory(name, value) for value in given.ravel())
    codes = [_MISSING if value is None else code.get(str(value), _UNSEEN) for value in found]
    return np.array(codes, np.int64).reshape(given.shape[:1])


def _tensor_codes(column: Any, values: Sequence[Any]) -> Any:
    """Compares with constants, since a lookup table would have to be attached to the model to be saved."""
    import tensorflow as tf

    if isinstance(column, tf.SparseTensor):
        column = tf.RaggedTensor.from_sparse(column)
    missing: Any = False
    if isinstance(column, tf.RaggedTensor):
        missing = column.row_lengths() == 0
        column = column.to_tensor(shape=[None, 1])
    column = tf.convert_to_tensor(column)
    column = tf.reshape(column, tf.shape(column)[:1])
    if column.dtype.is_floating:
        missing |= tf.math.is_nan(column)
        column = tf.where(missing, tf.zeros_like(column), column)
    if column.dtype != tf.string:
        column = tf.strings.as_string(tf.cast(column, tf.int64))
    # The filler comes last, so that a stratum's own 0 or "" is found first.
    texts = [*map(label_rules.to_bytes, values)]
    texts += [b"", b"0"] if isinstance([*values, 0][0], int) else [b""]
    matches = column[..., None] == tf.constant(texts)
    first = tf.reduce_min(tf.where(matches, np.arange(len(texts)), len(texts)), axis=-1)
    codes = np.array([*range(len(values)), *[_MISSING] * (len(texts) - len(values)), _UNSEEN])
    return tf.where(missing, tf.constant(_MISSING, tf.int64), tf.gather(codes, first))
