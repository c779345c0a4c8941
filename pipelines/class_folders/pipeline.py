"""Trains on image folders, one for each class: stratified splits, balanced batches, and augmentation."""

from pathlib import Path

import numpy as np

from pipelines import local

MODULE = str(Path(__file__).with_name("module.py"))


def write_digits(folder: Path) -> Path:
    """Writes scikit-learn's 8x8 digits (E. Alpaydin and C. Kaynak, UCI) as PNG files, with a long tail."""
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit in range(10):
        (folder / str(digit)).mkdir(parents=True)
        for i, pixels in enumerate(digits.images[digits.target == digit][: round(170 * 0.8**digit)]):
            Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / str(digit) / f"{i:03d}.png")
    return folder


def main() -> None:
    parser = local.parser(__doc__, "class_folders")
    parser.add_argument(
        "folder", type=Path, nargs="?", help="holds a folder of images for each class (default: digits)"
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--size", type=int, default=24, help="images are resized to this many pixels a side")
    options = parser.parse_args()
    with local.new_run(options.output) as root:
        from tfx import v1 as tfx

        from tfx_balance import ClassBalancer, ClassFolderExampleGen

        example_gen = ClassFolderExampleGen((options.folder or write_digits(root / "digits")).resolve())
        balancer = ClassBalancer(
            examples=example_gen.outputs["examples"],
            label_key="label",
            split_ratios={"train": 3, "eval": 1},
            # Images are large, so store each once and balance only the batches.
            per_class=None,
        )
        trainer = tfx.components.Trainer(
            examples=balancer.outputs["balanced_examples"],
            module_file=MODULE,
            train_args=tfx.proto.TrainArgs(num_steps=options.steps),
            custom_config={"size": options.size},
        )
        local.run([example_gen, balancer, trainer], root)

        recalls = local.scores_of(root)
        for label, recall in recalls.items():
            print(f"recall of {label!r}: {recall:.3f}")
        print(f"balanced accuracy on the eval split: {np.mean(list(recalls.values())):.3f}")


if __name__ == "__main__":
    main()
