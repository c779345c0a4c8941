"""The first pass over the input. It counts the combinations, describes the features, and writes the record index."""

import collections
import dataclasses
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfx_balance import labels, randomness
from tfx_balance.arrays import Keys, Mask
from tfx_balance.artifact import format_2
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning.census import NO_LABELS, Census, Range, covering, missing_feature
from tfx_balance.planning.settings import Settings
from tfx_balance.records import fingerprints
from tfx_balance.records.parts import Part
from tfx_balance.records.values import FeatureProfile, add_profile
from tfx_balance.writing import bundles, keys, times
from tfx_balance.writing.bundles import BundleReader, Source
from tfx_balance.writing.count.record_index import OVERHEAD, RecordIndex
from tfx_balance.writing.derived import Columns, Deriver
from tfx_balance.writing.labelling import Labeller
from tfx_balance.writing.previous import Previous, left_out_of_content
from tfx_balance.writing.runners import combine, shuffle
from tfx_balance.writing.runners.job import Progress, Runner, Work
from tfx_balance.writing.runners.scratch import Scratch
from tfx_balance.writing.times import TimeKind

_IF_ABSENT = {
    "weight_key": " If a ClassBalancer upstream wrote these weights, this one needs them too: have the Transform "
    "between them return the feature unchanged."
}
_HOW_TO_FILL = {"group_key": " A record that belongs to no group can have a value of its own."}


class IndexFile(NamedTuple):
    """A scratch file with a stretch of the record index."""

    name: str
    records: int
    size: int


class Bundle(NamedTuple):
    """What one task read. `checksums` are those of its parts, and `derived` that of what `derive_fn` gave."""

    index_files: list[IndexFile]
    checksums: list[int]
    derived: int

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
        times: The range of the times of each kind.
    """

    census: Census = dataclasses.field(default_factory=Census)
    records: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    features: dict[str, FeatureProfile] = dataclasses.field(default_factory=dict)
    derived: dict[str, FeatureProfile] = dataclasses.field(default_factory=dict)
    lacking: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    times: dict[TimeKind, Range] = dataclasses.field(default_factory=dict)
    largest_weight: float = 0.0
    usual_layout: bool = True

    def see(self, columns: Columns, labelled: Mask) -> None:
        self.usual_layout &= columns.stored.usual_layout
        for features, batch in ((self.features, columns.stored), (self.derived, columns.made)):
            for name, seen in batch.profiles(labelled):
                add_profile(features, name, seen)

    def add(self, other: "Tally", settings: Settings) -> None:
        self.census.add(other.census, settings)
        self.records += other.records
        self.lacking += other.lacking
        self.usual_layout &= other.usual_layout
        self.times |= {kind: covering(each, self.times.get(kind)) for kind, each in other.times.items()}
        self.largest_weight = max(self.largest_weight, other.largest_weight)
        for features, more in ((self.features, other.features), (self.derived, other.derived)):
            for name, seen in more.items():
                add_profile(features, name, seen)


@dataclasses.dataclass(frozen=True)
class Counted:
    """The input, as the launching process knows it after the first pass. `sources` and `bundles` are by task."""

    sources: list[list[Source]]
    bundles: list[Bundle]
    records_by_split: dict[str, int]
    tally: Tally
    deriver: Deriver | None

    @property
    def records(self) -> int:
        return sum(self.records_by_split.values())

    @property
    def features(self) -> dict[str, FeatureProfile]:
        return dict(sorted((self.tally.features | self.tally.derived).items()))


def count(
    splits: Mapping[str, list[Part]],
    spans: Mapping[str, Sequence[int]],
    settings: Settings,
    previous: Previous,
    scratch: Scratch,
    runner: Runner,
) -> Counted:
    if not (sources := bundles.bundle(splits, spans)):
        raise _empty(list(splits))

    def add_up(tallies: Iterator[Tally]) -> Tally:
        whole = Tally()
        for tally in tallies:
            whole.add(tally, settings)
        return whole

    job, function, found = runner.new_job(scratch), settings.derive_fn, None
    if function is not None:
        each = combine.combine(
            job, "FindFeatures", len(sources), lambda task: _features_in(sources[task]), add_up
        )
        found = job.once("ListFeatures", each)

    def deriver() -> Deriver | None:
        return (
            Deriver(function, found.value.features, found.value.records.total())
            if function and found
            else None
        )

    def read(task: int, _: list[Any]) -> Work[Bundle]:
        indexer = _Indexer(settings, previous)
        bundle = yield from indexer.read(sources[task], deriver(), scratch)
        scratch.save(f"tallies/{task}", indexer.tally)
        return bundle

    read_bundles = job.step("Count", len(sources), read)
    tallies = combine.merged(
        job, "AddCounts", len(sources), lambda task: scratch.load(f"tallies/{task}"), add_up
    )
    whole = job.once("AddCounts", tallies)
    runner.run(job)

    records = {name: whole.value.records[split] for split, name in enumerate(splits)}
    counted = Counted(sources, read_bundles.all(), records, whole.value, deriver())
    _check(counted, settings)
    return counted


def _features_in(sources: list[Source]) -> Tally:
    tally = Tally()
    for chunk, source in BundleReader(sources):
        columns = Columns.of(chunk)
        tally.see(columns, np.ones(columns.num_rows, bool))
        tally.records[source.split] += columns.num_rows
        for name, seen in columns.only_in_the_source().profiles(np.ones(columns.num_rows, bool)):
            add_profile(tally.features, name, seen)
    return tally


def _empty(splits: list[str]) -> BalanceError:
    return BalanceError(
        f"Split {labels.listed(splits)} of the input is empty. Check ExampleGen's patterns and hash "
        f"buckets, or pool all records and cut them anew with {arg('split_ratios')}."
    )


def _check(counted: Counted, settings: Settings) -> None:
    empty, features = [name for name, n in counted.records_by_split.items() if not n], counted.features
    if not counted.records or (empty and not settings.new_splits):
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
        if argument != "attributes" and (lacking := counted.tally.lacking[name]):
            raise BalanceError(
                f"Every record needs exactly one value of {arg(argument, name)}, but {lacking:,} of the "
                f"{counted.records:,} have none, several, or one that is blank or not finite. Fill it in upstream."
                + _HOW_TO_FILL.get(argument, "")
            )
    if settings.weight_key and not counted.tally.largest_weight:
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
    """Holds one chunk of records, half a partition of the index, and the combinations that it has found."""

    def __init__(self, settings: Settings, previous: Previous) -> None:
        self._settings, self._previous, self._labeller = settings, previous, Labeller(settings)
        self._left_out = left_out_of_content(settings)
        self.tally = Tally(self._labeller.census)

    def read(self, sources: list[Source], deriver: Deriver | None, scratch: Scratch) -> Work[Bundle]:
        reader, saved, waiting, derived = BundleReader(sources), [], list[RecordIndex](), 0

        def save() -> None:
            index = RecordIndex.join(waiting)
            saved.append(IndexFile(scratch.add(pickle.dumps(index)), len(index), index.nbytes))
            waiting.clear()

        for number, (chunk, source) in enumerate(reader):
            columns = Columns.of(chunk, deriver, check=not number)
            index = self._index(columns, source)
            derived += columns.derived_checksum()
            # Joining integer times with floats would round them before the clock has been chosen.
            if waiting and index.time is not None and index.time.dtype != waiting[0].time.dtype:
                save()
            waiting.append(index)
            if sum(each.nbytes for each in waiting) >= shuffle.TASK_BYTES // OVERHEAD // 2:
                save()
            yield Progress(len(index))
        if waiting:
            save()
        return Bundle(saved, reader.checksums, derived)

    def _index(self, columns: Columns, source: Source) -> RecordIndex:
        settings, rows = self._settings, columns.num_rows
        combination, label = self._labeller.count(columns)
        self.tally.see(columns, (combination != NO_LABELS) | settings.multi_label)
        self.tally.records[source.split] += rows

        older = self._previous.older_left_outs
        as_sets = settings.multi_label and not settings.one_hot
        terms = fingerprints.terms_of(
            columns.stored, settings.label_key, as_sets, self._left_out.union(*older)
        )
        identity, version, optional = terms.without(()), terms.path, self._keys(columns)
        if settings.id_key:
            version = version + terms.without([settings.id_key])[0]
            optional["span"] = np.full(rows, source.span)
            values = self._complete(columns, settings.id_key)
            identity = identity if values is None else keys.id_hashes(values, settings.id_key)
        # A table's key can differ where the feature does not, since that holds only a float32.
        for name in {"time", "group"} & optional.keys():
            version = version + randomness.derive(0, np.add(optional[name], 0.0).view(np.uint64))
        return RecordIndex(
            terms.without(self._left_out),
            identity,
            version,
            np.array([terms.without(left_out) for left_out in older], np.uint64).reshape(-1, 2, rows),
            combination,
            terms.size.astype(np.uint32),
            np.full(rows, source.split, np.int16),
            label=label,
            **optional,
        )

    def _keys(self, columns: Columns) -> dict[str, Any]:
        """The columns of the index for groups, times and weights."""
        settings, tally, rows = self._settings, self.tally, columns.num_rows
        found: dict[str, Any] = {}
        if settings.group_keys:
            found["group"] = self._groups(columns)
        if self._previous.has_format_2_groups:
            found["format_2_group"] = format_2.group_hashes(*columns.values(settings.group_key))
        if settings.time_key:
            found["time"] = np.zeros(rows, np.int64)
            if (values := self._complete(columns, settings.time_key)) is not None:
                kind, found["time"] = times.read_times(values, settings.time_key)
                seen = Range(found["time"].min().item(), found["time"].max().item())
                tally.times[kind] = covering(seen, tally.times.get(kind))
        if settings.weight_key:
            found["weight"] = np.zeros(rows, np.float32)
            if self._complete(columns, settings.weight_key) is not None:
                found["weight"] = keys.weights_of(columns.values(settings.weight_key)[1], settings.weight_key)
                tally.lacking[settings.weight_key] += int(np.isinf(found["weight"]).sum())
                tally.largest_weight = max(tally.largest_weight, float(found["weight"].max()))
        return found

    def _groups(self, columns: Columns) -> Keys:
        parts = [self._complete(columns, name) for name in self._settings.group_keys]
        if any(values is None for values in parts):
            return np.zeros(columns.num_rows, np.uint64)
        return randomness.derive(*map(keys.group_hashes, parts))

    def _complete(self, columns: Columns, name: str) -> Any:
        """The values of a key. If a record lacks one it gives None, and the run is refused once all are counted."""
        values = columns.single(name)
        lacking = columns.num_rows - int(keys.usable(values).sum())
        self.tally.lacking[name] += lacking
        return None if lacking else values
