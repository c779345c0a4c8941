"""ClassBalancer among stock components, under caching and resolvers, and with runtime parameters."""

import inspect
import json
import sys
from pathlib import Path

import pytest
import tensorflow_data_validation as tfdv
from tensorflow_data_validation.utils import anomalies_util
from tfx import v1 as tfx
from tfx.dsl.compiler import compiler
from tfx.orchestration import metadata
from tfx.orchestration.portable import runtime_parameter_utils
from tfx.types import artifact_utils

from tests.support.components import outputs_in, pipeline, run_pipeline, tfx_channel
from tests.support.records import sorted_records, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import BalanceError, ClassBalancer, ClassReport

RuntimeParameter = tfx.dsl.experimental.RuntimeParameter


def write_span(folder, span):
    for split, first in (("train", 0), ("eval", 50)):
        write_tfrecords(
            folder / f"span-{span}/{split}/data.gz", sorted_records({0: 9, 1: 3}, 100 * span + first)
        )


def example_gen(folder):
    splits = [
        tfx.proto.Input.Split(name=name, pattern=f"span-{{SPAN}}/{name}/*") for name in ("train", "eval")
    ]
    return tfx.components.ImportExampleGen(str(folder), input_config=tfx.proto.Input(splits=splits))


def test_stock_components_accept_the_outputs(tmp_path):
    write_span(tmp_path, 1)
    source = example_gen(tmp_path)
    balancer = ClassBalancer(source.outputs["examples"], "label")
    statistics_gen = tfx.components.StatisticsGen(balancer.outputs["balanced_examples"])
    schema_gen = tfx.components.SchemaGen(balancer.outputs["class_statistics"])
    validator = tfx.components.ExampleValidator(
        balancer.outputs["class_statistics"], schema_gen.outputs["schema"]
    )
    run_pipeline([source, balancer, statistics_gen, schema_gen, validator], tmp_path)

    (statistics,), (schema,), (anomalies,) = (
        outputs_in(tmp_path, *output)
        for output in (
            ("StatisticsGen", "statistics"),
            ("SchemaGen", "schema"),
            ("ExampleValidator", "anomalies"),
        )
    )
    assert tfdv.load_stats_binary(f"{statistics}/Split-train/FeatureStats.pb").datasets[0].num_examples == 18
    assert {feature.name for feature in tfdv.load_schema_text(f"{schema}/schema.pbtxt").feature} == {
        "id",
        "label",
    }
    assert not anomalies_util.load_anomalies_binary(f"{anomalies}/Split-eval/SchemaDiff.pb").anomaly_info


def test_the_cache_hits_only_when_nothing_changed(tmp_path):
    def runs_after(**arguments):
        source = example_gen(tmp_path)
        balancer = ClassBalancer(source.outputs["examples"], "label", feature_statistics=False, **arguments)
        run_pipeline([source, balancer], tmp_path, enable_cache=True)
        return len(outputs_in(tmp_path))

    write_span(tmp_path, 1)
    assert runs_after(per_class={0: 5, 1: 6}) == runs_after(per_class={1: 6, 0: 5}) == 1
    assert runs_after(per_class={0: 5, 1: 6}, seed=1) == 2
    write_span(tmp_path, 2)
    assert runs_after(per_class={0: 5, 1: 6}, seed=1) == 3
    assert ClassBalancer(tfx_channel(), "label").exec_properties["format_version"] == 3


def test_the_cache_misses_when_the_module_of_derive_fn_changes(tmp_path, monkeypatch):
    def runs_after(threshold):
        (tmp_path / "own_labels.py").write_text(
            f"FROM = {threshold}\ndef derive(rows):\n    return {{'late': rows['id'] % 50 >= FROM}}\n"
        )
        monkeypatch.delitem(sys.modules, "own_labels", raising=False)
        source = example_gen(tmp_path)
        options = {"derive_fn": "own_labels.derive", "per_class": None, "feature_statistics": False}
        run_pipeline(
            [source, ClassBalancer(source.outputs["examples"], "late", **options)],
            tmp_path,
            enable_cache=True,
        )
        return len(outputs_in(tmp_path)), sum(examples_in(outputs_in(tmp_path)[-1]).values("late"))

    write_span(tmp_path, 1)
    monkeypatch.syspath_prepend(tmp_path)
    assert [runs_after(threshold) for threshold in (8, 8, 10)] == [(1, 4), (1, 4), (2, 2)]


def test_a_derive_fn_that_exists_only_where_the_component_runs_is_never_cached(caplog):
    first, second = (ClassBalancer(tfx_channel(), "label", derive_fn="in_the_image.derive") for _ in range(2))
    assert first.exec_properties["derive_digest"] != second.exec_properties["derive_digest"]
    assert "No module named 'in_the_image'" in caplog.text


def test_a_span_resolver_trains_on_both_spans(tmp_path):
    for span in (1, 2):
        write_span(tmp_path, span)
        source = example_gen(tmp_path)
        balancer = ClassBalancer(source.outputs["examples"], "label", feature_statistics=False)
        resolver = tfx.dsl.Resolver(
            strategy_class=tfx.dsl.experimental.SpanRangeStrategy,
            config={"range_config": tfx.proto.RangeConfig(rolling_range=tfx.proto.RollingRange(num_spans=2))},
            # The balancer's own channel would hold this run's span only.
            examples=tfx.dsl.Channel(
                type=tfx.types.standard_artifacts.Examples,
                producer_component_id=balancer.id,
                output_key="balanced_examples",
            ),
        ).with_id("Spans")
        resolver.add_upstream_node(balancer)
        module = str(Path(__file__).parent.parent / "modules" / "list_records.py")
        trainer = tfx.components.Trainer(examples=resolver.outputs["examples"], module_file=module)
        run_pipeline([source, balancer, resolver, trainer], tmp_path)
    ids = json.loads((outputs_in(tmp_path, "Trainer", "model_run")[-1] / "ids.json").read_text())
    assert ids == [*range(100, 112), *range(200, 212)]


@pytest.mark.parametrize(
    ("ptype", "given", "counts"),
    [(str, "min", {0: 3, 1: 3}), (str, '{"1": 4}', {0: 9, 1: 4}), (int, 5, {0: 5, 1: 5})],
)
def test_runtime_parameters(tmp_path, ptype, given, counts):
    write_span(tmp_path, 1)
    source = example_gen(tmp_path)
    late = {"per_class": RuntimeParameter("per_class", ptype=ptype), "seed": RuntimeParameter("seed", int, 0)}
    balancer = ClassBalancer(source.outputs["examples"], "label", feature_statistics=False, **late)
    compiled = compiler.Compiler().compile(pipeline([source, balancer], tmp_path))
    runtime_parameter_utils.substitute_runtime_parameter(compiled, {"per_class": given, "seed": 9})
    tfx.orchestration.LocalDagRunner().run_with_ir(compiled)
    assert examples_in(outputs_in(tmp_path)[0]).counts() == counts
    assert json.loads((outputs_in(tmp_path, name="class_report")[0] / "report.json").read_text())["seed"] == 9


def test_a_wrong_default_of_a_runtime_parameter_fails_at_once():
    with pytest.raises(BalanceError, match="per_class must be"):
        ClassBalancer(tfx_channel(), "label", per_class=RuntimeParameter("per_class", str, "most"))


@pytest.mark.parametrize(
    ("seed", "given", "expected"),
    [
        (RuntimeParameter("seed", int, 0), {}, 0),
        # Airflow has only text, and fills in a default that is a template.
        (RuntimeParameter("seed", str, "7"), {}, 7),
        (RuntimeParameter("seed", str, "{{ ds_nodash }}"), {"seed": "20270101"}, 20270101),
    ],
    ids=["default of 0", "text", "template"],
)
def test_a_runtime_seed(tmp_path, seed, given, expected):
    write_span(tmp_path, 1)
    source = example_gen(tmp_path)
    balancer = ClassBalancer(source.outputs["examples"], "label", feature_statistics=False, seed=seed)
    compiled = compiler.Compiler().compile(pipeline([source, balancer], tmp_path))
    if given:
        runtime_parameter_utils.substitute_runtime_parameter(compiled, given)
    tfx.orchestration.LocalDagRunner().run_with_ir(compiled)
    report = json.loads((outputs_in(tmp_path, name="class_report")[0] / "report.json").read_text())
    assert report["seed"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"examples": "some/path"}, "examples must be a channel"),
        ({"schema": "schema.pbtxt"}, "schema must be a channel"),
        (
            {"time_key": "day", "split_times": {"train": (None, "2024-06-02"), "eval": ("2024-06-01", None)}},
            "ranges of 'train' and 'eval' overlap",
        ),
        ({"derive_fn": lambda rows: {}}, "travels as its import path"),
        ({"derive_fn": "tests.modules.derived.misspelt"}, "cannot be imported.*misspelt"),
        ({"derive_fn": "tests.modules.preprocessing.preprocessing_fn"}, "must take one argument"),
        ({"bins": [3, 2, 1]}, "must rise"),
        ({"seed": RuntimeParameter("seed", str, "first")}, "seed must be a whole number"),
    ],
)
def test_a_wrong_argument_fails_when_the_pipeline_is_defined(arguments, message):
    with pytest.raises(BalanceError, match=message):
        ClassBalancer(**{"examples": tfx_channel(), "label_key": "label", **arguments})


def test_help_explains_every_argument():
    parameters = inspect.signature(ClassBalancer).parameters
    assert parameters["per_class"].default == "auto"
    assert all(f"\n    {name}: " in inspect.getdoc(ClassBalancer) for name in parameters)


def test_a_store_with_the_earlier_type_name_keeps_working(tmp_path, monkeypatch):
    def run():
        source = example_gen(tmp_path)
        balancer = ClassBalancer(source.outputs["examples"], "label", feature_statistics=False)
        run_pipeline([source, balancer], tmp_path, enable_cache=True)

    write_span(tmp_path, 1)
    with monkeypatch.context() as earlier:
        earlier.setattr(ClassReport, "TYPE_NAME", "balance.ClassReport")
        earlier.setattr(ClassReport, "_MLMD_ARTIFACT_TYPE", None, raising=False)
        run()
    run()
    write_span(tmp_path, 2)
    run()

    config = metadata.sqlite_metadata_connection_config(f"{tmp_path}/metadata.db")
    with metadata.Metadata(config) as handle:
        for name in ("balance.ClassReport", "tfx_balance.ClassReport"):
            stored = handle.store.get_artifacts_by_type(name)[0]
            report = artifact_utils.deserialize_artifact(handle.store.get_artifact_type(name), stored)
            assert Path(report.uri, "report.html").exists()
