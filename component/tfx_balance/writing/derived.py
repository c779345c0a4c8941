"""The features of a chunk of records, together with those that `derive_fn` makes of them."""

import dataclasses
import difflib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels, randomness
from tfx_balance.arrays import Array, Counts
from tfx_balance.errors import BalanceError, arg
from tfx_balance.planning import arguments
from tfx_balance.records import fingerprints
from tfx_balance.records.columns import Decoded, one_each
from tfx_balance.records.parts import Chunk
from tfx_balance.records.values import FeatureProfile

_DERIVE_FN = arg("derive_fn")


@dataclasses.dataclass(frozen=True)
class Columns:
    """The features of one chunk.

    Attributes:
        stored: The features that the records have.
        derived: Those to append to them.
        exact: Values as their source has them, where a record holds less: one or null for each record.
        read: The features that `derive_fn` read.
    """

    stored: Decoded
    derived: pa.RecordBatch | None
    exact: Mapping[str, pa.Array]
    read: frozenset[str] = frozenset()

    @classmethod
    def of(cls, chunk: Chunk, deriver: "Deriver | None" = None, check: bool = False) -> "Columns":
        columns = cls(chunk.columns(), None, chunk.exact())
        made, read = deriver.derive(columns, check) if deriver else ({}, ())
        return (
            cls(columns.stored, _as_features(made), {**columns.exact, **made}, frozenset(read))
            if made
            else columns
        )

    @property
    def num_rows(self) -> int:
        return self.stored.num_rows

    @functools.cached_property
    def made(self) -> Decoded:
        """The derived features."""
        return Decoded(self.num_rows, []) if self.derived is None else Decoded.of(self.derived)

    def values(self, name: str) -> tuple[Counts, pa.Array]:
        """How many values each record has, and all of them."""
        return (self.made if (name, False) in self.made.by_name else self.stored).values(name)

    def single(self, name: str) -> pa.Array:
        """Each record's exact value, or null where it has none or several."""
        return self.exact[name] if name in self.exact else one_each(*self.values(name))

    def only_in_the_source(self) -> Decoded:
        """A table's excluded columns, as features. They are in no record, but `derive_fn` may read them."""
        excluded = {name: values for name, values in self.exact.items() if not len(self.values(name)[1])}
        return Decoded.of(_as_features(excluded))

    def derived_checksum(self) -> int:
        """It changes whenever a derived value does."""
        if self.derived is None:
            return 0
        high = fingerprints.terms_of(self.made, "", False, ()).rest[0]
        return int(randomness.derive(high, np.arange(len(high))).sum())


def _as_features(exact: Mapping[str, pa.Array]) -> pa.RecordBatch:
    floats = {
        name: each.cast(pa.float32(), safe=False) for name, each in exact.items() if each.type == pa.float64()
    }
    return pa.RecordBatch.from_pydict({**exact, **floats})


@dataclasses.dataclass(frozen=True)
class Deriver:
    """Calls `derive_fn`. It knows the features of all `records`, so a column has one NumPy type in every call."""

    function: Callable[[Any], Any] | str
    features: Mapping[str, FeatureProfile]
    records: int

    def derive(self, columns: Columns, check: bool) -> tuple[dict[str, pa.Array], set[str]]:
        """Columns of int64, float64 or large_binary, and the features that were read for them.

        `check` makes sure that no value depends on another record.
        """
        rows = Rows(self, columns, columns.num_rows)
        made = self._call(rows)
        if check and (half := columns.num_rows // 2):
            again = self._call(Rows(self, columns, half))
            if differing := [name for name in made | again if not _agree(made.get(name), again.get(name))]:
                raise BalanceError(
                    f"{_DERIVE_FN} gives other values of {labels.listed(differing)} when it is called again with "
                    "fewer records. It sees a few thousand at a time, so a value must follow from its own record "
                    "alone. Use constants in place of means or quantiles, and nothing random."
                )
        return made, rows.read

    def _call(self, rows: "Rows") -> dict[str, pa.Array]:
        function = self.function
        function = arguments.import_function("derive_fn", function) if isinstance(function, str) else function
        try:
            made = function(rows)
        except BalanceError:
            raise
        except Exception as error:
            cause = (
                error.args[0] if isinstance(error, _NoSuchFeatureError) else f"{error!r}. Mend the function."
            )
            raise BalanceError(f"{_DERIVE_FN} failed: {labels.display(cause)}") from error
        if not isinstance(made, Mapping) or not all(
            isinstance(name, str) and name.isprintable() for name in made
        ):
            raise BalanceError(
                f"{_DERIVE_FN} must return a dict that gives an array for each new feature's name, as text."
            )
        if taken := [name for name in made if name in self.features]:
            raise BalanceError(
                f"{_DERIVE_FN} returns {labels.listed(taken)}, which the records have already, and their own "
                "features never change. Choose another name."
            )
        return {name: _from_user(name, made[name], rows.records) for name in sorted(made)}


class _NoSuchFeatureError(KeyError):
    pass


class Rows(Mapping[str, Array]):
    """What `derive_fn` gets: for each feature, an array with one value for each of the first `records`."""

    def __init__(self, deriver: Deriver, columns: Columns, records: int) -> None:
        self._deriver, self._columns, self.records = deriver, columns, records
        self.read: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._deriver.features))

    def __len__(self) -> int:
        return len(self._deriver.features)

    def __contains__(self, name: object) -> bool:
        return name in self._deriver.features

    def __getitem__(self, name: str) -> Array:
        if (seen := self._deriver.features.get(name)) is None:
            near = difflib.get_close_matches(str(name), list(self), n=10, cutoff=0)
            raise _NoSuchFeatureError(
                f"No record has the feature {name!r}. The nearest are {labels.listed(near)}."
            )
        if seen.most > 1 or seen.in_sequence:
            raise BalanceError(
                f"{_DERIVE_FN} reads {name!r}, which holds lists, and it gets one value for each record. "
                "Make the new feature upstream."
            )
        self.read.add(name)
        lengths, values = self._columns.values(name)
        is_exact = name in self._columns.exact and (seen.type == "float32" or not len(values))
        values = self._columns.exact[name] if is_exact else one_each(lengths, values)
        values = values[: self.records] if len(values) > values.null_count else pa.nulls(self.records)
        if seen.type == "string":
            encoded = values.cast(pa.large_binary()).dictionary_encode()
            texts = np.array([*map(labels.from_bytes, encoded.dictionary.to_pylist()), None], object)
            return texts[encoded.indices.fill_null(-1).to_numpy()]
        if seen.type == "int64" and seen.present == self._deriver.records:
            return np.array(values.to_numpy())
        if seen.type == "int64" and 53 < seen.bits < 64:
            return np.array(values.to_pylist(), object)
        if values.type == pa.large_binary():
            values = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        return np.array(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _from_user(name: str, given: Any, records: int) -> pa.Array:
    if (shape := (len(given),) if isinstance(given, list) else np.shape(given)) != (records,):
        raise BalanceError(
            f"{_DERIVE_FN} returns {name!r} with the shape {shape} for {records:,} records. "
            "Return one value for each record."
        )
    try:
        if getattr(given, "dtype", None) is not None and given.dtype.kind == "M":
            times = np.asarray(given, "datetime64[us]")
            given = np.ma.array(np.datetime_as_string(times, "auto"), mask=np.isnat(times))
        values = pa.array(given, from_pandas=True)
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
            return values.cast(pa.int64())
        if pa.types.is_floating(values.type):
            return values.cast(pa.float64())
        return (values.cast(pa.string()) if pa.types.is_temporal(values.type) else values).cast(
            pa.large_binary()
        )
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
        raise BalanceError(
            f"{_DERIVE_FN} returns {name!r} with values that a record cannot hold: {labels.display(str(error))}. "
            "Return numbers, truth values, text or times, all of one type."
        ) from None


def _agree(whole: pa.Array | None, start: pa.Array | None) -> bool:
    """Whether `whole` begins with `start`. A model's scores differ in their last digits with the size of the batch."""
    if whole is None or start is None:
        return False
    ours, theirs = (each.to_numpy(zero_copy_only=False) for each in (whole[: len(start)], start))
    if whole.type == start.type == pa.float64():
        return np.allclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True)
    return bool(whole[: len(start)].to_pylist() == start.to_pylist())
