"""The production case: a fraud model that is trained again each day, on splits that hold.

Copy this file and module.py into one folder, and name your columns in `CONFIG`. `python pipeline.py DATA ROOT` then
runs the newest day. `make daily` runs three days of made-up payments.
"""

import argparse
from pathlib import Path
from typing import Any

from tfx import v1 as tfx

from tfx_balance import ClassBalancer, evaluator_config

MODULE = f"{__package__}.module" if __package__ else "module"

CONFIG: dict[str, Any] = {
    "label": "fraud",
    "id": "payment",
    "group": "user",
    "attribute": "region",
    "time": "time",
    "numbers": ["amount", "km_from_home"],
    "categories": ["merchant"],
    # Or {"precision": 0.5}, or {"recall": 0.9}. Trainer fails if the validation split cannot promise it.
    "target": {"flagged": 0.01},
    "seed": 0,
}


def components(data: Path, root: Path, config: dict[str, Any]) -> list[Any]:
    """`data` holds a folder of CSV files for each day so far: day-1, day-2 and so on."""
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
    # A model is blessed if it ranks the frauds well, and no worse than the baseline does on the same records.
    gate = evaluator_config(config["label"], prediction_key="probability", min_average_precision=0.1)
    gate.slicing_specs.add(feature_keys=[config["attribute"]])
    gate.metrics_specs.add(metrics=[{"class_name": "MeanLabel"}, {"class_name": "MeanPrediction"}])
    # Each model encodes the raw examples with its own Transform graph. Today's encoding would wrong the baseline.
    evaluator = tfx.components.Evaluator(
        examples=raw_splits,
        model=trainer.outputs["model"],
        baseline_model=baseline.outputs["model"],
        eval_config=gate,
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds day-1/*.csv, day-2/*.csv and so on")
    parser.add_argument("root", type=Path, help="keeps the outputs and the metadata from day to day")
    options, beam_args = parser.parse_known_args()
    root = options.root.resolve()
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(str(root / "metadata.db"))
    nodes = components(options.data.resolve(), root, CONFIG)
    pipeline = tfx.dsl.Pipeline("daily", str(root), metadata, nodes, beam_pipeline_args=beam_args)
    tfx.orchestration.LocalDagRunner().run(pipeline)
