"""Makes records and files, and reads them back, without TensorFlow and without the package's own framing."""

import gzip
import itertools
import struct
import zlib
from pathlib import Path

import google_crc32c

from tfx_balance.records.example_message import Example
from tfx_balance.storage import files


def record(**features):
    """A serialised tf.Example. None leaves a feature out, and [] makes it empty."""
    example = Example()
    for name, values in features.items():
        if values is None:
            continue
        feature = example.features.feature[name]
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, str | bytes):
                feature.bytes_list.value.append(value.encode() if isinstance(value, str) else value)
            else:
                (feature.float_list if isinstance(value, float) else feature.int64_list).value.append(value)
    return example.SerializeToString(deterministic=True)


def value(serialized, name):
    feature = Example.FromString(serialized).features.feature[name]
    values = [*feature.int64_list.value, *feature.float_list.value]
    values += [text.decode(errors="surrogateescape") for text in feature.bytes_list.value]
    return values[0] if values else None


def sorted_records(counts, first_id=0, **features):
    """Records in class order, each with an id of its own."""
    labels = [label for label, count in counts.items() for _ in range(count)]
    return [record(label=label, id=i, **features) for i, label in enumerate(labels, first_id)]


def contents(root):
    return {
        str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()
    }


def write_files(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def write_tfrecords(path, records, compression="GZIP"):
    records = list(records)
    lengths = (struct.pack("<Q", len(each)) for each in records)
    data = b"".join(
        n + masked_crc(n) + each + masked_crc(each) for n, each in zip(lengths, records, strict=True)
    )
    compress = {"GZIP": lambda data: gzip.compress(data, 1, mtime=0), "ZLIB": zlib.compress}
    files.write(str(path), compress[compression](data) if compression else data)


def read_tfrecords(path):
    data, at, records = gzip.decompress(files.read(str(path))), 0, []
    while at < len(data):
        end = at + 12 + struct.unpack_from("<Q", data, at)[0]
        records.append(data[at + 12 : end])
        assert data[at + 8 : at + 12] + data[end : end + 4] == masked_crc(data[at : at + 8]) + masked_crc(
            records[-1]
        )
        at = end + 4
    return records


def write_splits(root, splits, files=1):
    """Lays records out as an Examples artifact."""
    for name, records in splits.items():
        edges = [len(records) * i // files for i in range(files + 1)]
        for i, (low, high) in enumerate(itertools.pairwise(edges)):
            write_tfrecords(f"{root}/Split-{name}/data-{i:03d}.gz", records[low:high])
