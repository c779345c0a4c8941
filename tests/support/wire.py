"""Seeded records of every shape, and what protobuf reads in them."""

import numpy as np

from tfx_balance.records.example_message import SequenceExample

KINDS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}
TYPES = {"i": "int64", "ii": "int64", "f": "float32", "s": "string", "": "string", "é" * 70: "string"}
SEQUENCE_TYPES = {"steps": "int64", "words": "string", "levels": "float32"}


def field(tag, body):
    length, prefix = len(body), bytes([tag])
    while length > 127:
        prefix, length = prefix + bytes([length & 127 | 128]), length >> 7
    return prefix + bytes([length]) + body


def fill(feature, value_type, rng):
    """The feature may get no kind, an empty list, or values."""
    count = rng.choice([-1, 0, 1, 1, 1, 2, 5, 70])
    if count < 0:
        return
    values = getattr(feature, KINDS[value_type])
    values.SetInParent()
    if value_type == "int64":
        values.value.extend((rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)).tolist())
    elif value_type == "float32":
        values.value.extend(rng.normal(size=count).tolist())
    else:
        values.value.extend(map(rng.bytes, rng.choice([0, 1, 3, 3, 127, 128, 200], count)))


def random_records(rng, count, sequences=False):
    """Their features come in any order, in one outer field or in several."""
    records = []
    for _ in range(count):
        entries = []
        for name in rng.permutation(list(TYPES))[: rng.integers(len(TYPES) + 1)].tolist():
            message = SequenceExample()
            fill(feature := message.context.feature[name], TYPES[name], rng)
            entries.append(field(0x0A, field(0x0A, name.encode()) + field(0x12, feature.SerializeToString())))
        message, cut = SequenceExample(), rng.integers(len(entries) + 3)
        for name in list(SEQUENCE_TYPES)[: rng.integers(4) * sequences]:
            steps = message.feature_lists.feature_list[name]
            for _ in range(rng.integers(4)):
                fill(steps.feature.add(), SEQUENCE_TYPES[name], rng)
        later = field(0x0A, b"".join(entries[cut:])) if entries[cut:] else b""
        records.append(
            field(0x0A, b"".join(entries[:cut])) + message.SerializeToString(deterministic=True) + later
        )
    return records


def values_in(feature):
    kind = feature.WhichOneof("kind")
    if kind == "float_list":
        return np.array(feature.float_list.value, np.float32).tolist()
    return kind and list(getattr(feature, kind).value)


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(len(data) + 1)
        byte = rng.choice([0, 1, 2, 8, 0x0A, 0x0D, 0x12, 0x1A, 0x7F, 0x80, 0x81, 0xFF, rng.integers(256)])
        data[at : at + rng.choice([0, 1, 1, 1, 1, 3, 999])] = bytes([byte] * rng.choice([0, 1, 1, 1, 1, 6]))
    return bytes(data)
