"""The first pass over the input: it counts the cells, and leaves a note of each record.

All that follows, up to the second pass, works on these notes and moves no record. A note stands for all copies
of a record within one chunk, so that a record with millions of copies cannot swamp a task. The notes of a chunk
take consecutive *slots*, one for each copy, and the second pass finds a record's place by its slot.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from tfx_balance import labels, structs
from tfx_balance.arrays import Indices, pack, starts
from tfx_balance.errors import BalanceError
from tfx_balance.planning.census import NO_LABELS, Census, Span, missing_feature, spanning
from tfx_balance.planning.settings import Settings
from tfx_balance.records import decoding, fingerprints
from tfx_balance.records.parts import Chunk, Part
from tfx_balance.records.values import Seen
from tfx_balance.structs import Entries
from tfx_balance.writing import cut_keys, exchange
from tfx_balance.writing.combination import Combination
from tfx_balance.writing.labelling import Labeller
from tfx_balance.writing.runners import Output, Progress, Result, Runner, Step, expect
from tfx_balance.writing.scratch import Scratch

# For each record, in the order of the input: its slot, counted from the first of its chunk.
SLOT = np.dtype("<u4")

# Small parts are read together, in about this many bundles, or more where those would be too large.
_FEW_BUNDLES = 16
_SMALLEST_BUNDLE_SHARE = 32


def entry_dtype(settings: Settings, *more: tuple[str, str]) -> np.dtype:
    """The fields that describe some copies of a record at every stage, and these."""
    fields = [("high", "<u8"), ("low", "<u8"), ("slot", "<i8"), ("count", "<u4"), ("size", "<u4")]
    fields += [("tie", "<u4"), ("portion", "<i2")]
    fields += [("group", "<u8")] * bool(settings.group_key) + [("tick", "<u8")] * bool(settings.time_key)
    return np.dtype([*fields, *more])


def note_dtype(settings: Settings) -> np.dtype:
    """`key` is that of the cell, `value` the label for bins, and `portion` the split of the input."""
    return entry_dtype(settings, ("key", "<u8"), *[("value", "<f8")] * bool(settings.bins))


class Source(NamedTuple):
    part: Part
    split: int


class Piece(NamedTuple):
    """The scratch files that hold the notes and the slots of some consecutive chunks."""

    notes: str
    slots: str
    records: int


class Bundle(NamedTuple):
    """What the first pass made of the parts that one task read. `records` and `checksums` are by part."""

    pieces: list[Piece]
    records: list[int]
    checksums: list[int]


@dataclasses.dataclass
class Tally:
    """`lacking` counts the records without a usable value of `group_key` or `time_key`."""

    census: Census
    features: dict[str, Seen] = dataclasses.field(default_factory=dict)
    lacking: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


@dataclasses.dataclass
class Counted:
    """The input, as the launching process knows it after the first pass."""

    sources: list[list[Source]]
    bundles: list[Bundle]
    records_by_split: dict[str, int]
    census: Census
    features: dict[str, Seen]

    @property
    def records(self) -> int:
        return sum(self.records_by_split.values())

    @property
    def first_slots(self) -> Indices:
        """By bundle."""
        return starts(np.array([sum(bundle.records) for bundle in self.bundles], np.int64))


def least_bundle_bytes() -> int:
    return exchange.TASK_BYTES // _SMALLEST_BUNDLE_SHARE


def count_input(
    splits: dict[str, list[Part]], settings: Settings, scratch: Scratch, runner: Runner
) -> Counted:
    all_sources = [Source(part, split) for split, parts in enumerate(splits.values()) for part in parts]
    sizes = [source.part.size + 1 for source in all_sources]
    most = np.clip(sum(sizes) // _FEW_BUNDLES, least_bundle_bytes(), exchange.TASK_BYTES)
    sources = [all_sources[some] for some in pack(sizes, most)]

    tallies = Combination(scratch, "Counts", functools.partial(_add_up, settings))
    step = Step("Count", _Counter(sources, settings, scratch, tallies))
    tally, bundles = tallies.run(runner, len(sources), step) if sources else (Tally(Census()), [])
    expect("counting", len(bundles), len(sources), "tasks")

    records = dict.fromkeys(splits, 0)
    names = list(splits)
    for source, count in zip(all_sources, (n for bundle in bundles for n in bundle.records), strict=True):
        records[names[source.split]] += count
    expect("counting", sum(tally.census.records.values()), sum(records.values()))
    _check(records, tally, settings)
    return Counted(sources, bundles, records, tally.census, tally.features)


def _add_up(settings: Settings, tallies: Iterator[Tally]) -> Tally:
    whole = next(tallies)
    for tally in tallies:
        whole.census.add(tally.census, settings)
        whole.lacking += tally.lacking
        for name, seen in tally.features.items():
            decoding.add_seen(whole.features, name, seen)
    return whole


def _check(records: dict[str, int], tally: Tally, settings: Settings) -> None:
    empty = [name for name, count in records.items() if not count]
    if len(empty) == len(records) or (empty and not settings.new_splits):
        raise BalanceError(
            f"Split {labels.listed(empty)} of the input is empty. Check ExampleGen's patterns and hash "
            "buckets, or pool all records and cut them anew with split_ratios."
        )
    named = [(name, getattr(settings, name)) for name in ("label_key", "group_key", "time_key")]
    for argument, name in [*named, *(("attributes", name) for name in settings.attributes)]:
        if name is not None and name not in tally.features:
            raise missing_feature(argument, name, tally.features)
        if name is not None and tally.features[name].in_sequence:
            raise BalanceError(
                f"{argument} names the feature list {name!r}. Put it into the records' context."
            )
        if lacking := tally.lacking[argument]:
            raise BalanceError(
                f"Every record needs exactly one value of {argument}={name!r}, but {lacking:,} of the "
                f"{sum(records.values()):,} have none or several. Fill it in upstream."
                + " A record that belongs to no group can have a value of its own."
                * (argument == "group_key")
            )


class PartChecksum:
    """Changes whenever a part's records or their order do."""

    def __init__(self) -> None:
        self.value = 0

    def add(self, chunk: Chunk) -> None:
        self.value = xxhash.xxh3_64_intdigest(str(chunk.checksum()).encode(), self.value)


@dataclasses.dataclass(frozen=True)
class _Counter:
    """Holds one chunk of records, a task's worth of notes, and the cells of its parts."""

    sources: Sequence[Sequence[Source]]
    settings: Settings
    scratch: Scratch
    tallies: Combination

    def __call__(self, task: int, _: list[Any]) -> Iterator[Output]:
        labeller, bundle = Labeller(self.settings), Bundle([], [], [])
        tally = Tally(labeller.census)
        waiting: list[tuple[Entries, Indices]] = []
        first_slot = saved = 0
        for part, split in self.sources[task]:
            checksum, part_start = PartChecksum(), first_slot
            for chunk in part.chunks():
                checksum.add(chunk)
                notes = [self._notes(batch, split, labeller, tally) for batch in chunk.columns()]
                waiting.append(_with_slots(structs.join(notes[0].dtype, notes), first_slot))
                records = len(waiting[-1][1])
                first_slot += records
                yield Progress(records)
                if (first_slot - saved) * notes[0].itemsize >= exchange.TASK_BYTES // 2:
                    bundle.pieces.append(self._save(waiting))
                    waiting, saved = [], first_slot
            bundle.records.append(first_slot - part_start)
            bundle.checksums.append(checksum.value)
        if waiting:
            bundle.pieces.append(self._save(waiting))
        yield self.tallies.send(task, tally)
        yield Result(bundle)

    def _notes(self, batch: pa.RecordBatch, split: int, labeller: Labeller, tally: Tally) -> Entries:
        settings = self.settings
        keys, values = labeller.count(batch)
        for name, seen in decoding.see_features(batch, (keys != NO_LABELS) | settings.multi_label):
            decoding.add_seen(tally.features, name, seen)
        terms = fingerprints.terms_of(
            batch, settings.label_key, settings.multi_label and not settings.one_hot, ()
        )
        contents = {"high": terms.rest[0], "low": terms.rest[1], "tie": terms.path, "size": terms.size}
        notes = structs.make(
            note_dtype(settings), len(keys), key=keys, value=values, portion=split, **contents
        )
        for argument, field, find in (
            ("group_key", "group", cut_keys.groups_of),
            ("time_key", "tick", cut_keys.ticks_of),
        ):
            if name := getattr(settings, argument):
                has_one, found = find(batch, name)
                notes[field][has_one] = found
                tally.lacking[argument] += len(notes) - len(found)
        if settings.time_key:
            span = Span(int(notes["tick"].min()), int(notes["tick"].max()))
            tally.census.time_span = spanning(tally.census.time_span, span)
        return notes

    def _save(self, chunks: list[tuple[Entries, Indices]]) -> Piece:
        notes, slots = (self.scratch.add(b"".join(column)) for column in zip(*chunks, strict=True))
        return Piece(notes, slots, sum(len(each) for _, each in chunks))


def _with_slots(notes: Entries, first_slot: int) -> tuple[Entries, Indices]:
    """From one note for each record of a chunk: one for each different record, and each record's slot."""
    order = structs.order_by(notes["high"], notes["low"], notes["tie"])
    slots = np.empty(len(order), SLOT)
    slots[order] = np.arange(len(order))
    firsts = np.flatnonzero(structs.opens_run(*(notes[name][order] for name in ("high", "low", "tie"))))
    distinct = notes.take(order[firsts])
    distinct["slot"], distinct["count"] = first_slot + firsts, np.diff(firsts, append=len(order))
    return distinct, slots
