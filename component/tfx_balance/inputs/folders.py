"""Data kept as one folder per class: listing it, and reading its files as labelled records."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError

from tfx_balance import labels
from tfx_balance.artifact import files, tfrecords
from tfx_balance.errors import BalanceError

CONTENT_KEY = "content"
PATH_KEY = "path"

_SPLIT_NAMES = {"train", "training", "eval", "val", "valid", "validation", "dev", "test", "testing"}
_TFRECORD_NAME = re.compile(r"tfrecord|\.tfrec\b", re.IGNORECASE)


class ClassFile(NamedTuple):
    """`path` is relative to `input_base`. `of_records` is the same throughout a class's folder."""

    label: str
    path: str
    of_records: bool


def parent_of(pattern: str) -> str:
    """The folder that holds the class folders: "train" for "train/*", and "" for "*"."""
    parent = re.sub(r"(/\*+)*/*$", "", f"/{pattern}").lstrip("/")
    if "*" in parent:
        raise BalanceError(f"The pattern {pattern!r} must name a folder of class folders, as 'train/*' does.")
    return parent


def _join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def subfolders(folder: str) -> tuple[list[str], list[str]]:
    """The names of the folders in it, and those of its loose files."""
    if not files.gfile.isdir(folder):
        raise BalanceError(f"{folder} is not a folder. Check input_base and the split's pattern.")
    names = files.visible_names_in(folder)
    is_folder = dict(
        zip(names, files.in_threads(files.gfile.isdir, (_join(folder, n) for n in names)), strict=True)
    )
    return [name for name in names if is_folder[name]], [name for name in names if not is_folder[name]]


def split_folders(folder: str) -> list[str]:
    """The folders in it, if they are splits with class folders inside, such as train/ and test/."""
    names, _ = subfolders(folder)
    are_splits = all(name.lower() in _SPLIT_NAMES and subfolders(_join(folder, name))[0] for name in names)
    return names if are_splits else []


def class_folders(input_base: str, pattern: str) -> tuple[list[str], list[str]]:
    """The paths of a split's class folders, and of the loose files beside them, relative to `input_base`."""
    parent = parent_of(pattern)
    folder = _join(input_base, parent)
    names, loose = subfolders(folder)
    if not names:
        raise BalanceError(
            f"{folder} has no class folders. Put each class's files into a folder named after it."
        )
    if splits := split_folders(folder):
        raise BalanceError(
            f"The folders {labels.listed(splits)} in {folder} look like splits, not classes. "
            f"Give input_config a split for each, with a pattern such as '{_join(parent, splits[0])}/*'."
        )
    return [_join(parent, name) for name in names], [_join(parent, name) for name in loose]


def walk(input_base: str, folder: str) -> Iterator[str]:
    """The relative paths of the files in a folder, at any depth, in a fixed order."""
    inner, loose = subfolders(_join(input_base, folder))
    yield from (_join(folder, name) for name in loose)
    for name in inner:
        yield from walk(input_base, _join(folder, name))


def holds_records(path: str) -> bool | None:
    """None for an empty file. A damaged TFRecord file counts by its name, so that reading it fails."""
    starts = tfrecords.starts_like_tfrecords(path)
    name = path.rpartition("/")[2]
    return True if starts is False and _TFRECORD_NAME.search(name) else starts


def list_class(folder: str, input_base: str) -> Iterator[ClassFile]:
    paths = list(walk(input_base, folder))
    kinds = (holds_records(_join(input_base, path)) for path in paths)
    named_so = any(_TFRECORD_NAME.search(path.rpartition("/")[2]) for path in paths)
    of_records = next((kind for kind in kinds if kind is not None), named_so)
    return (ClassFile(folder.rpartition("/")[2], path, of_records) for path in paths)


def read_file(file: ClassFile, input_base: str, label_key: str) -> Iterator[bytes]:
    """Yields serialised examples. Their features are in a fixed order, so equal input gives equal bytes."""
    label, relative, of_records = file
    path = _join(input_base, relative)
    kind = holds_records(path)
    if kind is None and not of_records:
        raise BalanceError(f"{path} is empty, so it cannot be an example. Restore it, or remove it.")
    if kind is not None and kind != of_records:
        raise BalanceError(
            f"The folder of class {labels.quoted(label)} mixes TFRecord files with others, at {path}. "
            "Keep one kind in it."
        )
    for example in (
        _records(path, label_key, label) if of_records else [_whole_file(path, relative, label_key)]
    ):
        example.features.feature[label_key].bytes_list.value[:] = [label.encode()]
        yield example.SerializeToString(deterministic=True)


def _whole_file(path: str, relative: str, label_key: str) -> tf.train.Example:
    if label_key in (CONTENT_KEY, PATH_KEY):
        raise BalanceError(f"label_key={label_key!r} is the name of a file's own feature. Choose another.")
    tfrecords.check_record_size(files.size(path) or 0, path)
    example = tf.train.Example()
    example.features.feature[CONTENT_KEY].bytes_list.value.append(files.read(path))
    example.features.feature[PATH_KEY].bytes_list.value.append(relative.encode())
    return example


def _records(path: str, label_key: str, label: str) -> Iterator[tf.train.Example]:
    for records in tfrecords.read(path):
        for record in records:
            try:
                example = tf.train.Example.FromString(record)
            except DecodeError:
                raise BalanceError(
                    f"{path} holds records that are not tf.Example. Convert them first."
                ) from None
            feature = example.features.feature[label_key]
            own = [*feature.bytes_list.value, *feature.int64_list.value, *feature.float_list.value]
            if not all(_agrees(value, label) for value in own):
                raise BalanceError(
                    f"A record in {path} has {label_key}={own}, but its folder says {labels.quoted(label)}. "
                    "Move the record, or choose another label_key to keep both."
                )
            yield example


def _agrees(value: bytes | int | float, label: str) -> bool:
    if isinstance(value, bytes):
        return value in (label.encode(), b"")
    return label.removeprefix("-").isdecimal() and int(label) == value
