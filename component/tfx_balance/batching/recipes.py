"""Recipes: what every batch holds."""

import abc
import dataclasses
import decimal
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tfx_balance import labels, strata
from tfx_balance.arrays import Counts, Floats, Indices
from tfx_balance.batching.population import Population
from tfx_balance.batching.schedules import Phase, Phased, Runs, Schedule, Tasks, Turns
from tfx_balance.batching.shares import Ramp, Shares
from tfx_balance.errors import BalanceError, to_weight, whole_number
from tfx_balance.labels import StratumName
from tfx_balance.limits import MAX_BATCH_SIZE, MAX_START_STEP

# Resuming a `Progressive` counts the draws of all earlier steps.
MAX_PROGRESSIVE_STEPS = 10_000_000


@dataclasses.dataclass(frozen=True)
class Classes:
    """All that a recipe knows of the data: some of its strata, in order of y. Without attributes they are classes."""

    _population: Population
    _strata: Indices

    def __len__(self) -> int:
        return len(self._strata)

    @property
    def labels(self) -> Sequence[StratumName]:
        """The label of each or, with attributes, its tuple."""
        names = self._population.strata.names
        return [names[stratum] for stratum in self._strata.tolist()]

    @property
    def natural(self) -> Counts:
        """The records of each before balancing or, with `weight_key`, the sum of their weights."""
        return self._population.natural[self._strata]

    @property
    def pool_sizes(self) -> Counts:
        return self._population.sizes[self._strata]

    @property
    def frequencies(self) -> Floats:
        """For each, the share of all natural records that have its label. It is 1 for those without a label."""
        return np.append(self._population.label_shares(), 1)[self._population.strata.class_of][self._strata]

    def named(self, argument: str, names: Sequence[StratumName]) -> list[Indices]:
        """For each tuple, the position of its stratum here, and for each label, those of its class."""
        position = np.full(len(self._population.strata), -1)
        position[self._strata] = np.arange(len(self))
        found = (position[members] for members in self._population.strata.named(argument, names))
        return [positions[positions >= 0] for positions in found]

    def select(self, positions: Indices) -> "Classes":
        return Classes(self._population, self._strata[positions])


@dataclasses.dataclass(frozen=True)
class Recipe(abc.ABC):
    """The base of all recipes. Fields of type int must be positive."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                name = f"{type(self).__name__}'s {field.name}"
                most = field.metadata.get("most", MAX_BATCH_SIZE)
                number = whole_number(name, getattr(self, field.name), int(field.default != 0), most)
                object.__setattr__(self, field.name, number)

    def drawn(self, classes: Classes) -> Indices:
        """The ascending positions of the classes to draw from: by default, all that have records and weight."""
        return np.flatnonzero(classes.pool_sizes * (classes.natural > 0))

    @abc.abstractmethod
    def schedule(self, classes: Classes) -> Schedule:
        """The schedule over the drawn classes."""

    def _require(self, needed: int, classes: Classes, way_out: str) -> None:
        if len(classes) < needed:
            raise BalanceError(
                f"{self} needs {needed:,} different classes, but only {len(classes):,} have records. {way_out}"
            )


@dataclasses.dataclass(frozen=True)
class Equal(Recipe):
    """The same number from each class. Where that is no whole number, the extras take turns."""

    batch_size: int

    def schedule(self, classes: Classes) -> Schedule:
        if self.batch_size >= len(classes):
            return Runs(len(classes), self.batch_size, 1)
        return Turns(len(classes), self.batch_size, 1)


@dataclasses.dataclass(frozen=True)
class Ratios(Recipe):
    """Shares in proportion to `weights`, by label. A class with weight 0, or left out, is never drawn.

    With attributes, a tuple names one stratum. A label's weight is shared equally among its strata.
    """

    batch_size: int
    weights: Mapping[Any, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.weights, Mapping):
            raise BalanceError(f"Ratios takes a dict of label to weight, not {self.weights!r}.")
        object.__setattr__(self, "weights", dict(self.weights))
        if not any(self._exact().values()):
            raise BalanceError(f"Ratios needs at least one weight above 0, but got {self.weights}.")

    def _exact(self) -> dict[StratumName, Fraction]:
        names = [labels.to_name("Ratios", name) for name in self.weights]
        times = Counter(map(strata.as_text, names))
        if twice := [text for text, count in times.items() if count > 1]:
            raise BalanceError(f"Ratios names {labels.listed(twice)} more than once. Name each class once.")
        if both := [name for name in names if isinstance(name, tuple) and name and str(name[0]) in times]:
            raise BalanceError(
                f"Ratios names {labels.listed(list(both))} and also the whole class. "
                "Name a class by its label, or each of its strata by a tuple."
            )
        return {
            name: to_weight(f"The weight of class {labels.quoted(name)}", weight)
            for name, weight in zip(names, self.weights.values(), strict=True)
        }

    def drawn(self, classes: Classes) -> Indices:
        weights, sizes = self._exact(), classes.pool_sizes
        named = zip(weights, classes.named("Ratios", list(weights)), strict=True)
        drawn = {name: members[sizes[members] > 0] for name, members in named if weights[name]}
        if empty := [name for name, members in drawn.items() if not len(members)]:
            raise BalanceError(
                f"Ratios gives weight to {labels.listed(empty)}, with 0 records in these splits. "
                "Set that weight to 0, or keep records of the class with ClassBalancer's per_class."
            )
        return np.sort(np.concatenate(list(drawn.values())))

    def schedule(self, classes: Classes) -> Schedule:
        weights = self._exact()
        shares = [Fraction(0)] * len(classes)
        for weight, members in zip(weights.values(), classes.named("Ratios", list(weights)), strict=True):
            for member in members.tolist():
                shares[member] = weight / len(members)
        return Shares(self.batch_size, shares)


@dataclasses.dataclass(frozen=True)
class Tempered(Recipe):
    """Shares in proportion to natural count ** power: 0 is equal, 0.5 square-root, 1 stratified."""

    batch_size: int
    power: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if to_weight("Tempered's power", self.power) > 1:
            raise BalanceError(f"Tempered's power must be from 0 to 1, not {self.power!r}.")

    def schedule(self, classes: Classes) -> Schedule:
        # Decimal powers are the same on every machine, which the C library's are not.
        context = decimal.Context(prec=30)
        power = context.divide(*to_weight("power", self.power).as_integer_ratio())
        counts = classes.natural.tolist()
        weights = {count: Fraction(context.power(decimal.Decimal(count), power)) for count in set(counts)}
        return Shares(self.batch_size, [weights[count] for count in counts])


@dataclasses.dataclass(frozen=True)
class RepeatFactors(Recipe):
    """Records in proportion to max(1, sqrt(threshold / f)), where f is the share that have their rarest label.

    This is the repeat factor sampling of Gupta, Dollár and Girshick, "LVIS", 2019.
    """

    batch_size: int
    threshold: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if to_weight("RepeatFactors' threshold", self.threshold) > 1:
            raise BalanceError(
                f"RepeatFactors' threshold is a share of the records, from 0 to 1, not {self.threshold!r}."
            )

    def schedule(self, classes: Classes) -> Schedule:
        factors = [max(1.0, math.sqrt(float(self.threshold) / f)) for f in classes.frequencies.tolist()]
        counts = classes.natural.tolist()
        return Shares(
            self.batch_size, [Fraction(n) * Fraction(f) for n, f in zip(counts, factors, strict=True)]
        )


@dataclasses.dataclass(frozen=True)
class Progressive(Recipe):
    """Shares that move at a steady rate from natural at step 0 to equal at step `steps`, and then stay.

    The steps count the batches of all workers.
    """

    batch_size: int
    steps: int = dataclasses.field(metadata={"most": MAX_PROGRESSIVE_STEPS})

    def schedule(self, classes: Classes) -> Schedule:
        everyone = np.arange(len(classes))
        ramp = Phase(0, everyone, Ramp(self.batch_size, classes.natural, self.steps))
        return Phased(
            len(classes), [ramp, Phase(self.steps, everyone, Equal(self.batch_size).schedule(classes))]
        )


@dataclasses.dataclass(frozen=True)
class Phases(Recipe):
    """From each of these steps on, its recipe. The cycles carry on, so a change skips and repeats no record.

    The steps count the batches of all workers. Each recipe counts its own steps from the start of its phase.
    """

    recipes: Mapping[int, Recipe]

    def __post_init__(self) -> None:
        example = "such as {0: Tempered(64, 1), 8000: Equal(64)}"
        if not isinstance(self.recipes, Mapping) or not self.recipes:
            raise BalanceError(
                f"Phases takes a dict of first step to recipe, {example}, not {self.recipes!r}."
            )
        by_step = {whole_number("A step of Phases", k, 0, MAX_START_STEP): v for k, v in self.recipes.items()}
        object.__setattr__(self, "recipes", dict(sorted(by_step.items())))
        if 0 not in by_step:
            raise BalanceError(
                f"The first of Phases starts at step {min(by_step):,}. Add a recipe for step 0."
            )
        for step, recipe in by_step.items():
            if not isinstance(recipe, Recipe):
                raise BalanceError(
                    f"Phases needs a recipe for each step, {example}, but {step:,} has {recipe!r}."
                )
        self._require_one_size({k: v.batch_size for k, v in self.recipes.items() if hasattr(v, "batch_size")})

    @staticmethod
    def _require_one_size(sizes: dict[int, int]) -> None:
        if len(set(sizes.values())) > 1:
            found = ", ".join(f"{size:,} from step {step:,}" for step, size in sizes.items())
            raise BalanceError(f"Phases differ in batch size: {found}. Give all their recipes the same one.")

    def drawn(self, classes: Classes) -> Indices:
        return np.unique(np.concatenate([recipe.drawn(classes) for recipe in self.recipes.values()]))

    def schedule(self, classes: Classes) -> Schedule:
        phases = [Phase(step, *_resolve(recipe, classes)) for step, recipe in self.recipes.items()]
        self._require_one_size({phase.start: phase.schedule.batch_size for phase in phases})
        return Phased(len(classes), phases)


@dataclasses.dataclass(frozen=True)
class ClassBlocks(Recipe):
    """`num_classes` different classes, each in one run of `examples_per_class`."""

    num_classes: int
    examples_per_class: int

    def schedule(self, classes: Classes) -> Schedule:
        self._require(self.num_classes, classes, f"Lower num_classes to {len(classes)}.")
        return Turns(len(classes), self.num_classes, self.examples_per_class)


@dataclasses.dataclass(frozen=True)
class SingleClass(Recipe):
    """One class in each batch, never that of the batch before."""

    batch_size: int

    def schedule(self, classes: Classes) -> Schedule:
        self._require(2, classes, "For batches of one chosen class, use Ratios with one entry.")
        return Turns(len(classes), 1, self.batch_size, never_twice_running=True)


@dataclasses.dataclass(frozen=True)
class ClassRuns(Recipe):
    """Runs of `run_length` examples of one class, in order of y, that carry on across batch edges."""

    batch_size: int
    run_length: int

    def schedule(self, classes: Classes) -> Schedule:
        return Runs(len(classes), self.batch_size, self.run_length)


@dataclasses.dataclass(frozen=True)
class Episodes(Recipe):
    """A few-shot task in each batch: `ways * shots` support examples, then `ways * queries` queries.

    The two sets share no record. Each is sorted by y, which runs from 0 to `ways - 1`.
    """

    ways: int
    shots: int
    queries: int

    def schedule(self, classes: Classes) -> Schedule:
        self._require(self.ways, classes, f"Lower ways to {len(classes)}.")
        needed = self.shots + self.queries
        if small := list(classes.select(np.flatnonzero(classes.pool_sizes < needed)).labels):
            raise BalanceError(
                f"An episode needs {needed:,} records of a class, but these classes have fewer, down to "
                f"{classes.pool_sizes.min():,}: {labels.listed(small)}. Lower shots + queries, or drop "
                "them with ClassBalancer's per_class={label: 0}."
            )
        return Tasks(len(classes), self.ways, self.shots, self.queries)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Cuts y, a dense or ragged tensor, or a dict of them into (support, query)."""
        if isinstance(batch, Mapping):
            halves = {name: self.split(values) for name, values in batch.items()}
            return {name: h[0] for name, h in halves.items()}, {name: h[1] for name, h in halves.items()}
        length = batch.shape[0] if hasattr(batch, "shape") else len(batch)
        if length is not None and length != self.ways * (self.shots + self.queries):
            raise BalanceError(
                f"{self} has {self.ways * (self.shots + self.queries):,} examples, but split got {length:,}. "
                "Under a strategy, use distribute_datasets_from_function, which gives each replica whole episodes."
            )
        return batch[: self.ways * self.shots], batch[self.ways * self.shots :]


def require_recipe(batches: object) -> None:
    if not isinstance(batches, Recipe):
        raise BalanceError(f"batches must be a recipe, such as Equal(batch_size=64), not {batches!r}.")


def resolve(recipe: Recipe, population: Population) -> tuple[Indices, Schedule]:
    """Returns the ascending strata that the recipe draws from, and its schedule over those."""
    require_recipe(recipe)
    return _resolve(recipe, Classes(population, np.arange(len(population.strata))))


def _resolve(recipe: Recipe, classes: Classes) -> tuple[Indices, Schedule]:
    drawn = np.asarray(recipe.drawn(classes))
    if not len(drawn):
        raise BalanceError(
            f"{recipe} has no class to draw from. A class needs records whose weights are above 0."
        )
    schedule = recipe.schedule(classes.select(drawn))
    whole_number(f"The batch size of {type(recipe).__name__}", schedule.batch_size, 1, MAX_BATCH_SIZE)
    return drawn, schedule


def as_written(recipe: Recipe, batches: int) -> str:
    """The recipe of the first so many batches, as the states of release 0.3 describe it. Those must still load."""
    if not isinstance(recipe, Phases):
        return re.sub(r" at 0x\w+", "", repr(recipe))
    begun = {
        start: as_written(each, batches - start) for start, each in recipe.recipes.items() if start < batches
    }
    return f"Phases({begun})"


def run_length(recipe: Recipe, batch_size: int) -> int:
    """A slice of a batch must have a multiple of this many records, so that no episode or class's run is cut."""
    phases = in_phases(recipe)
    if any(isinstance(each, Episodes) for each in phases):
        return batch_size
    return math.lcm(*(each.examples_per_class for each in phases if isinstance(each, ClassBlocks)))


def check_slices(recipe: Recipe, batch_size: int, slices: int, way_out: str) -> None:
    if (length := run_length(recipe, batch_size)) > 1 and batch_size % (slices * length):
        raise BalanceError(
            f"Each batch of {recipe} would be cut into {slices} slices, which breaks up records that belong "
            f"together. {way_out}"
        )


def in_phases(recipe: Recipe) -> list[Recipe]:
    """The recipes of all phases, or else this one."""
    if isinstance(recipe, Phases):
        return [each for phase in recipe.recipes.values() for each in in_phases(phase)]
    return [recipe]
