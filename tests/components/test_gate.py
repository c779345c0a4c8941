"""`evaluator_config` in a real Evaluator and Pusher, with models that return a feature as their scores."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_analysis as tfma
from sklearn.metrics import average_precision_score
from tfx import v1 as tfx

from pipelines import local
from tests.support.components import outputs_in, run_pipeline
from tests.support.records import record, write_tfrecords
from tfx_balance import BalanceError, evaluator_config

ARTIFACTS = tfx.types.standard_artifacts


def save_model(folder, feature, outputs):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="examples")])
    def serve(examples):
        return outputs(
            tf.io.parse_example(examples, {feature: tf.io.FixedLenFeature([], tf.float32)})[feature]
        )

    tf.saved_model.save(tf.Module(), f"{folder}/Format-Serving", {"serving_default": serve})
    return folder


def run_day(root, model, config):
    """Whether the model was pushed, and Evaluator's metrics. The baseline is the last model that was blessed."""
    splits = [tfx.proto.Input.Split(name=name, pattern="*") for name in ("train", "eval")]
    examples = tfx.components.ImportExampleGen(
        str(root / "data"), input_config=tfx.proto.Input(splits=splits)
    )
    candidate = tfx.dsl.Importer(str(model), ARTIFACTS.Model).with_id("Model")
    baseline = tfx.dsl.Resolver(
        strategy_class=tfx.dsl.experimental.LatestBlessedModelStrategy,
        model=tfx.dsl.Channel(type=ARTIFACTS.Model),
        model_blessing=tfx.dsl.Channel(type=ARTIFACTS.ModelBlessing),
    ).with_id("Baseline")
    baseline.add_upstream_node(candidate)
    evaluator = tfx.components.Evaluator(
        examples.outputs["examples"],
        candidate.outputs["result"],
        baseline.outputs["model"],
        eval_config=config,
    )
    pusher = tfx.components.Pusher(
        candidate.outputs["result"],
        evaluator.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": f"{model}-served"}),
    )
    run_pipeline([examples, candidate, baseline, evaluator, pusher], root)
    return any(outputs_in(root, "Pusher", "pushed_model")[-1].iterdir()), local.metrics_of(root)


def test_a_lost_class_is_not_pushed_with_text_labels_and_weights(tmp_path):
    names, y = ["common", "rare", "tiny"], np.repeat([0, 1, 2], [100, 20, 4])
    same, worse = y.astype(float), y.astype(float)
    same[-1], worse[100:112] = 0, 0
    records = [
        record(label=names[c], weight=50.0 if c == 0 else 1.0, first=float(c), same=2 - a, worse=b)
        for c, a, b in zip(y, same, worse, strict=True)
    ]
    write_tfrecords(tmp_path / "data/records.gz", records)

    def day(feature, classes):
        def outputs(guess):
            scores = tf.one_hot(tf.cast(guess, tf.int32), 3)
            return {"scores": scores, "all_classes": tf.tile([classes], [tf.shape(guess)[0], 1])}

        config = evaluator_config("label", weight_key="weight", min_recall=0.3)
        return run_day(tmp_path, save_model(tmp_path / feature, feature, outputs), config)

    pushed, metrics = day("first", names)
    assert pushed
    assert metrics.keys() == {("all", "candidate")}
    assert metrics["all", "candidate"]["records/common"] == 100
    assert metrics["all", "candidate"]["recall/rare/lower"] == pytest.approx(0.025 ** (1 / 20))

    # This model has its outputs in another order, and one record of four is within chance.
    pushed, metrics = day("same", names[::-1])
    assert pushed
    assert [metrics["all", model]["recall/tiny"] for model in ("candidate", "baseline")] == [0.75, 1]

    pushed, metrics = day("worse", names)
    assert not pushed
    assert [metrics["all", "candidate"][name] for name in ("regressions", "recall/rare")] == [1, 0.4]


def test_one_sigmoid_output_with_a_floor_and_the_users_own_slices(tmp_path):
    rng, y = np.random.default_rng(0), np.repeat([0, 1], [200, 60])
    good, poor = 1 / (1 + np.exp(-rng.normal(np.outer([3, 1.5], y))))
    weights = np.where(y, 1.0, 5.0)
    records = [
        record(label=int(y[i]), w=weights[i], good=good[i], poor=poor[i], region="quiet" if i < 9 else "busy")
        for i in range(len(y))
    ]
    write_tfrecords(tmp_path / "data/records.gz", records)

    def day(feature):
        config = evaluator_config("label", prediction_key="p", weight_key="w", min_average_precision=0.8)
        config.slicing_specs.add(feature_keys=["region"])
        config.metrics_specs.add(metrics=[tfma.MetricConfig(class_name="MeanLabel")])
        model = save_model(tmp_path / feature, feature, lambda p: {"p": p[:, None], "other": -p})
        return run_day(tmp_path, model, config)

    # The region without positives does not stand in the way.
    pushed, metrics = day("good")
    assert pushed
    expected = average_precision_score(y, good, sample_weight=weights)
    assert metrics["all", "candidate"]["average_precision"] == pytest.approx(expected, abs=0.005)
    assert metrics["all", "candidate"]["mean_label"] == pytest.approx(60 / 1060)
    assert metrics["quiet", "candidate"]["records/0"] == 9

    assert not day("poor")[0]
    verdict = tfma.load_validation_result(str(outputs_in(tmp_path, "Evaluator", "evaluation")[-1]))
    (overall,) = verdict.metric_validations_per_slice
    assert {failure.metric_key.name for failure in overall.failures} == {"regressions", "average_precision"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tolerance": 2}, "tolerance must be below 1"),
        ({"tolerance": -0.1}, "not negative"),
        ({"confidence": 95}, "confidence must be"),
        ({"min_recall": 50}, "min_recall must be"),
        ({"min_recall": 0.5, "min_average_precision": 0.5}, "not both"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(BalanceError, match=message):
        evaluator_config("label", **arguments)
