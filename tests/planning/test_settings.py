"""The arguments: each wrong one is refused without data, and each right one survives being sent as text."""

import inspect
import json
import re

import numpy as np
import pyarrow as pa
import pytest

from tfx_balance import BalanceError, balance
from tfx_balance.planning.settings import CallOptions, Options, Settings, TableOptions, declarations

RATIOS = {"split_ratios": {"train": 8, "eval": 2}}
BY_SEX = {"attributes": ["sex"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"label_key": ""}, "label_key must be the name"),
        ({"per_class": "most"}, "'auto', 'max', 'min', 'median'.* not 'most'"),
        ({"per_class": 0}, "per_class must be a whole number from 1"),
        ({"per_class": 2.5}, "not 2.5"),
        ({"per_class": True}, "not True"),
        ({"per_class": 10**12 + 1}, "to 1,000,000,000,000"),
        ({"per_class": {"a": -1}}, r"per_class\['a'\]"),
        ({"per_class": {0.5: 1}}, "a label is a whole number or a string"),
        ({"balance_splits": "train"}, r"write \[item\]"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**53 + 1}, "seed must be"),
        ({"split_ratios": [8, 2]}, "must be a dict"),
        ({"split_ratios": {"train": 1, "../x": 1}}, "TFX names a split"),
        ({"split_ratios": {"train": 1, "eval": 0}}, "ratio of 0"),
        ({"split_ratios": {"fit": 1, "eval": 1}}, "names 'train', but the splits are 'fit', 'eval'"),
        ({"split_ratios": {"train": 1}, "fold": (0, 2)}, "only one"),
        ({"fold": (5, 5)}, "from 0 to 4, not 5"),
        ({"fold": (0, 1001)}, "from 2 to 1,000"),
        ({"group_key": "label", "fold": (0, 2)}, "must differ"),
        ({"classes": ["a", "a"]}, "more than once"),
        ({"classes": {"a", "b"}}, "Pass a list"),
        ({"classes": ["a", "b"], "ignore_labels": ["b"]}, "Choose one"),
        ({"ignore_labels": "unknown"}, r"write \[item\]"),
        ({"one_hot": "yes"}, "True or False"),
        ({"multi_label": ["a", "b"]}, "True or False"),
        ({"per_class": "[1, 2]"}, "per_class must be 'auto'"),
        ({"per_class": {1: 5, "1": 6}}, "more than once"),
        ({"per_class": {(1, "F"): 5}}, "Give attributes too"),
        ({"per_class": {(1, "F", 2): 5}, **BY_SEX}, r"is written \(label, sex\)"),
        ({"per_class": {(None, "F"): 5}, **BY_SEX}, "is written"),
        ({"per_class": {(1, "F"): 5, "1": 9}, **BY_SEX}, "also its whole class"),
        ({"per_class": {None: 5}}, "only with multi_label"),
        ({"split_times": {"train": (None, 5)}}, "needs time_key"),
        ({"split_times": {"train": 5}, "time_key": "day"}, "a start and an end"),
        ({"split_times": {"train": (None, [5])}, "time_key": "day"}, "Give a time, a number"),
        ({"split_times": {"train": (None, 5)}, "time_key": "day", **RATIOS}, "only one"),
        ({"id_key": "user", "group_key": ["farm", "user"]}, "both id_key and group_key"),
        ({"weight_key": "label"}, "must differ"),
        ({"derive_fn": "derive"}, "a function, or its import path"),
        ({"keep": {0: 0.02}}, "as in keep={'train'"),
        ({"keep": {"train": 0.02}}, "a share belongs to a class"),
        ({"keep": {"train": {0: 2}}}, "For 2%, write 0.02"),
        ({"keep": {"train": {0: 0}}}, "must be above 0"),
        ({"keep": {"test": {0: 0.5}}, **RATIOS}, "keep names 'test', but the splits are"),
        ({"time_key": "day", "fold": (0, 2)}, "in place of fold"),
        ({"time_key": "label", **RATIOS}, "both label_key and time_key"),
        ({"time_key": 3, **RATIOS}, "time_key must be the name"),
        ({"separate_duplicates": True}, "new splits only"),
        ({"separate_duplicates": True, "group_key": "user", **RATIOS}, "cannot go with group_key"),
        ({"separate_duplicates": True, "time_key": "day", **RATIOS}, "cannot go with time_key"),
        ({"attributes": "sex"}, r"write \[item\]"),
        ({"attributes": {"sex", "age"}}, "Pass a list"),
        ({"attributes": ["sex", "sex"]}, "more than once"),
        ({"attributes": [1]}, "name of a feature"),
        ({"attributes": ["label"]}, "names the label"),
        ({"group_key": "sex", **BY_SEX, **RATIOS}, "both group_key and attributes"),
        ({"multi_label": True, **BY_SEX}, "cannot go with multi_label"),
        ({"bins": 1}, "from 2 to"),
        ({"bins": True}, "not True"),
        ({"bins": "10"}, "not '10'"),
        ({"bins": [0, 5]}, "Give the outer edges too"),
        ({"bins": [0, 5, 5]}, "must rise, but 5.0 follows 5.0"),
        ({"bins": [9, 5, 1]}, "must rise"),
        ({"bins": [0, 5, float("inf")]}, "goes to the nearest bin"),
        ({"bins": [0, float("nan"), 9]}, "a finite number"),
        ({"bins": [0, "5", 9]}, "a finite number"),
        ({"bins": 4, "multi_label": True}, "and multi_label for"),
        ({"bins": 4, "one_hot": True}, "and one_hot for"),
        ({"bins": 4, "classes": [0, 1]}, "and classes for"),
    ],
)
def test_a_wrong_argument_is_refused_without_data(arguments, message):
    with pytest.raises(BalanceError, match=message):
        Settings(**{"label_key": "label", **arguments})


def test_a_misspelt_argument_gets_a_suggestion(tmp_path):
    with pytest.raises(TypeError, match=r"no argument 'group'. Did you mean 'group_key'"):
        balance(pa.table({"label": [0, 1]}), tmp_path, "label", group="user")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"per_class": None, "seed": 2**53, "fold": (1, 3), "separate_duplicates": True},
        {"per_class": np.int64(5), "classes": ["b", "\udcff", 3], "ignore_labels": [-1], "one_hot": True},
        {"split_ratios": {"z": 1 / 3, "train": 0.1}, "time_key": "day", "group_key": "user"},
        {"per_class": {("1", "F"): 5, ("1", None): 6, ("1", "None"): 7, "('1', 'F')": 8}, **BY_SEX},
        {"per_class": {None: 5, "None": 6}, "multi_label": True},
        {"per_class": {}, "resplit_transformed": True, "feature_statistics": False},
        {"keep": {"train": {"0": 0.02, ("1", "F"): 1 / 3}}, "weight_key": "w", "derive_fn": "a.b", **BY_SEX},
        {"split_times": {"train": (None, 2**60 + 1), "eval": ("2024-06-01", None)}, "time_key": "day"},
        {"id_key": "id", "group_key": ("pen", "farm"), "records_never_change": True},
        {"bins": 10, "attributes": ["sex", "age"]},
        {"bins": np.linspace(0, 1, 4)},
    ],
)
@pytest.mark.parametrize("carry", [int, float, str], ids=["as given", "as Kubeflow", "as Airflow"])
def test_settings_survive_every_orchestrator(arguments, carry):
    settings = Settings("label", **arguments)
    properties = json.loads(json.dumps(settings.to_properties()))
    assert {type(value) for value in properties.values()} == {str, int}
    carried = {name: carry(value) if isinstance(value, int) else value for name, value in properties.items()}
    assert Settings.from_properties(carried) == settings


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("none", None),
        ("auto", "auto"),
        ("500", 500),
        ('{"cat": 500}', {"cat": 500}),
        ("{(1, 'F'): 5, (1, None): 6, 0: 7}", {(1, "F"): 5, (1, None): 6, 0: 7}),
        ('[[[1, "F"], 5], [0, 7]]', {(1, "F"): 5, 0: 7}),
    ],
)
def test_per_class_can_be_text(text, meant):
    assert Settings("label", per_class=text, **BY_SEX).per_class == meant


def test_equal_settings_give_equal_properties():
    first = Settings("label", per_class={(0, "F"): 1, 1: 2}, balance_splits=["a", "b"], **BY_SEX)
    second = Settings("label", per_class={"1": 2, ("0", "F"): 1}, balance_splits=("b", "a"), **BY_SEX)
    assert first.to_properties() == second.to_properties()


def test_the_properties_are_those_that_earlier_runs_left_in_the_cache():
    settings = Settings(
        "label",
        per_class={(1, "F"): 5, 0: 7},
        split_ratios={"train": 0.75, "eval": 0.25},
        group_key=("pen", "farm"),
        keep={"train": {0: 0.02}},
        derive_fn=json.loads,
        **BY_SEX,
    )
    assert settings.to_properties() == {
        "label_key": "label",
        "derive_fn": "json.loads",
        "per_class": '[["0", 7], [["1", "F"], 5]]',
        "split_ratios": '{"train": "3/4", "eval": "1/4"}',
        "group_key": '["farm", "pen"]',
        "keep": '{"train": [["0", "1/50"]]}',
        "sample_weight_key": "sample_weight",
        "balance_splits": '["train"]',
        "attributes": '["sex"]',
        "ignore_labels": "[]",
        "feature_statistics": 1,
        **dict.fromkeys(["split_times", "fold", "bins", "classes"], "null"),
        **dict.fromkeys(["seed", "multi_label", "one_hot"], 0),
        **dict.fromkeys(["records_never_change", "separate_duplicates", "resplit_transformed"], 0),
    }


def test_type_checkers_know_exactly_the_declared_arguments():
    assert {"label_key", *Options.__annotations__} == declarations(Settings).keys()
    assert {"label_key", *CallOptions.__annotations__} == declarations(Settings, TableOptions).keys()


def test_help_shows_every_argument_with_its_default():
    parameters = inspect.signature(balance).parameters
    assert parameters.keys() >= declarations(Settings, TableOptions).keys()
    defaults = [parameters[name].default for name in ("per_class", "bins", "encoding", "feature_statistics")]
    assert defaults == ["auto", None, "utf-8", False]


def test_balance_explains_every_argument_that_class_balancer_lacks():
    listed = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(balance), re.MULTILINE)
    explained, parameters = set(", ".join(listed).split(", ")), inspect.signature(balance).parameters.keys()
    assert parameters - declarations(Settings) <= explained <= parameters
