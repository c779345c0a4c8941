"""The weights of `keep` in a real pipeline: through Transform and a second balancer, and to a stock Evaluator."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_analysis as tfma
from tensorflow_model_analysis.proto import config_pb2
from tfx import v1 as tfx

from tests.support.components import execute, outputs_in, run_pipeline, write_examples
from tests.support.records import record, sorted_records, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import BalanceError, ClassBalancer, ClassSummary

COUNTS = {"train": (400, 20), "eval": (6000, 120)}


def export_the_score(folder):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(examples):
        return tf.io.parse_example(examples, {"score": tf.io.FixedLenFeature([1], tf.float32)})

    tf.saved_model.save(tf.Module(), f"{folder}/Format-Serving", {"serving_default": serve})
    return tfx.dsl.Importer(str(folder), tfx.types.standard_artifacts.Model)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The pipeline's root, and the whole eval split's labels and flags."""
    root, rng = tmp_path_factory.mktemp("weights"), np.random.default_rng(0)
    for first, (split, counts) in zip((0, 10_000), COUNTS.items(), strict=True):
        y = np.repeat([0, 1], counts)
        score = 1 / (1 + np.exp(rng.normal(1.2 - 2.4 * y)))
        records = [record(id=first + i, label=int(y[i]), score=score[i]) for i in range(len(y))]
        write_tfrecords(root / f"data/{split}/records.gz", records)

    splits = [tfx.proto.Input.Split(name=name, pattern=f"{name}/*") for name in COUNTS]
    source = tfx.components.ImportExampleGen(str(root / "data"), input_config=tfx.proto.Input(splits=splits))
    options = {"id_key": "id", "per_class": None, "feature_statistics": False}
    keep = {"train": {0: 0.25}, "eval": {0: 0.1}}
    thinner = ClassBalancer(source.outputs["examples"], "label", keep=keep, **options).with_id("Thinner")
    thinned = thinner.outputs["balanced_examples"]
    statistics_gen = tfx.components.StatisticsGen(thinned)
    schema_gen = tfx.components.SchemaGen(statistics_gen.outputs["statistics"])
    transform = tfx.components.Transform(
        thinned,
        schema_gen.outputs["schema"],
        preprocessing_fn="tests.modules.preprocessing.unchanged",
        disable_statistics=True,
    )
    balancer = ClassBalancer(
        transform.outputs["transformed_examples"], "label", **options | {"per_class": "max"}
    )
    model = export_the_score(root / "model")
    metrics = tfma.MetricsSpec(
        metrics=[tfma.MetricConfig(class_name="Precision")],
        example_weights=config_pb2.ExampleWeightOptions(weighted=True, unweighted=True),
    )
    config = tfma.EvalConfig(
        model_specs=[tfma.ModelSpec(label_key="label", example_weight_key="sample_weight")],
        metrics_specs=[metrics],
    )
    evaluator = tfx.components.Evaluator(thinned, model.outputs["result"], eval_config=config)
    run_pipeline([source, thinner, statistics_gen, schema_gen, transform, balancer, model, evaluator], root)
    return root, y, score > 0.5


def test_a_stock_evaluator_gives_the_whole_splits_precision(run):
    root, y, flagged = run
    assert examples_in(outputs_in(root, "Thinner")[0]).counts("eval") == {0: 600, 1: 120}
    (overall,) = tfma.load_metrics(str(outputs_in(root, "Evaluator", "evaluation")[0]))
    by_weighting = {
        each.key.example_weighted.value: each.value.double_value.value
        for each in overall.metric_keys_and_values
        if each.key.name == "precision"
    }
    # Only the count of false alarms is estimated, from a tenth of them.
    precision, false_alarms = y[flagged].mean(), np.sum(flagged & (y == 0))
    standard_error = precision * (1 - precision) * np.sqrt(0.9 / (0.1 * false_alarms))
    assert by_weighting[True] == pytest.approx(precision, abs=3 * standard_error)
    assert by_weighting[False] > precision + 20 * standard_error


def test_a_balancer_after_transform_goes_by_the_weights_and_hides_them_from_the_model(run):
    balanced = examples_in(outputs_in(run[0])[0])
    summary = ClassSummary.load(balanced.pattern())
    assert balanced.counts() == {0: 100, 1: 100}
    assert np.bincount(balanced.values("label"), balanced.values("sample_weight")) == pytest.approx([400, 20])
    assert summary.counts == pytest.approx({0: 400, 1: 20})
    assert list(summary.feature_spec) == ["score"]


def test_a_transform_that_drops_the_weights_is_told_to_pass_them_on(tmp_path):
    without_weights = write_examples(tmp_path / "in", {"train": sorted_records({0: 5, 1: 2})})
    with pytest.raises(BalanceError, match=r"'sample_weight'.*return the feature unchanged"):
        execute(without_weights, tmp_path, weight_key="sample_weight")
