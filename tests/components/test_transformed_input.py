"""Transform's output is never cut anew, and is pooled only with records that were encoded alike."""

import json
import shutil

import pytest
from tfx import v1 as tfx
from tfx.components.transform import executor
from tfx.types import channel, standard_artifacts

from tests.support.components import (
    BEAM_ARGS,
    examples_at,
    execute,
    run_pipeline,
    tfx_channel,
    write_examples,
)
from tests.support.records import record
from tfx_balance import BalanceError, ClassBalancer, ClassSummary
from tfx_balance.inputs.examples import transform_digest

RATIOS = {"split_ratios": {"train": 3, "eval": 1}}
SPLIT_FIRST = "(?s)Split first.*resplit_transformed=True"
FITTED = {"vocabulary": True, "mean": True}


def write_day(folder, first_id, words="aab", size=2):
    """Every day has the same sizes and words, unless told otherwise."""
    records = [
        record(id=first_id + i, label=i % 2, word=words[i % 3], size=size * (i % 2)) for i in range(12)
    ]
    return write_examples(folder, {"train": records})


@pytest.fixture(scope="module")
def transformed(tmp_path_factory):
    """By name, the outputs of real runs of Transform, laid out as the local runner does."""
    root = tmp_path_factory.mktemp("transform")
    schema = standard_artifacts.Schema()
    schema.uri = str(root / "schema")
    (root / "schema").mkdir()
    types = {"id": "INT", "label": "INT", "word": "BYTES", "size": "INT"}
    feature = (
        "feature {{ name: '{}' type: {} presence {{ min_fraction: 1 }} shape {{ dim {{ size: 1 }} }} }}\n"
    )
    (root / "schema/schema.pbtxt").write_text("".join(feature.format(*each) for each in types.items()))
    runs = {
        "monday": (FITTED, [{}, {}]),
        "same fit": (FITTED, [{}, {}]),
        "other words": (FITTED, [{"words": "abb"}] * 2),
        "other mean": (FITTED, [{"size": 4}] * 2),
        "unfitted": ({"table": ["a", "b"]}, [{}]),
        "unfitted, other data": ({"table": ["a", "b"]}, [{"words": "abb", "size": 4}]),
    }
    made = {}
    for run, (name, (config, days)) in enumerate(runs.items()):
        inputs = [write_day(root / f"raw/{run}/{i}", 100 * run + 20 * i, **day) for i, day in enumerate(days)]
        graph = standard_artifacts.TransformGraph()
        graph.uri = f"{root}/Transform/transform_graph/{run}"
        outputs = {
            "transform_graph": [graph],
            "transformed_examples": [examples_at(f"{root}/Transform/transformed_examples/{run}", [])],
        }
        properties = {
            "preprocessing_fn": "tests.modules.preprocessing.preprocessing_fn",
            "custom_config": json.dumps(config),
            "disable_statistics": 1,
        }
        context = executor.Executor.Context(beam_pipeline_args=list(BEAM_ARGS))
        executor.Executor(context).Do({"examples": inputs, "schema": [schema]}, outputs, properties)
        made[name] = outputs["transformed_examples"]
    return made


def test_the_digest_is_equal_exactly_where_the_encoding_is(transformed):
    digests = {name: {transform_digest(each.uri) for each in run} for name, run in transformed.items()}
    assert all(len(of_one_run) == 1 for of_one_run in digests.values())
    assert digests["monday"] == digests["same fit"]
    assert digests["unfitted"] == digests["unfitted, other data"]
    assert len(set().union(*digests.values()) - {None}) == 4


def test_the_graph_is_found_where_kubeflow_puts_it(transformed, tmp_path):
    (examples,) = transformed["unfitted"]
    shutil.copytree(examples.uri, tmp_path / "transformed_examples")
    shutil.copytree(
        examples.uri.replace("transformed_examples", "transform_graph"), tmp_path / "transform_graph"
    )
    assert transform_digest(f"{tmp_path}/transformed_examples/") == transform_digest(examples.uri)


def test_without_its_graph_an_output_is_pooled_with_no_other(transformed, tmp_path):
    copies = [shutil.copytree(each.uri, tmp_path / str(i)) for i, each in enumerate(transformed["monday"])]
    first, second = (examples_at(copy, ["train"]) for copy in copies)
    assert execute(first, tmp_path / "alone").counts() == {0: 6, 1: 6}
    with pytest.raises(BalanceError, match=r"transform_graph beside .* cannot be read"):
        execute([first, second], tmp_path / "both")


def test_only_inputs_that_were_encoded_alike_are_pooled(transformed, tmp_path):
    alike = transformed["monday"] + transformed["same fit"]
    assert execute(alike, tmp_path / "alike").counts() == {0: 24, 1: 24}
    with pytest.raises(BalanceError, match=r"different Transform graphs.*Resolve the spans before Transform"):
        execute([alike[0], transformed["other words"][0]], tmp_path / "unlike")
    with pytest.raises(BalanceError, match=r"Transform encoded only .*transformed_examples"):
        execute([alike[0], write_day(tmp_path / "raw", 1000)], tmp_path / "raw and not")


def test_a_trainer_pools_only_artifacts_that_were_encoded_alike(transformed, tmp_path):
    monday, same, other = (
        execute(transformed[name], tmp_path / name).pattern() for name in ("monday", "same fit", "other mean")
    )
    assert ClassSummary.load(monday + same).counts == {0: 24, 1: 24}
    with pytest.raises(BalanceError, match="Transform"):
        ClassSummary.load(monday + other)


def test_new_splits_are_refused_when_the_pipeline_is_defined():
    schema = tfx.dsl.Channel(type=standard_artifacts.Schema)
    direct = tfx.components.Transform(tfx_channel(), schema, "module.py").outputs["transformed_examples"]
    resolved = tfx.dsl.Resolver(tfx.dsl.experimental.LatestArtifactStrategy, examples=direct).outputs[
        "examples"
    ]
    kept = ClassBalancer(resolved, "label", per_class=None).outputs["balanced_examples"]
    for examples in (direct, resolved, kept, channel.union([tfx_channel(), direct])):
        for cut in (RATIOS, {"fold": (0, 2)}):
            with pytest.raises(BalanceError, match=SPLIT_FIRST):
                ClassBalancer(examples, "label", **cut)
            ClassBalancer(examples, "label", resplit_transformed=True, **cut)


def test_new_splits_are_refused_through_an_importer(transformed, tmp_path):
    importer = tfx.dsl.Importer(
        str(shutil.copytree(transformed["unfitted"][0].uri, tmp_path / "elsewhere")),
        standard_artifacts.Examples,
        properties={"split_names": '["train"]'},
    )
    splitter = ClassBalancer(importer.outputs["result"], "label", feature_statistics=False, **RATIOS)
    with pytest.raises(BalanceError, match=SPLIT_FIRST):
        run_pipeline([importer, splitter], tmp_path)


def test_new_splits_are_refused_through_an_earlier_balancer_unless_allowed(transformed, tmp_path):
    kept = execute(transformed["monday"], tmp_path / "kept", per_class=None).outputs["balanced_examples"]
    with pytest.raises(BalanceError, match=SPLIT_FIRST):
        execute(kept, tmp_path / "refused", **RATIOS)
    allowed = execute(kept, tmp_path / "allowed", resplit_transformed=True, **RATIOS)
    assert allowed.counts("eval") == {0: 3, 1: 3}
    assert transform_digest(allowed.root) == transform_digest(transformed["monday"][0].uri)
