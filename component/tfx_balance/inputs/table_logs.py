"""Folders in which a log says which files are the table. Each is read by its log, or refused."""

import collections
import contextlib
import json
import posixpath
import re
from collections.abc import Sequence

from tfx_balance.errors import BalanceError
from tfx_balance.inputs.class_files import Tree
from tfx_balance.storage import files

# By the folder that holds its log, a kind of table, and a library that reads it.
_LOGS = {
    "_delta_log": ("a Delta table", "deltalake"),
    ".hoodie": ("a Hudi table", "hudi"),
    "_spark_metadata": ("the output of a Spark stream", "pyspark"),
    "metadata": ("an Iceberg table", "pyiceberg"),
}

# The partitions below a table's own folder, and Iceberg's folder for them. The bucket of s3://data is neither.
_INSIDE = re.compile(r"(?<![:/])(/data)?(/[^/=]+=[^/]*)*$")

# Databricks puts the number of a write into the names of its files.
_WRITE = re.compile(r"-tid-(\d+)-")


def refuse_logged(folder: str) -> None:
    """`folder` may be a table's own, or one of its partitions."""
    folder = files.absolute(folder)
    for root in dict.fromkeys([folder, _INSIDE.sub("", folder)]):
        for log, (kind, library) in _LOGS.items():
            if _has_log(root, log):
                raise BalanceError(
                    f"{root} is {kind}, whose files can hold rows that were deleted, replaced or never committed. Load "
                    f"it with a library that reads its log, such as {library}, and give "
                    "that table or save it as Parquet."
                )


def _has_log(root: str, log: str) -> bool:
    """Whoever may read a table's files may still be forbidden to list the folders around them."""
    with contextlib.suppress(PermissionError):
        if files.is_folder(path := f"{root}/{log}"):
            return log != "metadata" or any(
                each.name.endswith(".metadata.json") for each in files.entries(path)
            )
    return False


def uncommitted(paths: Sequence[str]) -> set[str]:
    """The files that Databricks' markers leave out: those of a write that only started, and those that one removed.

    Several files of a table with another kind of log are refused, as when a shell has expanded a pattern.
    """
    by_folder = collections.defaultdict[str, list[str]](list)
    for path in paths:
        by_folder[posixpath.dirname(path) or "."].append(path)
    if len(paths) > 1:
        files.map_paths(refuse_logged, list({_INSIDE.sub("", each): each for each in by_folder}.values()))
    found = set()
    for folder, own in by_folder.items():
        if writes := {path: match[1] for path in own if (match := _WRITE.search(posixpath.basename(path)))}:
            names = {entry.name for entry in files.entries(folder)}
            commits = [name for name in names if name.startswith("_committed_")]
            removed = {each for name in commits for each in _listed(f"{folder}/{name}", "removed")}
            for path, write in writes.items():
                is_open = f"_started_{write}" in names and f"_committed_{write}" not in names
                if is_open or posixpath.basename(path) in removed:
                    found.add(path)
    if paths and len(found) == len(paths):
        raise BalanceError(
            f"The write of {paths[0]} was not committed, or has been replaced. Write the table again."
        )
    return found


def saved_splits(tree: Tree) -> list[str]:
    """The splits, if Hugging Face's `save_to_disk` wrote the folder from a `DatasetDict`."""
    is_saved = any(entry.name == "dataset_dict.json" for entry in tree.loose)
    return _listed(f"{tree.path}/dataset_dict.json", "splits") if is_saved else []


def saved_files(tree: Tree) -> list[str]:
    """The files with the rows, if `save_to_disk` wrote the folder from a `Dataset`. Any others are its caches."""
    names = {entry.name for entry in tree.loose}
    if not names.issuperset(["state.json", "dataset_info.json"]):
        return []
    saved = _listed(f"{tree.path}/state.json", "_data_files")
    if lacking := [name for name in saved if name not in names]:
        raise BalanceError(f"{tree.path} lacks {lacking[0]}, which its state.json lists. Restore it.")
    return saved


def _listed(path: str, key: str) -> list[str]:
    try:
        return [
            each if isinstance(each, str) else each["filename"] for each in json.loads(files.read(path))[key]
        ]
    except (ValueError, LookupError, TypeError):
        raise BalanceError(f"{path} should list the files of a table, but is damaged. Restore it.") from None
