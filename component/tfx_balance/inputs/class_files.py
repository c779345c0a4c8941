"""Data kept as one folder per class: which folders are classes, which files are examples, and those as records."""

import collections
import dataclasses
import fnmatch
import itertools
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from tfx_balance import labels
from tfx_balance.arrays import pack
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs import tfrecord_files
from tfx_balance.inputs.tfrecord_files import TFRECORD_NAME
from tfx_balance.records import example_message, tfrecords
from tfx_balance.records.parts import Part, RecordChunk
from tfx_balance.records.values import CONTENT_KEY, PATH_KEY
from tfx_balance.storage import files

_TRAINING = {"train", "training"}
_HELD_OUT = {"eval", "val", "valid", "validation", "dev", "test", "testing"}
_SPLIT_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(sorted(_TRAINING | _HELD_OUT))})(?:set|data|dataset|images|imgs)?(?![a-z])"
)

MEDIA_NAME = re.compile(
    r"\.(jpe?g|jfif|png|gif|bmp|tiff?|webp|heic|avif|p[pgb]m|dcm|nii(\.gz)?|np[yz]"
    r"|wav|mp3|flac|ogg|opus|m4a|aiff?|mp4|avi|mov|mkv|webm)$",
    re.IGNORECASE,
)
_ANNOTATION_NAME = re.compile(
    r"(\.(xml|jsonl?|txt|csv|tsv|ya?ml|md|xmp|aae|ann|cat|mat|pts|lab|textgrid|srt|vtt|xlsx?|ini|log)"
    r"|/(readme|licen[sc]e))$",
    re.IGNORECASE,
)
_README = re.compile(r"/(readme|licen[sc]e)(\.(txt|md|rst))?$", re.IGNORECASE)
_MASK = re.compile(r"[_ .-](mask|seg|segmentation|gt)$", re.IGNORECASE)

# Opening a file costs about as much as reading this many bytes.
_OPENING_BYTES = 4 << 10


@dataclasses.dataclass(frozen=True)
class FolderOptions:
    """See `ClassFolderExampleGen` for the meaning of each field."""

    label_key: str
    include: Sequence[str] | None = None
    folders_are_classes: bool = False

    def __post_init__(self) -> None:
        patterns = self.include
        if patterns is not None and (
            isinstance(patterns, str)
            or not (isinstance(patterns, Collection) and patterns)
            or not all(isinstance(pattern, str) for pattern in patterns)
        ):
            raise BalanceError(
                f"{arg('include')} must be a list of patterns, such as ['*.jpg'], not {patterns!r}."
            )


@dataclasses.dataclass(frozen=True)
class Tree:
    """A folder, listed once. `inner` has the visible files in each of its folders, named from `path` on."""

    path: str
    loose: list[files.Entry]
    inner: dict[str, list[files.Entry]]

    @classmethod
    def of(cls, path: str) -> "Tree":
        tree = cls(path, [], {})
        for entry in listed(path):
            top, slash, _ = entry.name.partition("/")
            if entry.is_folder:
                tree.inner.setdefault(top, [])
            else:
                (tree.inner.setdefault(top, []) if slash else tree.loose).append(entry)
        return tree

    def holds(self, path: str) -> bool:
        """Whether the listing has this file, which would lie in one of the inner folders."""
        name = path.removeprefix(f"{self.path}/")
        return any(entry.name == name for entry in self.inner.get(name.partition("/")[0], ()))

    def subfolders(self, name: str) -> set[str]:
        """Those that hold files."""
        return {entry.name.split("/")[1] for entry in self.inner[name] if entry.name.count("/") > 1}

    def own_splits(self) -> dict[str, str]:
        """The folder of each split, if each folder is named like another split, and all are laid out alike."""
        named = {word: name for name in self.inner if (word := split_word(name))}
        alike = len({bool(self.subfolders(name)) for name in self.inner}) == 1
        return named if alike and len(named) == len(self.inner) and self.split_like() else {}

    def split_like(self) -> list[str]:
        """The folders that are splits. A class may be called "train" or "test_tube" too, so one name is not enough.

        They are splits if two names differ only in naming another split, as "seg_train" and "seg_test" do, if all
        names are of splits, or if one that is for training holds several folders.
        """
        words = {name: word for name in self.inner if (word := split_word(name))}
        rests = [_SPLIT_WORD.sub("", name.lower()) for name in words]
        are_all = len(words) == len(self.inner) and (
            len(set(words.values())) > 1 or any(map(self.subfolders, words))
        )
        has_classes = any(len(self.subfolders(name)) > 1 for name, word in words.items() if word in _TRAINING)
        return list(words) if len(set(rests)) < len(rests) or are_all or has_classes else []


def listed(folder: str) -> list[files.Entry]:
    """All that is visible in a folder, at any depth."""
    try:
        return [entry for entry in files.entries(folder, recursive=True) if files.visible(entry.name)]
    except FileNotFoundError:
        raise BalanceError(f"{folder} is not a folder. Check the path, and the split's pattern.") from None


def split_word(name: str) -> str | None:
    """Finds "train" in "Train", "seg_train", "train2017" and "TrainSet"."""
    found = _SPLIT_WORD.search(name.lower())
    return found[1] if found else None


def examples_among(entries: Sequence[files.Entry], folder: str, options: FolderOptions) -> list[files.Entry]:
    """Those files of one class that are examples. `folder` names the class's folder in a message."""
    if options.include is not None:
        wanted = re.compile("|".join(map(fnmatch.translate, options.include)), re.IGNORECASE)
        return [entry for entry in entries if wanted.match(posixpath.basename(entry.name))]
    kept = [entry for entry in entries if not _README.search(entry.name)]
    if media := _media(kept):
        # Annotations are named after what they describe. If most files are text of their own, they may be the data.
        described = {_stem(entry.name) for entry in media}
        texts = [
            each for each in kept if _ANNOTATION_NAME.search(each.name) and _stem(each.name) not in described
        ]
        if len(texts) > len(media):
            raise _which_files(f"{folder} holds files of two kinds", texts[0].name, media[0].name)
        kept = [entry for entry in kept if not _ANNOTATION_NAME.search(entry.name)]

    by_stem = collections.defaultdict(list)
    for entry in kept:
        stem, extension = posixpath.splitext(entry.name)
        by_stem[
            entry.name if extension[1:].isdigit() or TFRECORD_NAME.search(entry.name) else _MASK.sub("", stem)
        ].append(entry.name)
    twins = [names for names in by_stem.values() if len(names) > 1]
    if 2 * len(twins) > len(by_stem) > 1:
        raise _which_files(
            f"Most files in {folder} come in pairs, as data and its annotations do", *twins[0][:2]
        )
    if tables := [entry.name for entry in kept if entry.name.endswith(".parquet")]:
        raise BalanceError(
            f"{folder} holds Parquet files, such as {labels.quoted(tables[0])}, and a class folder's file is one "
            "example. To balance their rows, give the files themselves as the data. If each file is an example, "
            f"pass {arg('include', ['*.parquet'])}."
        )
    return kept


def _stem(name: str) -> str:
    return posixpath.basename(name).partition(".")[0]


def _media(entries: Iterable[files.Entry]) -> list[files.Entry]:
    return [entry for entry in entries if MEDIA_NAME.search(entry.name) or TFRECORD_NAME.search(entry.name)]


def _which_files(fault: str, one: str, other: str) -> BalanceError:
    return BalanceError(
        f"{fault}: {labels.quoted(one)} and {labels.quoted(other)}. Say which files are the examples, as in "
        f"{arg('include', ['*' + posixpath.splitext(one)[1]])}, or {arg('include', ['*'])} for all."
    )


@dataclasses.dataclass(frozen=True)
class ClassFolders:
    """The examples by class, the folders that have none, and the files that are none.

    `like_splits` are classes with the name of a split, such as "test". With `folders_are_classes` there are none.
    """

    examples: dict[str, list[files.Entry]]
    empty: list[str]
    skipped: list[str]
    like_splits: list[str]

    @classmethod
    def of(cls, tree: Tree, options: FolderOptions, name_splits: str) -> "ClassFolders":
        """`name_splits` tells the user how to name splits, with {} for the folder of one."""
        if not tree.inner:
            raise BalanceError(
                f"{tree.path} has no class folders. Put each class's files into a folder named after it."
            )
        if not options.folders_are_classes and (splits := tree.split_like()):
            raise BalanceError(
                f"The folders {labels.listed(splits)} in {tree.path} look like splits, not classes. "
                f"{name_splits.replace('{}', splits[0])} If they are classes, pass {arg('folders_are_classes', True)}."
            )
        found = {
            name: examples_among(each, f"{tree.path}/{name}", options) for name, each in tree.inner.items()
        }
        examples = {name: each for name, each in found.items() if each}
        if not examples:
            check = arg("include") if any(tree.inner.values()) and options.include else "the path"
            raise BalanceError(f"All class folders in {tree.path} are empty. Check {check}.")
        if options.include is None and (media := _media(e for each in examples.values() for e in each)):
            for name, each in examples.items():
                if all(_ANNOTATION_NAME.search(entry.name) for entry in each):
                    fault = f"{tree.path}/{name} seems to hold annotations, and no class"
                    raise _which_files(fault, media[0].name, each[0].name)
        kept = {entry.name for each in examples.values() for entry in each}
        every = (entry.name for each in (tree.loose, *tree.inner.values()) for entry in each)
        return cls(
            examples,
            empty=[name for name in found if name not in examples],
            skipped=[name for name in every if name not in kept],
            like_splits=[
                name
                for name in examples
                if split_word(name) == name.lower() and not options.folders_are_classes
            ],
        )

    def notes(self, folder: str) -> list[str]:
        """Names each path from `folder` on."""
        names = (self.empty, self.skipped, self.like_splits)
        return notes_on(*([posixpath.join(folder, name) for name in each] for each in names))


def notes_on(empty: Sequence[str], skipped: Sequence[str], like_splits: Sequence[str] = ()) -> list[str]:
    messages = {
        "These class folders are empty, so they give no class": empty,
        "These files are annotations, are not included or are in no class folder, and were skipped": skipped,
        "These folders are named like splits, but were read as classes. Move them away if they are splits, or pass "
        f"{arg('folders_are_classes', True)} if they are classes": like_splits,
    }
    return [f"{message}: {labels.listed(paths)}." for message, paths in messages.items() if paths]


class ClassFile(NamedTuple):
    """`path` is relative to `input_base`. `of_records` is the same throughout a class's folder."""

    label: str
    path: str
    size: int
    of_records: bool


def files_of_class(input_base: str, label: str, entries: Sequence[files.Entry]) -> list[ClassFile]:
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
        for members in files.in_threads(
            lambda each: files_of_class(input_base, *each), found.examples.items()
        )
        for some in pack(np.array([file.size + _OPENING_BYTES for file in members]), tfrecords.CHUNK_BYTES)
    ]
