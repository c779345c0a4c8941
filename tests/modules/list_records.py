"""A Trainer module that notes what one epoch holds."""

import json
import os

from tfx_balance import ClassSummary, Equal, balanced_input_fn


def run_fn(fn_args):
    steps = ClassSummary.load(fn_args.train_files).steps_per_epoch(Equal(4))
    batches = balanced_input_fn(fn_args.train_files, Equal(4)).take(steps).as_numpy_iterator()
    os.makedirs(fn_args.serving_model_dir)
    with open(f"{fn_args.model_run_dir}/ids.json", "w") as file:
        json.dump(sorted({int(i) for features, _ in batches for i in features["id"].ravel()}), file)
