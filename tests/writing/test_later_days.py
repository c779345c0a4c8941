"""Splits that hold when the data grows: by themselves, with `previous`, and by time."""

import datetime
from pathlib import Path

import numpy as np
import pytest

from tests.support.records import record, sorted_records
from tests.support.runs import examples_in, split_of, without_beam
from tfx_balance import ArtifactError, BalanceError, ClassSummary, balance
from tfx_balance.artifact import manifest
from tfx_balance.artifact.check import check

RATIOS = {"split_ratios": {"train": 4, "eval": 1}, "per_class": None}
THREE = {"split_ratios": {"train": 8, "eval": 1, "test": 1}, "per_class": None}


@pytest.mark.parametrize(
    ("classes", "cut"), [(2, RATIOS), (20, THREE), (2, {"fold": (2, 5), "per_class": None})]
)
def test_a_little_growth_moves_few_records_from_train_to_eval(tmp_path, classes, cut):
    labels = np.random.default_rng(0).zipf(1.5, 10_100) % classes
    records = [record(id=i, label=int(label)) for i, label in enumerate(labels)]
    before, after = (without_beam(tmp_path / str(size), records[:size], **cut) for size in (10_000, 10_100))
    held_out = set(after.records("eval"))
    assert len(held_out & set(before.records())) <= 0.01 * len(held_out)


@pytest.mark.parametrize("cut", [RATIOS, THREE, {"fold": (0, 3), "per_class": None}])
def test_a_new_class_moves_no_record_of_the_others(tmp_path, cut):
    records = sorted_records({f"class {i}": 2 + i for i in range(30)})
    before = split_of(without_beam(tmp_path / "1", records, **cut))
    after = split_of(without_beam(tmp_path / "2", records + sorted_records({"a new one": 7}, 9000), **cut))
    assert before.items() <= after.items()


def day(ids, user=int):
    return [record(id=i, label=int(i % 10 == 0), user=user(i // 3)) for i in ids]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("unit", [{}, {"group_key": "user"}, {"separate_duplicates": True}])
def test_previous_holds_every_unit_also_after_an_absence(tmp_path, unit):
    days = [day(range(300)), day(range(150, 600)), day(range(900))]
    results, placed = [], {}
    for number, records in enumerate(days):
        # Another seed would reshuffle everything that is not held.
        results.append(
            without_beam(
                tmp_path / str(number),
                records,
                previous=results[-1:],
                seed=number,
                records_never_change=True,
                **RATIOS,
                **unit,
            )
        )
        for key, split in split_of(results[-1], unit.get("group_key")).items():
            assert placed.setdefault(key, split) == split
    assert results[-1].counts("eval") == {0: 162, 1: 18}
    assert [result.report["held_units"] * (3 if "group_key" in unit else 1) for result in results] == [
        0,
        150,
        600,
    ]
    units = [manifest.load(result.root).units for result in results]
    assert set(units[2].ancestors) == {units[0].digest, units[1].digest}


def test_new_units_make_up_each_shortfall_under_new_ratios(tmp_path):
    first = without_beam(tmp_path / "1", day(range(200)), split_ratios={"train": 9, "eval": 1})
    second = without_beam(
        tmp_path / "2",
        day(range(1000)),
        previous=[first],
        split_ratios={"eval": 1, "train": 1},
        per_class=None,
    )
    assert second.counts("eval") == second.counts() == {0: 450, 1: 50}
    assert split_of(first).items() <= split_of(second).items()


def test_a_group_holds_when_its_column_changes_type(tmp_path):
    results = []
    for number, kind in enumerate((int, float, str)):
        arguments = {"group_key": "user", "seed": number, "previous": results[-1:], **RATIOS}
        results.append(without_beam(tmp_path / str(number), day(range(300), kind), **arguments))
    assert split_of(results[0], "id") == split_of(results[1], "id") == split_of(results[2], "id")


def test_folds_and_label_sets_hold(tmp_path):
    records = [record(id=i, label=[t for t in (2, 3, 5) if i % t == 0]) for i in range(600)]
    arguments = {"fold": (1, 4), "multi_label": True}
    first = without_beam(tmp_path / "1", records[:250], **arguments)
    second = without_beam(tmp_path / "2", records, previous=[first], seed=1, **arguments)
    assert split_of(first).items() <= split_of(second).items()
    assert second.report["splits"]["eval"]["label_counts"] == [75, 50, 30]


def test_several_previous_artifacts_are_joined_unless_they_disagree(tmp_path):
    first, second, rival = (
        without_beam(tmp_path / str(seed), day(ids), seed=seed, **RATIOS)
        for seed, ids in enumerate([range(100), range(100, 200), range(100)])
    )
    both = without_beam(tmp_path / "both", day(range(200)), previous=[first, second], seed=9, **RATIOS)
    assert split_of(both) == split_of(first) | split_of(second)
    with pytest.raises(BalanceError, match="put one unit into different splits"):
        without_beam(tmp_path / "no", day(range(200)), previous=[first, rival], **RATIOS)


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (
            {**RATIOS, "group_key": "user"},
            RATIOS,
            "cut with group_key='user', and this run has group_key=None",
        ),
        (RATIOS, {**RATIOS, "time_key": "id"}, "cut with time_key=None"),
        (RATIOS, {**RATIOS, "separate_duplicates": True}, "separate_duplicates=False"),
        (RATIOS, THREE, "cut into 'train', 'eval', and this run cuts 'train', 'eval', 'test'"),
        ({"fold": (0, 5)}, {"fold": (1, 5)}, r"fold=\(0, 5\)"),
        ({}, RATIOS, "kept its input's splits"),
        (RATIOS, {}, "this run keeps those of its input"),
        (None, RATIOS, "has format 1"),
    ],
)
def test_a_previous_that_does_not_fit_is_refused_before_anything_is_written(tmp_path, then, now, message):
    format_1 = examples_in(Path(__file__).parent.parent / "fixtures" / "format-1")
    earlier = format_1 if then is None else without_beam(tmp_path / "1", day(range(100)), **then)
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path / "2", day(range(100)), previous=[earlier], **now)
    assert not list(tmp_path.glob("2/balanced_examples/*"))


def test_a_previous_that_is_damaged_or_is_the_output_is_refused(tmp_path):
    earlier = without_beam(tmp_path / "1", day(range(100)), **RATIOS)
    with pytest.raises(BalanceError, match="both previous and the output"):
        without_beam(tmp_path / "1", day(range(100)), previous=[earlier], **RATIOS)
    path = Path(earlier.root, "balance", "units-records-00000.bin")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(ArtifactError, match=r"units-records-00000\.bin fails its checksum"):
        without_beam(tmp_path / "2", day(range(100)), previous=[earlier], **RATIOS)


def iso(hour):
    """The same instants in several spellings, whose text does not sort as they do."""
    moment = np.datetime64("2024-02-28T00") + hour
    return [f"{moment}:00:00", f"{moment - 5}:00:00.000-05:00", f"{moment}:00Z".replace("T", " ")][hour % 3]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    ("time", "cuts"),
    [
        (lambda hour: 10**18 + hour * 10**12, [10**18 + 80 * 10**12, 10**18 + 90 * 10**12]),
        (lambda hour: hour - 85, [-5, 5]),
        (lambda hour: (hour - 85) / 4, [-1.25, 1.25]),
        (iso, ["2024-03-02T08:00", "2024-03-02T18:00"]),
    ],
)
def test_time_key_cuts_in_the_order_of_the_ratios(tmp_path, time, cuts):
    records = [
        record(id=i, label=i % 2, at=time(i // 3)) for i in np.random.default_rng(0).permutation(300).tolist()
    ]
    result = without_beam(tmp_path, records, files=3, time_key="at", **THREE)
    ids = [sorted(result.values("id", name)) for name in THREE["split_ratios"]]
    assert ids == [[*range(240)], [*range(240, 270)], [*range(270, 300)]]
    assert result.report["time_cuts"] == cuts


def test_equal_times_stay_together(tmp_path):
    records = [record(id=i, label=i % 2, at=f"2024-01-0{1 + i // 30}") for i in range(100)]
    result = without_beam(tmp_path, records, time_key="at", **RATIOS)
    assert split_of(result, "at") == {f"2024-01-0{n}": "train" if n < 4 else "eval" for n in range(1, 5)}


def test_a_group_goes_by_its_earliest_time(tmp_path):
    records = [record(id=i, label=i % 2, user=i // 5, at=i) for i in range(100)]
    records[1:3] = [record(id=i, label=i % 2, user=0, at=500) for i in (1, 2)]
    result = without_beam(tmp_path, records, time_key="at", group_key="user", **RATIOS)
    assert sorted(result.values("id", "eval")) == [*range(80, 100)]
    assert [split["past_cut"] for split in result.report["splits"].values()] == [2, 0]


@pytest.mark.parametrize("unit", [{}, {"group_key": "id"}])
def test_with_previous_the_cut_by_time_advances(tmp_path, unit):
    records, arguments = (
        [record(id=i, label=i % 2, at=i) for i in range(200)],
        {"time_key": "at", **RATIOS, **unit},
    )
    first = without_beam(tmp_path / "1", records[:100], **arguments)
    second = without_beam(tmp_path / "2", records, previous=[first], **arguments)
    assert sorted(second.values("id", "eval")) == [*range(160, 200)]
    again = without_beam(tmp_path / "3", records, previous=[second], **arguments)
    assert again.records("eval") == second.records("eval")


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([None] * 4, "No record has the feature 'at'. Set time_key"),
        ([1, 2, None, [3, 4]], "exactly one value of time_key='at', but 2 of the 4"),
        ([1.0, 2.0, 3.0, float("nan")], "exactly one value of time_key"),
        (["2024-01-01", "2024-01-02", "01/03/2024", "2024-01-04"], "none shows whether the day or"),
        (["2024-01-01", b"\xff", "2024-01-03", "2024-01-04"], "which is no time"),
        ([5] * 4, "would be empty.* too few different times"),
    ],
)
def test_a_time_key_that_is_missing_or_no_time_is_refused(tmp_path, times, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(
            tmp_path,
            [record(id=i, label=i % 2, at=at) for i, at in enumerate(times)],
            time_key="at",
            **RATIOS,
        )
    assert not list(tmp_path.glob("balanced_examples/*"))


def test_times_far_from_today_keep_their_order(tmp_path):
    times = ["0001-01-01", "1650-01-01", "2024-01-01T00:00:00.123456789Z", "2024-01-02", "9999-12-31"]
    result = without_beam(
        tmp_path, [record(label=i % 2, at=at) for i, at in enumerate(times)], time_key="at", **RATIOS
    )
    assert result.values("at", "eval") == ["9999-12-31"]


def test_a_group_that_lost_its_leading_zeros_keeps_its_split(tmp_path):
    first = without_beam(tmp_path / "1", day(range(300), "{:04}".format), group_key="user", **RATIOS)
    second = without_beam(
        tmp_path / "2", day(range(300)), group_key="user", previous=[first], seed=1, **RATIOS
    )
    assert split_of(first, "id") == split_of(second, "id")


def test_previous_holds_where_changed_features_leave_the_old_records_alike(tmp_path):
    first = without_beam(tmp_path / "1", day(range(100)), **RATIOS)
    records = day(range(100), float) + [record(new=1) + each for each in day(range(100, 400), float)]
    assert without_beam(tmp_path / "2", records, previous=[first], **RATIOS).report["held_units"] == 100


def test_a_second_balancer_passes_on_where_the_groups_went(tmp_path):
    patterns = []
    for span in range(2):
        records = [record(span=span) + each for each in day(range(300))]
        cut = without_beam(tmp_path / f"cut-{span}", records, group_key="user", seed=span, **RATIOS)
        second = balance(cut.root, tmp_path / str(span), "label")
        assert check(second.examples) == []
        patterns += second.files()
    with pytest.raises(BalanceError, match="previous"):
        ClassSummary.load(patterns)


def dated(numbers, **more):
    return [
        record(
            id=i, label=i % 2, at=str(np.datetime64("2024-01-01") + i), **{k: v(i) for k, v in more.items()}
        )
        for i in numbers
    ]


def between(train_end, eval_start, **more):
    times = {"eval": (eval_start, None), "train": (None, train_end)}
    return {"split_times": times, "time_key": "at", "per_class": None, **more}


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize("unit", [{}, {"group_key": "id"}])
def test_a_range_has_its_start_and_not_its_end_and_the_gap_is_counted(tmp_path, unit):
    result = without_beam(
        tmp_path, dated(range(100)), **between("2024-02-01", datetime.date(2024, 3, 1), **unit)
    )
    assert [sorted(result.values("id", name)) for name in ("train", "eval")] == [
        [*range(31)],
        [*range(60, 100)],
    ]
    assert result.report["out_of_range"] == 29


@pytest.mark.parametrize(("time", "bound"), [(int, 49.5), (float, 50), (str, "50"), (lambda i: f"{i}.5", 50)])
def test_ranges_of_numbers(tmp_path, time, bound):
    records = [record(id=i, label=i % 2, at=time(i)) for i in range(100)]
    assert sorted(without_beam(tmp_path, records, **between(bound, bound)).values("id")) == [*range(50)]


def test_records_of_the_gap_join_a_split_later_and_records_move_only_to_an_earlier_split(tmp_path):
    first = without_beam(tmp_path / "1", dated(range(100)), **between("2024-02-01", "2024-03-01"))
    second = without_beam(
        tmp_path / "2", dated(range(130)), **between("2024-03-11", "2024-03-21", previous=[first])
    )
    assert [sorted(second.values("id", name)) for name in ("train", "eval")] == [
        [*range(70)],
        [*range(80, 130)],
    ]
    assert (second.report["out_of_range"], second.report["tied_elsewhere"]) == (10, 0)


def test_a_group_that_spans_two_ranges_leaves_its_later_records_out(tmp_path):
    result = without_beam(
        tmp_path,
        dated(range(100), user=lambda i: i // 10),
        **between("2024-02-05", "2024-02-05", group_key="user"),
    )
    assert [sorted(result.values("id", name)) for name in ("train", "eval")] == [
        [*range(35)],
        [*range(40, 100)],
    ]
    assert result.report["tied_elsewhere"] == 5


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        (
            {"train": (None, "2024-02-02"), "eval": ("2024-02-01", None)},
            "ranges of 'train' and 'eval' overlap",
        ),
        ({"train": (None, None), "eval": ("2024-02-01", "2024-03-01")}, "overlap"),
        ({"train": ("2024-02-01", "2024-01-01")}, "'train' does not end after it starts"),
        ({"train": (None, "soon")}, "holds 'soon', which is no time"),
        ({"train": (5, "2024-02-01")}, "both dates and numbers"),
        ({"train": (None, 5)}, "holds 5, but time_key='at' holds dates"),
        ({"train": (None, "2025-01-01"), "eval": ("2025-01-01", None)}, "'eval' would be empty: no record"),
    ],
)
def test_ranges_that_cannot_be_used_are_refused(tmp_path, ranges, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, dated(range(100)), time_key="at", split_times=ranges)
    assert not list(tmp_path.glob("balanced_examples/*"))
