"""The whole cut in plain Python, one record at a time, to test the writer against.

It shares only the fingerprints and the random keys with the package. A row is a dict of features, and its class is
in "label". Groups are cut here by time only, and strata are simply the classes.

A *fold* here is any of the pieces that the input is cut into: a split, or with `fold=(i, k)` one of the k folds.
"""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from fractions import Fraction

import pyarrow as pa
import xxhash

from tests.support.records import record
from tfx_balance import labels, randomness
from tfx_balance.records import decoding, fingerprints

# What a random key is for. Stored artifacts depend on these numbers.
CLASS_KEY, CUT_ORDER, POOL_ORDER, COPIES = 0, 1, 2, 4

# The fewest records of a unit in each tier.
TIERS = [16, 2, 1]


@dataclasses.dataclass
class Arguments:
    """Those of `balance`, under the same names."""

    seed: int = 0
    split_ratios: dict | None = None
    split_times: dict | None = None
    fold: tuple | None = None
    id_key: str | None = None
    group_key: str | None = None
    time_key: str | None = None
    separate_duplicates: bool = False

    @property
    def splits(self):
        """By fold, the name of its split."""
        if self.fold:
            return ["eval" if number == self.fold[0] else "train" for number in range(self.fold[1])]
        return list(self.split_ratios or self.split_times)

    @property
    def ratios(self):
        return list(self.split_ratios.values()) if self.split_ratios else [1] * len(self.splits)


@dataclasses.dataclass
class Record:
    """`identity` is the hash of its id or else of all its features, and `unit` the key of its unit."""

    row: dict
    span: int
    content: tuple
    identity: tuple
    copy: int = 0
    unit: object = None
    held: int | None = None
    fold: int | None = None

    @property
    def label(self):
        return self.row["label"]


@dataclasses.dataclass
class History:
    """What `previous` knows: the fold of each id and of each unit that was ever placed."""

    ids: dict = dataclasses.field(default_factory=dict)
    units: dict = dataclasses.field(default_factory=dict)


def cut(spans, arguments, history):
    """Returns the rows of each pair of split and label, in order of rank, and adds this run to `history`."""
    records = read(spans, arguments)
    records = latest_versions(records, arguments) if arguments.id_key else with_copy_numbers(records)

    for each in records:
        each.unit = unit_key(each, arguments)
    units = list(group_by(records, lambda each: each.unit).values())

    for unit in units:
        hold(unit, history, arguments)

    if arguments.time_key:
        range_of = given_ranges(arguments) if arguments.split_times else ranges_by_ratio(units, arguments)
        records = cut_by_time(units, range_of, arguments)
    else:
        cut_by_class([unit for unit in units if unit[0].fold is None], records, arguments)

    for each in itertools.chain(*units):
        remember(each, history, arguments)
    return pools(records, arguments)


def read(spans, arguments):
    records, keys = [], {"label", arguments.id_key}
    for span, rows in enumerate(spans):
        decoded = decoding.decode_values(pa.array([record(**row) for row in rows], pa.large_binary()), "rows")
        terms = fingerprints.terms_of(decoded, "label", False, keys)
        for row, content, whole in zip(rows, terms.without(keys).T, terms.without(()).T, strict=True):
            identity = id_hash(row[arguments.id_key]) if arguments.id_key else tuple(whole.tolist())
            records.append(Record(row, span, tuple(content.tolist()), identity))
    return records


def id_hash(value):
    digest = xxhash.xxh3_128_digest(str(value).encode())
    return int.from_bytes(digest[:8], "little"), int.from_bytes(digest[8:], "little")


def latest_versions(records, arguments):
    """Of the records with one id, that of the latest span stays, or else that of the latest time."""
    return [
        max(versions, key=lambda each: (each.span, each.row.get(arguments.time_key, 0)))
        for versions in group_by(records, lambda each: each.identity).values()
    ]


def with_copy_numbers(records):
    for copies in group_by(records, lambda each: each.identity).values():
        for number, each in enumerate(copies):
            each.copy = number
    return records


def unit_key(each, arguments):
    if arguments.group_key:
        return each.row[arguments.group_key]
    if not arguments.separate_duplicates:
        return each.content
    if arguments.id_key:
        return each.identity
    return tuple(derive(half, COPIES, each.copy) for half in each.identity)


def hold(unit, history, arguments):
    """A unit goes to the safest fold that it, or the id of any of its records, was in."""
    for each in unit:
        each.held = safest([history.ids.get(each.identity), history.units.get(each.unit)], arguments)
    place(unit, safest([each.held for each in unit], arguments))


def remember(each, history, arguments):
    history.units[each.unit] = each.fold
    if arguments.id_key:
        history.ids[each.identity] = each.fold


def safest(folds, arguments):
    """One of "train" if there is one. Or else the earliest in a cut by time, and the largest in any other."""

    def second(fold):
        if arguments.split_times:
            start = list(arguments.split_times.values())[fold][0]
            return -math.inf if start is None else start
        return fold if arguments.time_key else -arguments.ratios[fold]

    return min(
        (fold for fold in folds if fold is not None),
        key=lambda fold: (arguments.splits[fold] != "train", second(fold), fold),
        default=None,
    )


def given_ranges(arguments):
    def range_of(time):
        for fold, (start, end) in enumerate(arguments.split_times.values()):
            if (start is None or start <= time) and (end is None or time < end):
                return fold
        return None

    return range_of


def ranges_by_ratio(units, arguments):
    """The folds take their shares in order of time. Units that begin together go where their middle is."""
    starts = [min(each.row[arguments.time_key] for each in unit) for unit in units]
    times = sorted(start for start, unit in zip(starts, units, strict=True) for _ in unit)
    last = max(each.row[arguments.time_key] for unit in units for each in unit)
    held = [
        (unit[0].fold, start) for start, unit in zip(starts, units, strict=True) if unit[0].fold is not None
    ]
    cuts = []
    for fold, end in enumerate([*itertools.accumulate(targets(len(times), 0, arguments))][:-1]):
        time = times[end] if end < len(times) else None
        cut = last + 1 if time is None else time + (end > times.index(time) + times.count(time) / 2)
        # No cut goes back past where it was.
        after_earlier = max((start + 1 for own, start in held if own <= fold), default=-math.inf)
        first_later = min((start for own, start in held if own > fold), default=math.inf)
        cuts.append(max(cut, min(after_earlier, first_later)))
    return lambda time: sum(cut <= time for cut in cuts)


def cut_by_time(units, range_of, arguments):
    """A unit goes by its earliest time in any range, but never to a later fold. Returns the records that stay."""
    kept = []
    for unit in units:
        own = [
            range_of(each.row[arguments.time_key])
            for each in sorted(unit, key=lambda e: e.row[arguments.time_key])
        ]
        place(unit, safest([unit[0].fold, next((fold for fold in own if fold is not None), None)], arguments))
        for each in unit:
            is_in_range = each.fold is not None and each.fold == range_of(each.row[arguments.time_key])
            goes_along = not arguments.split_times and (arguments.group_key or each.held is None)
            kept += [each] if is_in_range or goes_along else []
    return kept


def cut_by_class(free, records, arguments):
    """Each class cuts the units in which it is the rarest. Lighter tiers make up for the errors of heavier ones."""
    classes = group_by(records, lambda each: each.label)
    keys = {label: class_key(label, arguments) for label in classes}

    wanted = {label: targets(len(classes[label]), key, arguments) for label, key in keys.items()}
    if arguments.fold:
        even_out([wanted[label] for label in sorted(keys, key=keys.get)])

    def rarest(unit):
        return min((each.label for each in unit), key=lambda label: (len(classes[label]), keys[label]))

    def tier_of(unit):
        return next(tier for tier, fewest in enumerate(TIERS) if len(unit) >= fewest)

    shuffled = sorted(free, key=lambda unit: derive(0, arguments.seed, CUT_ORDER, *unit[0].unit))
    sequences = group_by(shuffled, lambda unit: (rarest(unit), tier_of(unit)))
    for tier in range(len(TIERS)):
        # All classes decide before any places its units, since a unit can hold records of several.
        decided = []
        for label, key in keys.items():
            units = sequences.get((label, tier), [])
            sizes = [sum(each.label == label for each in unit) for unit in units]
            is_last = not any((label, lighter) in sequences for lighter in range(tier + 1, len(TIERS)))
            folds = cut_sequence(
                sizes, quotas(sum(sizes), classes[label], wanted[label], key), key, is_last, arguments
            )
            decided += zip(units, folds, strict=True)
        for unit, fold in decided:
            place(unit, fold)


def cut_sequence(sizes, quota, key, is_last, arguments):
    """The fold of each unit, when the folds take their quotas as stretches of the sequence."""
    order = list(range(len(quota)))
    if not arguments.fold:
        # The largest split is last but one, or the last of two.
        largest = arguments.ratios.index(max(arguments.ratios))
        order.remove(largest)
        order.insert(max(len(order) - 1, 1), largest)
    slots = [fold for fold in order for _ in range(quota[fold])]

    # A unit that straddles a cut goes by its middle or, with `fold`, by a point that is random for each class.
    point = (key >> 32) / 2**32 if arguments.fold else 0.5
    before = 0
    for size in sizes:
        # Where no lighter tier can fill them, the folds at the ends get the small units at the ends.
        is_small = is_last and size * len(order) <= len(slots)
        if is_small and before == 0:
            yield slots[0]
        elif is_small and before + size == len(slots):
            yield slots[-1]
        else:
            yield slots[before + int(size * point)]
        before += size


def quotas(count, records, wanted, key):
    """Shares out `count` more of these records, in proportion to what each fold still lacks."""
    placed = Counter(each.fold for each in records)
    lacking = [max(target - placed[fold], 0) for fold, target in enumerate(wanted)]
    return apportion(count, lacking, key) if count else [0] * len(lacking)


def even_out(by_class):
    """The first classes that can each move a record from the largest fold to the smallest, until those are alike."""
    while (gap := max(sizes := [*map(sum, zip(*by_class, strict=True))]) - min(sizes)) > 1:
        largest, smallest = sizes.index(max(sizes)), sizes.index(min(sizes))
        for own in [own for own in by_class if own[largest] > own[smallest]][: gap // 2]:
            own[largest], own[smallest] = own[largest] - 1, own[smallest] + 1


def targets(count, key, arguments):
    """The records that each fold should get. None is empty if there are enough, and else the largest get one."""
    ratios = arguments.ratios
    if count < len(ratios):
        return ones_for_largest(ratios, count, key)
    sizes = apportion(count, ratios, key)
    while 0 in sizes:
        can_give = [fold for fold, size in enumerate(sizes) if size > 1]
        sizes[max(can_give, key=lambda fold: sizes[fold] - count * (ratios[fold] / sum(ratios)))] -= 1
        sizes[sizes.index(0)] = 1
    return sizes


def apportion(count, weights, key):
    """By largest remainder: 17 by 8, 1, 1 gives 13, 2, 2."""
    ideal = [Fraction(count * weight, sum(weights)) for weight in weights]
    extra = ones_for_largest([each % 1 for each in ideal], count - sum(map(int, ideal)), key)
    return [int(each) + one for each, one in zip(ideal, extra, strict=True)]


def ones_for_largest(claims, count, key):
    """1 for the `count` largest claims, and 0 for the others. The key breaks ties."""
    winners = sorted(range(len(claims)), key=lambda fold: (-claims[fold], derive(key, fold)))[:count]
    return [int(fold in winners) for fold in range(len(claims))]


def pools(records, arguments):
    ranked = sorted(
        records, key=lambda each: derive(0, arguments.seed, POOL_ORDER, *each.identity, each.copy)
    )
    by_pool = group_by(ranked, lambda each: (arguments.splits[each.fold], each.label))
    return {pool: [each.row for each in members] for pool, members in by_pool.items()}


def class_key(label, arguments):
    return derive(0, arguments.seed, CLASS_KEY, 0 if label is None else labels.key_of(label), 0)


def place(records, fold):
    for each in records:
        each.fold = fold


def derive(*numbers):
    return int(randomness.derive(*numbers)[0])


def group_by(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)
