"""Generated data in the shapes that people train on. Each has an integer feature `label`, counted from 0."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from tfx_bsl.coders import example_coder

Columns = dict[str, pa.LargeListArray]


def _lists(values: np.ndarray | pa.Array, lengths: np.ndarray | None = None) -> pa.LargeListArray:
    offsets = np.arange(len(values) + 1) if lengths is None else np.append(0, lengths.cumsum())
    return pa.LargeListArray.from_arrays(
        offsets, values if isinstance(values, pa.Array) else pa.array(values)
    )


def _long_tail(rng: np.random.Generator, records: int, classes: int) -> np.ndarray:
    """The largest class has 100 times the records of the smallest."""
    shares = 0.01 ** np.linspace(0, 1, classes)
    return rng.permutation(np.searchsorted(shares.cumsum() / shares.sum(), np.arange(records) / records))


def records(columns: Mapping[str, pa.Array]) -> list[bytes]:
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    return list(example_coder.RecordBatchToExamples(batch))


def floats(rows: int, features: int, one_in: int) -> Columns:
    rng = np.random.default_rng(0)
    columns = {f"V{i}": _lists(rng.normal(size=rows).astype(np.float32)) for i in range(features)}
    return {**columns, "label": _lists((np.arange(rows) % one_in == 0).astype(np.int64))}


def fraud() -> Columns:
    return floats(285_000, 30, 580)


def text() -> Columns:
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 121, 200_000)
    tokens = _lists(rng.zipf(1.2, lengths.sum()) % 30_000, lengths)
    return {"tokens": tokens, "label": _lists(_long_tail(rng, len(lengths), 50))}


def images() -> Columns:
    rng = np.random.default_rng(0)
    content = pa.array([rng.bytes(100_000) for _ in range(12_000)], pa.large_binary())
    return {"image": _lists(content), "label": _lists(_long_tail(rng, len(content), 100))}


def clicks() -> Columns:
    rng, rows = np.random.default_rng(0), 400_000
    numbers = {f"n{i}": _lists(rng.zipf(1.5, rows) % 10**6) for i in range(8)}
    words = pa.array([b"%08x" % number for number in rng.integers(2**32, size=5000)], pa.large_binary())
    texts = {f"c{i}": _lists(words.take(rng.zipf(1.3, rows) % len(words))) for i in range(4)}
    return {**numbers, **texts, "label": _lists((rng.random(rows) < 0.02).astype(np.int64))}


def audio() -> Columns:
    rng = np.random.default_rng(0)
    lengths = rng.integers(400, 2000, 20_000)
    wave = _lists(rng.normal(size=lengths.sum()).astype(np.float32), lengths)
    return {"wave": wave, "label": _lists(_long_tail(rng, len(lengths), 30))}


def survey() -> Columns:
    """Numbers and answers, of which each record lacks about a third."""
    rng, rows = np.random.default_rng(0), 200_000
    answers = pa.array(
        [b"never", b"rarely", b"sometimes", b"often", b"would rather not say"], pa.large_binary()
    )
    makers = {
        "score": lambda count: rng.standard_normal(count, np.float32),
        "count": lambda count: rng.integers(-5, 500, count),
        "answer": lambda count: answers.take(rng.integers(len(answers), size=count)),
    }
    columns = {}
    for kind, make in makers.items():
        for i in range(7):
            lengths = (rng.random(rows) > 1 / 3).astype(np.int64)
            columns[f"question_{i}_{kind}"] = _lists(make(lengths.sum()), lengths)
    return {**columns, "label": _lists(_long_tail(rng, rows, 4))}


def products() -> Columns:
    """An embedding, and a title as a list of words."""
    rng, rows = np.random.default_rng(0), 100_000
    words = pa.array(
        [rng.bytes(size).hex().encode() for size in rng.integers(1, 6, 20_000)], pa.large_binary()
    )
    lengths = rng.integers(3, 40, rows)
    return {
        "embedding": _lists(rng.normal(size=rows * 128).astype(np.float32), np.full(rows, 128)),
        "title": _lists(words.take(rng.zipf(1.2, lengths.sum()) % len(words)), lengths),
        "label": _lists(_long_tail(rng, rows, 20)),
    }


def sensors() -> Columns:
    """Three windows of readings, each of a fixed length, and some counters."""
    rng, rows = np.random.default_rng(0), 150_000
    windows = {
        f"acceleration_{axis}": _lists(
            rng.normal(size=rows * 40).round(2).astype(np.float32), np.full(rows, 40)
        )
        for axis in "xyz"
    }
    counters = {f"counter_{i}": _lists(rng.integers(10 ** (2 * i + 2), size=rows)) for i in range(6)}
    return {**windows, **counters, "label": _lists(_long_tail(rng, rows, 6))}


def tickets() -> Columns:
    """A text of some hundred bytes, a few categories and a few tags."""
    rng, rows = np.random.default_rng(0), 120_000
    words = np.array([rng.bytes(size).hex().encode() for size in rng.integers(1, 5, 8000)], object)
    texts = [b" ".join(words[rng.zipf(1.3, size) % len(words)]) for size in rng.integers(20, 300, rows)]
    names, tags = pa.array(words[:40], pa.large_binary()), rng.integers(0, 6, rows)
    return {
        "body": _lists(pa.array(texts, pa.large_binary())),
        **{f"field_{i}": _lists(names.take(rng.integers(len(names), size=rows))) for i in range(3)},
        "tags": _lists(rng.integers(3000, size=tags.sum()), tags),
        "label": _lists(_long_tail(rng, rows, 12)),
    }
