"""One claim, over any chain of days: no unit that was trained on is ever evaluated, and few runs are refused."""

import dataclasses
import random

import pytest

from tests.support.records import record, value
from tests.support.runs import without_beam
from tests.support.sizes import shrink
from tfx_balance import BalanceError

SPELLINGS = ["u{}".format, "U{}".format, " u{} ".format]
CUTS = [
    {"split_ratios": {"train": 2, "eval": 1}},
    {"fold": (1, 3)},
    {"split_ratios": {"train": 2, "eval": 1}, "time_key": "at"},
    {"split_times": None, "time_key": "at"},
]


@dataclasses.dataclass
class World:
    """Rows by their true number. `amount // 1000` is that number too, except in a copy of another row."""

    rng: random.Random
    present: dict = dataclasses.field(default_factory=dict)
    absent: dict = dataclasses.field(default_factory=dict)
    classes: int = 2
    spelling: int = 0
    extra: dict = dataclasses.field(default_factory=dict)

    def some(self, rows):
        return self.rng.sample(sorted(rows), min(len(rows), self.rng.choice([1, 3, 15])))

    def label(self):
        return f"class {self.rng.randrange(self.classes)}"

    def add(self, row=None):
        number = len(self.present) + len(self.absent)
        fresh = {
            "amount": number * 1000,
            "user": self.rng.randrange(number // 2 + 1),
            "at": self.rng.randrange(number + 40),
        }
        self.present[number] = {**(row or fresh), "label": self.label()}

    def come(self):
        for _ in range(self.rng.choice([1, 30])):
            self.add()

    def copy(self):
        for number in self.some(self.present):
            self.add(self.present[number])

    def go(self):
        self.absent |= {number: self.present.pop(number) for number in self.some(self.present)}

    def come_back(self):
        self.present |= {number: self.absent.pop(number) for number in self.some(self.absent)}

    def new_class(self):
        self.classes += 1
        self.relabel()

    def lose_a_class(self):
        for row in self.present.values():
            row["label"] = (
                row["label"].replace(f"class {self.classes - 1}", "class 0")
                if self.classes > 2
                else row["label"]
            )

    def relabel(self):
        for number in self.some(self.present):
            self.present[number]["label"] = self.label()

    def correct(self):
        rows = self.present | self.absent
        for number in [*self.some(self.present), *self.some(self.absent)][self.rng.randrange(2) :]:
            rows[number]["amount"] += 1

    def regroup(self):
        self.present[self.some(self.present)[0]]["user"] = self.rng.randrange(200)

    def respell(self):
        self.spelling += 1

    def add_a_feature(self):
        self.extra = {"note": "x"}

    def content(self, number):
        row = self.present[number]
        return (
            row["amount"],
            row["at"],
            SPELLINGS[self.spelling % len(SPELLINGS)](row["user"]),
            bool(self.extra),
        )

    def records(self, with_ids, row_numbers=False):
        spell = SPELLINGS[self.spelling % len(SPELLINGS)]
        return {
            number: record(
                **row
                | {
                    "user": spell(row["user"]),
                    "id": (position if row_numbers else number) if with_ids else None,
                },
                **self.extra,
            )
            for position, (number, row) in enumerate(self.present.items())
        }


COMING_AND_GOING = ["come", "copy", "go", "come_back", "new_class", "lose_a_class", "relabel"]
CHANGES = ["correct", "regroup", "respell", "add_a_feature"]


def units_of(world, records, result, split, grouped, with_ids):
    """What must not be on both sides: a row, its content, and its group."""
    found = set(result.records(split))
    numbers = [number for number, each in records.items() if each in found]
    if grouped:
        return {("group", world.present[n]["user"]) for n in numbers} | {
            ("row", n) for n in numbers if with_ids
        }
    return (
        {("row", n) for n in numbers}
        | {("exact", world.content(n)) for n in numbers}
        | {("content", value(records[n], "amount")) for n in numbers if not with_ids}
    )


# Refusing every run would meet the claim too. So of the 48 days that follow a first day, this many must be accepted.
# Without ids or groups, most changes are rightly refused. With groups, a short last range can be left without any.
LEAST_ACCEPTED = {
    "nothing": 15,
    "never change": 48,
    "ids": 48,
    "ids later": 34,
    "groups": 45,
    "ids and groups": 45,
    "row numbers": 40,
}


@pytest.mark.parametrize("mode", LEAST_ACCEPTED)
def test_no_unit_that_was_trained_on_is_ever_evaluated(tmp_path_factory, mode):
    chains = [accepted_days(tmp_path_factory, mode, seed) for seed in range(12)]
    assert all(0 in days for days in chains)
    assert sum(len(days) - 1 for days in chains) >= LEAST_ACCEPTED[mode]


def accepted_days(tmp_path_factory, mode, seed):
    """Runs five days and checks the claim on each. Returns those that were not refused."""
    world, cut = World(random.Random(f"{mode} {seed}")), CUTS[seed % len(CUTS)]
    for _ in range(60):
        world.add()
    events = COMING_AND_GOING + CHANGES * (mode not in ("never change", "row numbers"))
    later_days = [world.rng.choices(events, k=world.rng.randint(1, 3)) for _ in range(4)]
    if mode == "ids later" and seed % 3:
        # Most of these chains only grow until their records have been seen with ids, or few would get that far.
        later_days[:2] = [world.rng.choices(["come", "copy", "relabel"], k=2) for _ in range(2)]
    first_day_with_ids = {"ids": 0, "ids later": 2, "ids and groups": 0, "row numbers": 0}.get(mode, 99)
    grouped, previous, trained, accepted = "groups" in mode, [], set(), []
    task_bytes = 6000 if seed in (4, 11) else 1 << 25

    for day, happened in enumerate([[], *later_days]):
        for event in happened:
            getattr(world, event)()
        with_ids = day >= first_day_with_ids
        arguments = {**cut, "per_class": None, "balance_splits": [], "seed": day, "previous": previous}
        arguments |= {"id_key": "id"} if with_ids else {"records_never_change": mode == "never change"}
        arguments |= {"group_key": "user"} if grouped else {}
        if "split_times" in cut:
            # The ranges roll with the data, and in every other chain back as well.
            step = 4 * day * (-1 if seed % 8 == 3 else 1)
            arguments["split_times"] = {"train": (None, f"-{40 - step}s"), "eval": (f"-{35 - step}s", None)}
        records = world.records(with_ids, mode == "row numbers")
        try:
            with pytest.MonkeyPatch.context() as patch:
                shrink(patch, task_bytes)
                result = without_beam(tmp_path_factory.mktemp("day"), list(records.values()), **arguments)
        except BalanceError as error:
            may_refuse = "are gone and" if mode in ("nothing", "ids later") else "whose ids previous holds"
            assert "would be empty" in str(error) or (day and may_refuse in str(error))
            continue
        previous = [result]
        accepted.append(day)
        trained |= units_of(world, records, result, "train", grouped, with_ids)
        assert not trained & units_of(world, records, result, "eval", grouped, with_ids)
        if "time_key" in cut and not grouped:
            assert max(result.values("at")) < min(result.values("at", "eval"))
    return accepted
