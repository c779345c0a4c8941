"""Turns the manifest and the indexes of format 1 into the content of a format-2 manifest."""

import dataclasses
import hashlib
from typing import Any

import numpy as np

from tfx_balance.arrays import Array, groups
from tfx_balance.artifact import features, layout
from tfx_balance.artifact.blocks import TABLE_ENTRY, crc32c
from tfx_balance.artifact.damage import DamageError, read_file

# `index.bin` has one entry for each block, in order of class and then of row.
INDEX_ENTRY = np.dtype(
    [
        ("class", "<u4"),
        ("records", "<u4"),
        ("file", "<u4"),
        ("offset", "<u8"),
        ("size", "<u4"),
        ("crc32c", "<u4"),
        ("longest", "<u4"),
    ]
)


def upgrade(root: str, content: dict[str, Any]) -> dict[str, Any]:
    """Reads the index of each split. What format 1 did not record is given as empty or None."""
    labels = content["labels"]
    splits = {
        name: _split(split, _load_index(f"{layout.pools_folder(root, name)}/index.bin", split))
        for name, split in content["splits"].items()
    }
    return {
        "strata": {
            "label_key": content["label_key"],
            "task": "classes",
            "labels": labels,
            "y": content["y"],
            "class_of": list(range(len(labels))),
            "values": [],
        },
        "target": {"type": "string" if isinstance(labels[0], str) else "int64", "one_hot": False},
        "record_kind": "example",
        "features": {name: _feature(stored) for name, stored in content["features"].items()},
        "origin": {"records": {}, "transform": None, "is_known": False},
        "units": None,
        "splits": splits,
    }


def _load_index(path: str, split: dict[str, Any]) -> Array:
    data = read_file(path)
    if hashlib.sha256(data).hexdigest() != split["index_sha256"]:
        raise DamageError(path, "fails its checksum")
    index: Array = np.frombuffer(data, INDEX_ENTRY)
    if (index["file"] >= len(split["pool_sizes"])).any():
        raise DamageError(path, "names a pool file that the manifest does not have")
    return index


def _split(split: dict[str, Any], index: Array) -> dict[str, Any]:
    kept = np.array(split["kept"], np.int64)
    most_bytes = index["records"].astype(np.int64) * index["longest"]
    block_rows = np.ones_like(kept)
    np.maximum.at(block_rows, index["class"], index["records"])
    record_bytes = np.bincount(index["class"], most_bytes, len(kept)).astype(np.int64) // np.maximum(kept, 1)
    pools = []
    for number, members in groups(index["file"].astype(np.int64)):
        table = index[members][list(TABLE_ENTRY.names or ())].astype(TABLE_ENTRY).tobytes()
        pools.append(
            {
                "rows": int(index["records"][members].sum()),
                "size": split["pool_sizes"][number],
                "blocks": len(members),
                "record_bytes": int(most_bytes[members].sum()),
                "table_crc32c": crc32c(table),
                "table": table,
            }
        )
    return {
        **{name: split[name] for name in ("natural", "kept", "written")},
        "unlabelled": 0,
        "record_bytes": record_bytes.tolist(),
        "block_rows": block_rows.tolist(),
        "label_totals": split["natural"],
        "shards": [{"size": size, "crc32c": None} for size in split["shard_sizes"]],
        "pools": pools,
        "label_pairs": None,
    }


def _feature(stored: dict[str, Any]) -> dict[str, Any]:
    feature = features.from_fields(stored["kind"], {name: _field(value) for name, value in stored.items()})
    if feature is None:
        raise ValueError(f"no feature is a {stored['kind']}")
    return dataclasses.asdict(feature)


def _field(value: Any) -> Any:
    """Format 1 stored the fields of `tf.io` classes, with a `kind` on all that JSON lacks."""
    match value:
        case list():
            return [_field(item) for item in value]
        case {"kind": "DType", "name": name}:
            return name
        case {"kind": "bytes", "hex": digits}:
            return bytes.fromhex(digits)
        case {"kind": kind, "key": by} | {"kind": kind, "length": by}:
            return kind, by
    return value
