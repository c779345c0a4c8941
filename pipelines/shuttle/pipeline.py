"""Trains one model on Shuttle with and without balancing, for the same steps, and compares them.

The rarest class has ten records, which is too few to hold some out once and trust the score. So the data is
cut into folds, and each record is scored by the two models that did not train on it.
"""

import collections
from pathlib import Path
from typing import Any

from pipelines import local

DATA = Path(__file__).parent / "data"
MODULE = "pipelines.shuttle.module"
LABEL, ID = "Class", "id"
FOLDS = 3
STEPS = 1500
MIXES = ("natural", "balanced")


def components(serving_folder: str, folds: int = FOLDS, steps: int = STEPS, seed: int = 0) -> list[Any]:
    from tfx import v1 as tfx

    from tfx_balance import ClassBalancer, evaluator_config

    csv_file = tfx.proto.Input(splits=[tfx.proto.Input.Split(name="all", pattern="*.csv")])
    example_gen = tfx.components.CsvExampleGen(input_base=str(DATA), input_config=csv_file)
    statistics_gen = tfx.components.StatisticsGen(examples=example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics=statistics_gen.outputs["statistics"])
    made = [example_gen, statistics_gen, schema_gen]

    for fold in range(folds):
        # Splitting comes before Transform, so that Transform is fitted on the fold's train split alone.
        splitter = ClassBalancer(
            examples=example_gen.outputs["examples"],
            label_key=LABEL,
            fold=(fold, folds),
            per_class=None,
            seed=seed,
            feature_statistics=False,
        ).with_id(f"Splitter_{fold}")
        transform = tfx.components.Transform(
            examples=splitter.outputs["balanced_examples"],
            schema=schema_gen.outputs["schema"],
            preprocessing_fn=f"{MODULE}.preprocessing_fn",
            disable_statistics=True,
        ).with_id(f"Transform_{fold}")
        balancer = ClassBalancer(
            examples=transform.outputs["transformed_examples"],
            label_key=LABEL,
            id_key=ID,
            feature_statistics=fold == folds - 1,
        ).with_id(f"ClassBalancer_{fold}")
        made += [splitter, transform, balancer]
        for mix in MIXES:
            trainer = tfx.components.Trainer(
                examples=balancer.outputs["balanced_examples"],
                transform_graph=transform.outputs["transform_graph"],
                run_fn=f"{MODULE}.run_fn",
                train_args=tfx.proto.TrainArgs(num_steps=steps),
                custom_config={"balanced": mix == "balanced", "seed": seed},
            ).with_id(f"Trainer_{mix}_{fold}")
            made.append(trainer)

    # The last fold's balanced model is pushed, if it finds at least half of every class among the raw examples.
    evaluator = tfx.components.Evaluator(
        examples=splitter.outputs["balanced_examples"],
        model=trainer.outputs["model"],
        eval_config=evaluator_config(LABEL, prediction_key="scores", min_recall=0.5),
    )
    pusher = tfx.components.Pusher(
        model=trainer.outputs["model"],
        model_blessing=evaluator.outputs["blessing"],
        push_destination=tfx.proto.PushDestination(filesystem={"base_directory": serving_folder}),
    )
    return [*made, evaluator, pusher]


def totals(root: Path, mix: str, folds: int) -> dict[str, collections.Counter[str]]:
    """By class, its "records" and how many of them the models got "right", over all folds."""
    by_class: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for fold in range(folds):
        for name, counts in local.scores_of(root, f"Trainer_{mix}_{fold}").items():
            by_class[name].update(counts)
    return by_class


def print_results(root: Path, folds: int) -> None:
    results = [totals(root, mix, folds) for mix in MIXES]
    recalls = [{name: c["right"] / c["records"] for name, c in result.items()} for result in results]
    print(f"\n{'class':10}{'records':>10}{'recall natural':>16}{'balanced':>10}")
    for name, counts in results[0].items():
        print(f"{name:10}{counts['records']:10,}{recalls[0][name]:16.3f}{recalls[1][name]:10.3f}")
    report = local.output_of(root, f"ClassBalancer_{folds - 1}", "class_report") / "report.html"
    model = (
        root / "serving" if (root / "serving").exists() else "not pushed, since it misses half of some class"
    )
    print(f"\nreport: {report}\nmodel:  {model}")
    without, with_balancing = (sum(each.values()) / len(each) for each in recalls)
    print(
        f"balanced accuracy over {folds} folds: {without:.3f} without balancing, {with_balancing:.3f} with it"
    )


def main() -> None:
    parser = local.parser(__doc__, "shuttle")
    parser.add_argument("--folds", type=int, default=FOLDS)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0, help="decides the folds and the models' first weights")
    options = parser.parse_args()
    with local.new_run(options.output) as root:
        local.run(components(str(root / "serving"), options.folds, options.steps, options.seed), root)
        print_results(root, options.folds)


if __name__ == "__main__":
    main()
