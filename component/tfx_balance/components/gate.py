"""A config for the stock Evaluator that blesses no model which has lost a class, and the TFMA metric behind it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import apache_beam as beam
import numpy as np
import tensorflow_model_analysis as tfma
from tensorflow_model_analysis.proto import config_pb2
from tensorflow_model_analysis.utils import util as tfma_util

from tfx_balance import labels
from tfx_balance.errors import BalanceError, to_weight
from tfx_balance.evaluation.comparison import Prediction, Tally
from tfx_balance.evaluation.thresholds import checked_share
from tfx_balance.labels import Label

# The outputs that TFMA's own metrics look for without a prediction_key, in their order.
_USUAL_OUTPUTS = ("scores", "outputs", "predictions", "logistic", "probabilities", "logits")


def evaluator_config(
    label_key: str,
    *,
    prediction_key: str | None = None,
    weight_key: str | None = None,
    signature_name: str | None = None,
    min_recall: float | None = None,
    min_average_precision: float | None = None,
    tolerance: float = 0.02,
    confidence: float = 0.95,
) -> tfma.EvalConfig:
    """An `eval_config` that blesses a model unless it is worse than the baseline by more than chance explains.

    A model with an output for each class is judged by the recall of each, and one with a single sigmoid output by
    its average precision. Without a baseline, only the floors apply. Add your own metrics and slices to the result.

    Args:
        label_key: The feature with the label. An integer is the number of its output, unless the signature also
            returns integer "all_classes". Text needs "all_classes", the label of each output.
        prediction_key: The signature's output to judge, if it has several.
        weight_key: The feature with each record's weight, such as "sample_weight" in a thinned split.
        signature_name: The signature to call, if not "serving_default".
        min_recall: A floor for the recall of every class.
        min_average_precision: A floor for a model with one sigmoid output.
        tolerance: A true fall of up to this much is accepted: 0.02 lets a recall go from 0.90 to 0.88.
        confidence: The least chance that a model within the tolerance is blessed, and the level of the intervals.
    """
    if to_weight("tolerance", tolerance) >= 1:
        raise BalanceError(f"tolerance must be below 1, such as 0.02 for two points, not {tolerance!r}.")
    if min_recall is not None and min_average_precision is not None:
        raise BalanceError(
            "Give min_recall for a model with an output for each class, or min_average_precision for one with "
            "a single output, but not both."
        )
    settings = {"tolerance": float(tolerance), "confidence": checked_share("confidence", confidence)}

    def metric(name: str, **bound: Any) -> tfma.MetricConfig:
        threshold = tfma.MetricThreshold(value_threshold=tfma.GenericValueThreshold(**bound))
        # Slices that the user adds are shown, but only all records together decide.
        overall = config_pb2.PerSliceMetricThreshold(slicing_specs=[tfma.SlicingSpec()], threshold=threshold)
        return tfma.MetricConfig(
            class_name=ClassGate.__name__,
            module=__name__,
            config=json.dumps({"name": name, **settings}),
            per_slice_thresholds=[overall],
        )

    metrics = [metric("regressions", upper_bound={"value": 0})]
    if min_recall is not None:
        metrics.append(
            metric("lowest_recall", lower_bound={"value": checked_share("min_recall", min_recall)})
        )
    if min_average_precision is not None:
        floor = checked_share("min_average_precision", min_average_precision)
        metrics.append(metric("average_precision", lower_bound={"value": floor}))
    model = tfma.ModelSpec(
        label_key=label_key,
        prediction_key=prediction_key,
        example_weight_key=weight_key,
        signature_name=signature_name,
    )
    return tfma.EvalConfig(
        model_specs=[model],
        metrics_specs=[tfma.MetricsSpec(metrics=metrics)],
        slicing_specs=[tfma.SlicingSpec()],
    )


class ClassGate(tfma.metrics.Metric):
    """All the figures of a `Tally`. `name` is the one that a threshold applies to. TFMA computes them only once."""

    def __init__(self, name: str, tolerance: float, confidence: float) -> None:
        super().__init__(_computations, name=name, tolerance=tolerance, confidence=confidence)


def _computations(
    name: str, tolerance: float, confidence: float, eval_config: tfma.EvalConfig, example_weighted: bool
) -> list[Any]:
    specs = sorted(eval_config.model_specs, key=lambda spec: spec.is_baseline)
    outputs = {spec.name if len(specs) > 1 else "": spec.prediction_key for spec in specs}
    combiner = _TallyRecords(outputs, example_weighted, tolerance, confidence)
    keys = [combiner.key("regressions", next(iter(outputs)))]
    return [tfma.metrics.MetricComputation(keys, preprocessors=None, combiner=combiner)]


class _TallyRecords(beam.CombineFn):
    """`outputs` has each model's prediction_key by its name, the candidate first. A lone model's name is empty."""

    def __init__(self, outputs: dict[str, str], weighted: bool, tolerance: float, confidence: float) -> None:
        self._outputs, self._weighted = outputs, weighted
        self._tolerance, self._confidence = tolerance, confidence

    def key(self, name: str, model: str) -> Any:
        return tfma.metrics.MetricKey(name=name, model_name=model, example_weighted=self._weighted)

    def create_accumulator(self) -> Tally:
        return Tally()

    def add_input(self, tally: Tally, record: Any) -> Tally:
        candidate = next(iter(self._outputs))
        label = _one("label_key", _labels(_of_model(record.label, candidate)))
        weight = (
            _one("weight_key", _flat(_of_model(record.example_weight, candidate))) if self._weighted else 1
        )
        predictions = [
            _prediction(_of_model(record.prediction, model), key) for model, key in self._outputs.items()
        ]
        tally.add(label, predictions, float(weight))
        return tally

    def merge_accumulators(self, tallies: Iterable[Tally]) -> Tally:
        merged = Tally()
        for tally in tallies:
            merged.merge(tally)
        return merged

    def extract_output(self, tally: Tally) -> dict[Any, float]:
        by_model = tally.metrics(len(self._outputs), self._tolerance, self._confidence)
        return {
            self.key(name, model): float(value)
            for model, metrics in zip(self._outputs, by_model, strict=True)
            for name, value in metrics.items()
        }


def _of_model(value: Any, model: str) -> Any:
    return value.get(model, value) if isinstance(value, Mapping) else value


def _flat(value: Any) -> np.ndarray:
    return np.zeros(0) if value is None else tfma_util.to_numpy(value).ravel()


def _labels(value: Any) -> list[Label]:
    return [labels.to_label("A label", each) for each in _flat(value).tolist()]


def _one(argument: str, values: Any) -> Any:
    if len(values) != 1:
        raise BalanceError(
            f"Evaluator's records need one value each of the feature that is evaluator_config's {argument}, but one "
            f"has {len(values)}. Check the name, and give Evaluator a balancer's balanced_examples."
        )
    return values[0]


def _prediction(outputs: Any, key: str) -> Prediction:
    if not isinstance(outputs, Mapping):
        return Prediction(_flat(outputs))
    key = key or next((name for name in _USUAL_OUTPUTS if name in outputs), "")
    if key not in outputs:
        raise BalanceError(
            f"Give evaluator_config one of the model's outputs as prediction_key: {labels.listed(sorted(outputs))}."
        )
    return Prediction(_flat(outputs[key]), _labels(outputs.get("all_classes")) or None)
