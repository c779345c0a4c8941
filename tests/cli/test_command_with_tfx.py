"""What the command does only with the extra `tfx`."""

import os

import tensorflow_data_validation as tfdv

from tests.support.command import balanced
from tests.support.components import write_examples
from tests.support.records import sorted_records, write_tfrecords


def test_on_beam_with_workers_that_import_from_the_current_folder(tmp_path):
    records = sorted_records({"a": 40, "b": 8})
    write_tfrecords(tmp_path / "data/plain.tfrecord", records[:20], "")
    write_tfrecords(tmp_path / "data/packed.gz", records[20:])
    (tmp_path / "mine.py").write_text("def derive(rows):\n    return {'y': rows['id'] % 2}\n")
    beam = "--beam-arg=--direct_running_mode=multi_processing --beam-arg=--direct_num_workers=2"
    result = balanced(tmp_path, f"data --derive-fn mine.derive --label y --per-class 10 {beam}")
    assert sorted(result.values("y")) == [0] * 10 + [1] * 10
    assert sorted(os.listdir(tmp_path / "data")) == ["packed.gz", "plain.tfrecord"]


def test_statistics_of_an_examples_artifact(tmp_path):
    counts = {"train": {"a": 8, "b": 4}, "eval": {"a": 2, "b": 1}}
    write_examples(tmp_path / "data", {split: sorted_records(each) for split, each in counts.items()})
    result = balanced(tmp_path, "data --statistics")
    assert (result.counts(), result.counts("eval")) == ({"a": 8, "b": 8}, {"a": 2, "b": 1})
    statistics = tfdv.load_stats_binary(str(tmp_path / "out/class_statistics/Split-train/FeatureStats.pb"))
    assert "id" in {feature.path.step[0] for feature in statistics.datasets[0].features}
