"""ClassBalancer among stock components, under caching and resolvers, and for Kubeflow v2."""

import json
from pathlib import Path

import pytest
import tensorflow_data_validation as tfdv
from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2
from tensorflow_data_validation.utils import anomalies_util
from tfx import v1 as tfx
from tfx.dsl.compiler import compiler
from tfx.orchestration.kubeflow.v2 import kubeflow_v2_dag_runner
from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_entrypoint_utils
from tfx.orchestration.portable import runtime_parameter_utils

from pipelines.shuttle import pipeline as shuttle
from tests import support
from tests.support import examples_in, outputs_in, run_pipeline, sorted_records, write_tfrecords
from tfx_balance import BalanceError, ClassBalancer
from tfx_balance.components.executor import Executor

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
    assert ClassBalancer(support.tfx_channel(), "label").exec_properties["format_version"] == 1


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
        module = str(Path(__file__).parent / "modules" / "list_records.py")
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
    compiled = compiler.Compiler().compile(support.pipeline([source, balancer], tmp_path))
    runtime_parameter_utils.substitute_runtime_parameter(compiled, {"per_class": given, "seed": 9})
    tfx.orchestration.LocalDagRunner().run_with_ir(compiled)
    assert examples_in(outputs_in(tmp_path)[0]).counts() == counts
    assert json.loads((outputs_in(tmp_path, name="class_report")[0] / "report.json").read_text())["seed"] == 9


def test_a_wrong_default_of_a_runtime_parameter_fails_at_once():
    with pytest.raises(BalanceError, match="per_class must be"):
        ClassBalancer(support.tfx_channel(), "label", per_class=RuntimeParameter("per_class", str, "most"))


def compile_for_kubeflow(components, folder):
    config = kubeflow_v2_dag_runner.KubeflowV2DagRunnerConfig(default_image="example/image")
    runner = kubeflow_v2_dag_runner.KubeflowV2DagRunner(config, output_dir=str(folder))
    job = runner.run(tfx.dsl.Pipeline("example", str(folder), components=components))
    return json_format.ParseDict(job["pipelineSpec"], pipeline_spec_pb2.PipelineSpec())


def test_the_example_compiles_for_kubeflow(tmp_path):
    late = {"per_class": RuntimeParameter("per_class", str, "max"), "seed": RuntimeParameter("seed", int, 0)}
    spec = compile_for_kubeflow(shuttle.components(str(tmp_path), **late), tmp_path)
    parameters = spec.root.dag.tasks["ClassBalancer"].inputs.parameters
    assert [parameters[name].component_input_parameter for name in late] == list(late)
    report = spec.components["ClassBalancer"].output_definitions.artifacts["class_report"]
    assert "balance.ClassReport" in report.artifact_type.instance_schema


def test_the_executor_takes_parameters_as_kubeflow_delivers_them(tmp_path):
    arguments = {
        "per_class": {0: 4, 1: 7},
        "split_ratios": {"train": 2 / 3, "eval": 1 / 3},
        "classes": [1, 0],
        "seed": 2**53,
    }
    arguments |= {"ignore_labels": [-1], "feature_statistics": False}
    source = example_gen(tmp_path)
    spec = compile_for_kubeflow(
        [source, ClassBalancer(source.outputs["examples"], "label", **arguments)], tmp_path
    )
    constants = {
        name: getattr(parameter.runtime_value, parameter.runtime_value.WhichOneof("value"))
        for name, parameter in spec.root.dag.tasks["ClassBalancer"].inputs.parameters.items()
    }
    properties = kubeflow_v2_entrypoint_utils.parse_execution_properties({}, constants)

    examples = support.write_examples(tmp_path / "in", {"train": sorted_records({0: 9, 1: 3, -1: 3})})
    outputs = support.output_artifacts(tmp_path / "kubeflow")
    executor = Executor(Executor.Context(beam_pipeline_args=list(support.BEAM_ARGS)))
    executor.Do({"examples": [examples]}, {name: [output] for name, output in outputs.items()}, properties)
    delivered, direct = support.Balanced(outputs), support.execute(examples, tmp_path / "direct", **arguments)
    assert delivered.counts() == {0: 4, 1: 7}
    assert (delivered.records(), delivered.report) == (direct.records(), direct.report)
