"""Earlier artifacts whose placements hold."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import labels, structs
from tfx_balance.arrays import Indices, Mask
from tfx_balance.artifact import layout, manifest
from tfx_balance.artifact.manifest import UNIT, StoredFile, Units
from tfx_balance.errors import BalanceError
from tfx_balance.planning.settings import Settings
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.structs import Entries
from tfx_balance.writing import respelling
from tfx_balance.writing.respelling import Artifact
from tfx_balance.writing.runners import Runner

_START_ANEW = "Pass the same arguments as then, or leave out previous to cut anew and retrain from the start."


class UnitsFile(NamedTuple):
    """`portions` turns the file's portion numbers into this run's."""

    path: str
    stored: StoredFile
    portions: list[int]

    @property
    def units(self) -> int:
        return self.stored.size // UNIT.itemsize

    def read(self) -> Entries:
        units = np.frombuffer(manifest.read_file(self.path, self.stored), UNIT).copy()
        units["portion"] = np.array(self.portions)[units["portion"]]
        return units


@dataclasses.dataclass(frozen=True)
class Previous:
    """The files that say where units went, the digests of all earlier cuts, and the latest cuts."""

    files: list[UnitsFile]
    ancestors: list[str]
    latest: list[Artifact]

    @classmethod
    def open(cls, roots: Sequence[str], settings: Settings) -> "Previous":
        cuts: dict[str, tuple[Artifact, Units]] = {}
        for root in sorted(root.rstrip("/") for root in roots):
            stored = manifest.load(root, splits=())
            units = _checked_units(root, stored, settings)
            cuts[units.digest] = Artifact(root, stored), units
        # A cut holds all placements of its ancestors.
        ancestors = {digest for _, units in cuts.values() for digest in units.ancestors}
        latest = [cuts[digest] for digest in sorted(cuts.keys() - ancestors)]
        found = [
            UnitsFile(layout.units_path(artifact.root, number), file, _numbers(units, settings))
            for artifact, units in latest
            for number, file in enumerate(units.files)
        ]
        return cls(found, sorted(ancestors | cuts.keys()), [artifact for artifact, _ in latest])

    def edges(self, label_key: str) -> list[float]:
        """Those of the earlier bins of this label."""
        earlier = (each.manifest.strata for each in self.latest)
        return next((strata.edges for strata in earlier if strata.label_key == label_key), [])

    def check_found(self, today: Artifact, units: int, held: int, runner: Runner) -> None:
        """Refuses a run that may be cutting the old records anew, because their content looks different now."""
        expected = min(units, sum(file.units for file in self.files))
        for each in self.latest:
            respelling.check(each, today, held, expected, runner)


def _checked_units(root: str, stored: manifest.Manifest, settings: Settings) -> Units:
    if stored.version == 1:
        raise BalanceError(
            f"previous is {root}, which has format 1 and does not say where its records went. Leave out previous "
            "for one run, and score no earlier model on that run's splits."
        )
    if (units := stored.units) is None:
        raise BalanceError(
            f"previous is {root}, which kept its input's splits and cut none. Give previous the output of the "
            "ClassBalancer that has split_ratios or fold."
        )
    for name in ("group_key", "time_key", "separate_duplicates", "fold"):
        if (then := getattr(units, name)) != (now := getattr(settings, name)):
            raise BalanceError(
                f"previous is {root}, which was cut with {name}={then!r}, and this run has {name}={now!r}. "
                + _START_ANEW
            )
    if set(units.portions) != set(settings.new_splits):
        raise BalanceError(
            f"previous is {root}, which was cut into {labels.listed(units.portions)}, and this run cuts "
            f"{labels.listed(settings.new_splits)}. {_START_ANEW}"
        )
    return units


def _numbers(units: Units, settings: Settings) -> list[int]:
    if units.fold:
        return list(range(len(units.portions)))
    return [settings.new_splits.index(name) for name in units.portions]


def agreed(portions: Indices, opens: Mask) -> Indices:
    """For each entry of runs that are one unit each: the portion that any of them has, or `NOT_PLACED`."""
    placed = structs.over_runs(np.maximum, portions, opens)
    if ((portions != NOT_PLACED) & (portions != placed)).any():
        raise BalanceError(
            "The artifacts in previous put one unit into different splits, so they cannot all hold. "
            "Give previous only the latest of them."
        )
    return placed
