"""What an artifact remembers of its units: the ledgers that `previous` reads, and the sketch that pooling reads."""

import dataclasses
import enum
from typing import Any, Literal

import numpy as np

from tfx_balance import structs
from tfx_balance.artifact import format_2, layout
from tfx_balance.artifact.damage import StoredFile
from tfx_balance.structs import Entries

LedgerKind = Literal["records", "ids", "groups"]

# A unit's 128-bit key, the split or fold that it went to or -1, and its records in the input. `expected` is how many a
# later run must find, or else suspect that they came back corrected: the most it has had since anything ruled that out.
UNIT = np.dtype([("high", "<u8"), ("low", "<u8"), ("fold", "<i2"), ("records", "<u4"), ("expected", "<u4")])
# One of the lowest keys of a `SketchKind`, and the number of a split that has it.
SKETCH = np.dtype([("key", "<u8"), ("split", "<u2"), ("kind", "u1")])
# About this many keys of each kind are kept. Up to this many records, all are.
SKETCH_KEYS = 1 << 16


class SketchKind(enum.IntEnum):
    RECORDS = 0
    IDS = 1


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Files of `UNIT` entries, of which the empty ones are not written.

    They also list the units that earlier artifacts placed and this input lacks.

    Attributes:
        name: It tells the files from those of the artifact's other ledgers. Only format 2 has none.
        left_out: For records, the features that their fingerprints leave out.
        format_2_keys: For groups, some of the keys are those of format 2.
    """

    name: str
    kind: LedgerKind
    left_out: list[str]
    files: list[StoredFile]
    format_2_keys: bool = False

    def read(self, root: str, number: int) -> Entries:
        data = self.files[number].read(layout.ledger_path(root, self.name, number))
        if self.name:
            return np.frombuffer(data, UNIT).copy()
        old = np.frombuffer(data, format_2.UNIT)
        return structs.make(UNIT, len(old), **structs.columns(old), records=1, expected=1)


@dataclasses.dataclass(frozen=True)
class Units:
    """How the input was cut, and where each unit went.

    Attributes:
        fold: (i, k) for fold i of k.
        subsets: The split of each fold, by its number. Without `fold`, each split is one fold.
        digest: It names this cut among the `ancestors` of later ones.
        ancestors: The digests of all earlier cuts whose placements were kept.
    """

    id_key: str | None
    group_key: str | list[str] | None
    time_key: str | None
    separate_duplicates: bool
    fold: tuple[int, int] | None
    subsets: list[str]
    ledgers: list[Ledger]
    ancestors: list[str]
    digest: str = ""

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "Units":
        ledgers = [
            Ledger(**each | {"files": [StoredFile(**file) for file in each["files"]]})
            for each in fields["ledgers"]
        ]
        if not all(ledger.name.isalnum() for ledger in ledgers if ledger.name):
            raise ValueError("a ledger's name is no word")
        typed: dict[str, Any] = {"fold": fields["fold"] and tuple(fields["fold"]), "ledgers": ledgers}
        return cls(**fields | typed)

    def stored_files(self, root: str) -> list[tuple[str, StoredFile]]:
        return [
            (layout.ledger_path(root, ledger.name, number), file)
            for ledger in self.ledgers
            for number, file in enumerate(ledger.files)
            if file.size
        ]
