"""Findings: what may be wrong with the labels and the splits."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tensorflow_metadata.proto.v0 import anomalies_pb2

from tfx_balance import labels
from tfx_balance.arrays import Array, Indices, Mask
from tfx_balance.errors import arg, spelt
from tfx_balance.labels import StratumName
from tfx_balance.planning.plan import LABELLED, UNLABELLED
from tfx_balance.planning.settings import Settings
from tfx_balance.reporting.names import Names, has_own_strata, percent, points
from tfx_balance.reporting.shares import WIDE_GAP, Mix, TwoRuns, changed_shares, recall_margin, scored_records
from tfx_balance.reporting.statistics import main_split, suspects_of
from tfx_balance.writing.outcome import Outcome

# With fewer records, a recall may be off by about 15 points or more.
_FEW_TO_EVALUATE = 50
FEW_IN_COMBINATION = 10
_MANY_REPEATS = 100
_FAR_FROM_STRATUM = 0.15
_HARDLY_ANY = 0.05
# Rounding alone can put a split this many records off its ratio.
_FEW_RECORDS = 10

# By what factor a share must differ to matter. Between runs it is lower, since a small shift spoils calibration.
_BETWEEN_SPLITS, _BETWEEN_RUNS = 1.5, 1.2

# Empty combinations can number classes times values, which is far more than there are records.
_MOST_EMPTY_NAMED = 1_000
_MOST_SPLITS_NAMED = 3
_MOST_LABELS_NAMED = 5

_Info = anomalies_pb2.AnomalyInfo


class _Kind(NamedTuple):
    """A kind of finding. If this run cut the splits itself, `advice_if_cut` replaces `advice`.

    Attributes:
        costs_blessing: Whether it is an anomaly. One that may be just as the user meant it is only shown.
    """

    title: str
    nearest_anomaly: int
    advice: str
    advice_if_cut: str | None = None
    costs_blessing: bool = True


# The gravest come first: leaks, then changes in the data, then scores that say little, and then the rest.
KINDS = {
    "identical_records": _Kind(
        "Identical records in two splits",
        _Info.UNKNOWN_TYPE,
        f"Scores may be too good. Remove duplicates upstream, or cut new splits with {arg('split_ratios')}, which "
        f"keeps them together unless {arg('separate_duplicates')} is set.",
    ),
    "few_returned": _Kind(
        "Hardly anything of the last run came back",
        _Info.UNKNOWN_TYPE,
        "If values are now made or spelt in another way, as times may be, what was trained on may be evaluated on. "
        "If this is simply new data, nothing is wrong.",
    ),
    "times_overlap": _Kind(
        "Splits overlap in time",
        _Info.UNKNOWN_TYPE,
        f"Scores may be too good for the future. Cut the splits by time, with {arg('split_times')}.",
    ),
    "past_cut": _Kind(
        "Records later than their split's end",
        _Info.UNKNOWN_TYPE,
        "A group goes by its earliest time. If the model must see nothing from the next split's period, cut with "
        f"{arg('split_times')}.",
    ),
    "label_derived": _Kind(
        "Features that the label was made from",
        _Info.UNKNOWN_TYPE,
        "They can give the label away. Drop them from a table before training. If one is known at the time of "
        "prediction, a reader gives it when the feature spec names it.",
        costs_blessing=False,
    ),
    "label_given_away": _Kind(
        "Feature that gives the label away",
        _Info.UNKNOWN_TYPE,
        "Unless it is known at the time of prediction, scores will be too good. Leave it out of the model. A number "
        f"that only counts the rows belongs in {arg('id_key')}, or in no column.",
        costs_blessing=False,
    ),
    "unnamed_group": _Kind(
        "Column that looks like a group",
        _Info.UNKNOWN_TYPE,
        "If it names a patient, a user or the like, and the model will meet new ones, scores will be too good. "
        f"Then cut with {arg('group_key')}, which keeps each of them in one split.",
        costs_blessing=False,
    ),
    "share_changed": _Kind(
        "Class shares changed since the last run",
        _Info.COMPARATOR_L_INFTY_HIGH,
        "Check the labelling and any sampling upstream. If the change is real, thresholds and probabilities that "
        "were fitted to the last run no longer hold.",
    ),
    "label_conflicts": _Kind(
        "Equal records with different labels",
        _Info.UNKNOWN_TYPE,
        "No model can get all of these right. Correct the labels, unless the features cannot tell the classes apart.",
    ),
    "class_missing": _Kind(
        "Class missing from a split",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        f"Cut stratified splits with {arg('split_ratios')}, or collect more records of the class.",
        "The class has too few records, groups or times to reach every split. Collect more, or cut fewer splits.",
    ),
    "class_too_small": _Kind(
        "Class too small to evaluate",
        _Info.FEATURE_TYPE_LOW_NUMBER_PRESENT,
        f"Treat its scores as rough. Give this split a larger ratio, or use {arg('fold')} to cross-validate.",
    ),
    "shares_differ": _Kind(
        "Class shares differ between splits",
        _Info.COMPARATOR_L_INFTY_HIGH,
        "Compare scores class by class. If the splits were meant to have the same mix, cut new ones with "
        f"{arg('split_ratios')}.",
        "Compare scores class by class. Tiny classes, large groups or cuts by time can skew even new splits.",
    ),
    "split_size": _Kind(
        "Split far from its ratio",
        _Info.DATASET_LOW_NUM_EXAMPLES,
        f"A cut divides no group, no set of copies and no run of equal times, and {arg('previous')} keeps what was "
        "trained on out of the other splits. Look for a few very large ones, or for ids that are given out anew.",
    ),
    "unused_ignore_labels": _Kind(
        "Ignored label that no record has",
        _Info.UNKNOWN_TYPE,
        f"Check its spelling in {arg('ignore_labels')}. The label that was meant may now be a class.",
    ),
    "tied_elsewhere": _Kind(
        "Records tied to another split",
        _Info.DATASET_LOW_NUM_EXAMPLES,
        "Keeping them would break the order of time, divide a group, or score a model on what it was trained on. If a "
        f"group may be in two periods, leave out {arg('group_key')}.",
    ),
    "bin_empty": _Kind(
        "Empty bin",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        "Balancing passes over an empty bin. Use fewer bins, or give edges that follow the data.",
    ),
    "combination_empty": _Kind(
        "Label never seen with an attribute value",
        _Info.FEATURE_TYPE_LOW_UNIQUE,
        "Balancing cannot fill a combination that has no record. Collect some, or merge rare values upstream.",
    ),
    "combination_tiny": _Kind(
        "Label seldom seen with an attribute value",
        _Info.FEATURE_TYPE_LOW_NUMBER_PRESENT,
        "A few records stand for the whole combination. Merge rare values upstream, or use fewer attributes.",
    ),
    "many_repeats": _Kind(
        "Class repeated very many times",
        _Info.DATASET_HIGH_NUM_EXAMPLES,
        "A model can learn these records by heart. Augment them, or try Tempered(batch_size, 0.5).",
    ),
    "sample_drift": _Kind(
        "Kept records differ from their class",
        _Info.COMPARATOR_JENSEN_SHANNON_DIVERGENCE_HIGH,
        f"Keep more of them, through {arg('per_class')} or {arg('keep')}.",
    ),
    "fewer_written": _Kind(
        "Largest classes written only in part",
        _Info.DATASET_LOW_NUM_EXAMPLES,
        "The pools keep every record, so balanced_input_fn draws from all of them. To have them all in the "
        f"split's own files too, pass {arg('per_class', None)} or {arg('per_class', 'max')}.",
    ),
    "unlabelled": _Kind(
        "Unlabelled records",
        _Info.FEATURE_TYPE_LOW_FRACTION_PRESENT,
        "Balanced splits and the readers leave them out. Label them upstream if that is not intended.",
    ),
}


@dataclasses.dataclass
class Finding:
    """`labels` has the classes or strata concerned, the worst first."""

    kind: str
    split: str
    title: str
    message: str
    advice: str
    labels: list[StratumName]


def find(outcome: Outcome, settings: Settings) -> list[Finding]:
    """At most one of each kind for each split, the gravest first. Those about all the data go to the main split."""
    finder, gravity = _Finder(outcome, settings), list(KINDS)
    found = []
    for split, name in enumerate(outcome.plan.splits):
        for fact in finder.facts(split):
            kind = KINDS[fact.kind]
            advice = (outcome.units is not None and kind.advice_if_cut) or kind.advice
            found.append(Finding(fact.kind, name, kind.title, fact.message, spelt(advice), list(fact.names)))
    return sorted(found, key=lambda finding: gravity.index(finding.kind))


class _Fact(NamedTuple):
    kind: str
    message: str
    names: Sequence[StratumName] = ()


class _Finder:
    def __init__(self, outcome: Outcome, settings: Settings) -> None:
        self._outcome, self._settings = outcome, settings
        self._names = Names.of(outcome.plan.strata, outcome.class_names)
        self._comparisons = {each.split: each.comparison for each in outcome.sampled if each.comparison}
        self._plan, self._strata = outcome.plan, outcome.plan.strata
        self._main, self._totals = main_split(outcome.plan), outcome.plan.label_totals.sum(axis=0)
        self._class_word = {"classes": "classes", "bins": "bins", "multi_label": "labels"}[self._strata.task]
        self._stratum_word = "strata" if has_own_strata(self._strata) else self._class_word
        # Each pair of splits is reported once, and on the side that is evaluated.
        self._shared: dict[int, dict[int, int]] = collections.defaultdict(dict)
        for (split, other), count in sorted(outcome.shared_records.items()):
            if count and split != self._main and (other == self._main or other < split):
                self._shared[split][other] = count
        self._overlapping: dict[int, list[str]] = collections.defaultdict(list)
        for pair in outcome.overlapping_times:
            other, split = pair[::-1] if pair[1] == self._main else pair
            self._overlapping[split].append(outcome.plan.splits[other])

    def facts(self, split: int) -> Iterator[_Fact]:
        name = f"'{self._plan.splits[split]}'"
        yield from self._of_input() if split == self._main else self._against_main(split, name)
        for check in (self._leaks, self._missing, self._combinations, self._balancing):
            yield from check(split, name)

    def _of_input(self) -> Iterator[_Fact]:
        outcome, units = self._outcome, self._outcome.units
        if runs := TwoRuns.of(self._plan, outcome.previous):
            changed = changed_shares(runs.before, runs.now, _BETWEEN_RUNS)
            before, now = runs.before.shares, runs.now.shares
            yield from self._naming(
                "share_changed",
                f"These {self._class_word} have another share than in the last run",
                _at(runs.labels, changed),
                [f"from {percent(before[i])} to {percent(now[i])}" for i in changed[:_MOST_LABELS_NAMED]],
            )
        if units and units.new and units.held < _HARDLY_ANY * (units.held + units.gone):
            yield _Fact(
                "few_returned",
                f"Only {units.held:,} of the {units.held + units.new:,} {units.kind} were in an earlier run, and "
                f"{units.gone:,} of the last run's are gone.",
            )
        if sources := outcome.label_sources:
            yield _Fact(
                "label_derived",
                f"The label was derived from {labels.listed(sources)}, so the default feature spec leaves those out.",
            )
        if found := suspects_of(outcome):
            ways = {"by its values": found.labels, "by having a value or not": found.marks}
            if told := [f"{labels.listed(names)}, {way}" for way, names in ways.items() if names]:
                yield _Fact("label_given_away", f"One feature alone tells the label: {'; '.join(told)}.")
            if found.groups and not self._settings.group_key:
                yield _Fact(
                    "unnamed_group",
                    f"Records that share a value of {labels.listed(found.groups)} also tend to share their label.",
                )
        if conflicts := outcome.label_conflicts:
            yield _Fact("label_conflicts", f"{conflicts:,} records equal another in all but their label.")
        if unused := outcome.unused_ignore_labels:
            yield _Fact(
                "unused_ignore_labels",
                f"No record has these ignored labels: {labels.listed(unused)}.",
                unused,
            )
        if tied := outcome.tied_elsewhere:
            yield _Fact(
                "tied_elsewhere",
                f"{tied:,} of the records are left out, because their time belongs to one split, and their group "
                "or an earlier run ties them to another.",
            )

    def _against_main(self, split: int, name: str) -> Iterator[_Fact]:
        plan, classes = self._plan, self._strata.labels
        scored = scored_records(plan, split)
        small = _ascending(scored, (scored > 0) & (scored < _FEW_TO_EVALUATE))
        fewest = scored[small[:_MOST_LABELS_NAMED]]
        yield from self._naming(
            "class_too_small",
            f"Split {name} has too few records of these {self._class_word} to measure their recall",
            _at(classes, small),
            [
                f"{points(margin)} points, from {count} record{'s' * (count > 1)}"
                for margin, count in zip(recall_margin(fewest), fewest.tolist(), strict=True)
            ],
        )
        sizes = plan.natural.sum(axis=1)
        if (
            (ratios := self._outcome.ratios)
            and (off := abs(sizes[split] - ratios[split] * sizes.sum())) >= _FEW_RECORDS
            and (off > WIDE_GAP * sizes.sum() or off > ratios[split] * sizes.sum() / 2)
        ):
            share, ratio = percent(sizes[split] / sizes.sum()), percent(ratios[split])
            yield _Fact("split_size", f"Split {name} has {share} of the records, where its ratio is {ratio}.")
        ours, main = Mix.of(plan, split), Mix.of(plan, self._main)
        differing = changed_shares(ours, main, _BETWEEN_SPLITS)
        yield from self._naming(
            "shares_differ",
            f"Before balancing, these {self._class_word} have another share in split {name} "
            f"than in '{plan.splits[self._main]}'",
            _at(classes, differing),
            [
                f"{percent(ours.shares[i])} against {percent(main.shares[i])}"
                for i in differing[:_MOST_LABELS_NAMED]
            ],
        )

    def _leaks(self, split: int, name: str) -> Iterator[_Fact]:
        splits = self._plan.splits
        if shared := sorted(self._shared[split].items(), key=lambda item: -item[1]):
            (other, count), *rest = shared
            text = f"Split {name} shares {count:,} of its records with '{splits[other]}'"
            text += "".join(f", {n:,} with '{splits[s]}'" for s, n in rest[: _MOST_SPLITS_NAMED - 1])
            if len(shared) > _MOST_SPLITS_NAMED:
                text += f", and some with {len(shared) - _MOST_SPLITS_NAMED:,} more splits"
            if uncompared := self._outcome.uncompared:
                text += (
                    f", apart from {labels.listed(uncompared)}, which the splits do not all have in one type"
                )
            yield _Fact("identical_records", f"{text}.")
        if others := labels.listed(self._overlapping[split], _MOST_SPLITS_NAMED):
            yield _Fact("times_overlap", f"The times in split {name} overlap or precede those in {others}.")
        if self._outcome.past_cut is not None and (late := self._outcome.past_cut[split]):
            yield _Fact("past_cut", f"{late:,} of the records in split {name} lie past its cut in time.")

    def _missing(self, split: int, name: str) -> Iterator[_Fact]:
        plan = self._plan
        yield from self._naming(
            "bin_empty" if self._strata.task == "bins" else "class_missing",
            f"Split {name} has no record of these {self._class_word}",
            _at(self._strata.labels, _ascending(-self._totals, plan.label_totals[split] == 0)),
        )
        if unlabelled := plan.natural[split, UNLABELLED]:
            records = plan.natural[split].sum()
            yield _Fact(
                "unlabelled", f"{unlabelled:,} of the {records:,} records in split {name} have no label."
            )

    def _combinations(self, split: int, name: str) -> Iterator[_Fact]:
        """A combination is a class of the split with attribute values that some record of any split has."""
        strata, natural = self._strata, self._plan.natural[split, LABELLED]
        if not strata.attributes:
            return
        these = f"these combinations of {labels.listed([strata.label_key, *strata.attributes])}"
        classes = [strata.labels[i] for i in np.flatnonzero(self._plan.label_totals[split])]
        values, present = dict.fromkeys(strata.values), set(_at(strata.names, np.flatnonzero(natural)))
        empty = ((label, *each) for label in classes for each in values if (label, *each) not in present)
        yield from self._naming(
            "combination_empty",
            f"Split {name} has no record of {these}",
            list(itertools.islice(empty, _MOST_EMPTY_NAMED)),
            total=len(classes) * len(values) - len(present),
        )
        yield from self._naming(
            "combination_tiny",
            f"Split {name} has fewer than {FEW_IN_COMBINATION} records of {these}",
            _at(strata.names, _ascending(natural, (natural > 0) & (natural < FEW_IN_COMBINATION))),
        )

    def _balancing(self, split: int, name: str) -> Iterator[_Fact]:
        names, word = self._strata.names, self._stratum_word
        kept, written = self._plan.kept[split, LABELLED], self._plan.written[split, LABELLED]
        repeats = written / np.maximum(kept, 1)
        many = _ascending(-repeats, repeats >= _MANY_REPEATS)
        yield from self._naming(
            "many_repeats",
            f"Split {name} holds each record of these {word} many times",
            _at(names, many),
            [f"{repeats[i]:,.0f} times" for i in many[:_MOST_LABELS_NAMED]],
        )
        yield from self._naming(
            "fewer_written",
            f"To limit the growth of split {name}, the run wrote {written.max():,} records of each, where these "
            f"{word} have up to {kept.max():,}",
            _at(names, _ascending(-kept, written < kept)),
        )
        pools = self._comparisons[split].of_pool if split in self._comparisons else {}
        worst = {stratum: max(found, key=lambda d: d.value) for stratum, found in pools.items() if found}
        far = sorted((s for s in worst if worst[s].value > _FAR_FROM_STRATUM), key=lambda s: -worst[s].value)
        yield from self._naming(
            "sample_drift",
            f"In split {name}, the kept records of these {word} differ from all their records",
            [names[s] for s in far],
            [f"by {worst[s].value:.2f} in {labels.quoted(worst[s].feature)}" for s in far],
        )

    def _naming(
        self, kind: str, text: str, names: Sequence[StratumName], details: Sequence[str] = (), total: int = 0
    ) -> Iterator[_Fact]:
        """A fact about these classes or strata, if there are any. `total` counts them, if not all are given."""
        if names:
            first = [self._names.quoted(name) for name in names[:_MOST_LABELS_NAMED]]
            if details:
                first = [f"{name} ({detail})" for name, detail in zip(first, details, strict=False)]
            listed = labels.listed(first, _MOST_LABELS_NAMED, quote=str, total=total or len(names))
            yield _Fact(kind, f"{text}: {listed}.", names)


def _ascending(values: Array, chosen: Mask) -> Indices:
    """The chosen positions, in the order of their values."""
    positions = np.flatnonzero(chosen)
    return positions[np.argsort(values[positions], kind="stable")]


def _at(names: Sequence[StratumName], positions: Indices) -> list[StratumName]:
    return [names[i] for i in positions.tolist()]
