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
        f"Trained from step {scores['first_step']} to {scores['last_step']}. The validation split promises "
        f"{config['target']} at a threshold of {scores['threshold']:.3f}."
    )
    metrics = local.metrics_of(root)
    print("AP is the average precision. Over all records, it may lie below the baseline's by the margin.")
    print(
        f"{config['attribute']:10}{'frauds':>7}{'true rate':>11}{'predicted':>11}{'AP':>7}{'baseline':>10}{'margin':>8}"
    )
    for name in sorted({name for name, _ in metrics}, key=lambda name: (name != "all", name)):
        new, old = metrics[name, "candidate"], metrics.get((name, "baseline"), {})
        line = (
            f"{name:10}{new.get('records/1', 0):7,.0f}{new['mean_label']:11.4f}{new['mean_prediction']:11.4f}"
        )
        line += f"{new['average_precision']:7.3f}"
        if "average_precision" in old:
            line += f"{old['average_precision']:10.3f}{new['average_precision/margin']:8.3f}"
        print(line)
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
        f"On the next day's {len(y):,} records, {flagged.mean():.2%} are flagged, with a precision of "
        f"{y[flagged == 1].mean():.3f} and a recall of {flagged[y == 1].mean():.3f}."
    )
    print(f"The mean served probability is {probability.mean():.4f}, and the true rate {y.mean():.4f}.")
