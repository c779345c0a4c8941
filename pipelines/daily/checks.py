"""Reads what the runs left behind, and prints whether the pipeline kept its promises."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from pipelines import local


def print_day(root: Path, config: dict[str, Any]) -> None:
    """The latest run's training, and Evaluator's verdict slice by slice."""
    scores = local.scores_of(root)
    print(
        f"Trained from step {scores['first_step']} to {scores['last_step']}. A threshold of "
        f"{scores['threshold']:.3f} reaches a precision of {config['precision']} on the validation split."
    )
    metrics = local.metrics_of(root)
    print(f"{config['attribute']:12}{'eval':>8}{'true rate':>11}{'predicted':>11}{'AUC':>7}{'baseline':>10}")
    for name in sorted({name for name, _ in metrics}, key=lambda name: (name != "all", name)):
        count, rate, predicted, auc = (
            metrics[name, "candidate"][metric]
            for metric in ("example_count", "mean_label", "mean_prediction", "auc")
        )
        baseline = f"{metrics[name, 'baseline']['auc']:.3f}" if (name, "baseline") in metrics else "none"
        print(f"{name:12}{count:8,.0f}{rate:11.4f}{predicted:11.4f}{auc:7.3f}{baseline:>10}")
    blessed = (local.output_of(root, "Evaluator", "blessing") / "BLESSED").exists()
    print("Blessed and pushed." if blessed else "Not blessed, so the earlier model stays.")


def print_splitter(root: Path) -> None:
    report = json.loads((local.output_of(root, "Splitter", "class_report") / "report.json").read_text())
    print(f"The splitter replaced {report['replaced']:,} payments with their later versions.")


def groups_in(root: Path, component: str, split: str, key: str) -> set[bytes]:
    """Every value of `key` that this split of the component's output has ever had."""
    import tensorflow as tf

    outputs = local.outputs_of(root, component, "balanced_examples")
    paths = [str(path) for output in outputs for path in (output / f"Split-{split}").iterdir()]
    spec = {key: tf.io.FixedLenFeature([], tf.string, default_value="")}
    batches = tf.data.TFRecordDataset(paths, "GZIP").batch(4096)
    return {value for batch in batches for value in tf.io.parse_example(batch, spec)[key].numpy()}


def print_leaks(root: Path, config: dict[str, Any]) -> None:
    """Compares what the Trainers were given with what the Evaluators were, over all days."""
    key = config["group"]
    trained = groups_in(root, "ClassBalancer", "train", key)
    evaluated = groups_in(root, "Splitter", "eval", key)
    print(
        f"\nOver all days, {len(trained):,} values of '{key}' were trained on and {len(evaluated):,} evaluated. "
        f"In both: {len(trained & evaluated):,}."
    )


def print_serving(root: Path, config: dict[str, Any], columns: dict[str, list[Any]]) -> None:
    """Sends the latest pushed model records that no run has seen, without their label."""
    import tensorflow as tf

    def serialize(row: tuple[Any, ...]) -> bytes:
        example = tf.train.Example()
        for name, value in zip(columns, row, strict=True):
            if value is None or name == config["label"]:
                continue
            feature = example.features.feature[name]
            if isinstance(value, str):
                feature.bytes_list.value.append(value.encode())
            else:
                (feature.float_list if isinstance(value, float) else feature.int64_list).value.append(value)
        return bytes(example.SerializeToString())

    model = tf.saved_model.load(str(max((root / "serving").iterdir(), key=lambda path: int(path.name))))
    requests = tf.constant([serialize(row) for row in zip(*columns.values(), strict=True)])
    answers = model.signatures["serving_default"](examples=requests)
    probability, flagged = (answers[name].numpy().ravel() for name in ("probability", "flagged"))
    y = np.array(columns[config["label"]])
    print(
        f"On the next day's {len(y):,} records, the flags have a precision of {y[flagged == 1].mean():.3f} "
        f"and a recall of {flagged[y == 1].mean():.3f}."
    )
    print(f"The mean served probability is {probability.mean():.4f}, and the true rate {y.mean():.4f}.")
