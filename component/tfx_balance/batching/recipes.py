"""Recipes: what every batch holds."""

import abc
import dataclasses
import decimal
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tfx_balance import labels
from tfx_balance.arrays import Array
from tfx_balance.batching.schedules import Runs, Schedule, Tasks, Turns
from tfx_balance.batching.shares import Shares
from tfx_balance.errors import BalanceError, whole_number
from tfx_balance.labels import Label
from tfx_balance.limits import MAX_BATCH_SIZE
from tfx_balance.weights import to_weight


@dataclasses.dataclass(frozen=True)
class Classes:
    """All that a recipe knows of the data, in order of y."""

    labels: Sequence[Label]
    natural: Array
    pool_sizes: Array

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, positions: Array) -> "Classes":
        return Classes(
            [self.labels[i] for i in positions], self.natural[positions], self.pool_sizes[positions]
        )


@dataclasses.dataclass(frozen=True)
class Recipe(abc.ABC):
    """The base of all recipes. Fields of type int must be positive."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is int:
                name = f"{type(self).__name__}'s {field.name}"
                number = whole_number(name, getattr(self, field.name), 1, MAX_BATCH_SIZE)
                object.__setattr__(self, field.name, number)

    def drawn(self, classes: Classes) -> Array:
        """The ascending positions of the classes to draw from: by default, all that have a pool."""
        return np.flatnonzero(classes.pool_sizes)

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
    """Shares in proportion to `weights`, by label. A class with weight 0, or left out, is never drawn."""

    batch_size: int
    weights: Mapping[Any, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.weights, Mapping):
            raise BalanceError(f"Ratios takes a dict of label to weight, not {self.weights!r}.")
        object.__setattr__(self, "weights", dict(self.weights))
        if not self._positive():
            raise BalanceError(f"Ratios needs at least one weight above 0, but got {self.weights}.")

    def _positive(self) -> dict[Label, Fraction]:
        weights = labels.by_label("Ratios", self.weights)
        exact = {k: to_weight(f"The weight of class {labels.quoted(k)}", v) for k, v in weights.items()}
        return {label: weight for label, weight in exact.items() if weight}

    def drawn(self, classes: Classes) -> Array:
        labels.positions("Ratios", labels.by_label("Ratios", self.weights), classes.labels)
        drawn = np.sort(labels.positions("Ratios", self._positive(), classes.labels))
        if empty := [classes.labels[i] for i in drawn if not classes.pool_sizes[i]]:
            raise BalanceError(
                f"Ratios gives weight to {labels.listed(empty)}, with 0 records in these splits. "
                "Set that weight to 0, or keep records of the class with ClassBalancer's per_class."
            )
        return drawn

    def schedule(self, classes: Classes) -> Schedule:
        weights = {str(label): weight for label, weight in self._positive().items()}
        return Shares(self.batch_size, [weights[str(label)] for label in classes.labels])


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
        weights = {count: Fraction(context.power(count, power)) for count in set(counts)}
        return Shares(self.batch_size, [weights[count] for count in counts])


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
        if small := [classes.labels[i] for i in np.flatnonzero(classes.pool_sizes < needed)]:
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
        return batch[: self.ways * self.shots], batch[self.ways * self.shots :]


def resolve(recipe: Recipe, classes: Classes) -> tuple[Array, Schedule]:
    """Returns the positions of the classes that the recipe draws from, and its schedule over those."""
    if not isinstance(recipe, Recipe):
        raise BalanceError(f"batches must be a recipe, such as Equal(batch_size=64), not {recipe!r}.")
    drawn = recipe.drawn(classes)
    schedule = recipe.schedule(classes.select(drawn))
    whole_number(f"The batch size of {type(recipe).__name__}", schedule.batch_size, 1, MAX_BATCH_SIZE)
    return drawn, schedule
