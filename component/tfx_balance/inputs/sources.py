"""What the input stands for: its splits, and the files, class folders and tables in each.

Finding them reads listings and the first bytes of files, and nothing more.
"""

import dataclasses
import enum
import os
import posixpath
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from isal import isal_zlib

from tfx_balance import labels
from tfx_balance.artifact import layout, manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import class_files, examples, table_logs, tfrecord_files
from tfx_balance.inputs.class_files import ClassFolders, FolderOptions, Tree
from tfx_balance.inputs.tables import arrow_files, frames, opening
from tfx_balance.planning.arguments import split_name
from tfx_balance.storage import files

_START_BYTES = 4096
_DAMAGED_GZIP: Any = isal_zlib.error
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_JSON_NAME = re.compile(r"\.(jsonl|ndjson)(\.gz|\.zip)?$", re.IGNORECASE)

# The name of the one split of data that has none of its own.
UNSPLIT = "all"

_SPLITS_BY_NAME = arg("data", {"train": "PATH", "eval": "PATH"})
_HEADER_BYTES = 1 << 20
_SPAN = re.compile(r"\{SPAN(?::([1-9]))?\}")

# A folder such as `year=2024` holds the rows that have that value in that column.
_PARTITION = re.compile(r"([^/=]+)=([^/]*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

# What Spark, Databricks and Dask keep beside a table's files, such as `_metadata` and `_committed_123`.
_BOOKKEEPING = re.compile(r"(^|/)_((common_|spark_)?metadata|temporary|(committed|started)_\w+)(/|$)")


class Kind(enum.Enum):
    ARROW = "Arrow"
    CSV = "CSV"
    JSON_LINES = "JSON Lines"
    PARQUET = "Parquet"
    TFRECORD = "TFRecord"


class Location(NamedTuple):
    """A file or a folder. The part of `path` after `base` came from a pattern or a listing, and not from the user."""

    path: str
    base: str
    span: int = 0
    kind: Kind | None = None

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns in the names of the folders between `base` and the file."""
        found = map(_PARTITION.fullmatch, self.path[len(self.base) :].split("/")[:-1])
        pairs = (map(urllib.parse.unquote, match.groups()) for match in found if match)
        return {name: None if value == _NULL_PARTITION else value for name, value in pairs}


class Frame(NamedTuple):
    """A table in memory, and its name in a message."""

    name: str
    table: Any


@dataclasses.dataclass
class Split:
    """`items` are files and tables in memory, in the order in which they were given."""

    items: list[Location | Frame] = dataclasses.field(default_factory=list)
    class_folders: dict[Location, ClassFolders] = dataclasses.field(default_factory=dict)

    def files(self, *kinds: Kind) -> list[Location]:
        return [each for each in self.items if isinstance(each, Location) and each.kind in kinds]

    @property
    def frames(self) -> list[Frame]:
        return [each for each in self.items if isinstance(each, Frame)]


class Artifact(NamedTuple):
    """An Examples artifact, with the files of each split."""

    root: str
    paths: Mapping[str, Sequence[str]]
    span: int = 0


@dataclasses.dataclass
class Sources:
    """`find` and `of_artifacts` make these.

    Attributes:
        has_splits: The data came with splits of its own.
        artifacts: The roots of the Examples artifacts that give splits under their own names.
        paths_by_root: The files from each Examples artifact or output of `split`, under whatever names of splits.
        transform: The digest of the Transform graph that encoded the files, if one did.
        folders: The folders that are read whole.
        notes: What the user should know was skipped or pooled.
    """

    options: FolderOptions
    splits: dict[str, Split] = dataclasses.field(default_factory=dict)
    has_splits: bool = True
    artifacts: list[str] = dataclasses.field(default_factory=list)
    paths_by_root: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    transform: str | None = None
    folders: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def find(cls, data: Any, options: FolderOptions) -> "Sources":
        """Takes the `data` of `balance`."""
        sources = cls(options)
        if not isinstance(data, Mapping):
            match _items(data, "data"):
                case [Location() as folder] if files.is_folder(folder.path):
                    sources._add_whole_folder(folder)
                case items:
                    sources._add(UNSPLIT, items)
            sources.has_splits = len(sources.splits) > 1
        elif not data:
            raise BalanceError(f"data is an empty dict. Give it splits, as in {_SPLITS_BY_NAME}.")
        else:
            for name, items in _items_by_split(data, options.label_key).items():
                sources._add(name, items)
            # Hugging Face calls the one split of a dataset that has none "train".
            sources.has_splits = len(data) > 1 or not frames.is_from(data, "datasets", "DatasetDict")
        sources._check_disjoint()
        sources._find_artifacts()
        return sources

    @classmethod
    def of_artifacts(cls, artifacts: Sequence[Artifact], label_key: str) -> "Sources":
        """Splits of one name are pooled, if all were encoded alike."""
        sources = cls(FolderOptions(label_key), artifacts=[artifact.root for artifact in artifacts])
        for artifact in artifacts:
            sources._add_artifact(artifact)
        by_root = {each.root: [path for paths in each.paths.values() for path in paths] for each in artifacts}
        sources.paths_by_root = by_root
        sources.transform = examples.common_transform(by_root)
        return sources

    def _add_artifact(self, artifact: Artifact) -> None:
        for name, paths in artifact.paths.items():
            split = self.splits.setdefault(name, Split())
            for path, kind in files.map_paths(_kind_of, paths).items():
                # Anything else is a damaged TFRecord file, and reading it says so.
                kind = kind if kind is Kind.PARQUET else Kind.TFRECORD
                split.items.append(Location(path, path, artifact.span, kind))

    def _find_artifacts(self) -> None:
        """Files may be an artifact's, however they were named."""
        by_root: dict[str, list[str]] = {}
        for name, split in self.splits.items():
            for path, *_ in split.files(Kind.TFRECORD, Kind.PARQUET):
                path = files.absolute(path)
                root, folder = posixpath.split(posixpath.dirname(path))
                if folder == layout.SPLIT_PREFIX + name and root not in self.artifacts:
                    self.artifacts.append(root)
                is_transformed = posixpath.basename(path).startswith(examples.TRANSFORMED)
                if folder.startswith(layout.SPLIT_PREFIX) or is_transformed:
                    by_root.setdefault(root, []).append(path)
        self.artifacts.sort()
        self.paths_by_root = by_root | self._tables_of_split()
        self.transform = examples.common_transform(by_root)

    def _tables_of_split(self) -> dict[str, list[str]]:
        """By folder, the files that `tfx-balance split` wrote there."""
        paths = {
            files.absolute(each.path) for split in self.splits.values() for each in split.files(Kind.PARQUET)
        }

        def written_in(folder: str) -> list[str]:
            is_output = files.size(layout.manifest_path(folder)) is not None
            splits = manifest.load(folder).splits if is_output else ()
            return sorted(paths.intersection(f"{folder}/{layout.table_name(name)}" for name in splits))

        found = files.map_paths(written_in, sorted(set(map(posixpath.dirname, paths))))
        return {folder: own for folder, own in found.items() if own}

    def _add_whole_folder(self, folder: Location) -> None:
        """A folder that is all the data may have splits of its own."""
        self.folders.append(root := folder.path)
        if files.is_folder(inner := f"{root}/balanced_examples"):
            root = inner
        if names := examples.split_names(root):
            paths = {name: examples.split_files(layout.split_folder(root, name)) for name in names}
            self._add_artifact(Artifact(root, paths))
            return
        tree = Tree.of(root)
        if saved := table_logs.saved_splits(tree):
            for name in saved:
                self._add(split_name("data", name), [Location(f"{root}/{name}", f"{root}/{name}")])
        elif not self.options.folders_are_classes and (named := tree.own_splits()):
            for name, inner in named.items():
                self._add(name, [Location(f"{root}/{inner}", f"{root}/{inner}")])
            self.notes += class_files.notes_on([], [f"{root}/{entry.name}" for entry in tree.loose])
        else:
            self._add_files(UNSPLIT, self._add_folder(UNSPLIT, folder, tree))

    def _add(self, name: str, items: Sequence[Location | Frame]) -> None:
        found: list[Location | Frame] = []
        for item in items:
            if isinstance(item, Location) and files.is_folder(item.path):
                found += self._add_folder(name, item, Tree.of(item.path))
            else:
                found.append(item)
        self._add_files(name, found)

    def _add_folder(self, name: str, folder: Location, tree: Tree) -> list[Location]:
        """Adds class folders, and returns the files of any other folder."""
        self.folders.append(tree.path)
        if not tree.inner and not tree.loose:
            raise BalanceError(f"{tree.path} is empty. Give tables, TFRecord files or class folders.")
        if any(inner.startswith(layout.SPLIT_PREFIX) for inner in tree.inner):
            raise BalanceError(
                f"{tree.path} has splits of its own. Give it alone, or give one of its splits."
            )
        if tree.holds(layout.manifest_path(tree.path)):
            raise BalanceError(
                f"{tree.path} was written by `tfx-balance split`, so its tables may hold repeats. Give the data that "
                f"went into it and, to keep its splits, this folder as {arg('previous')}. Or name those of its Parquet "
                "files that have no repeats."
            )
        table_logs.refuse_logged(tree.path)
        if (names := table_logs.saved_files(tree) or self._table_files(tree)) is not None:
            return [folder._replace(path=f"{tree.path}/{each}") for each in names]
        found = ClassFolders.of(
            tree, self.options, f"Name the folder of each split, as in {_SPLITS_BY_NAME}."
        )
        if self.options.include is None:
            _refuse_tables(tree.path, found, self.options.label_key)
        self.splits.setdefault(name, Split()).class_folders[folder] = found
        self.notes += found.notes(tree.path)
        return []

    def _table_files(self, tree: Tree) -> list[str] | None:
        """The files of a folder that has no classes in it, and at most partitions. None for any other folder."""
        inner = [name for name in tree.inner if not _BOOKKEEPING.search(name)]
        entries = [*tree.loose, *(entry for name in inner for entry in tree.inner[name])]
        names = [entry.name for entry in entries if not _BOOKKEEPING.search(entry.name)]
        asks_for_classes = self.options.include is not None or self.options.folders_are_classes
        if (tree.inner and (asks_for_classes or not names)) or not all(map(_PARTITION.fullmatch, inner)):
            return None
        if not names:
            raise BalanceError(
                f"{tree.path} holds a table's bookkeeping, but none of its files. Restore them."
            )
        return None if any(map(class_files.MEDIA_NAME.search, names)) else sorted(names)

    def _add_files(self, name: str, items: Sequence[Location | Frame]) -> None:
        """The content says what a file is. An empty one goes with the others, and one that comes twice counts once."""
        located = (each for each in items if isinstance(each, Location))
        by_span = sorted(located, key=lambda each: (each.span, each.path, -len(each.base)))
        real = {each.path: files.real(each.path) for each in by_span}
        found = {real[each.path]: each for each in by_span}
        paths = sorted(each.path for each in found.values())
        if len(paths) == 1 and not files.size(paths[0]):
            raise BalanceError(f"{paths[0]} is empty, or is a pipe. Give a file that holds records.")
        kinds = {kind: path for path, kind in files.map_paths(_kind_of, paths).items() if kind}
        if len(kinds) > 1:
            (kind, path), (other_kind, other) = list(kinds.items())[:2]
            raise BalanceError(
                f"{path} reads as {kind.value}, and {other} as {other_kind.value}. "
                "Give files of one kind, for instance by a pattern."
            )
        kind, own = next(iter(kinds), Kind.TFRECORD), self.splits.setdefault(name, Split()).items
        if kind is Kind.TFRECORD:
            # Only the rows of tables have positions that the order of the files decides.
            items = [*sorted(found.values(), key=lambda each: each.path), *items]
        elif uncommitted := table_logs.uncommitted(paths):
            found = {key: each for key, each in found.items() if each.path not in uncommitted}
            self.notes.append(
                f"{labels.listed(sorted(uncommitted), 3)} were skipped, since their write was not committed or "
                "has been replaced."
            )
        for item in items:
            if isinstance(item, Frame):
                own.append(item)
            elif location := found.pop(real[item.path], None):
                own.append(location._replace(kind=kind))
        if (
            name == UNSPLIT
            and len({class_files.split_word(posixpath.basename(p)) for p in paths} - {None}) > 1
        ):
            self.notes.append(
                f"The files {labels.listed(paths, 3)} are named like splits, but were pooled. "
                f"To keep them apart, give {_SPLITS_BY_NAME}."
            )

    def _check_disjoint(self) -> None:
        split_of: dict[str, str] = {}
        for name, split in self.splits.items() if len(self.splits) > 1 else ():
            for path, *_ in (*split.files(*Kind), *split.class_folders):
                if (other := split_of.setdefault(files.real(path), name)) != name:
                    raise BalanceError(
                        f"{path} is in both {other!r} and {name!r}. Give it to one split only."
                    )


def _kind_of(path: str) -> Kind | None:
    """Goes by the first bytes, and is None for an empty file.

    One with a faulty start counts by its name, so that the right reader refuses it.
    """
    with files.open_read(path) as file:
        start = file.read(_START_BYTES)
    if (
        tfrecord_files.may_hold_records(path, start)
        and (of_records := tfrecord_files.holds_records(path)) is not False
    ):
        return Kind.TFRECORD if of_records else None
    if start.startswith(opening.PARQUET_MAGIC):
        return Kind.PARQUET
    if start.startswith(arrow_files.MAGICS):
        return Kind.ARROW
    if path.lower().endswith(".zip"):
        with opening.unpacked(path) as file:
            start = file.read(_START_BYTES)
    if start.startswith(tfrecord_files.GZIP_MAGIC):
        try:
            start = isal_zlib.decompressobj(16 + isal_zlib.MAX_WBITS).decompress(start, _START_BYTES)
        except _DAMAGED_GZIP:
            # The reader of text names the damage.
            return Kind.CSV
    return Kind.JSON_LINES if _JSON.match(start) or _JSON_NAME.search(path) else Kind.CSV


def _items_by_split(data: Mapping[Any, Any], label_key: str) -> dict[str, list[Location | Frame]]:
    try:
        return {split_name("data", name): _items(each, f"data[{name!r}]") for name, each in data.items()}
    except BalanceError as error:
        if label_key not in data:
            raise
        raise BalanceError(
            f"A dict gives the data of each split. If this one holds columns, as its key {label_key!r} suggests, "
            f"pass pandas.DataFrame(data). As splits, it cannot be read: {error.message}"
        ) from None


def _items(data: Any, name: str) -> list[Location | Frame]:
    """Paths, with patterns expanded, and tables."""
    if frames.is_table(data):
        return [Frame(name, data)]
    if isinstance(data, list | tuple) and data:
        return [item for i, each in enumerate(data) for item in _items(each, f"{name}[{i}]")]
    if frames.is_from(data, "datasets", "IterableDataset"):
        raise BalanceError(
            f"{name} is an IterableDataset, which has no end to count to. Load it without streaming."
        )
    if not isinstance(data, str | os.PathLike):
        shown = "an empty list" if isinstance(data, list | tuple) else f"of type {type(data).__name__}"
        raise BalanceError(
            f"{name} is {shown}. Give a path, a pattern, a DataFrame, a Dataset, an Arrow table or a list of these. "
            "For arrays in memory, use BalancedSampler or balanced_dataset."
        )
    path = files.as_path(os.path.expanduser(data))
    path = path.rstrip("/") or path
    if path and files.exists(path):
        return [Location(path, path)]
    if path and (matches := _matches(path)):
        return [*matches]
    raise BalanceError(
        f"{path or repr(path)} does not exist. Give a file, a folder or a pattern that matches some."
    )


def _matches(pattern: str) -> list[Location]:
    """`{SPAN}` matches a number, and `{SPAN:3}` one of three digits, as in the patterns of ExampleGen."""
    if len(spans := list(_SPAN.finditer(pattern))) > 1:
        raise BalanceError(f"The pattern {pattern} holds {{SPAN}} twice. Replace one of them with *.")
    wildcards = _SPAN.sub("*", pattern)
    base = re.split(r"[*?[]", wildcards)[0].rpartition("/")[0]
    table_logs.refuse_logged(base or ".")
    paths = [
        path
        for path in files.glob(wildcards)
        if files.visible(posixpath.basename(path)) and not _BOOKKEEPING.search(path[len(base) :])
    ]
    if not spans:
        return [Location(path, base) for path in paths]
    before, after = map(_as_regex, (pattern[: spans[0].start()], pattern[spans[0].end() :]))
    digits = f"{{{spans[0][1]}}}" if spans[0][1] else "+"
    numbered = re.compile(f"{before}([0-9]{digits}){after}", re.DOTALL)
    return [Location(path, base, int(match[1])) for path in paths if (match := numbered.fullmatch(path))]


def _as_regex(pattern: str) -> str:
    """For paths that are known to match the pattern. A star takes as little as it can, and leaves the digits."""
    pieces = re.split(r"(\*|\?|\[.[^\]]*\])", pattern)
    pieces[::2] = map(re.escape, pieces[::2])
    pieces[1::2] = ["[^/]*?" if each == "*" else "[^/]" for each in pieces[1::2]]
    return "".join(pieces)


def _refuse_tables(folder: str, found: ClassFolders, label_key: str) -> None:
    """A CSV file in a class folder may be one example, such as a time series, but not if it has the label."""
    names = (entry.name for entries in found.examples.values() for entry in entries)
    if name := next((name for name in names if name.lower().endswith((".csv", ".tsv"))), None):
        with files.open_read(f"{folder}/{name}") as file:
            header = file.read(_HEADER_BYTES).decode("utf-8-sig", "replace").partition("\n")[0]
        if label_key in (cell.strip('" \r') for cell in re.split(r"[,;\t|]", header)):
            ending = posixpath.splitext(name)[1]
            raise BalanceError(
                f"{folder}/{name} has the column {label_key!r}, but lies in what would be a class folder. To balance "
                f"the rows, give the pattern {labels.quoted(f'{folder}/*/*{ending}')} as the data. If each file is "
                f"one example of its folder's class, pass {arg('include', [f'*{ending}'])}."
            )
