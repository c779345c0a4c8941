"""The manifest: written last, it makes an artifact whole and vouches for every other file."""

import dataclasses
import hashlib
import json
from typing import Any, Literal

import numpy as np

from tfx_balance.artifact import format_1, format_2, layout
from tfx_balance.artifact.blocks import PoolFile, StoredPools
from tfx_balance.artifact.damage import DamageError, StoredFile
from tfx_balance.artifact.features import Feature, Features
from tfx_balance.artifact.ledgers import Units
from tfx_balance.errors import ArtifactError
from tfx_balance.records.values import ValueType
from tfx_balance.storage import files
from tfx_balance.strata import Strata

RecordKind = Literal["example", "sequence_example"]

# An entry of a label pairs file: how many natural records of a stratum have the label of a class.
LABEL_PAIR = np.dtype([("stratum", "<u4"), ("class", "<u4"), ("count", "<u8")])


@dataclasses.dataclass(frozen=True)
class Target:
    """How the records hold their label."""

    type: ValueType
    one_hot: bool


@dataclasses.dataclass(frozen=True)
class Origin:
    """What the input was.

    Attributes:
        records: By split.
        transform: A digest of the Transform graph that encoded them, if one did.
        types: The type of each of their features, or None if it had no value.
        is_known: False for an artifact that recorded none of this.
    """

    records: dict[str, int]
    transform: str | None
    types: dict[str, ValueType | None]
    is_known: bool = True


@dataclasses.dataclass(frozen=True)
class StoredSplit:
    """The plan that a split was written by, and its files.

    Attributes:
        natural, kept, written: By stratum, the records before balancing, in the pool, and in `Split-<name>/`.
        unlabelled: The records that are in no stratum.
        record_bytes, block_rows: By stratum, the mean length of a record, and the rows in a block.
        label_totals: By class, the natural records that have its label.
        label_pairs: For multi-label data, the file of `LABEL_PAIR` entries.
        thinned: Whether records stand for others, since `keep` left some out or their weights are not all 1.
        natural_weight, kept_weight, label_weights: With `weight_key`, the sums of the weights of the records that
            `natural`, `kept` and `label_totals` count.
        squared_weight: The sums of the squares of those in `natural`.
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
    squared_weight: list[float] | None = None

    def open_pools(self, root: str, name: str) -> StoredPools:
        paths = [layout.pool_path(root, name, number) for number in range(len(self.pools))]
        return StoredPools(paths, self.pools, np.array(self.kept), np.array(self.block_rows))


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything that is known of an artifact.

    Attributes:
        units: None where the input's splits stayed.
        report: The copy of report.json, if it is vouched for.
        hidden_upstream: The `hidden_features` of the artifacts that were the input, and what `derive_fn` read if it
            made the label.
        source_types: The type of each column of a table that decided how its values are spelt, such as "timestamp".
        derived_in_keys: The ledger of records counts the derived values, unless it says that it leaves them out.
        sketch: The file of `units.SKETCH` entries.
        bits: For features of integers that are never negative, how many bits the widest needs.
        usual_layout: Every record is known to be laid out as protobuf's own writers do it.
        unchecked_groups: The splits were cut by group upstream without `previous`, and no ledger here says how.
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
    sketch: StoredFile | None = None
    id_key: str | None = None
    weight_key: str | None = None
    sample_weight_key: str | None = None
    hidden_upstream: list[str] | None = None
    usual_layout: bool = False
    unchecked_groups: bool = False
    source_types: dict[str, str] | None = None
    derived_in_keys: bool = False

    @property
    def unlisted(self) -> list[str] | None:
        """The names that the records have beside `features` and the label. None where the format did not say."""
        return (
            sorted(self.origin.types.keys() - self.features - {self.strata.label_key})
            if self.sketch
            else None
        )

    @property
    def hidden_features(self) -> set[str]:
        """The features that no default spec has, because a model would learn the record or its label from them."""
        return {
            name
            for name in (self.id_key, self.weight_key, self.sample_weight_key, *(self.hidden_upstream or ()))
            if name
        }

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


def load(root: str) -> Manifest:
    """Reads the manifest of an artifact of any format, in today's form."""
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
        if version < 1 or document["sha256"] != digest(content):
            raise ValueError("wrong checksum or version")
        if version == 1:
            content = format_1.upgrade(root, content)
        if version <= 2:
            content = format_2.upgrade(content, digest(content["units"]))
        return _decode(version, content)
    except (FileNotFoundError, NotADirectoryError):
        raise _no_manifest(root) from None
    except ArtifactError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(path, f"cannot be read ({error})") from error


def is_artifact(root: str) -> bool:
    """Whether ClassBalancer wrote this folder, or began to."""
    return files.exists(layout.own_folder(root)) or files.exists(layout.scratch_folder(root))


def _no_manifest(root: str) -> ArtifactError:
    if is_artifact(root):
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
    strata = content["strata"]
    optional: dict[str, Any] = {
        name: content.get(name)
        for name in ("id_key", "weight_key", "sample_weight_key", "hidden_upstream", "source_types")
    }
    optional |= {
        name: content.get(name, False) for name in ("usual_layout", "unchecked_groups", "derived_in_keys")
    }
    optional |= {name: StoredFile(**content[name]) for name in ("report", "sketch") if name in content}
    return Manifest(
        version,
        Strata(**{**strata, "values": list(map(tuple, strata["values"]))}),
        Target(**content["target"]),
        content["record_kind"],
        {name: Feature.decode(fields) for name, fields in content["features"].items()},
        Origin(**content["origin"]),
        content["units"] and Units.decode(content["units"]),
        {name: _decode_split(fields) for name, fields in content["splits"].items()},
        content.get("bits", {}),
        **optional,
    )


def _decode_split(fields: dict[str, Any]) -> StoredSplit:
    stored_files: dict[str, Any] = {
        "shards": [StoredFile(**file) for file in fields["shards"]],
        "pools": [PoolFile(**file) for file in fields["pools"]],
        "label_pairs": fields["label_pairs"] and StoredFile(**fields["label_pairs"]),
    }
    return StoredSplit(**fields | stored_files)
