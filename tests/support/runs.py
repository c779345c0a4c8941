"""Runs the engine without TFX or Beam, and opens what it wrote."""

import collections
import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

from tests.support.records import read_tfrecords, value, write_splits
from tfx_balance import engine
from tfx_balance.inputs.sources import Artifact, Sources
from tfx_balance.planning.settings import Settings
from tfx_balance.storage import files

FIXTURES = Path(__file__).parent.parent / "fixtures"
ROOT = FIXTURES.parent.parent


@dataclasses.dataclass
class Balanced:
    """`outputs` has TFX's artifacts, or whatever else has a `uri`."""

    outputs: dict

    @property
    def root(self):
        return self.outputs["balanced_examples"].uri

    def pattern(self, split="train"):
        return [f"{self.root}/Split-{split}/*"]

    def records(self, split="train"):
        folder = f"{self.root}/Split-{split}"
        return [each for entry in files.entries(folder) for each in read_tfrecords(f"{folder}/{entry.name}")]

    def values(self, name, split="train"):
        return [value(serialized, name) for serialized in self.records(split)]

    def counts(self, split="train"):
        return dict(collections.Counter(self.values("label", split)))

    @property
    def report(self):
        return json.loads(files.read(f"{self.outputs['class_report'].uri}/report.json"))


def examples_in(folder):
    return Balanced({"balanced_examples": SimpleNamespace(uri=str(folder))})


def without_beam(
    folder, splits, files=1, label_key="label", previous=(), runner=None, spans=None, **arguments
):
    """`splits` is a dict of lists of records, or one list for the split "train". `spans` has each one's span."""
    splits = splits if isinstance(splits, dict) else {"train": splits}
    shutil.rmtree(f"{folder}/input", ignore_errors=True)
    write_splits(f"{folder}/input", splits, files)
    inputs = [
        Artifact(
            f"{folder}/input",
            {name: sorted(map(str, Path(folder, "input", f"Split-{name}").iterdir()))},
            (spans or {}).get(name, 0),
        )
        for name in splits
    ]
    outputs = engine.Outputs(*(f"{folder}/{name}" for name in engine.Outputs._fields))
    engine.run(
        Settings(label_key, **{"feature_statistics": False, **arguments}),
        Sources.of_artifacts(inputs, label_key),
        outputs,
        previous=[earlier.root for earlier in previous],
        runner=runner,
    )
    return Balanced({name: SimpleNamespace(uri=uri) for name, uri in outputs._asdict().items()})


def split_of(result, name=None):
    """By record, or by a feature's value. Fails if one is in two splits."""
    found = {}
    for split in result.report["splits"]:
        for each in result.values(name, split) if name else result.records(split):
            assert found.setdefault(each, split) == split
    return found


def take(dataset, steps, feature="id"):
    """The feature and y of the first batches, as two arrays of shape (steps, batch size)."""
    features, y = next(iter(dataset.batch(steps)))
    return features[feature].numpy().reshape(y.shape), y.numpy()
