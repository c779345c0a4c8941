"""Runs a pipeline as Kubeflow v2 does: compiled, then task by task through TFX's container entry points."""

import graphlib
import importlib

from google.protobuf import json_format
from kfp.pipeline_spec import pipeline_spec_pb2
from tfx import v1 as tfx
from tfx.orchestration.kubeflow.v2 import kubeflow_v2_dag_runner

from pipelines.local import BEAM_ARGS


def compile_job(components, root, spec_2_1=False):
    config = kubeflow_v2_dag_runner.KubeflowV2DagRunnerConfig(
        default_image="example/image", use_pipeline_spec_2_1=spec_2_1
    )
    runner = kubeflow_v2_dag_runner.KubeflowV2DagRunner(config, output_dir=str(root))
    pipeline = tfx.dsl.Pipeline(
        "example", str(root), components=components, beam_pipeline_args=list(BEAM_ARGS)
    )
    return runner.run(pipeline, write_out=False)


def run(components, root, spec_2_1=False, **given):
    """Returns the output artifacts by task and name, as the service would store them."""
    job = compile_job(components, root, spec_2_1)
    spec, field = job["pipelineSpec"], "parameterValues" if spec_2_1 else "parameters"
    if not spec_2_1:
        given = {name: {"intValue" if isinstance(v, int) else "stringValue": v} for name, v in given.items()}
    runtime = job["runtimeConfig"].get(field, {}) | given
    tasks, made = spec["root"]["dag"]["tasks"], {}
    order = graphlib.TopologicalSorter({name: task.get("dependentTasks", []) for name, task in tasks.items()})
    for name in order.static_order():
        inputs, component = tasks[name]["inputs"], spec["components"][name]
        parameters = {
            key: next(iter(each["runtimeValue"].values()))
            if "runtimeValue" in each
            else runtime[each["componentInputParameter"]]
            for key, each in inputs.get("parameters", {}).items()
        }
        sources = {key: each["taskOutputArtifact"] for key, each in inputs.get("artifacts", {}).items()}
        artifacts = {key: made[s["producerTask"]][s["outputArtifactKey"]] for key, s in sources.items()}
        outputs = {
            key: {"name": f"{name}/{key}", "uri": f"{root}/{name}_1/{key}", "type": each["artifactType"]}
            for key, each in component["outputDefinitions"]["artifacts"].items()
        }
        result = root / f"{name}_1/executor_output.json"
        request = {
            "inputs": {field: parameters, "artifacts": _as_lists(artifacts)},
            "outputs": {"outputFile": str(result), "artifacts": _as_lists(outputs)},
        }
        container = spec["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
        for program in filter(None, [container.get("lifecycle", {}).get("preCacheCheck"), container]):
            _call(program, request)
            written = json_format.Parse(result.read_text(), pipeline_spec_pb2.ExecutorOutput())
            for key, each in json_format.MessageToDict(written)["artifacts"].items():
                outputs[key]["metadata"] = each["artifacts"][0].get("metadata", {})
        made[name] = outputs
    return made


def _as_lists(artifacts):
    return {key: {"artifacts": [artifact]} for key, artifact in artifacts.items()}


def _call(program, request):
    """Runs `python -m <module> <args>` in this process."""
    module = importlib.import_module(program["command"][-1])
    text = json_format.MessageToJson(json_format.ParseDict(request, pipeline_spec_pb2.ExecutorInput()))
    module.main(module._parse_flags([text if a == "{{$}}" else a for a in program["args"]]))
