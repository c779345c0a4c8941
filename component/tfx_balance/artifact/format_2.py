"""All that is particular to format 2: its manifest in today's form, its units, and how it knew a group."""

from typing import Any

import numpy as np
import xxhash

from tfx_balance.arrays import Counts, Keys

# It did not say which units the input had, so each counts as one record of the last run.
UNIT = np.dtype([("high", "<u8"), ("low", "<u8"), ("fold", "<u2")])


def upgrade(content: dict[str, Any], units_digest: str) -> dict[str, Any]:
    """Its fingerprints left no feature out."""
    types = {
        feature.get("value_key") or name: feature["type"] for name, feature in content["features"].items()
    }
    types[content["strata"]["label_key"]] = content["target"]["type"]
    if units := content["units"]:
        by_group = bool(units["group_key"])
        ledger = {
            "name": "",
            "kind": "groups" if by_group else "records",
            "left_out": [],
            "files": units["files"],
        }
        units = {
            **{
                name: units[name]
                for name in ("group_key", "time_key", "separate_duplicates", "fold", "ancestors")
            },
            "id_key": None,
            "subsets": units["portions"],
            "ledgers": [ledger | {"format_2_keys": by_group}],
            "digest": units_digest,
        }
    return content | {"origin": content["origin"] | {"types": types}, "units": units}


def group_hashes(lengths: Counts, values: Any) -> Keys:
    """It took a group as the record holds it, but for leading zeros. `values` is an Arrow array."""

    def text(value: bytes | float | int) -> bytes:
        if isinstance(value, bytes):
            return (value.lstrip(b"0") or b"0") if value.isdigit() else value
        return str(int(value) if float(value).is_integer() else value).encode()

    encoded, hashes = values.dictionary_encode(), np.zeros(len(lengths), np.uint64)
    distinct = np.fromiter(
        map(xxhash.xxh3_64_intdigest, map(text, encoded.dictionary.to_pylist())), np.uint64
    )
    hashes[np.repeat(np.arange(len(lengths)), lengths)] = distinct[encoded.indices.to_numpy()]
    return hashes
