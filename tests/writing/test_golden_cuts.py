"""The same records and seed give the splits, samples and order that they gave in earlier releases.

tests/fixtures/golden-cuts.json has counts and digests for each case. If a cut changes on purpose, write its values anew
with `python -m tests.writing.test_golden_cuts NAME...`, and say in the changelog that records move.
"""

import dataclasses
import hashlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.records import read_tfrecords, record, write_tfrecords
from tests.support.sizes import shrink
from tfx_balance import Equal, Folds, balance, balanced_batches, eval_batches, split_table
from tfx_balance.records.example_message import Example

GOLDEN = Path(__file__).parent.parent / "fixtures" / "golden-cuts.json"


def pick(number, purpose, bound):
    """A number below `bound` that looks random, and is the same on every machine."""
    return int.from_bytes(hashlib.sha256(f"{purpose} {number}".encode()).digest()[:8], "big") % bound


def label_of(i):
    """Four classes of about 70, 22, 6 and 1 in 100 records, and a few records without a label."""
    lot = pick(i, "label", 100)
    return None if lot == 99 else (lot >= 70) + (lot >= 92) + (lot >= 98)


def copied(i):
    """Of 600 records, 180 have 16 to 40 copies, 120 have 2 to 15, and the others are single."""
    ends = [16, 32, 49, 69, 100, 140, 180, 195, 210, 218, 225, *range(228, 265, 3), *range(266, 301, 2)]
    return next((-end for end in ends if i < end), i)


# Each gives a column's value from the number of a row.
COLUMNS = {
    "id": lambda i: i,
    "user": lambda i: pick(i, "user", 60),
    "visitor": lambda i: f"v{i * 6 // 7}",
    "region": lambda i: ["north", "north", "south", "west", None][pick(i, "region", 5)],
    "day": lambda i: i // 12 + pick(i, "late", 9) - 10,
    "hour": lambda i: pick(i, "hour", 4000) / 8 - 100,
    "date": lambda i: f"2024-{1 + pick(i, 'month', 12):02}-{1 + pick(i, 'day', 28):02}T06:30:00+0{i % 3}:00",
    "price": lambda i: None if i % 97 == 0 else pick(i, "price", 40) ** 2 / 4,
    "tags": lambda i: [tag for n, tag in enumerate("abcde") if pick(i, tag, 2 + 3 * n) == 0],
    "weight": lambda i: pick(i, "weight", 50) / 10,
}


def table(*names, rows=range(600), **functions):
    """The columns `x`, `label` and those that are named. `functions` add others, or replace them."""
    columns = {"x": lambda i: i, "label": label_of, **{name: COLUMNS[name] for name in names}, **functions}
    return pa.table({name: [function(i) for i in rows] for name, function in columns.items()})


def with_copies(*names, **options):
    return table(*names, **{"x": copied, "label": lambda i: label_of(copied(i)), **options})


def with_conflicts(*names, **options):
    """Copies need not have the same label."""
    return table(*names, x=copied, **options)


def corrected(i):
    return i + 10_000 * (i % 4 == 0)


def derive(rows):
    return {"dear": rows["x"] % 7 == 0, "band": rows["x"] % 3, "week": rows["day"] // 7}


@dataclasses.dataclass
class Spans:
    """Tables, as Parquet files with a span each."""

    tables: list

    def write(self, folder):
        for span, each in enumerate(self.tables):
            pq.write_table(each, folder / f"span-{span}.parquet")
        return f"{folder}/span-{{SPAN}}.parquet"


@dataclasses.dataclass
class Records:
    """A table, as three TFRecord files."""

    table: pa.Table

    def write(self, folder):
        for part in range(3):
            write_tfrecords(folder / f"{part}.gz", [record(**row) for row in self.table.to_pylist()[part::3]])
        return f"{folder}/*.gz"


def day(data, label_key="label", **arguments):
    return data, {"label_key": label_key, **arguments}


TWO = {"split_ratios": {"train": 8, "eval": 2}}
THREE = {"split_ratios": {"train": 7, "eval": 2, "test": 1}}
FIVE = {"split_ratios": {"a": 1, "train": 5, "b": 2, "c": 1, "d": 1}}
IDS, SEPARATE = {"id_key": "id"}, {"separate_duplicates": True}
DAYS = {"time_key": "day", "split_times": {"train": (-5, 25), "eval": (28, 36), "test": (36, None)}}
HOURS = {"time_key": "hour", "split_times": {"train": (None, 250.125), "eval": (260.5, 390)}}
DATES = {"time_key": "date", "split_times": {"train": (None, "2024-09-01"), "eval": ("2024-09-15", None)}}

# The first day has too few copies of some records, the window has lost others, and the last day has them again.
FIRST, WINDOW, ALL = [i for i in range(450) if i % 5], range(120, 520), range(600)

# Over 4,096 groups are cut without a search.
MANY, MORE = range(5000), range(10_000)
MANY_GROUPS = {"group_key": "visitor", "per_class": 60}

# A case is the runs of one or more days. Each run has the one before as `previous`.
CASES = {
    "given": lambda: [day({"train": table(), "eval": table(rows=range(600, 750))})],
    "given, copies in both": lambda: [
        day({"train": with_copies(rows=ALL[::2]), "eval": with_copies(rows=ALL[1::2])}, per_class=50)
    ],
    "given, with keys": lambda: [
        day(
            {
                "train": table("id", "visitor", "day"),
                "eval": table("id", "visitor", "day", rows=range(700, 850)),
            },
            **IDS,
            group_key="visitor",
            time_key="day",
        )
    ],
    "given, cut anew": lambda: [day({"b": table(rows=ALL[:200]), "a": table(rows=ALL[200:])}, **TWO)],
    "two ratios": lambda: [day(table(), **TWO)],
    "two ratios, from records": lambda: [day(Records(with_conflicts("price", "region")), **TWO, seed=3)],
    "three ratios": lambda: [day(table(), **THREE, seed=1, per_class="median")],
    "five ratios, tiny classes": lambda: [
        day(table(label=lambda i: f"class {pick(i, 'tiny', 1 + i // 8)}"), **FIVE, per_class=None)
    ],
    "both splits sampled": lambda: [day(table(), **TWO, per_class="min", balance_splits=["train", "eval"])],
    "counts by class": lambda: [day(table(), **TWO, per_class={0: 90, 1: 0, 2: 77}, ignore_labels=[3])],
    "fold": lambda: [day(table(), fold=(1, 5))],
    "fold, copies": lambda: [day(with_copies(), fold=(2, 3), seed=4, per_class=100)],
    "copies": lambda: [day(with_copies(), **TWO, per_class=100)],
    "copies, three ratios": lambda: [day(with_copies(), **THREE, seed=2, per_class=None)],
    "copies, none single": lambda: [
        day(table(x=lambda i: i // 4, label=lambda i: label_of(i // 4)), **THREE)
    ],
    "label conflicts": lambda: [day(with_conflicts(), **THREE, per_class=100)],
    "separate duplicates": lambda: [day(with_conflicts(), **TWO, **SEPARATE, per_class=100)],
    "separate duplicates, fold": lambda: [day(with_copies(), fold=(0, 4), **SEPARATE)],
    "ids": lambda: [day(with_conflicts("id"), **TWO, **IDS, per_class=100)],
    "ids as text, separate duplicates": lambda: [
        day(with_copies(id="row-{}".format), **THREE, **SEPARATE, **IDS)
    ],
    "ids, versions by span": lambda: [
        day(
            Spans(
                [table("id"), table("id", rows=WINDOW, x=corrected), table("id", rows=FIRST, x=lambda i: -i)]
            ),
            **TWO,
            **IDS,
        )
    ],
    "ids, versions by time": lambda: [
        day(
            table(id=lambda i: i % 400, day=lambda i: pick(i // 8, "at", 10**6)), **TWO, **IDS, time_key="day"
        )
    ],
    "many groups": lambda: [day(table("visitor", rows=MANY), **THREE, **MANY_GROUPS)],
    "many groups, some large, fold": lambda: [
        day(table(rows=range(5400), visitor=lambda i: i % 7 if i < 1000 else i), fold=(1, 4), **MANY_GROUPS)
    ],
    "many groups, several labels": lambda: [
        day(table("visitor", "tags", rows=MANY), "tags", multi_label=True, **TWO, **MANY_GROUPS)
    ],
    "integer times": lambda: [day(table("day"), **THREE, time_key="day")],
    "float times": lambda: [day(table("hour"), **TWO, time_key="hour", per_class=100)],
    "dates": lambda: [day(table("date"), **THREE, time_key="date", per_class=None)],
    "times, copies": lambda: [day(with_conflicts(day=lambda i: copied(i) % 17), **THREE, time_key="day")],
    "times, groups": lambda: [day(table("hour", "user"), **THREE, time_key="hour", group_key="user")],
    "ranges of integers": lambda: [day(table("day"), **DAYS)],
    "ranges of floats": lambda: [day(table("hour"), **HOURS, per_class=100)],
    "ranges of dates": lambda: [day(table("date"), **DATES, per_class=None)],
    "ranges, groups": lambda: [day(table("day", visit=lambda i: i // 9), **DAYS, group_key="visit")],
    "attributes": lambda: [day(table("region"), **THREE, attributes=["region"], per_class=30)],
    "bins": lambda: [day(table("price"), "price", bins=5, **TWO)],
    "bin edges, attributes": lambda: [
        day(table("price", "region"), "price", bins=[1, 25, 100, 300], attributes=["region"], fold=(0, 3))
    ],
    "several labels": lambda: [day(table("tags"), "tags", multi_label=True, **THREE)],
    "several labels, copies, fold": lambda: [
        day(with_copies("tags"), "tags", multi_label=True, fold=(1, 3), per_class=40)
    ],
    "keep": lambda: [day(table(), **TWO, keep={"train": {0: 0.1}, "eval": {0: 0.5}}, per_class=None)],
    "weights": lambda: [
        day(table("weight"), **TWO, weight_key="weight", sample_weight_key="w", per_class=70)
    ],
    "weights, keep, copies": lambda: [
        day(with_copies("weight"), **THREE, weight_key="weight", keep={"train": {0: 0.25}})
    ],
    "derived label and attribute": lambda: [
        day(table("day"), "dear", attributes=["band"], derive_fn=derive, **TWO)
    ],
    "derived time, excluded column": lambda: [
        day(table("day"), time_key="week", derive_fn=derive, exclude_columns=["day"], **TWO)
    ],
    "previous, growing": lambda: [day(table(rows=FIRST), **TWO), day(table(), **TWO)],
    "previous, other ratios and seed": lambda: [
        day(with_conflicts(rows=FIRST), **THREE),
        day(with_conflicts(), split_ratios={"train": 2, "eval": 1, "test": 1}, seed=9, per_class=100),
    ],
    "previous, gone and back": lambda: [
        day(with_copies(rows=rows), **TWO, records_never_change=True) for rows in (FIRST, WINDOW, ALL)
    ],
    "previous, fold": lambda: [day(with_copies(rows=rows), fold=(1, 4)) for rows in (FIRST, ALL)],
    "previous, separate duplicates": lambda: [
        day(with_conflicts(rows=rows), **TWO, **SEPARATE) for rows in (FIRST, ALL)
    ],
    "previous, ids": lambda: [
        day(with_copies("id", rows=FIRST), **THREE, **IDS),
        day(table("id", rows=WINDOW, x=lambda i: copied(i + 40 * (i % 3))), **THREE, **IDS),
        day(with_conflicts("id"), **THREE, **IDS),
    ],
    "previous, ids, separate duplicates": lambda: [
        day(with_copies("id", rows=FIRST), **TWO, **IDS, **SEPARATE),
        day(table("id", x=corrected), **TWO, **IDS, **SEPARATE),
    ],
    "previous, ids added": lambda: [
        day(with_copies(rows=FIRST), **TWO),
        day(with_copies("id"), **TWO, **IDS),
        day(table("id", rows=range(700), x=corrected), **TWO, **IDS),
    ],
    "previous, a column becomes the id": lambda: [
        day(with_copies("id", rows=FIRST), **TWO),
        day(with_copies("id"), **TWO, **IDS),
    ],
    "previous, ids added, separate duplicates": lambda: [
        day(with_conflicts(rows=FIRST), **TWO, **SEPARATE),
        day(with_conflicts("id"), **TWO, **IDS, **SEPARATE),
        day(table("id", rows=range(700), x=corrected), **TWO, **IDS, **SEPARATE),
    ],
    "previous, many groups": lambda: [
        day(table("visitor", rows=rows), **TWO, **MANY_GROUPS, keep={"eval": {0: 0.1}})
        for rows in (MANY, MORE)
    ],
    "previous, times": lambda: [day(table("day", rows=rows), **TWO, time_key="day") for rows in (FIRST, ALL)],
    "previous, times, groups and ids": lambda: [
        day(table("id", "day", "visitor", rows=rows), **TWO, **IDS, time_key="day", group_key="visitor")
        for rows in (FIRST, ALL)
    ],
    "previous, ranges": lambda: [
        day(table("day", rows=FIRST), time_key="day", split_times={"train": (None, 15), "eval": (18, None)}),
        day(table("day"), time_key="day", split_times={"train": (None, 25), "eval": (28, None)}),
    ],
    "previous, bins and attributes": lambda: [
        day(table("price", "region", rows=rows), "price", bins=3, attributes=["region"], **TWO)
        for rows in (ALL[:40], ALL)
    ],
    "previous, several labels": lambda: [
        day(table("tags", rows=rows), "tags", multi_label=True, **TWO) for rows in (FIRST, ALL)
    ],
    # The search over few groups multiplies matrices of floats, whose last bits can differ between processors.
    "searched groups": lambda: [day(table("user"), **THREE, group_key="user")],
    "searched groups, previous and ids": lambda: [
        day(
            table("id", rows=rows, farm=lambda i: i // 50, pen=lambda i: i % 6),
            **TWO,
            **IDS,
            group_key=["farm", "pen"],
        )
        for rows in (FIRST, ALL)
    ],
}

# A case is a splitter, a table, the column of y, and that of the groups.
FOLDS = {
    "Folds": lambda: (Folds(5), table(), "label", None),
    "Folds, label conflicts": lambda: (
        Folds(3, seed=1, separate_duplicates=False),
        with_conflicts(),
        "label",
        None,
    ),
    "Folds, separate duplicates": lambda: (Folds(4, **SEPARATE), with_copies(), "label", None),
    "Folds, bins": lambda: (Folds(3, bins=4), table("price"), "price", None),
    "Folds, several labels": lambda: (Folds(3), table("tags"), "tags", None),
    "Folds, many groups": lambda: (Folds(3), table("visitor", rows=MANY), "label", "visitor"),
}

REPORT_COUNTS = [
    *("classes", "y", "edges", "strata", "input_records", "duplicates", "label_conflicts", "replaced"),
    *("out_of_range", "tied_elsewhere", "units", "unit_kind", "held_units", "gone_units", "time_cuts"),
]
SPLIT_COUNTS = ["records", "kept", "written", "unlabelled", "not_sampled", "thinned", "times", "past_cut"]
COUNTS_BY_STRATUM = ["by_class", "by_stratum", "label_counts"]


def digest(values):
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=repr).encode()).hexdigest()[:12]


def as_text(serialized):
    """A record's features and values, however they were serialised."""
    features = Example.FromString(serialized).features.feature
    lists = {
        name: getattr(each, kind) for name, each in features.items() if (kind := each.WhichOneof("kind"))
    }
    return repr(sorted((name, list(each.value)) for name, each in lists.items() if each.value))


def batch_digest(batches):
    """Of the features, the y and the weights of each batch."""
    return digest(
        [
            [{name: each.tolist() for name, each in features.items()}, y.tolist(), weights.tolist()]
            for features, y, weights in batches
        ]
    )


def counts_of(report):
    """What is empty or 0 is left out, which keeps the file of golden values short."""
    found = {"report": {name: report[name] for name in REPORT_COUNTS if report[name]}}
    for name, split in report["splits"].items():
        counts = {each: split[each] for each in SPLIT_COUNTS if split[each]}
        found[f"{name} counts"] = counts | {
            "natural": split["by_class"]["natural"][:6],
            "by stratum": digest([split[each] for each in COUNTS_BY_STRATUM]),
        }
        if split["weight"]:
            found[f"{name} counts"]["weights"] = [round(each, 6) for each in split["class_weights"]]
    return found


def run(name, folder):
    """What the last day of a case gives, by topic. Only the topic "order" depends on the number of shards."""
    result, days = None, []
    for number, (data, arguments) in enumerate(CASES[name]()):
        source = data.write(folder) if isinstance(data, Spans | Records) else data
        arguments = {**arguments, "previous": result, "progress": False}
        result = balance(source, folder / f"day-{number}", **arguments)
        days.append(counts_of(result.report))

    found, order = days.pop(), {}
    if days:
        found["earlier days"] = [digest(each) for each in days]
    options = {"feature_spec": ["x", "id"] if "id_key" in arguments else ["x"], "weights": "natural"}
    for split in result.splits:
        shards = sorted(Path(result.examples, f"Split-{split}").iterdir())
        records = [as_text(each) for shard in shards for each in read_tfrecords(str(shard))]
        order[split] = digest(records)
        found[f"{split} digests"] = {
            "records": digest(sorted(records)),
            "pass": batch_digest(eval_batches(result.files(split), 256, **options)),
        }
    batches = balanced_batches(result.files("train"), Equal(100), **options)
    found["batches"] = batch_digest(itertools.islice(batches, 8))

    if not isinstance(data, Records):
        parts = split_table(source, **arguments)
        assert counts_of(parts.report) == counts_of(result.report)
        found["split_table"] = {split: digest(rows.tolist()) for split, rows in parts.rows.items()}
        if key := result.report["sample_weight_key"]:
            found["split_table weights"] = {
                split: digest(part[key].to_pylist()) for split, part in parts.items()
            }
    return found | {"order": order}


def run_folds(name):
    splitter, data, label, group = FOLDS[name]()
    frame = data.to_pandas()
    folds = list(splitter.split(frame[["x"]], frame[label], frame[group] if group else None))
    return {
        "sizes": [[len(side) for side in fold] for fold in folds],
        "rows": [digest(np.concatenate(fold).tolist()) for fold in folds],
    }


def use_many_tasks(patch, name):
    shrink(patch, 200_000 if "many groups" in name else 20_000, 4)


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN.read_text())


def test_each_golden_value_has_a_case(golden):
    assert list(golden) == [*CASES, *FOLDS]


@pytest.mark.parametrize("name", CASES)
def test_a_cut_gives_its_golden_values(tmp_path, golden, name):
    assert run(name, tmp_path) == golden[name]


@pytest.mark.parametrize("name", CASES)
def test_many_tasks_change_only_the_shards(tmp_path, monkeypatch, golden, name):
    use_many_tasks(monkeypatch, name)
    assert run(name, tmp_path) | {"order": None} == golden[name] | {"order": None}


@pytest.mark.parametrize("many_tasks", [False, True])
@pytest.mark.parametrize("name", FOLDS)
def test_folds_give_their_golden_values(monkeypatch, golden, name, many_tasks):
    if many_tasks:
        use_many_tasks(monkeypatch, name)
    assert run_folds(name) == golden[name]


def write_anew(names):
    """Writes a line for each topic, so that a diff shows what has changed."""
    values = json.loads(GOLDEN.read_text())
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            values[name] = run_folds(name) if name in FOLDS else run(name, Path(folder))
    cases = []
    for name in [*CASES, *FOLDS]:
        topics = ",\n".join(f'  "{topic}": {json.dumps(each)}' for topic, each in values[name].items())
        cases.append(f' "{name}": {{\n{topics}\n }}')
    GOLDEN.write_text("{\n" + ",\n".join(cases) + "\n}\n")


if __name__ == "__main__":
    write_anew(sys.argv[1:])
