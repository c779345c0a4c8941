"""Trains one model on Shuttle with and without balancing, for the same steps, and compares them."""

import json
from pathlib import Path
from typing import Any

from pipelines import local

DATA = Path(__file__).parent / "data"
MODULE = str(Path(__file__).with_name("module.py"))
LABEL = "Class"
STEPS = 1500
MIXES = ("natural", "balanced")


def components(serving_folder: str, per_class: Any = "max", seed: Any = 0) -> list[Any]:
    import tensorflow_model_analysis as tfma
    from tfx import v1 as tfx

    from tfx_balance import ClassBalancer

    csv_file = tfx.proto.Input(splits=[tfx.proto.Input.Split(name="all", pattern="*.csv")])
    example_gen = tfx.components.CsvExampleGen(input_base=str(DATA), input_config=csv_file)
    statistics_gen = tfx.components.StatisticsGen(examples=example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics=statistics_gen.outputs["statistics"])
    transform = tfx.components.Transform(
        examples=example_gen.outputs["examples"], schema=schema_gen.outputs["schema"], module_file=MODULE
    )
    balancer = ClassBalancer(
        examples=transform.outputs["transformed_examples"], label_key=LABEL, per_class=per_class, seed=seed
    )
    made = [example_gen, statistics_gen, schema_gen, transform, balancer]

    eval_config = tfma.EvalConfig(
        model_specs=[tfma.ModelSpec(signature_name="evaluate", label_key=LABEL)],
        metrics_specs=[
            tfma.MetricsSpec(metrics=[tfma.MetricConfig(class_name="MultiClassConfusionMatrixPlot")])
        ],
        slicing_specs=[tfma.SlicingSpec()],
    )
    for mix in MIXES:
        trainer = tfx.components.Trainer(
            examples=balancer.outputs["balanced_examples"],
            transform_graph=transform.outputs["transform_graph"],
            module_file=MODULE,
            train_args=tfx.proto.TrainArgs(num_steps=STEPS),
            custom_config={"balanced": mix == "balanced"},
        ).with_id(f"Trainer_{mix}")
        evaluator = tfx.components.Evaluator(
            examples=balancer.outputs["balanced_examples"],
            model=trainer.outputs["model"],
            eval_config=eval_config,
        ).with_id(f"Evaluator_{mix}")
        made += [trainer, evaluator]
    destination = tfx.proto.PushDestination(filesystem={"base_directory": serving_folder})
    return [*made, tfx.components.Pusher(model=trainer.outputs["model"], push_destination=destination)]


def recalls(evaluation: Path) -> dict[int, float]:
    """The recall of each class, from Evaluator's confusion matrix of the eval split."""
    import tensorflow_model_analysis as tfma

    (plots,) = tfma.load_plots(str(evaluation))
    (matrix,) = plots.plot_keys_and_values[0].value.multi_class_confusion_matrix_at_thresholds.matrices
    found = {(e.actual_class_id, e.predicted_class_id): e.num_weighted_examples for e in matrix.entries}
    totals = {y: sum(count for (actual, _), count in found.items() if actual == y) for y, _ in found}
    return {y: found.get((y, y), 0) / total for y, total in totals.items()}


def print_results(root: Path) -> None:
    import tensorflow_transform as tft

    graph = tft.TFTransformOutput(str(local.output_of(root, "Transform", "transform_graph")))
    names = [name.decode() for name in graph.vocabulary_by_name(LABEL)]
    report_folder = local.output_of(root, "ClassBalancer", "class_report")
    report = json.loads((report_folder / "report.json").read_text())
    train, held_out = (report["splits"][split]["by_class"] for split in ("train", "eval"))
    recall = [recalls(local.output_of(root, f"Evaluator_{mix}", "evaluation")) for mix in MIXES]

    print(
        f"\n{'class':10}{'train before':>14}{'train after':>13}{'eval':>8}{'recall natural':>16}{'balanced':>10}"
    )
    for i, y in enumerate(report["y"]):
        counts = f"{train['natural'][i]:14,}{train['written'][i]:13,}{held_out['natural'][i]:8,}"
        print(f"{names[y]:10}{counts}{recall[0][y]:16.3f}{recall[1][y]:10.3f}")
    print(f"\nreport: {report_folder / 'report.html'}\nmodel:  {root / 'serving'}")
    without, with_balancing = (sum(each.values()) / len(each) for each in recall)
    print(
        f"balanced accuracy on the eval split: {without:.3f} without balancing, {with_balancing:.3f} with it"
    )


def main() -> None:
    with local.new_run(local.parser(__doc__, "shuttle").parse_args().output) as root:
        local.run(components(str(root / "serving")), root)
        print_results(root)


if __name__ == "__main__":
    main()
