"""The manifest: written last, it makes an artifact whole and vouches for every other file."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import Any, Literal

import google_crc32c
import numpy as np

from tfx_balance.arrays import Array
from tfx_balance.artifact import files, format_1, layout
from tfx_balance.artifact.damage import DamageError
from tfx_balance.artifact.features import Feature, Features
from tfx_balance.artifact.pool_files import PoolFile, StoredPools
from tfx_balance.errors import ArtifactError
from tfx_balance.records.values import ValueType
from tfx_balance.strata import Strata

RecordKind = Literal["example", "sequence_example"]

# An entry of a units file: a unit's 128-bit identity, and the portion that it went to.
UNIT = np.dtype([("high", "<u8"), ("low", "<u8"), ("portion", "<u2")])

# An entry of a label pairs file: how many natural records of a stratum have the label of a class.
LABEL_PAIR = np.dtype([("stratum", "<u4"), ("class", "<u4"), ("count", "<u8")])

_COPIED_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class StoredFile:
    """A file's length and checksum. Format 1 has no checksum of whole files."""

    size: int
    crc32c: int | None

    @classmethod
    def of(cls, data: bytes | Array) -> "StoredFile":
        # The library takes only bytes, and small copies need no fresh memory.
        checksum = google_crc32c.Checksum()
        for start in range(0, len(data), _COPIED_BYTES):
            checksum.update(bytes(data[start : start + _COPIED_BYTES]))
        return cls(len(data), int.from_bytes(checksum.digest(), "big"))


@dataclasses.dataclass(frozen=True)
class Target:
    """How the records hold their label."""

    type: ValueType
    one_hot: bool


@dataclasses.dataclass(frozen=True)
class Origin:
    """What the input was: its records by split, and a digest of the Transform graph that encoded them."""

    records: dict[str, int]
    transform: str | None


@dataclasses.dataclass(frozen=True)
class Units:
    """How the input was cut into new splits, and the files that say where each unit went.

    Attributes:
        fold: (i, k) for fold i of k.
        portions: The split of each portion, by its number. With `fold`, each of the k folds is a portion.
        files: They hold `UNIT` entries, also for units that earlier artifacts placed and this input lacks.
        ancestors: The digests of all earlier artifacts whose placements were kept.
    """

    group_key: str | None
    time_key: str | None
    separate_duplicates: bool
    fold: tuple[int, int] | None
    portions: list[str]
    files: list[StoredFile]
    ancestors: list[str]

    @property
    def digest(self) -> str:
        return digest(self)


@dataclasses.dataclass(frozen=True)
class StoredSplit:
    """The plan that a split was written by, and its files.

    Attributes:
        natural, kept, written: By stratum, the records before balancing, in the pool, and in `Split-<name>/`.
        unlabelled: The records that are in no stratum.
        record_bytes, block_rows: By stratum, the mean length of a record, and the rows in a block.
        label_totals: By class, the natural records that have its label.
        label_pairs: For multi-label data, the file of `LABEL_PAIR` entries.
        thinned: Whether `keep` left records out.
        natural_weight, kept_weight, label_weights: With `weight_key`, the sums of the weights of the records that
            `natural`, `kept` and `label_totals` count.
    """

    natural: list[int]
    kept: list[int]
    written: list[int]
    unlabelled: int
    record_bytes: list[int]
    block_rows: list[int]
    label_totals: list[int]
    shards: list[StoredFile]
    pools: list[PoolFile]
    label_pairs: StoredFile | None
    thinned: bool = False
    natural_weight: list[float] | None = None
    kept_weight: list[float] | None = None
    label_weights: list[float] | None = None

    def open_pools(self, root: str, name: str) -> StoredPools:
        paths = [layout.pool_path(root, name, number) for number in range(len(self.pools))]
        return StoredPools(paths, self.pools, np.array(self.kept), np.array(self.block_rows))


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything that is known of an artifact.

    Attributes:
        units: None where the input's splits stayed.
        report: The copy of report.json, if it is vouched for.
        bits: For features of integers that are never negative, how many bits the widest needs.
    """

    version: int
    strata: Strata
    target: Target
    record_kind: RecordKind
    features: Features
    origin: Origin
    units: Units | None
    splits: dict[str, StoredSplit]
    bits: dict[str, int]
    report: StoredFile | None = None
    id_key: str | None = None
    weight_key: str | None = None
    sample_weight_key: str | None = None

    @property
    def hidden_features(self) -> set[str]:
        """The features that no default spec has, because a model would learn the record or its label from them."""
        return {name for name in (self.id_key, self.weight_key, self.sample_weight_key) if name}

    def with_report(self, root: str) -> "Manifest":
        """The same, with the checksum of the report that has been written into the artifact, if one has."""
        try:
            return dataclasses.replace(self, report=StoredFile.of(files.read(layout.report_path(root))))
        except FileNotFoundError:
            return self

    def encode(self) -> bytes:
        content = _plain(self)
        document = {"format_version": content.pop("version"), "sha256": digest(content), "content": content}
        return json.dumps(document, default=_plain, separators=(",", ":")).encode()


def _plain(value: Any) -> Any:
    """The JSON form of what `json` does not know. Fields that have their default value are left out."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.hex()
    fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {f.name: item for f, item in fields if f.default is dataclasses.MISSING or item != f.default}


def digest(content: Any) -> str:
    text = json.dumps(content, default=_plain, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def load(root: str, splits: Collection[str] | None = None) -> Manifest:
    """Reads the manifest of an artifact of any format.

    Args:
        splits: The splits whose pools will be read; by default, all. Format 1 describes a split's pools in
            a file of their own, so the others come with their counts alone.
    """
    path = layout.manifest_path(root)
    try:
        document = json.loads(files.read(path))
        version = document["format_version"]
        if version > layout.FORMAT_VERSION:
            raise ArtifactError(
                f"{root} has format version {version}, and this tfx-balance reads up to version "
                f"{layout.FORMAT_VERSION}. Please upgrade tfx-balance."
            )
        content = document["content"]
        if version not in (1, 2) or document["sha256"] != digest(content):
            raise ValueError("wrong checksum or version")
        return _decode(version, format_1.upgrade(root, content, splits) if version == 1 else content)
    except (FileNotFoundError, NotADirectoryError):
        raise _no_manifest(root) from None
    except ArtifactError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(path, f"cannot be read ({error})") from error


def _no_manifest(root: str) -> ArtifactError:
    if files.exists(layout.own_folder(root)) or files.exists(layout.scratch_folder(root)):
        return DamageError(
            layout.manifest_path(root), "is missing, so the run that wrote it may not have finished"
        )
    if not files.exists(root):
        return ArtifactError(f"{root} does not exist. Check the path of the balanced_examples artifact.")
    return ArtifactError(
        f"{root} was not written by ClassBalancer, or a later component such as Transform rewrote it. "
        "Put ClassBalancer after Transform, and give Trainer examples=balancer.outputs['balanced_examples']."
    )


def _decode(version: int, content: dict[str, Any]) -> Manifest:
    strata, units = content["strata"], content["units"]
    if units is not None:
        fold = units["fold"] and tuple(units["fold"])
        units = Units(**{**units, "fold": fold, "files": [StoredFile(**file) for file in units["files"]]})
    return Manifest(
        version,
        Strata(**{**strata, "values": list(map(tuple, strata["values"]))}),
        Target(**content["target"]),
        content["record_kind"],
        {name: Feature.decode(fields) for name, fields in content["features"].items()},
        Origin(**content["origin"]),
        units,
        {name: _decode_split(fields) for name, fields in content["splits"].items()},
        content.get("bits", {}),
        StoredFile(**content["report"]) if "report" in content else None,
    )


def _decode_split(fields: dict[str, Any]) -> StoredSplit:
    stored_files: dict[str, Any] = {
        "shards": [StoredFile(**file) for file in fields["shards"]],
        "pools": [PoolFile(**file) for file in fields["pools"]],
        "label_pairs": fields["label_pairs"] and StoredFile(**fields["label_pairs"]),
    }
    return StoredSplit(**fields | stored_files)


def read_file(path: str, stored: StoredFile) -> bytes:
    """The checked content of a file that the manifest vouches for, such as a units file."""
    try:
        data = files.read(path)
    except FileNotFoundError:
        raise DamageError(path, "is missing") from None
    if StoredFile.of(data) != stored:
        raise DamageError(path, "fails its checksum")
    return data
