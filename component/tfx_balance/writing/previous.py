"""What earlier artifacts pass on to a run: where their units went, their classes, and their bins."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfx_balance import labels, randomness
from tfx_balance.arrays import Keys
from tfx_balance.artifact import ledgers, manifest, pooling
from tfx_balance.artifact.ledgers import Ledger, LedgerKind
from tfx_balance.artifact.manifest import Manifest
from tfx_balance.errors import BalanceError, arg
from tfx_balance.frozen import Purpose
from tfx_balance.planning.settings import GIVE_A_CUT, Role, Settings, with_role
from tfx_balance.planning.splits import NOT_PLACED
from tfx_balance.records.values import FeatureProfile, ValueType
from tfx_balance.strata import Strata
from tfx_balance.structs import Entries
from tfx_balance.writing.outcome import Turnover
from tfx_balance.writing.record_index import Records

PREVIOUS = arg("previous")
START_ANEW = f"leave out {PREVIOUS} to cut anew, and score no earlier model on the new splits"

# The features that a fingerprint leaves out. They follow from the keys, so they can differ from run to run.
LeftOut = frozenset[str]
# In a `LeftOut`, all derived values. No feature can have this name.
DERIVED = ""
# Gives the 128-bit key by which a ledger knows each record.
KeyOf = Callable[[Records], Keys]


def id_of(records: Records) -> Keys:
    return records.identity


def left_out_of_content(settings: Settings) -> LeftOut:
    return frozenset(name for name in (settings.label_key, settings.id_key, settings.weight_key) if name)


def left_out_of_units(settings: Settings) -> LeftOut | None:
    """What this run's ledger of records leaves out, or None if groups or ids alone make the units.

    Where equal records are separate observations, the label and the derived values tell them apart too.
    """
    if settings.group_key or (settings.separate_duplicates and settings.id_key):
        return None
    if settings.separate_duplicates:
        return frozenset(filter(None, [settings.weight_key]))
    return left_out_of_content(settings)


def has_derived_in_keys(settings: Settings) -> bool:
    return settings.separate_duplicates and settings.derive_fn is not None


class LedgerFile(NamedTuple):
    """One file of an earlier ledger. `folds` turns its numbers of splits or folds into this run's."""

    root: str
    ledger: Ledger
    number: int
    folds: list[int]

    @property
    def units(self) -> int:
        """About how many it has."""
        return self.ledger.files[self.number].size // ledgers.UNIT.itemsize

    def read(self) -> Entries:
        entries = self.ledger.read(self.root, self.number)
        entries["fold"] = np.array([*self.folds, NOT_PLACED])[entries["fold"]]
        return entries


@dataclasses.dataclass(frozen=True)
class Previous:
    """The earlier artifacts, as a run with these `settings` reads them.

    Attributes:
        artifacts: The root and the manifest of each that is not an ancestor of another. The last is the last run.
        ancestors: The digests of all earlier cuts.
        files: The files of the ledgers to hold to, by their kind and, for records, what they leave out.
        older_left_outs: Those sets of features that are not this run's.
        types: The type that each feature had in their input.
        transform: The digest of the Transform graph that encoded today's input, if one did.
    """

    artifacts: list[tuple[str, Manifest]]
    ancestors: list[str]
    files: dict[tuple[LedgerKind, LeftOut], list[LedgerFile]]
    older_left_outs: list[LeftOut]
    types: dict[str, ValueType]
    transform: str | None
    settings: Settings

    @classmethod
    def open(cls, roots: Sequence[str], settings: Settings, transform: str | None) -> "Previous":
        given = [(root.rstrip("/"), manifest.load(root.rstrip("/"))) for root in roots]
        types = {name: kind for _, stored in given for name, kind in stored.origin.types.items() if kind}
        if not settings.new_splits:
            return cls(given, [], {}, [], types, transform, settings)
        cuts = {_checked(root, stored, settings).digest: (root, stored) for root, stored in given}
        # A cut holds all placements of its ancestors.
        ancestors = {digest for _, stored in given if stored.units for digest in stored.units.ancestors}
        latest = [artifact for digest, artifact in cuts.items() if digest not in ancestors]

        files: dict[tuple[LedgerKind, LeftOut], list[LedgerFile]] = {}
        for root, stored in latest:
            assert stored.units
            names = stored.units.subsets
            folds = [*range(len(names))] if settings.fold else [*map(settings.new_splits.index, names)]
            # An id or a weight that was added to the records since then was in none of their fingerprints.
            added = left_out_of_content(settings).difference(stored.origin.types)
            if has_derived_in_keys(settings) and not stored.derived_in_keys:
                added |= {DERIVED}
            for ledger in stored.units.ledgers:
                left_out = added.union(ledger.left_out) if ledger.kind == "records" else frozenset()
                files.setdefault((ledger.kind, left_out), []).extend(
                    LedgerFile(root, ledger, number, folds)
                    for number, file in enumerate(ledger.files)
                    if file.size
                )
        older = [
            left_out
            for kind, left_out in files
            if kind == "records" and left_out != left_out_of_units(settings)
        ]
        return cls(
            latest,
            sorted(ancestors | cuts.keys()),
            files,
            sorted(older, key=sorted),
            types,
            transform,
            settings,
        )

    @property
    def last(self) -> Manifest | None:
        return self.artifacts[-1][1] if self.artifacts else None

    def strata(self, label_key: str) -> Strata | None:
        """Those of the last run, if it had the same label."""
        return self.last.strata if self.last and self.last.strata.label_key == label_key else None

    def ledger(self, kind: LedgerKind, left_out: LeftOut = frozenset()) -> list[LedgerFile]:
        return self.files.get((kind, left_out), [])

    def key_by(self, left_out: LeftOut) -> KeyOf:
        """The key in a ledger of records, which is this run's or an older one."""
        is_separate = self.settings.separate_duplicates
        older = self.older_left_outs.index(left_out) if left_out in self.older_left_outs else None

        def key_of(records: Records) -> Keys:
            key = (
                (records.identity if is_separate else records.content)
                if older is None
                else records.older[older]
            )
            return randomness.derive(key, Purpose.COPIES, records.copy) if is_separate else key

        return key_of

    @property
    def has_format_2_groups(self) -> bool:
        return any(file.ledger.format_2_keys for file in self.ledger("groups"))

    @property
    def ledger_bytes(self) -> int:
        return sum(file.units for ledger in self.files.values() for file in ledger) * ledgers.UNIT.itemsize

    @property
    def largest_ledger(self) -> int:
        """About how many units it has."""
        return max((sum(file.units for file in ledger) for ledger in self.files.values()), default=0)

    def change_of_form(
        self, features: Mapping[str, FeatureProfile], source_types: Mapping[str, str]
    ) -> str | None:
        """What has changed that changes the content of every record, for a message.

        A feature without any value has no type, so an empty column is no change.
        """
        for _, stored in self.artifacts:
            if stored.origin.transform != self.transform:
                return "the Transform graph has changed"
            if stored.derived_in_keys and not has_derived_in_keys(self.settings):
                return f"{arg('derive_fn')} was dropped"
            assert stored.units
            then, now = stored.origin.types, {name: profile.type for name, profile in features.items()}
            counted = {
                name for name in then if any(name not in each.left_out for each in stored.units.ledgers)
            }
            changes = {
                "added": [
                    name for name in now.keys() - then - left_out_of_content(self.settings) if now[name]
                ],
                "dropped": [name for name in counted - now.keys() if then[name]],
                "retyped": [
                    name
                    for name in counted & now.keys()
                    if len({then[name], now[name]} - {None}) > 1 or _retyped(name, stored, source_types)
                ],
            }
            if found := [
                f"{labels.listed(sorted(names))} was {how}" for how, names in changes.items() if names
            ]:
                return "the feature " + " and ".join(found)
        return None

    def check_keys(
        self, argument: str, names: list[str], units: Turnover, source_types: Mapping[str, str]
    ) -> None:
        """Refuses ids or groups that may be the old ones in a new spelling, as a date is once it has been to CSV."""
        for _, stored in self.artifacts if units.gone and units.new else ():
            for name in names:
                if change := _retyped(name, stored, source_types):
                    raise BalanceError(
                        f"{units.gone:,} {units.kind} of the last run are gone and {units.new:,} are new, and "
                        f"{arg(argument, name)} has changed its type {change} since {PREVIOUS}. The new ones may be "
                        "the old ones in another spelling. Give the column its earlier type. If the values are the "
                        f"same in both, run once on the last run's data in the new type. Or else {START_ANEW}."
                    )

    def check_given_splits(self, sketch: Entries, splits: list[str]) -> None:
        """Refuses given splits that move records out of the splits that `previous` cut for them."""
        for root, stored in () if self.settings.new_splits else self.artifacts:
            today = pooling.Sketch(sketch, splits, self.settings.id_key)
            if stored.units and (
                not stored.sketch or pooling.clash([pooling.Sketch.of(root, stored), today])
            ):
                raise BalanceError(
                    f"{PREVIOUS} is {root}, which cut new splits, and this run keeps those of its input, which do "
                    f"not agree with them. Give {GIVE_A_CUT} as then, or {START_ANEW}."
                )


def _retyped(name: str, stored: Manifest, source_types: Mapping[str, str]) -> str | None:
    """How a column's type in the source has changed, if that can change its spelling and the artifact says so."""
    if stored.source_types is None:
        return None
    then, now = (types.get(name, "plain numbers or text") for types in (stored.source_types, source_types))
    return f"from {then} to {now}" if then != now else None


def _checked(root: str, stored: Manifest, settings: Settings) -> ledgers.Units:
    if (cut := stored.units) is None:
        raise BalanceError(
            f"{PREVIOUS} is {root}, which does not say where its records went: it kept its input's splits, or has "
            f"format 1. Give {PREVIOUS} the output of the ClassBalancer that cut the splits, or {START_ANEW}."
        )
    then = {name: getattr(cut, name) for name in with_role(Role.AS_PREVIOUS)}
    # Ids may be added on any day, but not changed or dropped.
    for name, value in (then | ({"id_key": cut.id_key} if cut.id_key else {})).items():
        if value != (now := getattr(settings, name)):
            raise BalanceError(
                f"{PREVIOUS} is {root}, which was cut with {arg(name, value)}, and this run has {arg(name, now)}. "
                f"Pass the same arguments as then, or {START_ANEW}."
            )
    if set(cut.subsets) != set(settings.new_splits):
        raise BalanceError(
            f"{PREVIOUS} is {root}, which was cut into {labels.listed(cut.subsets)}, and this run cuts "
            f"{labels.listed(settings.new_splits)}. Pass the same arguments as then, or {START_ANEW}."
        )
    return cut
