"""The production case: a fraud model that is trained again each day, on splits that hold.

`components` is the part to copy. `main` plays the scheduler for three days, and kills one day's training.
"""

import functools
from pathlib import Path
from typing import Any

from pipelines import local
from pipelines.daily import checks, payments, scheduler

MODULE = "pipelines.daily.module"
DAYS = 3
KILLED_DAY = 2

CONFIG: dict[str, Any] = {
    "label": "fraud",
    "id": "payment",
    "group": "user",
    "attribute": "region",
    "time": "time",
    "numbers": ["amount", "km_from_home"],
    "categories": ["merchant"],
    "precision": 0.5,
    "seed": 0,
}


def components(data: Path, root: Path, config: dict[str, Any]) -> list[Any]:
    """`data` holds a folder of CSV files for each day so far: day-1, day-2 and so on."""
    from tfx import v1 as tfx

    from tfx_balance import ClassBalancer

    artifacts, strategies = tfx.types.standard_artifacts, tfx.dsl.experimental
    newest_day = tfx.proto.Input(splits=[tfx.proto.Input.Split(name="all", pattern="day-{SPAN}/*.csv")])
    example_gen = tfx.components.CsvExampleGen(input_base=str(data), input_config=newest_day)

    # Days are pooled while they are raw, so that one run of Transform encodes them all.
    recent_days = tfx.dsl.Resolver(
        strategy_class=strategies.SpanRangeStrategy,
        config={"range_config": tfx.proto.RangeConfig(rolling_range=tfx.proto.RollingRange(num_spans=2))},
        examples=tfx.dsl.Channel(type=artifacts.Examples, producer_component_id=example_gen.id),
    ).with_id("RecentDays")
    recent_days.add_upstream_node(example_gen)

    # A user stays in the split that they first went to, so no model has ever trained on a user of "eval".
    # A payment that is in both files is taken from the later one, which has its corrected label.
    previous = ClassBalancer.previous_splits()
    splitter = ClassBalancer(
        recent_days.outputs["examples"],
        config["label"],
        split_ratios={"train": 6, "validation": 2, "eval": 2},
        id_key=config["id"],
        group_key=config["group"],
        previous=previous.outputs["examples"],
        per_class=None,
        seed=config["seed"],
    ).with_id("Splitter")
    raw_splits = splitter.outputs["balanced_examples"]

    # Without shapes, the schema lets any value be missing, also one that never has been so far.
    schema_gen = tfx.components.SchemaGen(splitter.outputs["class_statistics"], infer_feature_shape=False)
    transform = tfx.components.Transform(
        examples=raw_splits,
        schema=schema_gen.outputs["schema"],
        preprocessing_fn=f"{MODULE}.preprocessing_fn",
        custom_config=config,
        disable_statistics=True,
    )
    # The Trainer balances its batches from the pools, so there is no need to write repeats. The ids decide the
    # order, which therefore does not depend on the constants that Transform fitted.
    balancer = ClassBalancer(
        transform.outputs["transformed_examples"],
        config["label"],
        id_key=config["id"],
        attributes=[config["attribute"]],
        seed=config["seed"],
        per_class=None,
        feature_statistics=False,
    )
    trainer = tfx.components.Trainer(
        examples=balancer.outputs["balanced_examples"],
        transform_graph=transform.outputs["transform_graph"],
        run_fn=f"{MODULE}.run_fn",
        eval_args=tfx.proto.EvalArgs(splits=["validation"]),
        custom_config={**config, "backups": str(root / "backups")},
    )

    baseline = tfx.dsl.Resolver(
        strategy_class=strategies.LatestBlessedModelStrategy,
        model=tfx.dsl.Channel(type=artifacts.Model),
        model_blessing=tfx.dsl.Channel(type=artifacts.ModelBlessing),
    ).with_id("Baseline")
    # Each model encodes the raw examples with its own Transform graph. Today's encoding would wrong the baseline.
    evaluator = tfx.components.Evaluator(
        examples=raw_splits,
        model=trainer.outputs["model"],
        baseline_model=baseline.outputs["model"],
        eval_config=eval_config(config),
    )
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": str(root / "serving")}),
    )
    return [
        *(example_gen, recent_days, previous, splitter, schema_gen, transform, balancer),
        *(trainer, baseline, evaluator, pusher),
    ]


def eval_config(config: dict[str, Any]) -> Any:
    """A model is blessed if it ranks well, and hardly worse than the baseline does on the same records."""
    import tensorflow_model_analysis as tfma
    from tensorflow_model_analysis.proto import config_pb2

    good_enough = tfma.MetricThreshold(
        value_threshold=tfma.GenericValueThreshold(lower_bound={"value": 0.8}),
        change_threshold=tfma.GenericChangeThreshold(
            direction=tfma.MetricDirection.HIGHER_IS_BETTER, absolute={"value": -0.03}
        ),
    )
    metrics = [tfma.MetricConfig(class_name=name) for name in ("ExampleCount", "MeanLabel", "MeanPrediction")]
    # A small slice has too few frauds to decide on, so the threshold applies to all examples together.
    overall = config_pb2.PerSliceMetricThreshold(slicing_specs=[tfma.SlicingSpec()], threshold=good_enough)
    metrics.append(
        tfma.MetricConfig(class_name="AUC", config='{"num_thresholds": 2000}', per_slice_thresholds=[overall])
    )
    return tfma.EvalConfig(
        model_specs=[tfma.ModelSpec(label_key=config["label"], prediction_key="probability")],
        metrics_specs=[tfma.MetricsSpec(metrics=metrics)],
        slicing_specs=[tfma.SlicingSpec(), tfma.SlicingSpec(feature_keys=[config["attribute"]])],
    )


def run_day(root: Path, day: int, config: dict[str, Any]) -> None:
    local.run(components(root / "data", root, config), root, run_id=f"day-{day}")


def main() -> None:
    parser = local.parser(__doc__, "daily")
    parser.add_argument("--payments", type=int, default=20_000, help="how many there are on each day")
    parser.add_argument(
        "--seed", type=int, default=0, help="decides the splits, the order and the first weights"
    )
    options = parser.parse_args()
    config = {**CONFIG, "seed": options.seed}
    with local.new_run(options.output) as root:
        for day in range(1, DAYS + 1):
            print(f"\nDay {day}")
            payments.write_day(root / "data", day, options.payments)
            if day == KILLED_DAY:
                scheduler.kill_at_first_backup(
                    functools.partial(run_day, root, day, config), root / "backups"
                )
                print("Killed during training. The same run starts again.")
            run_day(root, day, config)
            checks.print_splitter(root)
            checks.print_day(root, config)
        checks.print_leaks(root, config)
        checks.print_serving(root, config, payments.generate(DAYS + 1, 50_000))


if __name__ == "__main__":
    main()
