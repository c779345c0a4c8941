"""What the `data` of `balance` stands for: its splits, and the files, folders and tables in each."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tfx_balance import labels
from tfx_balance.artifact import files, layout
from tfx_balance.errors import BalanceError
from tfx_balance.inputs import examples
from tfx_balance.inputs.folders import folder_files, folder_layout
from tfx_balance.inputs.folders.folder_layout import ClassFolders, FolderOptions, Tree
from tfx_balance.inputs.tables import memory_tables
from tfx_balance.inputs.tables.memory_tables import MemoryTable
from tfx_balance.planning.arguments import split_name

# The name of the one split of data that has none of its own.
UNSPLIT = "all"

_NAME_SPLITS = "Name the folder of each split, as in data={'train': PATH, 'eval': PATH}."
_HEADER_BYTES = 1 << 20


@dataclasses.dataclass
class Split:
    """Each field lists one kind of source."""

    csv: list[str] = dataclasses.field(default_factory=list)
    parquet: list[str] = dataclasses.field(default_factory=list)
    records: list[str] = dataclasses.field(default_factory=list)
    tables: list[MemoryTable] = dataclasses.field(default_factory=list)
    class_folders: dict[str, ClassFolders] = dataclasses.field(default_factory=dict)

    @property
    def paths(self) -> list[str]:
        return [*self.csv, *self.parquet, *self.records, *self.class_folders]


@dataclasses.dataclass
class Sources:
    """Finding them reads listings and the first bytes of files, and nothing more.

    Attributes:
        notes: What the user should know was skipped or pooled.
        folders: The folders that were read whole.
    """

    options: FolderOptions
    splits: dict[str, Split] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    folders: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def find(cls, data: Any, options: FolderOptions) -> "Sources":
        sources = cls(options)
        if not isinstance(data, Mapping):
            items = _items(data, "data")
            alone = len(items) == 1 and isinstance(items[0], str) and files.is_folder(items[0])
            sources._add_folder(items[0]) if alone else sources._add(UNSPLIT, items)
        elif not data:
            raise BalanceError("data is an empty dict. Give it a split, as in data={'train': PATH}.")
        else:
            for name, items in _items_by_split(data, options.label_key).items():
                sources._add(name, items)
        sources._check_disjoint()
        return sources

    def artifacts(self) -> list[str]:
        """The Examples folders that give a split under its own name."""
        folders = {
            (name, posixpath.dirname(path)) for name, split in self.splits.items() for path in split.records
        }
        places = ((name, *posixpath.split(folder)) for name, folder in folders)
        return sorted({root for name, root, folder in places if folder == layout.SPLIT_PREFIX + name})

    def transform(self) -> str | None:
        """The digest of the Transform graph that encoded the files. Refuses those that hold repeats."""
        by_root: dict[str, list[str]] = {}
        for path in (path for split in self.splits.values() for path in (*split.records, *split.parquet)):
            folder = posixpath.dirname(os.path.abspath(path) if files.is_local(path) else path)
            root, name = posixpath.split(folder)
            if name.startswith(layout.SPLIT_PREFIX) or posixpath.basename(path).startswith(
                examples.TRANSFORMED
            ):
                by_root.setdefault(root, []).append(posixpath.join(folder, posixpath.basename(path)))
        for root in by_root:
            examples.refuse_repeats(root)
        return examples.common_transform(
            {r: examples.transform_digest(r, paths) for r, paths in by_root.items()}
        )

    def _add_folder(self, folder: str) -> None:
        """A folder that is all the data may have splits of its own."""
        self.folders.append(folder)
        if files.is_folder(inner := f"{folder}/balanced_examples"):
            folder = inner
        if names := examples.split_names(folder):
            examples.refuse_repeats(folder)
            for name in names:
                paths = examples.split_files(layout.split_folder(folder, name))
                _add_files(self.splits.setdefault(name, Split()), paths)
            return
        tree = Tree.of(folder)
        if not self.options.folders_are_classes and (named := _own_splits(tree)):
            for name, inner in named.items():
                self._add(name, [f"{folder}/{inner}"])
            self.notes += folder_layout.notes_on([], [f"{folder}/{entry.name}" for entry in tree.loose])
        else:
            self._add(UNSPLIT, [tree])

    def _add(self, name: str, items: Sequence[str | Tree | MemoryTable]) -> None:
        split, paths = self.splits.setdefault(name, Split()), []
        for item in items:
            if isinstance(item, MemoryTable):
                split.tables.append(item)
            elif isinstance(item, str) and not files.is_folder(item):
                paths.append(item)
            else:
                paths += self._add_tree(split, Tree.of(item) if isinstance(item, str) else item)
        paths = sorted({_real(path): path for path in paths}.values())
        if len(paths) == 1 and not files.size(paths[0]):
            raise BalanceError(f"{paths[0]} is empty, or is a pipe. Give a file that holds records.")
        _add_files(split, paths)
        words = {folder_layout.split_word(posixpath.basename(path)) for path in paths} - {None}
        if name == UNSPLIT and len(words) > 1:
            self.notes.append(
                f"The files {labels.listed(paths, 3)} are named like splits, but were pooled. "
                "To keep them apart, give data={'train': PATH, 'eval': PATH}."
            )

    def _add_tree(self, split: Split, tree: Tree) -> list[str]:
        """Adds class folders, and returns the files of any other folder."""
        self.folders.append(tree.path)
        if not tree.inner and not tree.loose:
            raise BalanceError(f"{tree.path} is empty. Give tables, TFRecord files or class folders.")
        if not tree.inner and not any(folder_layout.MEDIA_NAME.search(entry.name) for entry in tree.loose):
            return [f"{tree.path}/{entry.name}" for entry in tree.loose]
        if any(name.startswith(layout.SPLIT_PREFIX) for name in tree.inner):
            raise BalanceError(
                f"{tree.path} has splits of its own. Give it alone, or give one of its splits."
            )
        found = split.class_folders[tree.path] = ClassFolders.of(tree, self.options, _NAME_SPLITS)
        if self.options.include is None:
            _refuse_tables(tree.path, found, self.options.label_key)
        self.notes += folder_layout.notes_on(
            *([f"{tree.path}/{name}" for name in names] for names in (found.empty, found.skipped))
        )
        return []

    def _check_disjoint(self) -> None:
        split_of: dict[str, str] = {}
        for name, split in self.splits.items():
            for path in split.paths:
                if (other := split_of.setdefault(_real(path), name)) != name:
                    raise BalanceError(
                        f"{path} is in both {other!r} and {name!r}. Give it to one split only."
                    )


def _real(path: str) -> str:
    return os.path.realpath(path) if files.is_local(path) else path


def _items_by_split(data: Mapping[Any, Any], label_key: str) -> dict[str, list[Any]]:
    try:
        return {split_name("data", name): _items(each, f"data[{name!r}]") for name, each in data.items()}
    except BalanceError as error:
        if label_key not in data:
            raise
        raise BalanceError(
            f"A dict gives the data of each split. If this one holds columns, as its key {label_key!r} suggests, "
            f"pass pandas.DataFrame(data). As splits, it cannot be read: {error}"
        ) from None


def _items(data: Any, name: str) -> list[Any]:
    """Paths, with patterns expanded, and tables."""
    if memory_tables.is_table(data):
        return [MemoryTable.of(data, name)]
    if isinstance(data, list | tuple) and data:
        return [item for i, each in enumerate(data) for item in _items(each, f"{name}[{i}]")]
    if not isinstance(data, str | os.PathLike):
        shown = "an empty list" if isinstance(data, list | tuple) else f"of type {type(data).__name__}"
        raise BalanceError(
            f"{name} is {shown}. Give a path, a pattern, a DataFrame, an Arrow table or a list of these. "
            "For arrays in memory, use BalancedSampler or balanced_dataset."
        )
    path = os.path.expanduser(os.fspath(data))
    path = path.rstrip("/") or path
    if path and files.exists(path):
        return [path]
    if matches := [
        each for each in (files.glob(path) if path else ()) if files.visible(posixpath.basename(each))
    ]:
        return matches
    raise BalanceError(
        f"{path or repr(path)} does not exist. Give a file, a folder or a pattern that matches some."
    )


def _own_splits(tree: Tree) -> dict[str, str]:
    """The folder of each split, if all folders are splits and are laid out alike."""
    if not tree.inner or len(tree.split_like()) < len(tree.inner):
        return {}
    named = {str(folder_layout.split_word(name)): name for name in tree.inner}
    alike = len({bool(tree.subfolders(name)) for name in tree.inner}) == 1
    return named if alike and len(named) == len(tree.inner) else {}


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
                f"one example of its folder's class, pass include=['*{ending}']."
            )


def _add_files(split: Split, paths: list[str]) -> None:
    """The content says what a file is. An empty one goes with the others."""
    kinds = dict(zip(paths, files.in_threads(_kind_of, paths), strict=True))
    found = {kind: path for path, kind in kinds.items() if kind}
    if len(found) > 1:
        (kind, path), (other_kind, other) = list(found.items())[:2]
        raise BalanceError(
            f"{path} reads as {kind}, and {other} as {other_kind}. Give files of one kind, for instance by a pattern."
        )
    {"CSV": split.csv, "Parquet": split.parquet, "TFRecord": split.records}[
        next(iter(found), "TFRecord")
    ].extend(paths)


def _kind_of(path: str) -> str | None:
    if (of_records := folder_files.holds_records(path)) is not False:
        return "TFRecord" if of_records else None
    return "Parquet" if examples.is_parquet(path) else "CSV"
