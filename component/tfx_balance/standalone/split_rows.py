"""The engine's count and cut, applied to a table's own rows. No record is written or shuffled."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance import labels
from tfx_balance.arrays import Counts, Floats, Indices, ceil_div, owners, starts
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.data import Progress
from tfx_balance.inputs.tables import arrow_types, pandas_metadata
from tfx_balance.inputs.tables.rows import joined
from tfx_balance.inputs.tables.typed import TablePart
from tfx_balance.reporting import outputs, statistics
from tfx_balance.reporting.report import Report
from tfx_balance.standalone.call import Call
from tfx_balance.structs import Entries
from tfx_balance.writing.assign import Assignment, assign
from tfx_balance.writing.bundles import BundleReader
from tfx_balance.writing.cut.places import NO_POOL
from tfx_balance.writing.derived import Columns
from tfx_balance.writing.run import Run
from tfx_balance.writing.scratch import Scratch

_COLUMN_TYPES = {"int64": pa.int64(), "float32": pa.float64(), "string": pa.string(), None: pa.null()}

# However often its rows repeat, a piece of a split is about this large.
_PIECE_BYTES = 8 << 20


class Selection(NamedTuple):
    """Of some rows, the positions of those that a split gets, how often it gets each, and their sample weights."""

    rows: Indices
    copies: Counts
    weights: Floats | None


@dataclasses.dataclass(frozen=True)
class SplitRows:
    """Where each row of the input goes. Rows are numbered from 0, through all tables in turn."""

    call: Call
    run: Run
    assigned: Assignment

    @classmethod
    def cut(cls, call: Call, scratch: Scratch, progress: Progress | None) -> "SplitRows":
        if call.settings.feature_statistics:
            raise BalanceError(
                f"{arg('feature_statistics')} describes records, and a table that is only split has none. "
                "Leave it out, or use balance."
            )
        run = call.open(scratch, progress)
        # This refuses data that is no table, before the work on it.
        _ = run.data.row_schema
        return cls(call, run, assign(run))

    @property
    def splits(self) -> list[str]:
        return self.assigned.plan.splits

    @property
    def records(self) -> int:
        return self.assigned.counted.records

    @functools.cached_property
    def made_schema(self) -> pa.Schema:
        """The columns whose values the table does not hold: derived ones, and a label that was renamed."""
        counted, settings = self.assigned.counted, self.call.settings
        names = {*counted.tally.derived, *([settings.label_key] if self.call.tables.rename_labels else [])}
        types = {name: _COLUMN_TYPES[counted.tally.all_features[name].type] for name in sorted(names)}
        if settings.label_key in types.keys() - counted.tally.derived and settings.multi_label:
            types[settings.label_key] = pa.large_list(types[settings.label_key])
        elif self._categories is not None:
            ordered = self.run.data.row_schema.field(settings.label_key).type.ordered
            types[settings.label_key] = pa.dictionary(pa.int32(), types[settings.label_key], ordered)
        return pa.schema(types)

    @functools.cached_property
    def _categories(self) -> list[str] | None:
        """If the label is a category that was renamed: the new names, in the order of the old ones."""
        data, key, new = self.run.data, self.call.settings.label_key, self.call.tables.rename_labels
        kind = data.row_schema.field(key).type if key in data.row_schema.names else pa.null()
        if not new or not pa.types.is_dictionary(kind):
            return None
        if not arrow_types.is_string(kind) and not pa.types.is_integer(kind.value_type):
            return None
        batches = itertools.chain.from_iterable(map(data.rows, data.splits))
        old = (
            each
            for batch in batches
            for each in arrow_types.as_text(batch[key].dictionary.drop_null()).to_pylist()
        )
        return list(dict.fromkeys(new.get(name, name) for name in map(labels.from_bytes, old)))

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """That of each split: the table's own columns, the made ones, and the sample weight."""
        own = self.run.data.row_schema
        fields = {field.name: field for field in (*own, *self.made_schema)}
        if key := self.call.settings.sample_weight_key:
            fields[key] = pa.field(key, pa.float32())
        return pandas_metadata.for_some_rows(pa.schema(fields.values(), own.metadata), self.made_schema.names)

    def select(self, first: int, end: int) -> dict[str, Selection]:
        """What each split gets of these rows. Positions count from `first`."""
        plan, places = self.assigned.plan, self.assigned.cut.places.read(first, end)
        rows = np.flatnonzero(places["pool"] != NO_POOL)
        copies = plan.copies(places["pool"][rows], places["rank"][rows])
        split = np.where(copies > 0, places["pool"][rows] // plan.written.shape[1], -1)
        members = (np.flatnonzero(split == number) for number in range(len(plan.splits)))
        return {
            name: Selection(rows[own], copies[own], self._weights(places, rows[own]))
            for name, own in zip(plan.splits, members, strict=True)
        }

    def _weights(self, places: Entries, rows: Indices) -> Floats | None:
        if not self.call.settings.sample_weight_key:
            return None
        return self.assigned.plan.sample_weights(
            places["pool"][rows], places["weight"][rows], self.assigned.written_weight
        )

    def report(self) -> Report:
        """It has the findings that `balance` gives, but for those that compare a stratum's features."""
        outcome, settings = self.assigned.outcome, self.call.settings
        examination = statistics.Examination.of(outcome, settings)
        found = examination(functools.partial(self._sample, examination.split))
        outcome.sampled = [statistics.SplitStatistics(examination.split, suspects=found)]
        return outputs.make_report(outcome, settings)[0]

    def _sample(self, split: int, counts: Counts) -> pa.LargeBinaryArray:
        """As records, the first rows of each of a split's strata in their random order."""
        limits = np.zeros_like(self.assigned.plan.natural)
        limits[split] = counts
        # The last limit is that of NO_POOL.
        limit, first, taken, chosen = np.append(limits, 0), 0, [], []
        for part in itertools.chain.from_iterable(self.run.data.splits.values()):
            assert isinstance(part, TablePart)
            for batch in part.sources():
                places = self.assigned.cut.places.read(first, first := first + batch.num_rows)
                if len(rows := np.flatnonzero(places["rank"] < limit[places["pool"]])):
                    taken.append((part, arrow_types.take(batch, rows)))
                    chosen.append(places["pool"][rows])
        # A chunk costs as much for a few rows as for many, so batches with the same columns go together.
        records: list[pa.LargeBinaryArray] = []
        for _, alike in itertools.groupby(taken, lambda each: each[0].rows.serialised_schema):
            parts, batches = zip(*alike, strict=True)
            records += (each for batch in joined(batches) for each in parts[0].chunk_of(batch).records())
        return pa.concat_arrays(records).take(np.argsort(np.concatenate(chosen), kind="stable"))

    def made_columns(self) -> Iterator[pa.RecordBatch]:
        """All rows, with `made_schema`."""
        counted, schema = self.assigned.counted, self.made_schema
        for each in counted.bundles:
            for chunk, _ in BundleReader(each.bundle.sources, each.checksums):
                columns = Columns.of(chunk, counted.deriver)
                yield pa.RecordBatch.from_arrays(
                    [self._made(columns, field) for field in schema], schema=schema
                )

    def _made(self, columns: Columns, field: pa.Field) -> pa.Array:
        if not pa.types.is_dictionary(field.type):
            return _plain_column(columns, field)
        values = _plain_column(columns, field.with_type(field.type.value_type))
        categories = pa.array(self._categories, pa.string()).cast(values.type)
        return pa.DictionaryArray.from_arrays(
            pc.index_in(values, categories), categories, ordered=field.type.ordered
        )

    def pieces(self) -> Iterator[tuple[str, pa.Table]]:
        """Yields the name of a split and its next rows, with `schema`. It holds one batch of the input at a time."""
        first, key = 0, self.call.settings.sample_weight_key
        for columns in self._batches():
            batch = pa.RecordBatch.from_pydict(columns)
            sizes = np.broadcast_to(sum(map(arrow_types.row_bytes, columns.values())) + 1, batch.num_rows)
            for name, selected in self.select(first, first := first + batch.num_rows).items():
                for some in _in_pieces(selected.copies, sizes[selected.rows]):
                    piece = dict(
                        zip(columns, arrow_types.take(batch, selected.rows[some]).columns, strict=True)
                    )
                    if key and selected.weights is not None:
                        piece[key] = selected.weights[some]
                    yield name, pa.table(piece, schema=self.schema)

    def _batches(self) -> Iterator[dict[str, pa.Array]]:
        """The table's own columns and the made ones, whose batches end at other rows."""
        made, waiting, seen = self.made_columns(), self.made_schema.empty_table(), 0
        for batch in itertools.chain.from_iterable(map(self.run.data.rows, self.run.data.splits)):
            if (seen := seen + batch.num_rows) > self.records:
                break
            while waiting.num_columns and waiting.num_rows < batch.num_rows:
                waiting = pa.concat_tables([waiting, pa.Table.from_batches([next(made)])])
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield columns | {
                name: waiting[name][: batch.num_rows].combine_chunks() for name in waiting.column_names
            }
            waiting = waiting.slice(min(batch.num_rows, waiting.num_rows))
        if seen != self.records:
            raise BalanceError("The data changed while it was split. Run again once it is finished.")


def _in_pieces(copies: Counts, sizes: Counts) -> Iterator[Indices]:
    """Each position as often as `copies` says, cut so that the `sizes` of a piece add up to about `_PIECE_BYTES`."""
    firsts = starts(copies * sizes)
    for start in range(0, int(copies @ sizes), _PIECE_BYTES):
        # How many copies of each row begin before the piece does, and before it ends.
        before, by_end = (
            np.clip(ceil_div(at - firsts, sizes), 0, copies) for at in (start, start + _PIECE_BYTES)
        )
        if len(some := owners(by_end - before)):
            yield some


def _plain_column(columns: Columns, field: pa.Field) -> pa.Array:
    values = (
        columns.stored.column(field.name) if arrow_types.is_list(field.type) else columns.single(field.name)
    )
    try:
        return (
            pa.nulls(len(values), field.type) if values.null_count == len(values) else values.cast(field.type)
        )
    except pa.ArrowInvalid:
        raise BalanceError(
            f"The new values of column {field.name!r} are bytes that are not UTF-8. Give them as text."
        ) from None
