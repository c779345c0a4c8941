"""Trains a prototypical network on episodes, and scores it on classes that it has never seen."""

from pathlib import Path

import numpy as np

from pipelines import images, local

MODULE = str(Path(__file__).with_name("module.py"))
SIDE = 20


def glyphs(labels: range, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A made-up script. A class is one zigzag; each of its 5 to 29 images is moved, turned and shaken."""
    from PIL import Image, ImageDraw

    drawn, y = [], []
    for label in labels:
        corners = rng.uniform(-1, 1, 6) + 1j * rng.uniform(-1, 1, 6)
        for _ in range(rng.integers(5, 30)):
            shaken = corners + rng.normal(0, 0.05, 6) + 1j * rng.normal(0, 0.05, 6)
            moved = shaken * rng.uniform(0.85, 1.1) * np.exp(1j * rng.normal(0, 0.15)) + complex(
                *rng.uniform(-0.4, 0.4, 2)
            )
            image = Image.new("L", (4 * SIDE, 4 * SIDE))
            ImageDraw.Draw(image).line(
                [(z.real, z.imag) for z in (moved * 1.3 + 2 + 2j) * SIDE], 255, width=5
            )
            drawn.append(np.asarray(image.reduce(4)))
            y.append(label)
    return np.array(drawn), np.array(y)


def main() -> None:
    parser = local.parser(__doc__, "few_shot")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    with local.new_run(options.output) as root:
        from tfx import v1 as tfx

        from tfx_balance import ClassBalancer

        rng = np.random.default_rng(0)
        splits = {"train": glyphs(range(300), rng), "eval": glyphs(range(300, 360), rng)}
        example_gen = images.example_gen(root / "data", splits)
        balancer = ClassBalancer(
            example_gen.outputs["examples"], "label", per_class=None, feature_statistics=False
        )
        trainer = tfx.components.Trainer(
            examples=balancer.outputs["balanced_examples"],
            module_file=MODULE,
            train_args=tfx.proto.TrainArgs(num_steps=options.steps),
            eval_args=tfx.proto.EvalArgs(num_steps=300),
            custom_config={"side": SIDE},
        )
        local.run([example_gen, balancer, trainer], root)
        scores = local.scores_of(root)
        print(
            f"5-way 1-shot accuracy on 60 unseen classes: "
            f"{scores['before']:.3f} before training, {scores['after']:.3f} after"
        )


if __name__ == "__main__":
    main()
