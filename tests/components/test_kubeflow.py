"""Both components on Kubeflow v2, whose entry points show what the compiler and the local runner hide."""

import datetime
import json
from pathlib import Path

import pytest
from tfx import v1 as tfx

from pipelines.shuttle import pipeline as shuttle
from tests.modules import derived
from tests.support import kubeflow
from tests.support.components import examples_at, execute
from tests.support.records import record, sorted_records, write_files, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import ClassBalancer, ClassFolderExampleGen

RuntimeParameter = tfx.dsl.experimental.RuntimeParameter


@pytest.mark.parametrize("spec_2_1", [False, True], ids=["spec 2.0", "spec 2.1"])
def test_both_components_run_through_the_container_entry_point(tmp_path, spec_2_1):
    counts = {"cat": 30, "dog": 12, "blurred": 3}
    photos = {f"{label}/{i}.png": f"{label}{i}".encode() for label, n in counts.items() for i in range(n)}
    source = ClassFolderExampleGen(write_files(tmp_path / "photos", photos))
    arguments = {
        "split_ratios": {"train": 2 / 3, "eval": 1 / 3},
        "classes": ["dog", "cat"],
        "ignore_labels": ["blurred"],
        "feature_statistics": False,
    }
    late = {"per_class": RuntimeParameter("per_class", str, "max"), "seed": RuntimeParameter("seed", int, 0)}
    balancer = ClassBalancer(source.outputs["examples"], "label", **arguments, **late)
    made = kubeflow.run([source, balancer], tmp_path, spec_2_1, per_class='{"cat": 4, "dog": 9}', seed=0)

    outputs = made["ClassBalancer"]
    delivered = examples_in(outputs["balanced_examples"]["uri"])
    assert delivered.counts() == {"cat": 4, "dog": 9}
    properties = outputs["balanced_examples"]["metadata"]
    assert json.loads(properties["split_names"]) == ["train", "eval"]
    assert (properties["span"], properties["payload_format"]) == (0, "FORMAT_TF_EXAMPLE")
    assert set(outputs["anomalies"]["metadata"]["blessed"]) == {"train", "eval"}

    examples = examples_at(made["ClassFolderExampleGen"]["examples"]["uri"], ["train", "eval"])
    direct = execute(examples, tmp_path / "direct", per_class={"cat": 4, "dog": 9}, **arguments)
    assert delivered.records() == direct.records()
    assert json.loads(Path(outputs["class_report"]["uri"], "report.json").read_text()) == direct.report


@pytest.mark.parametrize("spec_2_1", [False, True], ids=["spec 2.0", "spec 2.1"])
def test_keys_times_rates_and_derive_fn_arrive_as_they_were_given(tmp_path, spec_2_1):
    # The names would be numbers and truth values to anything that took them for JSON.
    records = [
        record(id=i, day=f"2024-05-{1 + i % 30:02}", **{"7": i, "true": 1.0 + i % 3}) for i in range(300)
    ]
    write_tfrecords(tmp_path / "data/records.gz", records)
    source = tfx.components.ImportExampleGen(str(tmp_path / "data"))
    arguments = {
        "derive_fn": derived.every_fifth,
        "id_key": "7",
        "group_key": ["day", "id"],
        "time_key": "day",
        "split_times": {"train": (None, datetime.date(2024, 5, 16)), "eval": ("2024-05-21", None)},
        "records_never_change": True,
        "keep": {"train": {0: 1 / 3}, "eval": {0: 0.5}},
        "weight_key": "true",
        "sample_weight_key": "null",
        "per_class": None,
        "feature_statistics": False,
    }
    balancer = ClassBalancer(source.outputs["examples"], "label", **arguments)
    made = kubeflow.run([source, balancer], tmp_path, spec_2_1)

    delivered = examples_in(made["ClassBalancer"]["balanced_examples"]["uri"])
    assert (delivered.counts(), delivered.counts("eval")) == ({0: 40, 1: 30}, {0: 40, 1: 20})
    assert sum(delivered.values("null")) == pytest.approx(300)
    examples = examples_at(made["ImportExampleGen"]["examples"]["uri"], ["train", "eval"])
    assert delivered.records() == execute(examples, tmp_path / "direct", **arguments).records()


def test_the_largest_seed_survives_being_a_double(tmp_path):
    write_tfrecords(tmp_path / "data/records.gz", sorted_records({0: 20, 1: 10}))
    source = tfx.components.ImportExampleGen(str(tmp_path / "data"))
    balancer = ClassBalancer(source.outputs["examples"], "label", seed=2**53, feature_statistics=False)
    report = kubeflow.run([source, balancer], tmp_path, spec_2_1=True)["ClassBalancer"]["class_report"]
    assert json.loads(Path(report["uri"], "report.json").read_text())["seed"] == 2**53


def tasks_of(components, root):
    return kubeflow.compile_job(components, root)["pipelineSpec"]["root"]["dag"]["tasks"]


def test_the_demo_compiles(tmp_path):
    assert (
        "Evaluator"
        in tasks_of(shuttle.components(str(tmp_path), folds=2), tmp_path)["Pusher"]["dependentTasks"]
    )


def test_previous_comes_from_an_importer_since_no_resolver_there_could_find_it(tmp_path):
    def wired(previous, key):
        source = tfx.components.ImportExampleGen(str(tmp_path))
        splitter = ClassBalancer(
            source.outputs["examples"], "label", fold=(0, 2), previous=previous.outputs[key]
        )
        return [source, previous, splitter]

    importer = tfx.dsl.Importer(RuntimeParameter("previous", str), tfx.types.standard_artifacts.Examples)
    assert "Importer" in tasks_of(wired(importer, "result"), tmp_path)["ClassBalancer"]["dependentTasks"]
    with pytest.raises(TypeError, match="Unexpected resolver policy"):
        tasks_of(wired(ClassBalancer.previous_splits(), "examples"), tmp_path)
