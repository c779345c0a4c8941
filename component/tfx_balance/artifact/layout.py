"""Where the files of an artifact lie.

Every path is built from a split's name and numbers. An artifact stores no path, so it can be moved, and
nothing in it can point outside it.
"""

FORMAT_VERSION = 3

SPLIT_PREFIX = "Split-"

# Both are in `class_report`. The first is also in the own folder of `balanced_examples`.
REPORT_JSON = "report.json"
REPORT_HTML = "report.html"


def own_folder(root: str) -> str:
    return f"{root}/balance"


def manifest_path(root: str) -> str:
    return f"{own_folder(root)}/manifest.json"


def report_path(root: str) -> str:
    return f"{own_folder(root)}/{REPORT_JSON}"


def scratch_folder(root: str) -> str:
    return f"{root}/balance-scratch"


def split_folder(root: str, split: str) -> str:
    return f"{root}/{SPLIT_PREFIX}{split}"


def shard_path(root: str, split: str, number: int, shards: int) -> str:
    return f"{split_folder(root, split)}/data_tfrecord-{number:05d}-of-{shards:05d}.gz"


def table_name(split: str) -> str:
    """`tfx-balance split` writes this file in place of a split's folder."""
    return f"{split}.parquet"


def pools_folder(root: str, split: str) -> str:
    return f"{own_folder(root)}/pools-{split}"


def pool_path(root: str, split: str, number: int) -> str:
    return f"{pools_folder(root, split)}/blocks-{number:05d}.bin"


def ledger_path(root: str, ledger: str, number: int) -> str:
    return f"{own_folder(root)}/{'-'.join(filter(None, ['units', ledger, f'{number:05d}']))}.bin"


def sketch_path(root: str) -> str:
    return f"{own_folder(root)}/sketch.bin"


def label_pairs_path(root: str, split: str) -> str:
    return f"{own_folder(root)}/labels-{split}.bin"
