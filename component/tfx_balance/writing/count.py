"""The first pass over the input. It counts the combinations, describes the features, and writes the record index."""

import collections
import dataclasses
import functools
import itertools
import logging
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import labels, randomness
from tfx_balance.arrays import Keys, Mask
from tfx_balance.artifact import format_2
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.classes import NO_LABELS, Census, missing_feature
from tfx_balance.planning.combinations import Combinations, number_combinations
from tfx_balance.planning.settings import Settings
from tfx_balance.records import fingerprints
from tfx_balance.records.values import FeatureProfile, add_profile
from tfx_balance.structs import Entries
from tfx_balance.writing import bundles, keys, shuffle, times
from tfx_balance.writing.bundles import Bundle, BundleReader, Source
from tfx_balance.writing.derived import Columns, Deriver
from tfx_balance.writing.labelling import Labeller
from tfx_balance.writing.previous import (
    DERIVED,
    LeftOut,
    has_derived_in_keys,
    left_out_of_content,
    left_out_of_units,
)
from tfx_balance.writing.record_index import IndexedRecords
from tfx_balance.writing.run import Run
from tfx_balance.writing.scratch import Scratch, expect
from tfx_balance.writing.times import Clock

_LOG = logging.getLogger(__name__)

# A file of the index has at most this share of what a task takes in, so that several make a page of the cut.
_INDEX_FILES_PER_TASK = 8

_IF_ABSENT = {
    "weight_key": " If a ClassBalancer upstream wrote these weights, this one needs them too: have the Transform "
    "between them return the feature unchanged."
}
_HOW_TO_FILL = {"group_key": " A record that belongs to no group can have a value of its own."}


class IndexFile(NamedTuple):
    """A scratch file with some of the record index."""

    name: str
    records: int
    size: int


class CountedBundle(NamedTuple):
    """A bundle, and what the second pass must find in it.

    Attributes:
        checksums: One for each source.
        derived_checksum: That of what `derive_fn` gave.
        first_record: How many records the bundles before it have.
    """

    bundle: Bundle
    index_files: list[IndexFile]
    checksums: list[int]
    derived_checksum: int
    first_record: int

    @property
    def records(self) -> int:
        return sum(file.records for file in self.index_files)


@dataclasses.dataclass
class Tally:
    """What some or all of the input holds.

    Attributes:
        records: By split of the input.
        features, derived: The records' own features, and those of `derive_fn`.
        lacking: By feature, the records without a usable value of a key.
        read: The features that `derive_fn` read.
        latest_times: The `times.latest` of the chunks that have each set of readings.
    """

    census: Census = dataclasses.field(default_factory=Census)
    records: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    features: dict[str, FeatureProfile] = dataclasses.field(default_factory=dict)
    derived: dict[str, FeatureProfile] = dataclasses.field(default_factory=dict)
    lacking: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    read: set[str] = dataclasses.field(default_factory=set)
    latest_times: dict[np.dtype, Entries] = dataclasses.field(default_factory=dict)
    largest_weight: float = 0.0
    usual_layout: bool = True

    @property
    def all_features(self) -> dict[str, FeatureProfile]:
        return dict(sorted((self.features | self.derived).items()))

    def see(self, columns: Columns, labelled: Mask) -> None:
        self.usual_layout &= columns.stored.usual_layout
        self.read |= columns.read
        for features, batch in ((self.features, columns.stored), (self.derived, columns.made)):
            for name, profile in batch.profiles(labelled):
                add_profile(features, name, profile)

    def see_times(self, found: Entries) -> None:
        self.latest_times[found.dtype] = times.latest(found, self.latest_times.get(found.dtype, found[:0]))

    def add(self, other: "Tally", settings: Settings) -> None:
        self.census.add(other.census, settings)
        self.records += other.records
        self.lacking += other.lacking
        self.usual_layout &= other.usual_layout
        self.read |= other.read
        for each in other.latest_times.values():
            self.see_times(each)
        self.largest_weight = max(self.largest_weight, other.largest_weight)
        for features, more in ((self.features, other.features), (self.derived, other.derived)):
            for name, profile in more.items():
                add_profile(features, name, profile)


@dataclasses.dataclass(frozen=True)
class Counted:
    """The input, as the launching process knows it after the first pass.

    Attributes:
        source_types: The type of each column of a table that decides how its values are spelt.
        uncompared: The columns that given splits do not all have in one type. The last of `older` leaves them out.
    """

    bundles: list[CountedBundle]
    records_by_split: dict[str, int]
    tally: Tally
    combinations: Combinations
    clock: Clock | None
    deriver: Deriver | None
    source_types: dict[str, str]
    uncompared: list[str]

    @property
    def records(self) -> int:
        return sum(self.records_by_split.values())

    def quote(self, row: int, names: list[str]) -> str:
        """The values that one record has of these features, for a refusal. It reads that record's bundle again."""
        counted = next(each for each in self.bundles if row < each.first_record + each.records)
        row -= counted.first_record
        for chunk, _ in BundleReader(counted.bundle.sources):
            columns = Columns.of(chunk, self.deriver)
            if row < columns.num_rows:
                values = (columns.single(name)[row].as_py() for name in names)
                return labels.listed(
                    [labels.from_bytes(each[:100]) if isinstance(each, bytes) else each for each in values]
                )
            row -= columns.num_rows
        raise bundles.changed(counted.bundle.sources[-1])


def count(run: Run) -> Counted:
    settings, previous = run.settings, run.previous
    _LOG.info("Counting the classes.")
    if not (dealt := bundles.bundle(run.data.splits, run.data.spans)):
        raise _empty(list(run.data.splits))
    by_split = [run.data.source_types(split) for split in run.data.splits]
    source_types, uncompared = (
        _spelling_types(by_split),
        [] if settings.new_splits else _differing_columns(by_split),
    )
    job = CountJob(
        settings,
        [left_out_of_content(settings).union(uncompared)] if uncompared else previous.older_left_outs,
        previous.has_format_2_groups,
        {name for each in by_split for name, kinds in each.items() if "float32" in kinds},
        run.scratch,
        len(dealt),
    )
    run.runner.count(job, dealt)

    counted, tally = list[CountedBundle](), Tally()
    results = run.scratch.results("IndexRecords", "counts", len(dealt))
    for (own, index_files, checksums, derived_checksum), bundle in zip(results, dealt, strict=True):
        counted.append(CountedBundle(bundle, index_files, checksums, derived_checksum, tally.records.total()))
        tally.add(own, settings)
    records = {name: tally.records[split] for split, name in enumerate(run.data.splits)}
    _check(records, tally, settings)

    label = tally.all_features[settings.label_key]
    combinations = number_combinations(
        tally.census,
        settings,
        str(label.type),
        (label.least, label.most),
        previous.strata(settings.label_key),
    )
    clock = Clock.of(settings.time_key, tally.latest_times.values()) if settings.time_key else None
    return Counted(
        counted,
        records,
        tally,
        combinations,
        clock,
        job.deriver,
        source_types,
        [n for n in uncompared if n in tally.features],
    )


def _spelling_types(by_split: list[dict[str, set[str]]]) -> dict[str, str]:
    """By column, its types in all these splits as one text, unless they are all plain. A float32 is spelt plainly."""
    found: dict[str, set[str]] = collections.defaultdict(set)
    for name, kinds in itertools.chain.from_iterable(each.items() for each in by_split):
        found[name] |= {"plain" if kind == "float32" else kind for kind in kinds}
    return {name: " and ".join(sorted(kinds)) for name, kinds in sorted(found.items()) if kinds != {"plain"}}


def _differing_columns(by_split: list[dict[str, set[str]]]) -> list[str]:
    """Those that would make a row of one table differ from its copy in another. Records have no columns to go by."""
    spelling = [_spelling_types([each]) for each in by_split]
    return [
        name
        for name in sorted(set().union(*by_split) if all(by_split) else ())
        if any(name not in each for each in by_split) or len({each.get(name) for each in spelling}) > 1
    ]


@dataclasses.dataclass(frozen=True)
class CountJob:
    """What the workers need to know, and what they do. Each method may run twice, with the same result.

    Attributes:
        older_left_outs, has_format_2_groups: The other keys by which records and groups are to be known.
        float32_columns: Those that some table has in that type.
        bundles: How many there are.
    """

    settings: Settings
    older_left_outs: list[LeftOut]
    has_format_2_groups: bool
    float32_columns: set[str]
    scratch: Scratch
    bundles: int

    def find_features(self, bundle: Bundle) -> Iterator[tuple[int, Tally]]:
        """With `derive_fn`, all features are found first, so that each has one NumPy type in every call."""
        tally = Tally()
        for chunk, source in BundleReader(bundle.sources):
            columns = Columns.of(chunk)
            tally.see(columns, np.ones(columns.num_rows, bool))
            tally.records[source.split] += columns.num_rows
            for name, profile in columns.only_in_the_source().profiles(np.ones(columns.num_rows, bool)):
                add_profile(tally.features, name, profile)
        yield bundle.number, tally

    def merge_features(self, found: Iterable[tuple[int, Tally]]) -> None:
        by_bundle, whole = dict(found), Tally()
        expect("MergeFeatures", len(by_bundle), self.bundles, "bundles")
        for number in range(self.bundles):
            whole.add(by_bundle[number], self.settings)
        self.scratch.save("features", whole)

    @functools.cached_property
    def deriver(self) -> Deriver | None:
        if self.settings.derive_fn is None:
            return None
        whole: Tally = self.scratch.load("features")
        return Deriver(self.settings.derive_fn, whole.features, whole.records.total())

    def index_records(self, bundle: Bundle) -> Iterator[int]:
        """Saves a bundle's counts and its record index. It yields the number of records in each chunk as it goes."""
        indexer, reader = _Indexer(self), BundleReader(bundle.sources)
        saved, waiting, derived_checksum = list[IndexFile](), list[IndexedRecords](), 0
        waiting_bytes = 0

        def save() -> None:
            index = IndexedRecords.join(waiting)
            saved.append(IndexFile(self.scratch.add(pickle.dumps(index)), len(index), index.nbytes))
            waiting.clear()

        for number, (chunk, source) in enumerate(reader):
            columns = Columns.of(chunk, self.deriver, check=not number)
            index = indexer.index(columns, source)
            derived_checksum += columns.derived_checksum()
            # Times with different readings cannot be joined before the clock has been chosen.
            if waiting and index.time.dtype != waiting[0].time.dtype:
                save()
            waiting_bytes = index.nbytes + (waiting_bytes if waiting else 0)
            waiting.append(index)
            if waiting_bytes >= shuffle.TASK_BYTES // _INDEX_FILES_PER_TASK:
                save()
            yield len(index)
        if waiting:
            save()
        self.scratch.save(
            f"counts/{bundle.number}", (indexer.tally, saved, reader.checksums, derived_checksum)
        )


def _empty(splits: list[str]) -> BalanceError:
    return BalanceError(
        f"Split {labels.listed(splits)} of the input is empty. Check ExampleGen's patterns and hash "
        f"buckets, or pool all records and cut them anew with {arg('split_ratios')}."
    )


def _check(records_by_split: dict[str, int], tally: Tally, settings: Settings) -> None:
    empty, features = [name for name, size in records_by_split.items() if not size], tally.all_features
    if not (records := tally.records.total()) or (empty and not settings.new_splits):
        raise _empty(empty)
    for argument, name in settings.named_features:
        if name not in features:
            raise BalanceError(
                missing_feature(argument, name, features).message + _IF_ABSENT.get(argument, "")
            )
        if features[name].in_sequence:
            raise BalanceError(
                f"{arg(argument)} names the feature list {name!r}. Put it into the records' context."
            )
        if argument != "attributes" and (lacking := tally.lacking[name]):
            raise BalanceError(
                f"Every record needs exactly one value of {arg(argument, name)}, but {lacking:,} of the "
                f"{records:,} have none, several, or one that is blank or not finite. Fill it in upstream."
                + _HOW_TO_FILL.get(argument, "")
            )
    if settings.weight_key and not tally.largest_weight:
        raise BalanceError(
            f"{arg('weight_key', settings.weight_key)} is 0 in every record. Check the feature."
        )
    key = settings.sample_weight_key
    if key in features and (key != settings.weight_key or features[key].type != "float32"):
        raise BalanceError(
            f"The records have a feature {key!r} already, so the weights cannot be written under that name. Give "
            f"{arg('sample_weight_key')} another. Or, if the feature holds weights as floats, pass "
            f"{arg('weight_key', key)}, and they are replaced."
        )


class _Indexer:
    """Turns chunks of records into their index, and tallies them."""

    def __init__(self, job: CountJob) -> None:
        self._job, self._settings, self._labeller = job, job.settings, Labeller(job.settings)
        self._left_out = left_out_of_content(job.settings)
        self.tally = Tally(self._labeller.census)

    def index(self, columns: Columns, source: Source) -> IndexedRecords:
        settings, rows = self._settings, columns.num_rows
        combination, label = self._labeller.count(columns)
        self.tally.see(columns, (combination != NO_LABELS) | settings.multi_label)
        self.tally.records[source.split] += rows

        older = self._job.older_left_outs
        as_sets = settings.multi_label and not settings.one_hot
        terms = fingerprints.terms_of(
            columns.stored, settings.label_key, as_sets, self._left_out.union(*older)
        )
        content, identity, version = terms.without(self._left_out), terms.without(()), terms.path
        if columns.derived is not None:
            derived = fingerprints.terms_of(
                columns.made, "", False, [settings.weight_key] if settings.weight_key else []
            )
            version = version + derived.without(())[0]
            if has_derived_in_keys(settings):
                terms.apart[DERIVED] = derived.rest
        if settings.separate_duplicates and (left_out := left_out_of_units(settings)) is not None:
            # The ledger knows a record by its identity, which a new weight must not change.
            identity = terms.without(left_out)
            version = version + (terms.without(()) - identity)[0]
        optional = self._keys(columns)
        if settings.id_key:
            version = version + terms.without([settings.id_key])[0]
            optional["span"] = np.full(rows, source.span)
            values = self._unit_key(columns, "id_key", settings.id_key)
            identity = identity if values is None else keys.id_hashes(values)
        # A table's key can differ where the feature does not, since that holds only a float32.
        for name in {"time", "group"} & optional.keys():
            key = optional[name][optional[name].dtype.names[-1]] if name == "time" else optional[name]
            version = version + randomness.derive(0, np.add(key, 0.0).view(np.uint64))
        if label is not None:
            optional["label"] = label
        return IndexedRecords(
            content=content,
            identity=identity,
            version=version,
            older=np.array([terms.without(left_out) for left_out in older], np.uint64).reshape(-1, 2, rows),
            combination_key=combination,
            size=terms.size.astype(np.uint32),
            given_split=np.full(rows, source.split, np.int16),
            **optional,
        )

    def _keys(self, columns: Columns) -> dict[str, Any]:
        """The columns of the index for groups, times and weights."""
        settings, tally, rows = self._settings, self.tally, columns.num_rows
        found: dict[str, Any] = {}
        if settings.group_keys:
            found["group"] = self._groups(columns)
        if self._job.has_format_2_groups:
            found["format_2_group"] = format_2.group_hashes(*columns.values(settings.group_keys[0]))
        if settings.time_key:
            found["time"] = np.zeros(rows, [("integer", np.int64)])
            if (values := self._complete(columns, settings.time_key)) is not None:
                found["time"] = times.read_times(values, settings.time_key)
                tally.see_times(found["time"])
        if settings.weight_key:
            found["weight"] = np.zeros(rows, np.float32)
            if self._complete(columns, settings.weight_key) is not None:
                found["weight"] = keys.weights_of(columns.values(settings.weight_key)[1], settings.weight_key)
                tally.lacking[settings.weight_key] += int(np.isinf(found["weight"]).sum())
                tally.largest_weight = max(tally.largest_weight, float(found["weight"].max()))
        return found

    def _groups(self, columns: Columns) -> Keys:
        parts = [self._unit_key(columns, "group_key", name) for name in self._settings.group_keys]
        if any(values is None for values in parts):
            return np.zeros(columns.num_rows, np.uint64)
        return randomness.derive(*map(keys.group_hashes, parts))

    def _unit_key(self, columns: Columns, argument: str, name: str) -> Any:
        if (values := self._complete(columns, name)) is not None:
            keys.check_exact(values, argument, name, name in self._job.float32_columns)
        return values

    def _complete(self, columns: Columns, name: str) -> Any:
        """The values of a key. If a record lacks one it gives None, and the run is refused once all are counted."""
        values = columns.single(name)
        lacking = columns.num_rows - int(keys.usable(values).sum())
        self.tally.lacking[name] += lacking
        return None if lacking else values
