"""A stock TFX pipeline that predicts big tips on taxi trips, run before and after ClassBalancer is added.

`components` is the part to copy. Its two `if balanced` blocks are all that the balancer adds.
"""

import sys
from pathlib import Path
from typing import Any

from pipelines import local
from pipelines.taxi import labels, trips

MODULE = "pipelines.taxi.module"
STEPS = 300
VERSIONS = {"before": False, "after": True}


def components(data: Path, root: Path, balanced: bool, steps: int = STEPS) -> list[Any]:
    from tfx import v1 as tfx

    from tfx_balance import ClassBalancer

    added, entry_points = [], f"{MODULE}." if balanced else f"{MODULE}.stock_"
    example_gen = tfx.components.CsvExampleGen(input_base=str(data))
    raw_examples = example_gen.outputs["examples"]
    if balanced:
        # It makes the label and cuts stratified splits. From here on, nothing may take ExampleGen's examples.
        splitter = ClassBalancer(
            raw_examples,
            labels.LABEL,
            derive_fn=labels.derive,
            split_ratios={"train": 2, "eval": 1},
            per_class=None,
            feature_statistics=False,
        ).with_id("Splitter")
        raw_examples = splitter.outputs["balanced_examples"]
        added.append(splitter)

    statistics_gen = tfx.components.StatisticsGen(raw_examples)
    schema_gen = tfx.components.SchemaGen(statistics_gen.outputs["statistics"], infer_feature_shape=False)
    validator = tfx.components.ExampleValidator(
        statistics_gen.outputs["statistics"], schema_gen.outputs["schema"]
    )
    transform = tfx.components.Transform(
        raw_examples,
        schema_gen.outputs["schema"],
        preprocessing_fn=f"{entry_points}preprocessing_fn",
        disable_statistics=True,
    )
    training_examples = transform.outputs["transformed_examples"]
    if balanced:
        # The Trainer balances its batches from the pools, so there is no need to write repeats.
        balancer = ClassBalancer(training_examples, labels.LABEL, per_class=None, feature_statistics=False)
        training_examples = balancer.outputs["balanced_examples"]
        added.append(balancer)

    trainer = tfx.components.Trainer(
        examples=training_examples,
        transform_graph=transform.outputs["transform_graph"],
        run_fn=f"{entry_points}run_fn",
        train_args=tfx.proto.TrainArgs(num_steps=steps),
    )
    evaluator = tfx.components.Evaluator(raw_examples, trainer.outputs["model"], eval_config=eval_config())
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": str(root / "serving")}),
    )
    return [example_gen, statistics_gen, schema_gen, validator, transform, trainer, evaluator, pusher, *added]


def eval_config() -> Any:
    import tensorflow_model_analysis as tfma

    ranks_well = tfma.MetricThreshold(value_threshold=tfma.GenericValueThreshold(lower_bound={"value": 0.8}))
    metrics = [tfma.MetricConfig(class_name=name) for name in ("ExampleCount", "MeanLabel", "MeanPrediction")]
    metrics.append(
        tfma.MetricConfig(class_name="AUC", config='{"num_thresholds": 2000}', threshold=ranks_well)
    )
    return tfma.EvalConfig(
        model_specs=[
            tfma.ModelSpec(label_key=labels.LABEL, preprocessing_function_names=["transform_features"])
        ],
        metrics_specs=[tfma.MetricsSpec(metrics=metrics)],
        slicing_specs=[tfma.SlicingSpec()],
    )


def print_results(root: Path) -> None:
    print(f"\nreport: {local.output_of(root / 'after', 'Splitter', 'class_report') / 'report.html'}")
    print(f"{'':8}{'eval':>8}{'true rate':>11}{'predicted':>11}{'AUC':>7}{'pushed':>8}")
    for version in VERSIONS:
        metrics = local.metrics_of(root / version)["all", "candidate"]
        pushed = "yes" if (root / version / "serving").exists() else "no"
        print(
            f"{version:8}{metrics['example_count']:8,.0f}{metrics['mean_label']:11.4f}"
            f"{metrics['mean_prediction']:11.4f}{metrics['auc']:7.3f}{pushed:>8}"
        )


def main() -> None:
    parser = local.parser(__doc__, "taxi")
    parser.add_argument(
        "--data", type=Path, help="a folder with nothing but CSV files of trips (default: made-up ones)"
    )
    parser.add_argument("--trips", type=int, default=15_000, help="how many to make up")
    parser.add_argument("--steps", type=int, default=STEPS)
    options = parser.parse_args()
    if options.data and not any(options.data.glob("*.csv")):
        sys.exit(
            f"{options.data} is not a folder of CSV files. Give the folder that holds the trips as --data."
        )
    with local.new_run(options.output) as root:
        data = options.data.resolve() if options.data else trips.write(root / "data", options.trips)
        for version, balanced in VERSIONS.items():
            print(f"\n{version.capitalize()} the balancer is added")
            local.run(components(data, root / version, balanced, options.steps), root / version)
        print_results(root)


if __name__ == "__main__":
    main()
