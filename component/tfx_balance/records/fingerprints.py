"""Knows a record by its content: its features and values, however they were serialised.

A fingerprint is a sum of hashes, one for each value with its feature and its place in the list. So the order of
the features cannot matter, an empty list is the same as a missing feature, and 1 is the same as 1.0. Artifacts
store fingerprints for `previous`, so these values must never change.
"""

import dataclasses
from collections.abc import Container

import numpy as np
import pyarrow as pa
import xxhash

from tfx_balance import randomness, structs
from tfx_balance.arrays import Array, Counts, Keys, Mask, owners, ranges, starts
from tfx_balance.records.columns import Decoded, FeatureGroup, unpack
from tfx_balance.records.slices import map_texts, offsets_of, reduce_runs
from tfx_balance.records.values import CONTENT_KEY, PATH_KEY

# What a serialised feature takes beside its name and its values.
_FEATURE_BYTES = 10

_PLACE_FACTOR = np.uint64(0xD1B54A32D192ED03)

# The bytes of a serialised integer, by the sign and exponent bits of the same number as a float64.
_INTEGER_BYTES = np.clip((np.arange(4096) - 1023) // 7 + 1, 1, 10)

# The arrays for this many values stay in the processor's cache, however long a list is.
_VALUES_AT_ONCE = 1 << 15


@dataclasses.dataclass
class Terms:
    """By record, the sums that make its fingerprints. Each sum is two halves, so it has the shape (2, records).

    Attributes:
        rest: Over all features but those that were set apart, and but the path of a file from a class folder.
        apart: For each feature that was set apart and that some record has.
        path: A hash of that path, or 0.
        size: About the bytes of the record, however it was serialised.
    """

    rest: Keys
    apart: dict[str, Keys]
    path: Keys
    size: Counts

    def without(self, left_out: Container[str]) -> Keys:
        """The fingerprints that leave out these features, all of which must have been set apart."""
        return sum((terms for name, terms in self.apart.items() if name not in left_out), self.rest)


def terms_of(batch: Decoded, label_key: str, labels_are_a_set: bool, apart: Container[str]) -> Terms:
    rows = batch.num_rows
    terms = Terms(np.zeros((2, rows), np.uint64), {}, np.zeros(rows, np.uint64), np.zeros(rows, np.int64))
    is_file = _is_file(batch, label_key)
    for whole in batch.groups:
        for group in whole.isolating(lambda name: name in (label_key, PATH_KEY) or name in apart):
            name = group.names[0]
            high, low, size = _hash_group(group, rows, labels_are_a_set and name == label_key)
            if name == PATH_KEY and not group.in_sequence:
                terms.path = high * is_file
                high, low, size = high * ~is_file, low * ~is_file, size * ~is_file
            if name in apart:
                terms.apart[name] = np.stack([high, low])
            else:
                terms.rest[0] += high
                terms.rest[1] += low
            terms.size += size
    return terms


def _is_file(batch: Decoded, label_key: str) -> Mask:
    """Whether each record has just the features that `ClassFolderExampleGen` gives a file."""
    own = {CONTENT_KEY, PATH_KEY, label_key}
    is_file = np.logical_and.reduce([batch.values(name)[0] == 1 for name in own])
    if is_file.any():
        is_file &= (
            sum(each.sum_by_record(unpack(each.lists)[0], batch.num_rows) for each in batch.groups) == 3
        )
    return np.logical_and(is_file, len(own) == 3)


def _hash_group(group: FeatureGroup, rows: int, as_sets: bool) -> list[Array]:
    """By record, the two sums of the hashes of these features' values, and their bytes."""
    hashes = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in group.names], np.uint64)
    keys = randomness.derive(hashes, int(group.in_sequence))
    around = _FEATURE_BYTES + np.array(list(map(len, group.names)))
    if group.singles is not None:
        shape = len(keys), rows
        bits, sizes = _bits_of(group.singles, keys)
        by_record = [each.sum(axis=0) for each in _hashes(keys[:, None], bits.reshape(shape))]
        return [*by_record, sizes.reshape(shape).sum(axis=0) + around.sum()]
    if len(group.names) > 1:
        keys, around = keys.repeat(group.sizes), around.repeat(group.sizes)
    high, low, size = (_hash_sets if as_sets else _hash_lists)(group.lists, keys)
    return [group.sum_by_record(each, rows) for each in (high, low, size + (size > 0) * around)]


def _hash_lists(lists: pa.Array, keys: Keys, are_steps: bool = False) -> tuple[Keys, Keys, Counts]:
    """For each list, two sums of its values' hashes, and their bytes. `keys` has one for each list, or for all."""
    lengths, values = unpack(lists)
    if are_steps and values.type == pa.int64():
        # The fingerprints in artifacts count only the low 32 bits of a step's integers, as tfx_bsl decodes them.
        values = pa.array(values.to_numpy().astype(np.int32).astype(np.int64))
    if len(values) == len(lengths) and lengths.max(initial=1) == 1:
        bits, sizes = _bits_of(values, keys)
        return *_hashes(keys, bits), sizes
    sums = np.zeros(len(lengths), np.uint64), np.zeros(len(lengths), np.uint64), np.zeros_like(lengths)
    first, ends = starts(lengths), lengths.cumsum()
    for start in range(0, len(values), _VALUES_AT_ONCE):
        stop = start + _VALUES_AT_ONCE
        some = slice(ends.searchsorted(start, "right"), first.searchsorted(stop))
        begin = np.maximum(first[some], start)
        counts = np.minimum(ends[some], stop) - begin
        own = keys if len(keys) == 1 else keys[some].repeat(counts)
        bits, sizes = _bits_of(values[start:stop], own)
        places = ranges(begin - first[some], counts).view(np.uint64)
        for total, terms in zip(sums, (*_hashes(own + places * _PLACE_FACTOR, bits), sizes), strict=True):
            total[some] += reduce_runs(np.add, terms, counts)
    return sums


def _hash_sets(lists: pa.Array, key: Keys) -> tuple[Keys, Keys, Counts]:
    """The same for one feature, where a list counts as its distinct values, sorted."""
    lengths, values = unpack(lists)
    (bits, sizes), owner = _bits_of(values, key), owners(lengths)
    order = np.lexsort((bits, owner))
    once = order[structs.opens_run(owner[order], bits[order])]
    lengths = np.bincount(owner[once], minlength=len(lengths))
    hashes = _hashes(key + ranges(0, lengths).view(np.uint64) * _PLACE_FACTOR, bits[once])
    high, low, size = (reduce_runs(np.add, terms, lengths) for terms in (*hashes, sizes[once]))
    return high, low, size


def _hashes(keys: Keys, bits: Keys) -> tuple[Keys, Keys]:
    high = randomness.derive(keys, bits)
    low = high >> np.uint64(29)
    low *= high
    return high, low


def _bits_of(values: pa.Array, keys: Keys) -> tuple[Keys, Counts]:
    """64 bits for each value, and its bytes. A value can be a list itself: a step of a sequence."""
    if pa.types.is_large_list(values.type) or pa.types.is_null(values.type):
        bits, _, sizes = _hash_lists(values, keys, are_steps=True)
        return bits, sizes + 6
    if pa.types.is_large_binary(values.type):
        return map_texts(hash_texts, values), np.diff(offsets_of(values)) + 2
    numbers = values.to_numpy()
    # Adding 0 turns -0.0 into 0.0.
    floats = np.add(numbers, 0.0, dtype=np.float64)
    bits = floats.view(np.uint64)
    if numbers.dtype == np.float32:
        floats[np.isnan(numbers)] = np.nan
        return bits, np.broadcast_to(4, len(bits))
    sizes = _INTEGER_BYTES[(bits >> np.uint64(52)).view(np.int64)]
    inexact = np.flatnonzero(np.abs(floats) >= 2.0**53)
    bits[inexact] = randomness.derive(0, numbers[inexact])
    return bits, sizes


def hash_texts(texts: pa.Array) -> Keys:
    return np.fromiter(
        map(xxhash.xxh3_64_intdigest, texts.to_numpy(zero_copy_only=False)), np.uint64, len(texts)
    )
