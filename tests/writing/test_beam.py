"""What a run asks of Beam."""

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.flink_runner import FlinkRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.portability.spark_runner import SparkRunner

from tests.support.records import record, sorted_records
from tests.support.runs import without_beam
from tfx_balance import BalanceError
from tfx_balance.writing.runners import LocalRunner
from tfx_balance.writing.runners.beam import METRICS_NAMESPACE, BeamRunner
from tfx_balance.writing.runners.job import Job
from tfx_balance.writing.runners.scratch import Scratch

RATIOS = {"split_ratios": {"train": 4, "eval": 1}}
ROWS = [
    record(id=i, label=i % 7 // 5, user=i % 23, at=i * 2**50, x=i / 8, tags=[t for t in (2, 3) if i % t == 0])
    for i in [*range(200), *range(20), *[3] * 18]
]


class Counting(LocalRunner):
    """A Beam pipeline is made of each job, so these are counted in its place. None takes the shortcut."""

    jobs = 0

    def execute(self, job):
        self.jobs += 1
        super().execute(job)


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
def test_every_kind_of_cut_is_three_jobs(tmp_path, cut):
    first, runner = without_beam(tmp_path / "1", ROWS[:150], **cut), Counting()
    without_beam(tmp_path / "2", ROWS, 3, runner=runner, previous=[first], **cut)
    assert runner.jobs == 3


def test_a_job_is_one_pipeline_and_its_progress_shows_as_metrics(tmp_path):
    pipelines = []

    def make_pipeline():
        pipelines.append(beam.Pipeline(FnApiRunner()))
        return pipelines[-1]

    without_beam(tmp_path, sorted_records({0: 90, 1: 10}), runner=BeamRunner(make_pipeline))
    ours = beam.metrics.MetricsFilter().with_namespace(METRICS_NAMESPACE)
    results = [pipeline.result for pipeline in pipelines if hasattr(pipeline, "result")]
    counters = {
        c.key.metric.name: c.committed for each in results for c in each.metrics().query(ours)["counters"]
    }
    assert len(results) == 2, "So few records are cut in the launching process."
    assert [counters[f"{step}_records"] for step in ("Count", "WritePools", "WriteSplits")] == [100, 100, 180]
    assert counters["WriteSplits_tasks"] == 1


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
    assert on_beam.new_job(Scratch("unused")).sends_data == sends_data


def test_a_refusal_that_a_retry_overcomes_hides_no_later_error(tmp_path):
    class Retrying(FnApiRunner):
        def run_pipeline(self, pipeline, options):
            with pytest.raises(Exception, match="for now"):
                super().run_pipeline(pipeline, options)
            return super().run_pipeline(pipeline, options)

    def refuse_once():
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise BalanceError("Not for now.")

    job = Job(Scratch(str(tmp_path / "scratch [1]")))
    job.once("Refuse", refuse_once)
    job.once("Fail", lambda: 1 / 0)
    with pytest.raises(Exception, match="division by zero"):
        BeamRunner(lambda: beam.Pipeline(Retrying())).run(job)
