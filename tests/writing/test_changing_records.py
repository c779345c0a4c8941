"""Which record is this? Content, ids and groups, and what happens when records change between runs."""

import numpy as np
import pytest

from tests.support.records import record, sorted_records
from tests.support.runs import FIXTURES, examples_in, split_of, without_beam
from tfx_balance import BalanceError, ClassSummary
from tfx_balance.artifact import manifest
from tfx_balance.artifact.check import check
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import Folding

RATIOS = {"split_ratios": {"train": 4, "eval": 1}, "per_class": None}
BY_ID = {"id_key": "id", **RATIOS}


def payments(numbers, date="2024-01-{:02}", label=lambda i: int(i % 10 == 0), **more):
    return [
        record(
            amount=i / 4, day=date.format(1 + i % 28), label=label(i), **{k: v(i) for k, v in more.items()}
        )
        for i in numbers
    ]


def run_days(folder, *days, **shared):
    """Each day is its records and its own arguments. A new seed would move whatever is not held."""
    results = []
    for number, (records, arguments) in enumerate(days):
        arguments = {"seed": number, "previous": results[-1:], **RATIOS, **shared, **arguments}
        results.append(without_beam(folder / str(number), records, **arguments))
    return results


def turnover(result):
    held, gone = result.report["held_units"], result.report["gone_units"]
    return [held, result.report["units"] - held, gone]


@pytest.mark.parametrize(
    "label", [lambda i: int(i % 10 == 0 or i % 50 == 1), lambda i: ["ok", "bad"][i % 10 == 0]]
)
def test_a_corrected_or_renamed_label_moves_no_record(tmp_path, label):
    first, second = run_days(tmp_path, (payments(range(1000)), {}), (payments(range(1000), label=label), {}))
    assert split_of(first, "amount") == split_of(second, "amount")
    assert turnover(second) == [1000, 0, 0]


@pytest.mark.usefixtures("small_tasks")
def test_equal_content_with_other_labels_is_one_unit_and_the_counts_still_come_out(tmp_path):
    records = payments(range(900)) + payments(range(100), label=lambda i: int(i % 10 != 0))
    result = without_beam(tmp_path, records, 3, **RATIOS)
    assert len(split_of(result, "amount")) == 900
    assert result.counts("eval") == {0: 164, 1: 36}
    assert (result.report["duplicates"], result.report["label_conflicts"]) == (100, 200)


@pytest.mark.usefixtures("small_tasks")
def test_an_id_keeps_its_split_whatever_becomes_of_its_values(tmp_path):
    changed = payments(range(100, 700), "1/{}/2024", id=str, tip=float)
    first, second, third = run_days(
        tmp_path,
        (payments(range(500), id=int), {}),
        (changed, {}),
        (payments(range(700), id=float), {}),
        id_key="id",
    )
    assert (split_of(first, "amount") | split_of(second, "amount")) == split_of(third, "amount")
    assert split_of(first, "amount").items() <= split_of(third, "amount").items()
    assert [turnover(each) for each in (second, third)] == [[400, 200, 100], [700, 0, 0]]
    assert sorted(manifest.load(third.root).features.keys() - manifest.load(third.root).hidden_features) == [
        "amount",
        "day",
    ]


def test_copies_under_other_ids_go_together_also_on_a_later_day(tmp_path):
    again = payments(range(300), id=lambda i: 1000 + i)
    first, second = run_days(
        tmp_path, (payments(range(300), id=int) + again[:100], {}), (again, {}), id_key="id"
    )
    assert split_of(first, "amount") == split_of(second, "amount")


@pytest.mark.parametrize("unit", [{}, {"separate_duplicates": True}])
@pytest.mark.parametrize("had_ids", [{}, {"id": int}], ids=["a new feature", "an old feature"])
def test_ids_can_be_added_on_any_day_and_absent_records_are_still_known(tmp_path, had_ids, unit):
    first, second, third = run_days(
        tmp_path,
        (payments(range(300), **had_ids), {}),
        (payments(range(200), id=int), {"id_key": "id"}),
        (payments(range(200), "{}.1.2024", id=int) + payments(range(200, 400), id=int), {"id_key": "id"}),
        **unit,
    )
    assert split_of(first, "amount").items() <= split_of(third, "amount").items()
    assert check(second.root) == check(third.root) == []
    assert "older0" not in [ledger.name for ledger in manifest.load(third.root).units.ledgers]


def test_ids_cannot_vouch_for_records_on_the_day_that_they_come_nor_be_dropped(tmp_path):
    with pytest.raises(BalanceError, match="300 records of earlier runs are gone and 300 are new"):
        run_days(
            tmp_path, (payments(range(300)), {}), (payments(range(300), "{}.1.", id=int), {"id_key": "id"})
        )
    with pytest.raises(BalanceError, match="cut with id_key='id', and this run has id_key=None"):
        run_days(tmp_path, (payments(range(99), id=int), {"id_key": "id"}), (payments(range(99), id=int), {}))


def test_ids_decide_the_order_and_the_sample(tmp_path):
    one, other = (
        without_beam(tmp_path / name, payments(range(500), id=int, scaled=scale), id_key="id", per_class=20)
        for name, scale in (("one", lambda i: i / 3), ("other", lambda i: i / 7))
    )
    assert one.values("id") == other.values("id")


@pytest.mark.usefixtures("small_tasks")
def test_the_latest_span_and_then_the_latest_time_is_kept(tmp_path):
    def versions(ids, version, at):
        return [record(id=i, label=i % 2, x=i, version=version, at=at + i) for i in ids]

    splits = {
        "a": versions(range(100), 1, 5000) + versions(range(80, 100), 2, 6000),
        "b": versions(range(50), 3, 0) * 2,
    }
    result = without_beam(tmp_path, splits, spans={"a": 1, "b": 2}, time_key="at", **BY_ID)
    kept = {
        i: v
        for name in ("train", "eval")
        for i, v in zip(*(result.values(k, name) for k in ("id", "version")), strict=True)
    }
    assert kept == {i: 3 if i < 50 else 1 if i < 80 else 2 for i in range(100)}
    assert sum(split["records"] for split in result.report["splits"].values()) == 100
    assert result.report["replaced"] == 120


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2, 3, 3], "Some ids .* differ .* pass group_key='id' instead"),
        (["7", "7.0", "a", "A"], "Some ids"),
        ([1, 2, None, [3, 4]], "exactly one value of id_key='id', but 2 of the 4"),
        (["a", "b", " ", ""], "2 of the 4 have none, several, or one that is blank"),
        ([1.0, 2.0, 3.0, 2.0**25], "float32 cannot tell neighbouring ids apart"),
        ([None] * 4, "No record has the feature 'id'. Set id_key"),
    ],
)
def test_ids_that_do_not_say_which_record_is_meant_are_refused(tmp_path, ids, message):
    with pytest.raises(BalanceError, match=message):
        without_beam(tmp_path, [record(id=each, x=i, label=i % 2) for i, each in enumerate(ids)], **BY_ID)
    assert not list(tmp_path.glob("balanced_examples/*"))


def test_ids_are_exact(tmp_path):
    ids = ["7", "007", "7.5", "7.50", "a", "A", " a", str(2**63 - 1), str(2**63 - 2), b"\xff"]
    result = without_beam(
        tmp_path, [record(id=each, x=i, label=i % 2) for i, each in enumerate(ids)], **BY_ID
    )
    assert len(split_of(result, "x")) == len(ids)


@pytest.mark.parametrize(
    ("today", "counts"),
    [
        (
            payments(range(999)) + payments([999], "{}.1.2024"),
            "1 records of earlier runs are gone and 1 are new",
        ),
        (payments(range(500, 1500), "1/{}/2024"), "1,000 records .* gone and 1,000 are new"),
        (payments(range(1000, 1015)), "1,000 records .* gone and 15 are new"),
        (payments([*range(999), 0]), "1 records .* gone and 1 are new"),
    ],
    ids=["one correction", "respelt dates", "only new records", "corrected into a copy"],
)
def test_records_that_go_while_others_come_are_refused_unless_none_ever_changes(tmp_path, today, counts):
    first = without_beam(tmp_path / "1", payments(range(1000)), **RATIOS)
    with pytest.raises(BalanceError, match=f"{counts}.* records_never_change=True.* id_key"):
        without_beam(tmp_path / "2", today, previous=[first], **RATIOS)
    assert not list(tmp_path.glob("2/balanced_examples/*"))
    assert without_beam(
        tmp_path / "2", today, previous=[first], records_never_change=True, **RATIOS
    ).records()


def test_correcting_one_of_two_equal_records_is_noticed(tmp_path):
    with pytest.raises(BalanceError, match="1 records of earlier runs are gone and 1 are new"):
        run_days(tmp_path, (payments([*range(99), 5]), {}), (payments([*range(99), 500]), {}))


@pytest.mark.parametrize("ids", [{}, {"id_key": "id"}], ids=["no ids", "ids that came too late"])
def test_a_record_that_leaves_one_day_and_comes_back_corrected_on_another_is_noticed(tmp_path, ids):
    days = [(payments(range(100), id=int), {}), (payments(range(50), id=int), ids)]
    last = (payments(range(50), id=int) + payments(range(50, 100), "{}.1.", id=int), ids)
    with pytest.raises(BalanceError, match="50 records of earlier runs are gone and 50 are new"):
        run_days(tmp_path, *days, last)
    days[1] = days[1][0], {**ids, "records_never_change": True}
    assert turnover(run_days(tmp_path, *days, last)[-1]) == [50, 50, 0]


def test_separate_observations_keep_their_splits_when_they_get_ids(tmp_path):
    before, after = (
        [record(a=i % 5, label=int(i % 10 < 3), id=i if ids else None) for i in range(500)] for ids in (0, 1)
    )
    first, second = run_days(tmp_path, (before, {}), (after, {"id_key": "id"}), separate_duplicates=True)
    assert sorted(first.values("a", "eval")) == sorted(second.values("a", "eval"))
    assert turnover(second) == [500, 0, 0]


@pytest.mark.parametrize(
    ("cut", "safest"),
    [
        ({"fold": (0, 3)}, 1),
        ({"split_ratios": {"eval": 2, "fit": 8}}, 1),
        ({"split_ratios": {"a": 9, "train": 1}}, 1),
    ],
)
def test_a_unit_that_was_on_both_sides_goes_into_training(cut, safest):
    folding = Folding.of(Settings("label", balance_splits=[], **cut))
    assert folding.safest(np.array([0, 1, 0, -1, -1]), np.array([0, 0, 1, 1, 2])).tolist() == [safest, 0, -1]


def test_data_that_only_grows_or_only_shrinks_or_comes_back_needs_nothing(tmp_path):
    grown = payments(range(100)) + payments(range(100, 200), tip=float)
    results = run_days(
        tmp_path, *((each, {}) for each in (payments(range(100)), grown, grown[:50], grown[50:]))
    )
    assert [turnover(each) for each in results] == [[0, 100, 0], [100, 100, 0], [50, 0, 150], [150, 0, 50]]


@pytest.mark.parametrize(
    ("features", "change"),
    [
        ({"zip": str}, "'zip' was retyped"),
        ({"zip": lambda i: float(2**40 + i)}, "'zip' was retyped"),
        ({}, "'zip' was dropped"),
        ({"zip": lambda i: 2**40 + i, "new": int}, "'new' was added"),
    ],
)
def test_a_changed_feature_is_refused_even_with_the_flag(tmp_path, features, change):
    days = payments(range(100), zip=lambda i: 2**40 + i), payments(range(100), **features)
    with pytest.raises(BalanceError, match=f"the feature {change} since previous"):
        run_days(tmp_path, *((each, {}) for each in days), records_never_change=True)


def test_an_empty_column_and_a_new_weight_are_no_change(tmp_path):
    today = payments(range(100, 200), tip=lambda i: [], w=float)
    days = (
        (payments(range(100), tip=float), {}),
        (today, {"weight_key": "w"}),
        (today + payments(range(100), tip=float, w=lambda i: 2.0), {"weight_key": "w"}),
    )
    first, _, third = run_days(tmp_path, *days, records_never_change=True)
    assert split_of(first, "amount").items() <= split_of(third, "amount").items()


def test_a_group_is_the_same_however_it_is_spelt(tmp_path):
    def visits(name):
        return [record(n=i, label=i % 2, user=name(i // 3)) for i in range(300)]

    for spellings in (
        [int, float, "{:03}".format, " {}.00 ".format, "{:e}".format],
        [lambda u: u + 0.1, "{}.10".format],
        ["straße{}".format, " STRASSE{}\t".format],
    ):
        first, *later = run_days(tmp_path, *((visits(name), {}) for name in spellings), group_key="user")
        assert all(
            split_of(each, "n") == split_of(first, "n") and turnover(each) == [100, 0, 0] for each in later
        )


def test_a_group_can_be_several_features(tmp_path):
    records = [record(n=i, label=i % 2, farm=i % 10, pen=i // 10 % 10) for i in range(400)]
    result = without_beam(tmp_path, records, group_key=["pen", "farm"], **RATIOS)
    assert result.report["units"] == 100
    assert len({(n % 100, split) for n, split in split_of(result, "n").items()}) == 100


def test_an_id_takes_its_split_to_a_new_group_but_not_into_one_of_another_split(tmp_path):
    def visits(user):
        return [record(id=i, label=i % 2, user=user(i)) for i in range(300)]

    keys = {"id_key": "id", "group_key": "user"}
    first, second = run_days(
        tmp_path, (visits(lambda i: i // 3), {}), (visits(lambda i: f"u{i // 3}"), {}), **keys
    )
    assert split_of(first, "id") == split_of(second, "id")
    with pytest.raises(BalanceError, match="now have records whose ids previous holds in another split"):
        without_beam(tmp_path / "mixed", visits(lambda i: i % 100), previous=[second], **keys, **RATIOS)


@pytest.mark.parametrize(
    ("days", "y"),
    [
        ([{"m": 9, "z": 9}, {"a": 9, "z": 9}, {"b": 9, "m": 9}], {"m": 0, "z": 1, "a": 2, "b": 3}),
        ([{0: 9, 5: 9}, {2: 9, 5: 9}], {0: 0, 2: 2, 5: 5}),
        ([{0: 9, 5: 9}, {"5": 9, "other": 9}], {"0": 0, "5": 5, "other": 6}),
        ([{"9": 9, "10": 9}, {10: 9, 1: 9}], {9: 0, 10: 1, 1: 2}),
    ],
)
@pytest.mark.parametrize("cut", [RATIOS, {"split_ratios": None}], ids=["new splits", "given splits"])
def test_previous_holds_the_y_of_each_class(tmp_path, days, y, cut):
    results = run_days(tmp_path, *((sorted_records(counts), {}) for counts in days), **cut)
    assert list(ClassSummary.load(results[-1].pattern()).y.items()) == list(y.items())


def test_a_label_that_is_only_spelt_anew_gets_no_second_y(tmp_path):
    first = without_beam(tmp_path / "1", sorted_records({"False": 9, "True": 9}), **RATIOS)
    saved_again = sorted_records({"FALSE": 9, "TRUE": 9})
    with pytest.raises(BalanceError, match=r"both 'False' and 'FALSE'.* as previous has the first"):
        without_beam(tmp_path / "2", saved_again, previous=[first], **RATIOS)
    listed = without_beam(tmp_path / "3", saved_again, previous=[first], classes=["FALSE", "TRUE"], **RATIOS)
    assert ClassSummary.load(listed.pattern()).y == {"FALSE": 0, "TRUE": 1}


def test_old_labels_that_look_alike_keep_no_new_one_out(tmp_path):
    first = without_beam(tmp_path / "1", sorted_records({"us": 9, "US": 9}), classes=["us", "US"])
    second = without_beam(tmp_path / "2", sorted_records({"us": 9, "uk": 9}), previous=[first])
    assert ClassSummary.load(second.pattern()).y == {"us": 0, "US": 1, "uk": 2}


def given_splits(shared=()):
    return {
        "train": payments([*range(80), *shared], id=int, user=lambda i: i // 4, at=int),
        "test": payments(range(80, 100), id=int, user=lambda i: i // 4, at=int),
    }


@pytest.mark.parametrize(
    ("key", "refusal"),
    [
        ({"id_key": "id"}, "Some ids of id_key='id', such as 99,"),
        ({"group_key": "user"}, r"Groups of group_key='user' \(1 in all, such as 24\)"),
    ],
)
def test_a_key_alone_keeps_the_given_splits_and_checks_them(tmp_path, key, refusal):
    assert sorted(without_beam(tmp_path, given_splits(), **key).values("id", "test")) == [*range(80, 100)]
    with pytest.raises(BalanceError, match=f"{refusal} are in more than one of the given splits"):
        without_beam(tmp_path, given_splits([99]), **key)


def test_a_time_alone_has_the_order_of_the_given_splits_checked(tmp_path):
    def kinds(shared):
        return {
            each["kind"]
            for each in without_beam(tmp_path, given_splits(shared), time_key="at").report["findings"]
        }

    assert any("time" in kind for kind in kinds([500]) - kinds([]))


@pytest.mark.parametrize("unit", [{}, {"id_key": "id"}, {"separate_duplicates": True}])
def test_pooled_artifacts_must_agree_on_where_a_record_is(tmp_path, unit):
    def span(name, numbers, date="2024-01-{:02}", **arguments):
        return without_beam(tmp_path / name, payments(numbers, date, id=int), **RATIOS, **unit, **arguments)

    first = span("first", range(300))
    for other in (span("apart", range(300, 600), seed=1), span("held", range(600), previous=[first], seed=1)):
        assert ClassSummary.load(first.pattern() + other.pattern()).classes == [0, 1]
    overlapping = span("overlapping", range(250, 550), *["{}.1."] * ("id_key" in unit), seed=1)
    with pytest.raises(BalanceError, match=r"records are in different splits of these artifacts.* previous"):
        ClassSummary.load(first.pattern() + overlapping.pattern())


def test_pooled_artifacts_must_agree_on_copies_under_other_ids(tmp_path):
    one, other = (
        without_beam(tmp_path / str(n), payments(range(300), id=lambda i, n=n: i + n), seed=n, **BY_ID)
        for n in (0, 1000)
    )
    with pytest.raises(BalanceError, match=r"Copies of at least \d+ records are in different splits"):
        ClassSummary.load(one.pattern() + other.pattern())


def test_a_sketch_of_some_records_still_shows_an_overlap(tmp_path, monkeypatch):
    monkeypatch.setattr("tfx_balance.writing.cut.history.SKETCH_KEYS", 300)
    one, other = (
        without_beam(tmp_path / str(n), payments(range(n, 3000)), seed=n, **RATIOS) for n in (0, 1500)
    )
    assert 200 * 11 < manifest.load(one.root).sketch.size < 400 * 11
    with pytest.raises(BalanceError, match="records are in different splits"):
        ClassSummary.load(one.pattern() + other.pattern())


def test_format_2_holds_its_records_through_later_days_that_correct_their_labels(tmp_path):
    old = examples_in(FIXTURES / "format-2" / "classes")
    labels = ["common"] * 600 + ["medium"] * 60 + ["small"] * 14 + ["räre"] * 6 + [None] * 4
    records = [record(id=i, label=label, padding=bytes(200)) for i, label in enumerate(labels)]
    corrected = [record(id=i, label="medium", padding=bytes(200)) for i in range(300)]
    cut = {"split_ratios": {"train": 3, "eval": 1}, "per_class": None, "balance_splits": []}
    first = without_beam(tmp_path / "1", records[:300] + records[600:], previous=[old], seed=5, **cut)
    second = without_beam(tmp_path / "2", corrected + records[300:], previous=[first], seed=6, **cut)
    assert sorted(second.values("id", "eval")) == sorted(old.values("id", "eval"))
    with pytest.raises(BalanceError, match="300 records of earlier runs are gone and 300 are new"):
        without_beam(tmp_path / "3", corrected + records[300:], previous=[old], **cut)
