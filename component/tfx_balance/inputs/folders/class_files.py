"""The files of class folders as labelled records."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from tfx_balance import labels
from tfx_balance.arrays import pack
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import tfrecord_files
from tfx_balance.inputs.folders.class_layout import ClassFolders
from tfx_balance.records import example_message, tfrecords
from tfx_balance.records.parts import Part, RecordChunk
from tfx_balance.records.values import CONTENT_KEY, PATH_KEY
from tfx_balance.storage import files

# Opening a file costs about as much as reading this many bytes.
_OPENING_BYTES = 4 << 10


class ClassFile(NamedTuple):
    """`path` is relative to `input_base`. `of_records` is the same throughout a class's folder."""

    label: str
    path: str
    size: int
    of_records: bool


def class_files(input_base: str, label: str, entries: Sequence[files.Entry]) -> list[ClassFile]:
    """The first file that is not empty decides whether all are TFRecord files, or each is one example."""
    kinds = (tfrecord_files.holds_records(f"{input_base}/{entry.name}") for entry in entries if entry.size)
    named_so = any(tfrecord_files.TFRECORD_NAME.search(entry.name) for entry in entries)
    of_records = next((kind for kind in kinds if kind is not None), named_so)
    return [ClassFile(label, entry.name, entry.size, of_records) for entry in entries]


def read_file(file: ClassFile, input_base: str, label_key: str) -> Iterator[bytes]:
    """Yields serialised examples. Their features are in a fixed order, so equal input gives equal bytes."""
    path = f"{input_base}/{file.path}"
    for example in (
        _records(file, path, label_key) if file.of_records else [_whole_file(file, path, label_key)]
    ):
        example.features.feature[label_key].bytes_list.value[:] = [file.label.encode()]
        yield example.SerializeToString(deterministic=True)


def _mixed(file: ClassFile, path: str) -> BalanceError:
    return BalanceError(
        f"The folder of class {labels.quoted(file.label)} mixes TFRecord files with others, at {path}. "
        "Keep one kind in it."
    )


def _whole_file(file: ClassFile, path: str, label_key: str) -> Any:
    if label_key in (CONTENT_KEY, PATH_KEY):
        raise BalanceError(
            f"{arg('label_key', label_key)} is the name of a file's own feature. Choose another."
        )
    tfrecords.check_record_size(file.size, path)
    content = files.read(path)
    if not content:
        raise BalanceError(f"{path} is empty, so it cannot be an example. Restore it, or remove it.")
    if tfrecord_files.may_hold_records(path, content) and tfrecord_files.holds_records(path):
        raise _mixed(file, path)
    example = example_message.Example()
    example.features.feature[CONTENT_KEY].bytes_list.value.append(content)
    example.features.feature[PATH_KEY].bytes_list.value.append(file.path.encode())
    return example


def _records(file: ClassFile, path: str, label_key: str) -> Iterator[Any]:
    try:
        for records in tfrecord_files.read(path):
            for record in records.to_numpy(zero_copy_only=False):
                example = example_message.Example.FromString(record)
                feature = example.features.feature[label_key]
                own = [*feature.bytes_list.value, *feature.int64_list.value, *feature.float_list.value]
                if not all(_agrees(value, file.label) for value in own):
                    raise BalanceError(
                        f"A record in {path} has {label_key}={own}, but its folder says "
                        f"{labels.quoted(file.label)}. Move the record, or choose another "
                        f"{arg('label_key')} to keep both."
                    )
                yield example
    except DecodeError:
        raise BalanceError(f"{path} holds records that are not tf.Example. Convert them first.") from None
    except BalanceError:
        if tfrecord_files.holds_records(path) is False:
            raise _mixed(file, path) from None
        raise


def _agrees(value: bytes | int | float, label: str) -> bool:
    if isinstance(value, bytes):
        return value in (label.encode(), b"")
    return label.removeprefix("-").isdecimal() and int(label) == value


@dataclasses.dataclass(frozen=True)
class FolderPart:
    """Some files of one class."""

    input_base: str
    label_key: str
    members: list[ClassFile]

    @property
    def name(self) -> str:
        more = f" and the next {len(self.members) - 1:,} files" if len(self.members) > 1 else ""
        return f"{self.input_base}/{self.members[0].path}{more}"

    @property
    def size(self) -> int:
        return sum(file.size + _OPENING_BYTES for file in self.members)

    def chunks(self) -> Iterator[RecordChunk]:
        readers: Iterator[Any] = (read_file(file, self.input_base, self.label_key) for file in self.members)
        if not files.is_local(self.input_base) and not self.members[0].of_records:
            readers = files.in_threads(list, readers)
        records, size = [], 0
        for record in itertools.chain.from_iterable(readers):
            records.append(record)
            if (size := size + len(record)) >= tfrecords.CHUNK_BYTES:
                yield RecordChunk(pa.array(records, pa.large_binary()), self.name)
                records, size = [], 0
        if records:
            yield RecordChunk(pa.array(records, pa.large_binary()), self.name)


def parts(input_base: str, found: ClassFolders, label_key: str) -> list[Part]:
    return [
        FolderPart(input_base, label_key, members[some])
        for members in files.in_threads(lambda each: class_files(input_base, *each), found.examples.items())
        for some in pack(np.array([file.size + _OPENING_BYTES for file in members]), tfrecords.CHUNK_BYTES)
    ]
