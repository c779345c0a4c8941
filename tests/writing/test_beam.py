"""What a run asks of Beam."""

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.flink_runner import FlinkRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.portability.spark_runner import SparkRunner

from tests.support.records import contents, record, sorted_records
from tests.support.runs import without_beam
from tfx_balance import BalanceError
from tfx_balance.writing import beam_runner
from tfx_balance.writing.beam_runner import METRICS_NAMESPACE, BeamRunner

RATIOS = {"split_ratios": {"train": 4, "eval": 1}}
ROWS = [
    record(id=i, label=i % 7 // 5, user=i % 23, at=i * 2**50, x=i / 8, tags=[t for t in (2, 3) if i % t == 0])
    for i in [*range(200), *range(20), *[3] * 18]
]


class Recording(BeamRunner):
    """Keeps the pipelines that it runs."""

    def __init__(self, runner=FnApiRunner):
        def make_pipeline():
            pipelines.append(beam.Pipeline(runner()))
            return pipelines[-1]

        pipelines = self.__dict__["pipelines"] = []
        super().__init__(make_pipeline)

    def transforms(self):
        protos = (pipeline.to_runner_api().components.transforms.values() for pipeline in self.pipelines)
        return [transform for each in protos for transform in each]


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    "cut",
    [
        {},
        {"group_key": "user", "id_key": "id", "time_key": "at"},
        RATIOS,
        {"fold": (0, 3), "separate_duplicates": True},
        {**RATIOS, "id_key": "id", "weight_key": "x", "keep": {"eval": {0: 0.5}}},
        {**RATIOS, "group_key": "user", "time_key": "at"},
        {
            **RATIOS,
            "time_key": "at",
            "derive_fn": lambda rows: {"odd": rows["id"] % 2},
            "attributes": ["odd"],
        },
        {"split_times": {"train": (None, 2**57), "eval": (2**57, None)}, "time_key": "at"},
        {**RATIOS, "label_key": "x", "bins": 3},
        {**RATIOS, "label_key": "tags", "multi_label": True},
    ],
    ids="+".join,
)
def test_every_kind_of_cut_is_two_jobs_with_at_most_eight_shuffles(tmp_path, cut):
    first, runner = without_beam(tmp_path / "1", ROWS[:150], **cut), Recording()
    on_beam = without_beam(tmp_path / "2", ROWS, 3, runner=runner, previous=[first], **cut)
    assert len(runner.pipelines) == 2
    assert 5 <= [each.spec.urn for each in runner.transforms()].count("beam:transform:group_by_key:v1") <= 8
    assert contents(on_beam.root) == contents(
        without_beam(tmp_path / "3", ROWS, 3, previous=[first], **cut).root
    )


def test_the_steps_say_what_they_do_and_their_progress_shows_as_metrics(tmp_path):
    without_beam(tmp_path, sorted_records({0: 90, 1: 10}), runner=(runner := Recording()))
    ours = beam.metrics.MetricsFilter().with_namespace(METRICS_NAMESPACE)
    found = (pipeline.result.metrics().query(ours)["counters"] for pipeline in runner.pipelines)
    counters = {counter.key.metric.name: counter.committed for each in found for counter in each}
    steps = ("IndexRecords", "Route", "WritePools", "WriteSplits")
    assert [counters[f"{step}_records"] for step in steps] == [100, 100, 100, 180]
    assert counters["WriteSplits_files"] == 1
    assert {"CountClasses/IndexRecords", "StoreRecords/WritePools"} <= {
        each.unique_name for each in runner.transforms()
    }


@pytest.mark.usefixtures("small_tasks")
@pytest.mark.parametrize(
    "step",
    [
        "FindFeatures",
        "MergeFeatures",
        "IndexRecords",
        "Route",
        "Relay",
        "WritePools",
        "ListPools",
        "WriteSplits",
    ],
)
def test_a_task_that_beam_loses_in_any_step_fails_the_run(tmp_path, monkeypatch, step):
    work, lost = getattr(beam_runner, step).work, []

    def lose_the_first(*arguments):
        lost.append(step)
        return work(*arguments) if len(lost) > 1 else ()

    monkeypatch.setattr(getattr(beam_runner, step), "work", lose_the_first)
    with pytest.raises(RuntimeError, match="The runner lost data"):
        without_beam(tmp_path, ROWS, 3, runner=Recording(), derive_fn=lambda rows: {"odd": rows["id"] % 2})
    assert not (tmp_path / "balanced_examples/balance/manifest.json").exists()


@pytest.mark.parametrize(
    ("runner", "flags", "sends_data"),
    [
        (FnApiRunner, [], False),
        (PortableRunner, [], False),
        (FlinkRunner, [], True),
        (SparkRunner, [], True),
        (FlinkRunner, ["--balance_shuffle=files"], False),
        (PortableRunner, ["--balance_shuffle=runner"], True),
    ],
)
def test_records_go_through_the_runner_where_its_shuffle_spills_to_disk(runner, flags, sends_data):
    """None of these pipelines is run."""
    on_beam = BeamRunner(lambda: beam.Pipeline(runner(), PipelineOptions(flags)))
    assert on_beam.shuffles_on_disk == sends_data


def test_a_refusal_that_a_retry_overcomes_hides_no_later_error(tmp_path, monkeypatch):
    class Retrying(FnApiRunner):
        def run_pipeline(self, pipeline, options):
            with pytest.raises(Exception, match="for now"):
                super().run_pipeline(pipeline, options)
            return super().run_pipeline(pipeline, options)

    def refuse_once(rows):
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise BalanceError("Not for now.")
        return {}

    monkeypatch.setattr(beam_runner.IndexRecords, "count", lambda *_: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        without_beam(tmp_path / "run [1]", ROWS, runner=Recording(Retrying), derive_fn=refuse_once)
