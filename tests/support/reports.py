"""Runs `balance` on records, and opens the three small outputs."""

import dataclasses
import json
from pathlib import Path

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2, statistics_pb2

from tests.support.records import record, write_tfrecords
from tfx_balance import balance
from tfx_balance.reporting import table


@dataclasses.dataclass
class Reports:
    folder: Path

    @property
    def json(self):
        return json.loads((self.folder / "class_report/report.json").read_bytes())

    @property
    def html(self):
        return (self.folder / "class_report/report.html").read_text(encoding="utf-8")

    @property
    def rows(self):
        """The lines of the table for the terminal, with single spaces."""
        return [" ".join(line.split()) for line in table.render(self.json).splitlines()]

    @property
    def findings(self):
        """Made-up records often have a feature that tells the label. That finding has tests of its own."""
        found = (each for each in self.json["findings"] if each["kind"] != "label_given_away")
        return {(finding["split"], finding["kind"]): finding for finding in found}

    def statistics(self, split="train"):
        data = (self.folder / f"class_statistics/Split-{split}/FeatureStats.pb").read_bytes()
        return statistics_pb2.DatasetFeatureStatisticsList.FromString(data)

    def anomalies(self, split="train"):
        data = (self.folder / f"anomalies/Split-{split}/SchemaDiff.pb").read_bytes()
        return anomalies_pb2.Anomalies.FromString(data)


def report_on(folder, splits, label_key="label", previous=(), **arguments):
    """`splits` is a dict of lists of records, or one list for the split "train"."""
    paths = {}
    for name, records in (splits if isinstance(splits, dict) else {"train": splits}).items():
        paths[name] = folder / f"input/{name}.gz"
        write_tfrecords(paths[name], records)
    earlier = [each if isinstance(each, Path) else each.folder for each in previous]
    balance(paths, folder, label_key, previous=earlier, progress=False, **arguments)
    return Reports(folder)


def measured(counts, seed=0):
    """`signal` is the class's number, `noise` has wild outliers, and `colour` follows the class."""
    rng = np.random.default_rng(seed)
    return [
        record(
            label=label,
            signal=rng.normal(c, 0.1),
            noise=float(rng.standard_cauchy()),
            colour="red" if c else "blue",
        )
        for c, (label, count) in enumerate(counts.items())
        for _ in range(count)
    ]


def by_region():
    """No record is 'ill' in the south, and only three in the region that is missing."""
    counts = {("well", "north"): 300, ("well", "south"): 100, ("well", None): 27}
    counts |= {("ill", "north"): 100, ("ill", None): 3}
    pairs = [pair for pair, count in counts.items() for _ in range(count)]
    return [record(label=label, region=region, id=i) for i, (label, region) in enumerate(pairs)]


def with_label_sets():
    sets = [["A"]] * 60 + [["B"]] * 30 + [["A", "B"]] * 10 + [[]] * 5
    return [record(label=labels, id=i) for i, labels in enumerate(sets)]


def with_numbers():
    """With the edges 0, 2.5, 5 and 10, the middle bin is empty and the last is the largest."""
    return [
        record(label=number, id=i) for i, number in enumerate([1.0] * 20 + [7.5] * 59 + [10.0, float("nan")])
    ]
