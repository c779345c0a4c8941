"""`previous` through a real resolver, day after day."""

import pytest
from tfx import v1 as tfx
from tfx.dsl.compiler import compiler

from tests.support.components import execute, outputs_in, pipeline, run_pipeline, tfx_channel, write_examples
from tests.support.records import record, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import BalanceError, ClassBalancer

CUT = {"split_ratios": {"train": 3, "eval": 1}, "group_key": "user", "per_class": None}

# Users 0 to 19 are away on the second day.
USERS = {1: range(60), 2: range(20, 90), 3: range(120)}


def payments(day):
    """A user's number of records, and their labels, change from day to day."""
    return [
        record(user=user, label=int((user + day + i) % 4 == 0), id=10_000 * day + 10 * user + i)
        for user in USERS[day]
        for i in range(1 + user * day % 3)
    ]


def stock_resolver():
    outputs = tfx.dsl.Channel(
        type=tfx.types.standard_artifacts.Examples,
        producer_component_id="Splitter",
        output_key="balanced_examples",
    )
    return tfx.dsl.Resolver(tfx.dsl.experimental.LatestArtifactStrategy, examples=outputs)


def run_day(root, seed, cache):
    newest = tfx.proto.Input(splits=[tfx.proto.Input.Split(name="all", pattern="day-{SPAN}/*")])
    source = tfx.components.ImportExampleGen(str(root), input_config=newest)
    # TFX's own resolver serves as well.
    previous = ClassBalancer.previous_splits() if cache else stock_resolver()
    splitter = ClassBalancer(
        source.outputs["examples"],
        "label",
        previous=previous.outputs["examples"],
        seed=seed,
        feature_statistics=False,
        **CUT,
    ).with_id("Splitter")
    # Its output is newer than the splitter's, and must not be taken for it.
    balancer = ClassBalancer(splitter.outputs["balanced_examples"], "label", feature_statistics=False)
    run_pipeline([source, previous, splitter, balancer], root, enable_cache=cache)
    return examples_in(outputs_in(root, "Splitter")[-1])


def split_of_users(result):
    users = {split: set(result.values("user", split)) for split in ("train", "eval")}
    assert not users["train"] & users["eval"]
    return {user: split for split, each in users.items() for user in each}


@pytest.mark.parametrize("cache", [False, True], ids=["a stock resolver", "our resolver, with caching"])
def test_no_user_changes_split_in_three_days(tmp_path, cache):
    placed = {}
    for day in USERS:
        write_tfrecords(tmp_path / f"day-{day}/data.gz", payments(day))
        # Without `previous`, another seed would deal the users out anew.
        result = run_day(tmp_path, day, cache)
        today = split_of_users(result)
        assert set(today) == set(USERS[day])
        assert today == {user: placed.setdefault(user, split) for user, split in today.items()}
        assert len(result.records("eval")) == pytest.approx(len(payments(day)) / 4, abs=4)

    again = run_day(tmp_path, 3, cache)
    assert (again.records(), again.records("eval")) == (result.records(), result.records("eval"))
    alone = execute(write_examples(tmp_path / "in", {"all": payments(3)}), tmp_path / "alone", seed=3, **CUT)
    assert split_of_users(alone) != today


def test_inputs_that_disagree_on_a_users_split_are_pooled_only_to_be_cut_anew(tmp_path):
    days = [
        execute(
            write_examples(tmp_path / f"in{day}", {"all": payments(day)}),
            tmp_path / str(day),
            seed=day,
            **CUT,
        )
        for day in (1, 2)
    ]
    inputs = [day.outputs["balanced_examples"] for day in days]
    with pytest.raises(BalanceError, match="previous"):
        execute(inputs, tmp_path / "kept")
    assert set(split_of_users(execute(inputs, tmp_path / "anew", **CUT))) == set(range(90))


def test_wrong_wiring_fails_when_the_pipeline_is_defined():
    previous = ClassBalancer.previous_splits()
    with pytest.raises(BalanceError, match="previous must be a channel"):
        ClassBalancer(tfx_channel(), "label", previous=previous, **CUT)
    ClassBalancer(tfx_channel(), "label", previous=previous.outputs["examples"], **CUT)
    with pytest.raises(BalanceError, match="already serves another"):
        ClassBalancer(tfx_channel(), "label", previous=previous.outputs["examples"], **CUT)


def test_a_resolver_that_was_left_out_of_the_pipeline_is_an_error(tmp_path):
    write_tfrecords(tmp_path / "data/data.gz", payments(1))
    source = tfx.components.ImportExampleGen(str(tmp_path / "data"))
    previous = ClassBalancer.previous_splits().outputs["examples"]
    splitter = ClassBalancer(source.outputs["examples"], "label", previous=previous, **CUT)
    with pytest.raises(BalanceError, match="components"):
        run_pipeline([source, splitter], tmp_path)


def test_an_edge_of_the_users_own_is_not_taken_for_a_missing_resolver(tmp_path):
    source, previous = tfx.components.ImportExampleGen(str(tmp_path)), ClassBalancer.previous_splits()
    splitter = ClassBalancer(
        source.outputs["examples"], "label", previous=previous.outputs["examples"], **CUT
    )
    splitter.add_upstream_node(source)
    assert len(compiler.Compiler().compile(pipeline([source, previous, splitter], tmp_path)).nodes) == 3
