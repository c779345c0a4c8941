"""`split_table`: a table in, and tables of the same kind out."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
from typing_extensions import Unpack

from tfx_balance import labels
from tfx_balance.arrays import Indices, owners
from tfx_balance.errors import BalanceError, arg, spelt
from tfx_balance.inputs.data import would_change
from tfx_balance.inputs.sources import Frame, Kind, Sources
from tfx_balance.inputs.tables import frames
from tfx_balance.planning.settings import CallOptions, shows_options
from tfx_balance.reporting import page, table
from tfx_balance.standalone.call import DEFAULTS, Call, Path
from tfx_balance.standalone.progress import Progress, reporting
from tfx_balance.standalone.result import Balanced
from tfx_balance.standalone.split_rows import SplitRows
from tfx_balance.writing.scratch import MemoryScratch

# By name, the values of a new column, and the position among them of each row of a split.
_Added = dict[str, tuple[pa.Array, Indices]]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class SplitTables(Mapping[str, Any]):
    """The table of each split, by its name. Printing it gives the class counts, and a notebook shows its report.

    Attributes:
        rows: By split, the position in the input of each of its rows, as `iloc` and `take` count. Positions run
            through several tables in turn. Where given splits stay, each counts from its own first row.
        report: What `report.json` would hold.
        notes: What was skipped, pooled or not found when the data was read.
    """

    _tables: dict[str, Any]
    rows: dict[str, Indices]
    report: dict[str, Any]
    notes: tuple[str, ...] = ()

    def __getitem__(self, split: str) -> Any:
        if split not in self._tables:
            raise KeyError(f"There is no split {split!r}. The splits are {labels.listed(list(self))}.")
        return self._tables[split]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name!r}: {len(rows):,} rows" for name, rows in self.rows.items())
        return f"SplitTables({sizes})\n{table.render(self.report)}"

    def _repr_html_(self) -> str:
        return page.framed(page.render(self.report))


@shows_options(CallOptions, **DEFAULTS)
def split_table(
    data: Any,
    label_key: str | Sequence[str],
    *,
    previous: Balanced | Path | Sequence[Balanced | Path] | Literal[False] | None = None,
    progress: bool | Progress = True,
    **options: Unpack[CallOptions],
) -> SplitTables:
    """Gives the splits of `balance` as tables, and writes nothing. The arguments and defaults are those of `balance`.

    A split has the table's own columns, types and index. Its rows keep their order, and a repeat follows the row that
    it repeats. Derived columns and the sample weight come last.

    Args:
        data: A pandas or Polars frame, a Hugging Face `Dataset`, or an Arrow table or stream; CSV, JSON Lines,
            Parquet or Arrow files; a list of these; or a dict of split name to any of these. The splits are frames
            or datasets if all the data is, and otherwise Arrow tables. For datasets the result is a `DatasetDict` too.
        previous: Results of `balance`, or output folders of `tfx-balance run` or `tfx-balance split`.
    """
    if any(
        isinstance(each, SplitTables)
        for each in (previous if isinstance(previous, list | tuple) else [previous])
    ):
        raise BalanceError(
            f"split_table stores nothing, so its result cannot be {arg('previous')}. For splits that hold from run "
            "to run, cut them with `tfx-balance split` or balance, and pass that output folder."
        )
    call = Call.of(data, label_key, previous=previous, **options)
    _collect_lazy_frames(call.sources)
    with reporting(progress) as report_progress:
        cut = SplitRows.cut(call, MemoryScratch(), report_progress)
    tables, rows = _splits(cut)
    are_datasets = all(frames.is_from(each, "datasets", "Dataset") for each in tables.values())
    make = _as_dataset_dict if are_datasets else SplitTables
    return make(tables, rows, cut.report(), tuple(map(spelt, cut.run.data.notes)))


def _as_dataset_dict(tables: dict[str, Any], rows: Any, report: Any, notes: Any) -> SplitTables:
    result = _dataset_dict_class()(tables)
    vars(result).update(rows=rows, report=report, notes=notes)
    return result


@functools.cache
def _dataset_dict_class() -> Any:
    """It is made only here, so that nobody needs Hugging Face's library who has no dataset."""
    DatasetDict: Any = sys.modules["datasets"].DatasetDict

    class SplitDatasets(DatasetDict, SplitTables):
        __repr__ = SplitTables.__repr__

        def __reduce__(self) -> Any:
            return _as_dataset_dict, (dict(self), self.rows, self.report, self.notes)

    return SplitDatasets


def _collect_lazy_frames(sources: Sources) -> None:
    """A query may give its rows in another order each time, so it runs only once."""
    for split in sources.splits.values():
        split.items = [
            each._replace(table=each.table.collect())
            if isinstance(each, Frame) and frames.is_from(each.table, "polars", "LazyFrame")
            else each
            for each in split.items
        ]


def _splits(cut: SplitRows) -> tuple[dict[str, Any], dict[str, Indices]]:
    settings, given = cut.call.settings, cut.call.sources.splits
    selected = cut.select(0, cut.records)
    in_all = {name: each.rows.repeat(each.copies) for name, each in selected.items()}
    sizes = cut.assigned.counted.records_by_split
    firsts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
    rows = in_all if settings.new_splits else {name: in_all[name] - firsts[name] for name in in_all}

    every = [frame for split in given.values() for frame in split.frames]
    has_files = any(split.files(*Kind) for split in given.values())
    library = next((each for each in _LIBRARIES if all(frames.is_from(t.table, *each) for t in every)), None)
    if has_files or library is None:
        pieces: dict[str, list[pa.Table]] = {name: [] for name in cut.splits}
        for name, piece in cut.pieces():
            pieces[name].append(piece)
        return {name: pa.concat_tables(each) for name, each in pieces.items()}, rows

    join, take = _LIBRARIES[library]
    made = pa.Table.from_batches(cut.made_columns() if cut.made_schema else [], cut.made_schema)
    options, tables = cut.call.tables, {}
    whole = join(every, options.exclude_columns) if settings.new_splits else None
    for name, each in selected.items():
        added = {column: (made[column], in_all[name]) for column in made.column_names}
        if each.weights is not None:
            added[settings.sample_weight_key] = pa.array(each.weights), owners(each.copies)
        own = join(given[name].frames, options.exclude_columns) if whole is None else whole
        tables[name] = take(own, rows[name], added)
    return tables, rows


def _join_pandas(given: list[Frame], excluded: Sequence[str]) -> Any:
    pandas = sys.modules["pandas"]
    tables = [each.table for each in given]
    if excluded:
        tables = [each.loc[:, [str(name) not in excluded for name in each.columns]] for each in tables]
    if len(tables) == 1:
        return tables[0]
    try:
        whole, first = pandas.concat(tables), 0
    except pandas.errors.OutOfBoundsDatetime as error:
        raise BalanceError(f"The tables cannot be joined: {error}. Give their times one unit.") from None
    for frame, own in zip(given, tables, strict=True):
        for name, values in own.items():
            joined = whole[name].iloc[first : first + len(own)]
            became_floats = joined.dtype != values.dtype and joined.dtype.kind == "f"
            # As Python's numbers, an integer and a float are compared exactly.
            if became_floats and joined.dropna().tolist() != values.dropna().tolist():
                raise would_change(name, frame.name, joined.dtype)
        first += len(own)
    return whole


def _take_pandas(frame: Any, rows: Indices, added: _Added) -> Any:
    names, taken = {str(column): column for column in frame.columns}, frame.take(rows)
    pandas = sys.modules["pandas"]
    for name, (values, positions) in added.items():
        # The whole column decides its type, so that all splits have the same. Gaps would turn integers into floats.
        has_gaps = values.null_count and values.type == pa.int64()
        column = pandas.Int64Dtype().__from_arrow__(values) if has_gaps else values.to_pandas().array
        taken[names.get(name, name)] = column.take(positions)
    return taken


def _join_polars(given: list[Frame], excluded: Sequence[str]) -> Any:
    tables = [each.table.drop(excluded, strict=False) for each in given]
    whole, first = sys.modules["polars"].concat(tables, how="diagonal_relaxed"), 0
    for frame, own in zip(given, tables, strict=True):
        for name, kind in own.schema.items():
            joined = whole[name].slice(first, len(own))
            if joined.dtype != kind and not joined.cast(kind, strict=False).equals(own[name]):
                raise would_change(name, frame.name, joined.dtype)
        first += len(own)
    return whole


def _take_polars(frame: Any, rows: Indices, added: _Added) -> Any:
    polars = sys.modules["polars"]
    columns = [polars.from_arrow(values.take(at)).alias(name) for name, (values, at) in added.items()]
    return frame[rows].with_columns(columns)


def _join_datasets(given: list[Frame], excluded: Sequence[str]) -> Any:
    tables = [
        each.table.remove_columns([c for c in excluded if c in each.table.column_names]) for each in given
    ]
    try:
        return tables[0] if len(tables) == 1 else sys.modules["datasets"].concatenate_datasets(tables)
    except ValueError as error:
        raise BalanceError(
            f"The datasets cannot be joined: {error} Cast them to the same features."
        ) from None


def _take_dataset(dataset: Any, rows: Indices, added: _Added) -> Any:
    """A selection copies no row, until it gets a new column."""
    taken = dataset.select(rows, keep_in_memory=True)
    for name, (values, positions) in added.items():
        taken = taken.remove_columns(name) if name in taken.column_names else taken
        taken = taken.add_column(name, values.take(positions))
    order = list(dict.fromkeys([*dataset.column_names, *added]))
    return taken if taken.column_names == order else taken.select_columns(order)


_LIBRARIES = {
    ("pandas", "DataFrame"): (_join_pandas, _take_pandas),
    ("polars", "DataFrame"): (_join_polars, _take_polars),
    ("datasets", "Dataset"): (_join_datasets, _take_dataset),
}
