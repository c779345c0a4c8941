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
from tfx_balance.arrays import Array, Counts, Keys, owners, ranges
from tfx_balance.records import decoding
from tfx_balance.records.values import CONTENT_KEY, PATH_KEY

# What a serialised feature takes beside its name and its values.
_FEATURE_BYTES = 10

_PLACE_FACTOR = np.uint64(0xD1B54A32D192ED03)

# The bytes of a serialised integer, by the sign and exponent bits of the same number as a float64.
_INTEGER_BYTES = np.clip((np.arange(4096) - 1023) // 7 + 1, 1, 10)

# Texts this short on average are likely to repeat, so each different one is hashed once.
_SHORT_TEXT_BYTES = 32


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


def terms_of(batch: pa.RecordBatch, label_key: str, labels_are_a_set: bool, apart: Container[str]) -> Terms:
    rows = batch.num_rows
    terms = Terms(np.zeros((2, rows), np.uint64), {}, np.zeros(rows, np.uint64), np.zeros(rows, np.int64))
    is_file = _is_file(batch, label_key)
    for name, column, in_sequence in decoding.columns_of(batch):
        key = randomness.derive(xxhash.xxh3_64_intdigest(name.encode()), int(in_sequence))
        high, low, size = _hash_lists(column, key, labels_are_a_set and name == label_key)
        size = size + (size > 0) * (_FEATURE_BYTES + len(name))
        if name == PATH_KEY and not in_sequence:
            terms.path = high * is_file
            high, low, size = high * ~is_file, low * ~is_file, size * ~is_file
        if name in apart:
            terms.apart[name] = np.stack([high, low])
        else:
            terms.rest[0] += high
            terms.rest[1] += low
        terms.size += size
    return terms


def _is_file(batch: pa.RecordBatch, label_key: str) -> Array:
    """Whether each record has just the features that `ClassFolderExampleGen` gives a file."""
    own = {CONTENT_KEY, PATH_KEY, label_key}
    is_file = np.full(batch.num_rows, len(own) == 3 and own <= set(batch.schema.names))
    for name, column, _ in decoding.columns_of(batch) if is_file.any() else ():
        is_file &= decoding.unpack(column)[0] == (name in own)
    return is_file


def _hash_lists(column: pa.Array, key: Keys, as_sets: bool = False) -> tuple[Keys, Keys, Counts]:
    """For each list, two sums of its values' hashes, and their bytes. A set is its distinct values, sorted."""
    lengths, values = decoding.unpack(column)
    bits, sizes = _bits_of(values, key)
    if as_sets:
        owner = owners(lengths)
        order = np.lexsort((bits, owner))
        once = order[structs.opens_run(owner[order], bits[order])]
        lengths, bits, sizes = np.bincount(owner[once], minlength=len(lengths)), bits[once], sizes[once]
    one_each = len(bits) == len(lengths) and lengths.max(initial=1) == 1
    high = randomness.derive(
        key if one_each else key + ranges(0, lengths).view(np.uint64) * _PLACE_FACTOR, bits
    )
    low = high * (high >> np.uint64(29))
    if one_each:
        return high, low, sizes
    filled = np.flatnonzero(lengths)
    firsts = (np.cumsum(lengths) - lengths)[filled]

    def by_list(terms: Array) -> Array:
        sums = np.zeros(len(lengths), terms.dtype)
        sums[filled] = np.add.reduceat(terms, firsts)
        return sums

    return by_list(high), by_list(low), by_list(sizes)


def _bits_of(values: pa.Array, key: Keys) -> tuple[Keys, Counts]:
    """64 bits for each value, and its bytes. A value can be a list itself: a step of a sequence."""
    if pa.types.is_large_list(values.type) or pa.types.is_null(values.type):
        bits, _, sizes = _hash_lists(values, key)
        return bits, sizes + 6
    if pa.types.is_large_binary(values.type):
        sizes = np.diff(np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, 8 * values.offset))
        if sizes.sum() > _SHORT_TEXT_BYTES * len(sizes):
            return hash_texts(values), sizes + 2
        distinct = values.dictionary_encode()
        return hash_texts(distinct.dictionary)[distinct.indices.to_numpy()], sizes + 2
    numbers = values.to_numpy()
    # Adding 0 turns -0.0 into 0.0.
    floats = np.add(numbers, 0.0, dtype=np.float64)
    bits = floats.view(np.uint64)
    if numbers.dtype == np.float32:
        floats[np.isnan(numbers)] = np.nan
        return bits, np.full(len(bits), 4)
    sizes = _INTEGER_BYTES[(bits >> np.uint64(52)).view(np.int64)]
    inexact = np.flatnonzero(np.abs(floats) >= 2.0**53)
    bits[inexact] = randomness.derive(0, numbers[inexact])
    return bits, sizes


def hash_texts(texts: pa.Array) -> Keys:
    return np.fromiter(
        map(xxhash.xxh3_64_intdigest, texts.to_numpy(zero_copy_only=False)), np.uint64, len(texts)
    )
