"""Reads a whole artifact to find damage, also where a file has kept its size."""

import functools
import json
from collections.abc import Callable, Iterator

import google_crc32c
import numpy as np

from tfx_balance.arrays import pack
from tfx_balance.artifact import layout, manifest
from tfx_balance.artifact.blocks import PoolFile, StoredPools
from tfx_balance.artifact.damage import DamageError, StoredFile, check_size, read_file
from tfx_balance.artifact.manifest import Manifest, StoredSplit
from tfx_balance.errors import BalanceError
from tfx_balance.records import tfrecords
from tfx_balance.storage import files

_READ_BYTES = 4 << 20

Check = Callable[[], object]


def check(root: str) -> list[str]:
    """One sentence for each fault. An artifact that is whole has none.

    Raises:
        ArtifactError: The folder is no artifact of ClassBalancer, or its format is too new.
    """
    root = root.rstrip("/")
    try:
        stored = manifest.load(root)
    except DamageError as error:
        return [error.sentence]
    faults, checks = [], list(_own_files(root, stored))
    for name, split in stored.splits.items():
        if "/" in name:
            faults.append(f"{layout.manifest_path(root)} has a split named {name!r}.")
            continue
        checks += _split_files(root, name, split)
        faults += _strays(root, name, split)
    return faults + [fault for fault in files.in_threads(_fault_of, checks) if fault]


def _fault_of(one_check: Check) -> str | None:
    try:
        one_check()
    except DamageError as error:
        return error.sentence
    return None


def _own_files(root: str, stored: Manifest) -> Iterator[Check]:
    yield functools.partial(_check_report, layout.report_path(root), stored.report)
    for path, file in stored.units.stored_files(root) if stored.units else []:
        yield functools.partial(_check_file, path, file)
    if stored.sketch:
        yield functools.partial(_check_file, layout.sketch_path(root), stored.sketch)


def _split_files(root: str, name: str, split: StoredSplit) -> Iterator[Check]:
    for number, shard in enumerate(split.shards):
        yield functools.partial(_check_file, layout.shard_path(root, name, number, len(split.shards)), shard)
    for number, file in enumerate(split.pools):
        yield functools.partial(_check_pool_file, layout.pool_path(root, name, number), file)
    if split.label_pairs:
        yield functools.partial(_check_file, layout.label_pairs_path(root, name), split.label_pairs)


def _strays(root: str, name: str, split: StoredSplit) -> list[str]:
    folder = layout.split_folder(root, name)
    shards = {layout.shard_path(root, name, i, len(split.shards)) for i in range(len(split.shards))}
    try:
        paths = [f"{folder}/{entry.name}" for entry in files.entries(folder)]
    except FileNotFoundError:
        return []
    fault = "is no part of the artifact, and other components would read it as records."
    return [f"{path} {fault}" for path in paths if path not in shards]


def _check_file(path: str, stored: StoredFile) -> None:
    check_size(path, files.size(path), stored.size)
    if stored.crc32c is None:
        # A shard of format 1, which has only the checksums of GZIP and of each record.
        try:
            with files.open_read(path) as file:
                read = functools.partial(tfrecords.inflated(file).read, _READ_BYTES)
                for _ in tfrecords.unframe(iter(read, b""), path):
                    pass
        except (BalanceError, *tfrecords.FAULTS):
            raise DamageError(path, "fails its checksum") from None
        return
    crc32c = 0
    with files.open_read(path) as file:
        while data := file.read(_READ_BYTES):
            crc32c = google_crc32c.extend(crc32c, data)
    if crc32c != stored.crc32c:
        raise DamageError(path, "fails its checksum")


def _check_pool_file(path: str, file: PoolFile) -> None:
    check_size(path, files.size(path), file.size)
    alone = StoredPools([path], [file], np.array([file.blocks]), np.array([1]))
    locations = alone.locate(np.arange(file.blocks))
    for some in pack(locations["size"], _READ_BYTES):
        alone.fetch(locations[some])


def _check_report(path: str, stored: StoredFile | None) -> None:
    if stored:
        _check_file(path, stored)
        return
    data = read_file(path)
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        raise DamageError(path, "is no JSON") from None
