"""Cuts multi-label data with our planner and with the public splitters, and compares the folds.

    python -m benchmarks.multi_label [GOEMOTIONS]

GOEMOTIONS is a folder with train.tsv, dev.tsv and test.tsv of GoEmotions (Demszky et al. 2020, CC BY 4.0), from
the goemotions/data folder of google-research/google-research on GitHub. Without it, only generated data is
cut. The peers are iterative-stratification 0.1.9 and scikit-multilearn 0.2.0.
"""

import argparse
import collections
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from scipy import sparse

from benchmarks.measure import Result, Rounds, memory_megabytes, print_all, seconds
from tfx_balance import Folds
from tfx_balance.arrays import Indices
from tfx_balance.planning.label_sets import cut_label_sets

FOLDS = 10
SEEDS = 5

LabelSet = tuple[int, ...]


class Quality(NamedTuple):
    """The errors of a cut into equal folds.

    Attributes:
        ld: Sechidis et al.'s label distribution, times 1,000: the mean error in the odds of a label in a fold.
        ed: Their examples distribution: the mean error in the size of a fold.
        label_error, size_error: The largest errors, in records.
    """

    ld: float
    ed: float
    label_error: float
    size_error: float


def goemotions(folder: Path) -> tuple[list[str], list[LabelSet]]:
    """The text and the labels of each comment."""
    rows = [
        line.split(b"\t")
        for name in ("train", "dev", "test")
        for line in (folder / f"{name}.tsv").read_bytes().splitlines()
    ]
    return [row[0].decode() for row in rows], [tuple(sorted(map(int, row[1].split(b",")))) for row in rows]


def generated(records: int, labels: int, sets: int, labels_in_set: float) -> list[LabelSet]:
    """Exactly so many different sets. The chance of a label, and that of a set, falls with its rank."""
    rng = np.random.default_rng(0)

    def by_rank(choices: int, size: int) -> list[int]:
        chances = 1 / np.arange(1, choices + 1)
        return [int(i) for i in rng.choice(choices, size, p=chances / chances.sum())]

    found: dict[LabelSet, None] = {}
    while len(found) < sets:
        ends = np.cumsum(1 + rng.poisson(labels_in_set - 1, sets)).tolist()
        drawn = by_rank(labels, ends[-1])
        found |= dict.fromkeys(tuple(sorted(set(drawn[a:b]))) for a, b in itertools.pairwise([0, *ends]))
    different = list(found)[:sets]
    return different + [different[i] for i in by_rank(sets, records - sets)]


def matrix(sets: Sequence[LabelSet]) -> sparse.csr_matrix:
    ends = np.cumsum([0, *map(len, sets)])
    return sparse.csr_matrix((np.ones(ends[-1], np.int64), list(itertools.chain(*sets)), ends))


def ours(records: Sequence[LabelSet], ratios: Sequence[int], seed: int = 0) -> Indices:
    """The part of each record. The records' order stands for that of their hashes, by which the writer cuts."""
    counts = collections.Counter(records)
    keys = {each: xxhash.xxh3_64_intdigest(repr(each).encode(), seed) for each in counts}
    sets = sorted(counts, key=keys.__getitem__)
    cut = cut_label_sets(
        matrix(sets),
        np.array([counts[each] for each in sets]),
        sparse.csr_matrix((len(sets), len(ratios)), dtype=np.int64),
        [Fraction(ratio) for ratio in ratios],
        np.array([keys[each] for each in sets], np.uint64),
    ).sorted_indices()
    by_set = np.argsort(np.array([keys[each] for each in records], np.uint64), kind="stable")
    parts = np.empty(len(records), np.int64)
    parts[by_set] = np.repeat(cut.indices, cut.data)
    return parts


def iterative_stratification(records: Sequence[LabelSet]) -> Indices:
    from iterstrat.ml_stratifiers import MultilabelStratifiedKFold

    y = matrix(records).toarray()
    return _parts(MultilabelStratifiedKFold(FOLDS, shuffle=True, random_state=0).split(y, y), len(y))


def scikit_multilearn(records: Sequence[LabelSet]) -> Indices:
    from skmultilearn.model_selection import IterativeStratification

    # It breaks ties with NumPy's global generator.
    np.random.seed(0)
    y = matrix(records).toarray()
    return _parts(IterativeStratification(FOLDS, order=2).split(y, y), len(y))


def _parts(folds: Iterable[tuple[Indices, Indices]], records: int) -> Indices:
    parts = np.empty(records, np.int64)
    for fold, (_, held_out) in enumerate(folds):
        parts[held_out] = fold
    return parts


SPLITTERS: dict[str, Callable[[Sequence[LabelSet]], Indices]] = {
    "tfx-balance": lambda records: ours(records, [1] * FOLDS),
    "iterative-stratification": iterative_stratification,
    "scikit-multilearn, second order": scikit_multilearn,
    "random": lambda records: np.random.default_rng(0).permutation(len(records)) % FOLDS,
}


def quality(records: Sequence[LabelSet], parts: Indices) -> Quality:
    counts = (matrix([(part,) for part in parts.tolist()]).T @ matrix(records)).toarray()
    sizes, totals = np.bincount(parts), counts.sum(axis=0)
    odds_errors = np.abs(counts / (sizes[:, None] - counts) - totals / (len(records) - totals))
    size_errors = np.abs(sizes - len(records) / FOLDS)
    label_error = np.abs(counts - totals / FOLDS).max()
    return Quality(1000 * odds_errors.mean(), size_errors.mean(), label_error, size_errors.max())


def moved_by_growth(records: Sequence[LabelSet], ratios: Sequence[int], seed: int) -> float:
    """Per cent of the records held out after 1% growth that were in train before. Each fold is held out once."""
    rng = np.random.default_rng(seed)
    records = [records[i] for i in rng.permutation(len(records))]
    is_old = rng.random(len(records)) < 1 / 1.01
    old, new = ours(list(itertools.compress(records, is_old)), ratios, seed), ours(records, ratios, seed)
    held_out = np.ones(len(new), bool) if len(ratios) == FOLDS else new > 0
    return float(100 * (held_out[is_old] & (new[is_old] != old)).sum() / held_out.sum())


def compare(name: str, records: Sequence[LabelSet]) -> Iterator[Result]:
    print(f"\n{name}: {len(records):,} records, {len(set(records)):,} label sets, {FOLDS} folds")
    print(f"{'':32}{'LD':>8}{'ED':>8}{'label error':>13}{'size error':>12}{'CPU seconds':>13}")
    found = {}
    for splitter, cut in SPLITTERS.items():
        start = time.process_time()
        parts = cut(records)
        taken = time.process_time() - start
        found[splitter] = ld, ed, label_error, size_error = quality(records, parts)
        print(
            f"{splitter:32}{ld:8.3f}{ed:8.1f}{label_error:13.1f}{size_error:12.1f}{taken:13.2f}", flush=True
        )
    own = found.pop("tfx-balance")
    best = min(found, key=lambda peer: found[peer].ld)
    yield Result(f"{name}, error of a label", own.label_error, "at most", 1, "in the worst fold", " records")
    yield Result(f"{name}, error of a size", own.size_error, "at most", 1, "in the worst fold", " records")
    yield Result(f"{name}, LD", own.ld / found[best].ld, "at most", 1, f"against {best}")
    for cut_name, ratios in (("8:2", [8, 2]), (f"{FOLDS} folds", [1] * FOLDS)):
        moved = [moved_by_growth(records, ratios, seed) for seed in range(SEEDS)]
        what, detail = f"{name}, eval that 1% growth took from train at {cut_name}", f"mean of {SEEDS} seeds"
        yield Result(what, float(np.mean(moved)), "at most", 1, detail, "%")


def speed_of_folds(name: str, texts: Sequence[str], records: Sequence[LabelSet]) -> Result:
    """Both splitters get the texts and a dense matrix of labels, and give all their folds."""
    from iterstrat.ml_stratifiers import MultilabelStratifiedKFold

    y = matrix(records).toarray()

    def side(splitter: Any) -> Callable[[], float]:
        return lambda: seconds(lambda: list(splitter.split(texts, y)))

    peer = MultilabelStratifiedKFold(FOLDS, shuffle=True, random_state=0)
    rounds = Rounds({"ours": side(Folds(FOLDS)), "peer": side(peer)}, SEEDS)
    detail = f"{rounds.median('ours'):.2f} s against {rounds.median('peer'):.2f} s"
    what = f"{name}, speed of Folds against iterative-stratification"
    return Result(what, rounds.ratio("peer", "ours"), "at least", 2, detail)


def _cut_a_million() -> tuple[float, float, float]:
    """Seconds, megabytes, and the largest error of a label."""
    records = generated(1_000_000, 5_000, 500_000, 4)
    start = time.process_time()
    parts = ours(records, [1] * FOLDS)
    taken, megabytes = time.process_time() - start, memory_megabytes("VmHWM")
    return taken, megabytes, quality(records, parts).label_error


def measure(folder: Path | None) -> Iterator[Result]:
    if folder:
        texts, records = goemotions(folder)
        yield from compare("GoEmotions", records)
        yield speed_of_folds("GoEmotions", texts, records)
    yield from compare("160 generated labels", generated(50_000, 160, 3_000, 3))
    # In a process of its own, so that the peak of memory is not a peer's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        taken, megabytes, error = process.submit(_cut_a_million).result()
    what = "A million records, 5,000 labels, 500,000 sets"
    yield Result(f"{what}, time", taken, "at most", 120, "CPU time", " s")
    yield Result(f"{what}, memory", megabytes, "at most", 2000, "the whole process, with the data", " MB")
    yield Result(f"{what}, error of a label", error, "at most", 1, "in the worst fold", " records")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("goemotions", type=Path, nargs="?")
    sys.exit(print_all(measure(parser.parse_args().goemotions)))


if __name__ == "__main__":
    main()
