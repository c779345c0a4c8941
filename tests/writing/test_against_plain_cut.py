"""`balance` gives the splits, samples and ranks of the plain reference, over any data and any few days."""

import random
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import plain_cut
from tests.support.records import read_tfrecords, value
from tests.support.sizes import shrink
from tfx_balance import BalanceError, balance, eval_batches

IDS, SEPARATE, GROUPS = {"id_key": "id"}, {"separate_duplicates": True}, {"group_key": "user"}

RATIOS = st.builds(
    lambda names, ratios: {"split_ratios": dict(zip(names[-len(ratios) :], ratios, strict=True))},
    st.sampled_from([["b", "a", "train", "eval"], ["a", "b", "eval", "train"]]),
    st.lists(st.integers(1, 9), min_size=2, max_size=4),
)
BY_CLASS = RATIOS | st.integers(2, 5).map(lambda folds: {"fold": (folds // 2, folds)})
BY_TIME = st.one_of(
    RATIOS,
    st.integers(5, 15).map(lambda end: {"split_times": {"eval": (end + 2, None), "train": (-3, end)}}),
).map(lambda cut: cut | {"time_key": "at"})

KINDS = {
    "content": (BY_CLASS, {}),
    "separate": (BY_CLASS, SEPARATE),
    "ids": (BY_CLASS, IDS),
    "separate ids": (BY_CLASS, IDS | SEPARATE),
    "time": (BY_TIME, {}),
    "time and ids": (BY_TIME, IDS),
    "time and groups": (BY_TIME, GROUPS),
}


def make_rows(rng):
    """Units of all tiers, classes from large to tiny, and copies whose labels disagree.

    A day has three in four of the rows, so units of about 20 lie on both sides of the edge of a tier, which is 16.
    """
    rows, sizes = [], [[1], [1] * 8 + [2, 3, 19, 20, 21, 22], [2, 3, 4, 5]]
    copies = {label: rng.choice(sizes) for label in (0, 1, 2, 3, None)}
    for x in range(rng.randint(20, 70)):
        label, at = draw_label(rng), rng.randint(-5, 25)
        for _ in range(rng.choice(copies[label])):
            own = draw_label(rng) if rng.random() < 0.05 else label
            rows.append({"x": x, "at": at, "user": x // 2, "label": own, "id": len(rows)})
    return rows


def draw_label(rng):
    return rng.choices([0, 1, 2, 3, None], [24, 12, 3, 1, 1])[0]


def make_spans(rows, arguments, rng):
    """Most of the rows. With ids, some come twice, and some take the content of another row in a later span."""
    today = rng.sample(rows, len(rows) * 3 // 4)
    if "id_key" not in arguments:
        return [[{name: each for name, each in row.items() if name != "id"} for row in today]]
    later = [rng.choice(rows) | {"id": row["id"]} for row in today[:8]] + today[-6:] * 2
    if "time_key" in arguments:
        later += [row | {"x": -1, "at": row["at"] + rng.choice([-1, 1])} for row in today[-4:]]
    return [today, later]


def write_spans(spans, folder):
    for number, rows in enumerate(spans):
        schema = pa.schema([(name, pa.int64()) for name in rows[0]])
        pq.write_table(pa.Table.from_pylist(rows, schema), folder / f"{number}.parquet")
    return f"{folder}/{{SPAN}}.parquet"


def pools_of(result, names):
    """A pass gives the records of each class in order of rank."""
    pools = {}
    for split in result.splits:
        if not result.report["splits"][split]["kept"]:
            continue
        for features, y in eval_batches(result.files(split), 1000, feature_spec=names):
            for i, label in enumerate(y.tolist()):
                row = {name: features[name][i].item() for name in names} | {"label": label}
                pools.setdefault((split, label), []).append(row)
    return pools


def written(result):
    return Counter(
        (split, value(each, "label"), value(each, "x"), value(each, "id"))
        for split in result.splits
        for shard in Path(result.examples, f"Split-{split}").iterdir()
        for each in read_tfrecords(str(shard))
    )


def check(result, pools, per_class):
    """In a balanced `train`, a class keeps its lowest ranks, and repeats them in turn."""
    kept, copies = {}, Counter()
    for (split, label), rows in pools.items():
        count = len(rows)
        if per_class and split == "train":
            count = 0 if label is None else per_class
        copies.update((split, label, row["x"], row.get("id")) for row in (rows * count)[:count])
        if label is not None:
            kept[split, label] = rows[:count]
    names = [name for name in next(iter(pools.values()))[0] if name != "label"]
    assert pools_of(result, names) == kept
    assert written(result) == copies


@pytest.mark.parametrize("many_tasks", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_balance_agrees_with_the_plain_cut(tmp_path_factory, monkeypatch, kind, many_tasks):
    cuts, keys = KINDS[kind]
    if many_tasks:
        shrink(monkeypatch, 12_000, 4)

    @settings(max_examples=2 if many_tasks else 6)
    @given(cuts, st.integers(0, 9999))
    def run_days(cut, seed):
        rng, history, previous = random.Random(f"{kind} {many_tasks} {seed}"), plain_cut.History(), None
        rows = make_rows(rng)
        for day in range(3):
            arguments = cut | keys | {"seed": seed + day}
            spans = make_spans(rows, arguments, rng)
            pools = plain_cut.cut(spans, plain_cut.Arguments(**arguments), history)

            can_balance = sum(split == "train" and label is not None for split, label in pools) > 1
            per_class = rng.choice([None, 9]) if can_balance else None
            arguments |= {"per_class": per_class, "balance_splits": ["train"] if per_class else []}
            arguments |= {} if "id_key" in keys else {"records_never_change": True}
            folder = tmp_path_factory.mktemp("day")
            call = write_spans(spans, folder), folder / "output", "label"

            if {split for split, _ in pools} != set(plain_cut.Arguments(**cut).splits):
                with pytest.raises(BalanceError, match="would be empty"):
                    balance(*call, previous=previous, **arguments)
                return
            previous = balance(*call, previous=previous, **arguments)
            check(previous, pools, per_class)

    run_days()


@pytest.mark.parametrize("cut", [{"split_ratios": {"train": 8, "eval": 1, "test": 1}}, {"fold": (0, 3)}])
def test_they_agree_on_small_classes_without_a_single_record(tmp_path, cut):
    """No lighter tier can fill the small splits here, which random data seldom shows."""
    units = [label for label in range(24) for _ in range(2 + label % 6)]
    spans = [[{"x": x, "label": label} for x, label in enumerate(units) for _ in range(2 + x % 4)]]
    result = balance(write_spans(spans, tmp_path), tmp_path / "output", "label", balance_splits=[], **cut)
    check(result, plain_cut.cut(spans, plain_cut.Arguments(**cut), plain_cut.History()), per_class=None)
