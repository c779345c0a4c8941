"""From a block of CSV text to its cells, and from those to integers, floats or text.

Arrow parses a tidy block. Python's slower parser takes any other, since it allows rows of different widths and
tells on which line each starts. Both give the same cells, and no row or value is lost without a refusal.

Each cell has a form, such as "integer" for 7 or "code" for 007, and the forms of all its cells decide a column's
type. A column that could be read two ways is refused.
"""

import collections
import contextlib
import dataclasses
import decimal
import functools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tfx_balance.arrays import Floats
from tfx_balance.errors import BalanceError, arg
from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, LARGEST_EXACT_FLOAT, LARGEST_FLOAT, TEXT
from tfx_balance.inputs.tables.options import ColumnRules
from tfx_balance.inputs.tables.text_files import Block, Dialect, QuoteError, lines_of, matches

# With more different labels than this in a block, they may be measurements, and any number passes for one.
_FEW_LABELS = 30

# Arrow parses this much at a time, so that its cells are still in the processor's cache when it converts them.
_PARSED_BYTES = 512 << 10

_MISSING = ["na", "n/a", "#na", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "-"]

# The first that matches a cell is its form. Any other cell is "text".
_FORMS = {
    "integer": r"[+-]?(?:0|[1-9]\d*)",
    "code": r"[+-]?0\d+",
    "missing": "|".join(map(re.escape, ["", *_MISSING])),
    "point_or_thousands": r"[+-]?[1-9]\d{0,2}\.\d{3}",
    "float": r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf|infinity)",
    "comma_or_thousands": r"[+-]?[1-9]\d{0,2},\d{3}",
    "comma": r"[+-]?\d+,\d+(?:e[+-]?\d+)?",
    "formatted": "[(+\u2212$€£' -]*"
    "(?:\\d{1,3}(?:[.,'\u2019 \u00a0\u202f]\\d{3})+|\\d+)(?:[.,]\\d+)?[ \u00a0]?[%$€£)-]?",
}
_NUMBERS = {"integer", "code", "point_or_thousands", "float", "comma_or_thousands", "comma"}
_ANY_FORM = "|".join(_FORMS.values())
_FLOAT = re.compile(_FORMS["float"], re.IGNORECASE | re.ASCII)
_MAYBE_THOUSANDS = re.compile(_FORMS["point_or_thousands"])

# Not forms, but faults of a cell in a column of numbers: one beyond float32, a gap inside a list, and a label that
# may be a class or a missing value.
HUGE, GAP, NONE = "huge", "gap", "none"

# The cells of a column of truth values. R writes NA for a gap in one.
TRUTH = dict.fromkeys(["True", "TRUE", "true"], True) | dict.fromkeys(["False", "FALSE", "false"], False)
_TRUTH_OR_GAP = pa.array([*TRUTH, "NA"])

# With this share of numbers, the text in a column is more likely a slip than its nature.
_MOSTLY = 0.9

_SAMPLE = 16


def cells_of(block: Block, rules: ColumnRules) -> dict[str, tuple[pa.Array, pa.Array]]:
    """The cells of each column, trimmed and as they are written, with null for an empty one."""
    header = block.files.header
    if (at := block.text.find("\0")) >= 0:
        place = block.place(sum(1 for _ in lines_of(block.text[: at + 1])))
        raise BalanceError(
            f"{place} holds a zero byte, as a damaged file does. Restore it, or remove the byte."
        )
    dialect, quoted = header.dialect, header.dialect.has_quotes(block.text)
    is_strict = not quoted or matches(dialect.closed(strict=True), block.text)
    if not is_strict:
        block.check_quotes()
    if (columns := _tidy_columns(block) if is_strict else None) is None:
        cells = list(zip(*(cells for _, cells in rows_of(block)), strict=True)) or [()] * len(header.cells)
        written = [_without_empty(pa.array(column, pa.string())) for column in cells]
        columns = list(map(trimmed, written)), written
    found, written = columns
    if quoted and not rules.options.quoting:
        label = header.names.index(rules.label_column) if rules.label_column in header.names else None
        _check_nothing_is_swallowed(block, found[: header.least_cells], label)
    return dict(
        zip(header.names, zip(found, found if header.is_padded else written, strict=True), strict=True)
    )


def rows_of(block: Block) -> Iterator[tuple[int, list[str]]]:
    """Yields the line and the cells, as written, of each row that is neither blank nor a repeat of the header."""
    header, text = block.files.header, block.text
    names, least = list(header.cells), header.least_cells
    if header.dialect.has_quotes(text):
        text = header.dialect.without_spaces_around_quotes(text)
    for line, last, cells in header.dialect.rows(lines_of(text), as_written=True):
        if len(cells) < least:
            fault = (
                f"has {len(cells)} of the {least} cells that a row needs. "
                "Complete the row, or remove it if it is a note."
            )
        elif len(cells) > len(names) and any(map(str.strip, cells[least:])):
            fault = (
                f"has {len(cells):,} cells, but there are {len(names):,} columns. "
                f"Give each value a column, and quote values that hold {header.dialect.delimiter!r}."
            )
            if any(cell.startswith(quote := "'") for cell in cells):
                fault += f" If the file puts cells in single quotes, pass {arg('quoting', quote)}."
        else:
            if any(cell.strip() != name for cell, name in zip(cells, names[:least], strict=False)):
                yield line, cells[: len(names)] + [""] * (len(names) - len(cells))
            continue
        raise (BalanceError if line == last else QuoteError)(f"{block.place(line)} {fault}")


def _largest_row(data: bytes, dialect: Dialect) -> tuple[int, int]:
    """The most cells and the most bytes of a row. Every quote must open or close a cell, or be doubled in one."""
    text = np.frombuffer(data, np.uint8)
    signs = [sign for sign in b"\r" + dialect.quote.encode() if sign in data]
    marks = np.flatnonzero(
        functools.reduce(np.logical_or, (text == sign for sign in signs), text == ord("\n"))
    )
    is_quote = text[marks] == ord(dialect.quote or '"')
    is_outside = is_quote.cumsum() % 2 == 0
    # The delimiters from each mark to the next, and before the first. The narrowest type that holds them sums fastest.
    narrowest = np.min_scalar_type(np.diff(marks, prepend=0, append=len(text)).max())
    is_delimiter = (text == ord(dialect.delimiter)).view(np.uint8)
    delimiters = np.add.reduceat(is_delimiter, np.append(0, marks), dtype=narrowest).astype(np.int64)
    ends = np.flatnonzero(is_outside & ~is_quote)
    before_end = (delimiters * np.append(True, is_outside)).cumsum()[ends]
    return 1 + int(np.diff(before_end, prepend=0).max()), int(np.diff(marks[ends], prepend=-1).max())


def _tidy_columns(block: Block) -> tuple[list[pa.Array], list[pa.Array]] | None:
    """The trimmed cells, and the written ones. None if a row is faulty, or is one to leave out."""
    header, data = block.files.header, block.text.encode()
    dialect, least = header.dialect, header.least_cells
    # Arrow 10 writes beyond its buffer when a row has more cells than it expects, so it is told of the widest.
    width, longest = _largest_row(data, dialect)
    # Only Python's parser takes several spaces for one delimiter.
    if not least <= width <= len(header.cells) + 1 or dialect.delimiter == " ":
        return None
    # Arrow drops the "\n" of a "\r\n" that lies across two of its blocks, even inside quotes.
    block_size = max(_PARSED_BYTES, 2 * longest)
    if dialect.has_quotes(block.text) and b"\r\n" in data:
        block_size = len(data) + 1
    numbers = [str(i) for i in range(width)]
    try:
        # Unlike read_csv, this sets up no signal handler, for which Arrow 10 walks all of Python's objects.
        table = csv.open_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=block_size, column_names=numbers),
            csv.ParseOptions(
                delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(numbers, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        ).read_all()
    except pa.ArrowInvalid:
        return None
    if width > len(header.cells) and any(each.null_count < len(each) for each in table.columns[least:]):
        return None
    whole = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in table.columns]
    written = (whole + [pa.nulls(table.num_rows, pa.string())] * len(header.cells))[: len(header.cells)]
    found = list(map(trimmed, written))

    # A blank row is empty in every column, and a repeated header has every column's name.
    blank = repeat = np.ones(table.num_rows, bool)
    for name, column in zip(header.cells[:least], found, strict=False):
        blank = blank & column.is_null().to_numpy(zero_copy_only=False)
        repeat = repeat & pc.equal(column.fill_null(""), name).to_numpy(zero_copy_only=False)
        if not (blank.any() or repeat.any()):
            return found, written
    return None


def _lowest_byte(column: pa.Array) -> int:
    """Bytes beyond ASCII count as negative."""
    return int(np.frombuffer(column.buffers()[2] or b"", np.int8).min(initial=127))


def trimmed(column: pa.Array) -> pa.Array:
    """The column itself, if no cell has spaces around it."""
    if _lowest_byte(column) > ord(" "):
        return column
    cells = pc.utf8_trim_whitespace(column)
    return column if cells.equals(column) else _without_empty(cells)


def _without_empty(column: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(column, ""), None, column)


def _check_nothing_is_swallowed(block: Block, found: list[pa.Array], label: int | None) -> None:
    """Two stray quotes make one well-formed cell of the rows between them.

    Such a cell is known by this: without the quotes, each of its lines would be a whole row, with a label
    if the table has one.
    """
    delimiter = block.files.header.dialect.delimiter
    escaped = block.files.header.dialect.escaped
    pattern = f"(?s)[\r\n].*{escaped}|{escaped}.*[\r\n]"
    suspects = [
        pc.indices_nonzero(pc.match_substring_regex(column, pattern).fill_null(False))
        for column in found
        if _lowest_byte(column) < ord(" ")
    ]
    if not sum(map(len, suspects)):
        return
    numbers = np.unique(pa.concat_arrays(suspects).to_numpy())
    known = set() if label is None else set(found[label].unique().to_pylist())
    taken = [column.take(numbers).fill_null("").to_pylist() for column in found]
    for number, cells in zip(numbers, zip(*taken, strict=True), strict=True):
        lines = [line.split(delimiter) for line in re.split("[\r\n]+", delimiter.join(cells))]
        if any(len(line) < len(found) or any(line[len(found) :]) for line in lines):
            continue
        strange = [] if label is None else [line[label].strip() for line in lines]
        strange = [cell for cell in strange if cell not in known]
        if len(known) > _FEW_LABELS:
            strange = [cell for cell in strange if not re.fullmatch(r"[\d.,+-]+", cell)]
        if delimiter == "\t" or 2 * len(strange) < len(lines):
            line = next(line for i, (line, _) in enumerate(rows_of(block)) if i == number)
            raise QuoteError(
                f"{block.place(line)}: a quote opens a cell that runs over {len(lines):,} lines, and each looks "
                f"like a row of its own. Mend the quotes. If it is one cell, pass {arg('quoting', True)}."
            )


@dataclasses.dataclass
class Profile:
    """What some cells of one column hold.

    Attributes:
        counts: Cells by form. Empty cells have none.
        examples: The first cell of each form, and of each fault.
        fractions: Some number is a measurement, and no count or id.
        largest: The size of the largest number, unless there are fractions.
        only_truth: Each cell is a truth value, or a gap among these.
        long: Some whole number is more than int64 holds.
    """

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: dict[str, str] = dataclasses.field(default_factory=dict)
    fractions: bool = False
    largest: float = 0
    only_truth: bool = True
    long: bool = False

    def add(self, later: "Profile") -> None:
        self.counts.update(later.counts)
        self.examples = later.examples | self.examples
        self.fractions |= later.fractions
        self.largest = max(self.largest, later.largest)
        self.only_truth &= later.only_truth
        self.long |= later.long

    def decide(self, preferred: pa.DataType | None = None) -> tuple[pa.DataType, set[str]]:
        """The column's type, and the forms and faults in its way.

        Where numbers are `preferred`, cells that could be numbers or text are numbers.
        """
        forms = set(self.counts) - {"missing"}
        values = sum(self.counts[form] for form in forms)
        stays_number = preferred is not None and forms <= _NUMBERS and (preferred is FLOAT or not self.long)
        ids = ("code" in forms or self.long) and not self.fractions and forms <= {*_NUMBERS, "text"}
        is_text = not forms or ids or self.counts["text"] > (1 - _MOSTLY) * values
        if preferred is TEXT or (is_text and not stays_number):
            return TEXT, set()
        # Where commas may be decimal, 1.234 may be over a thousand, unless another cell shows otherwise.
        plain = {"integer", "code", "float", *(["point_or_thousands"] if "float" in forms else [])}
        if "comma" in forms and forms <= {"integer", "comma", "comma_or_thousands"}:
            plain = forms
        if stays_number and ids and "code" in forms:
            plain -= {"code"}
        is_wide = self.largest > LARGEST_EXACT_FLOAT and not self.fractions
        whole = (forms == {"integer"} or is_wide) and not self.long
        return INTEGER if whole else FLOAT, (forms - plain) | ({HUGE, GAP, NONE} & set(self.examples))


def read_values(cells: pa.Array, delimiter: str, kind: pa.DataType | None = None) -> tuple[pa.Array, Profile]:
    """The values of trimmed cells for a feature of type `kind`, and what they hold. Floats are still float64.

    Without `kind`, they get the type that they would have alone, except that whole numbers stay integers.
    """
    if cells.null_count == len(cells):
        return pa.nulls(len(cells), stored_type(kind)), Profile()
    if kind in (None, FLOAT) and (quick := _read_fractions(cells, delimiter)):
        return quick
    distinct = cells.dictionary_encode()
    texts, which = distinct.dictionary, distinct.indices
    profile, is_number = _find_forms(texts, np.bincount(which.drop_null().to_numpy()), delimiter)
    if kind == TEXT or not is_number.any():
        return (
            cells.cast(TEXT) if kind in (None, TEXT) else pa.nulls(len(cells), stored_type(kind))
        ), profile

    spelt = pc.if_else(pa.array(is_number), texts, None)
    spelt = pc.ascii_ltrim(pc.replace_substring(spelt, ",", ".") if delimiter != "," else spelt, "+")
    doubles = spelt.cast(pa.float64())
    integers = _find_sizes(texts, spelt, doubles, profile)
    if kind is None:
        kind, faults = profile.decide()
        kind = TEXT if faults or kind == TEXT else FLOAT if integers is None else INTEGER
    if kind == TEXT:
        return cells.cast(TEXT), profile
    return (integers if integers is not None and kind == INTEGER else doubles).take(which), profile


def _read_fractions(cells: pa.Array, delimiter: str) -> tuple[pa.Array, Profile] | None:
    """The usual column of measurements is read at once, with no need for each cell's form."""
    sample = [cell for cell in cells[:_SAMPLE].to_pylist() if cell and cell.lower() not in _MISSING]
    plain = [cell for cell in sample if len(cell) < 40 and _FLOAT.fullmatch(cell)]
    telling = [cell for cell in plain if "." in cell and not _MAYBE_THOUSANDS.fullmatch(cell)]
    if len(plain) < len(sample) or not (telling if delimiter == ";" else "." in "".join(plain)):
        return None
    profile = Profile(fractions=True, only_truth=False)
    if (doubles := _finite(cells)) is None:
        missing = is_missing(cells)
        if not missing.true_count or (doubles := _finite(pc.if_else(missing, None, cells))) is None:
            return None
        profile.counts["missing"] = missing.true_count
        profile.examples["missing"] = cells.filter(missing)[0].as_py()
    numbers = _present(doubles)
    if all((some == np.rint(some)).all() for some in (numbers[:_SAMPLE], numbers)):
        return None
    profile.counts["float"], profile.examples["float"] = len(numbers), (telling or plain)[0]
    return doubles, profile


def _present(doubles: pa.Array) -> Floats:
    numbers: Floats = (doubles.drop_null() if doubles.null_count else doubles).to_numpy()
    return numbers


def _finite(cells: pa.Array) -> pa.Array | None:
    with contextlib.suppress(pa.ArrowInvalid):
        doubles = cells.cast(pa.float64())
        if np.abs(_present(doubles)).max() <= LARGEST_FLOAT:
            return doubles
    return None


def stored_type(kind: pa.DataType | None) -> pa.DataType:
    """The type in which `read_values` gives the values of a feature of this type."""
    return pa.null() if kind is None else pa.float64() if kind == FLOAT else kind


def is_missing(cells: pa.Array) -> pa.Array:
    """Which cells would be missing values among numbers."""
    return pc.is_in(pc.ascii_lower(cells), value_set=pa.array(_MISSING))


def _find_forms(texts: pa.Array, times: np.ndarray, delimiter: str) -> tuple[Profile, np.ndarray]:
    """`texts` are distinct cells in order of first occurrence. Also returns which of them are numbers."""
    # Commas cannot be decimal between commas, and points part thousands only between semicolons.
    impossible = {"comma", "comma_or_thousands"} if delimiter == "," else set()
    impossible |= set() if delimiter == ";" else {"point_or_thousands"}
    patterns = [(form, pattern) for form, pattern in _FORMS.items() if form not in impossible]
    profile, is_number = Profile(), np.zeros(len(texts), bool)
    profile.only_truth = len(texts) <= len(_TRUTH_OR_GAP) and not pc.is_in(texts, _TRUTH_OR_GAP).false_count
    left = np.arange(len(texts))
    # Most columns are done after two steps: they hold integers, or nothing like a number.
    for form, pattern in [patterns[0], ("text", _ANY_FORM), *patterns[1:], ("formatted", "(?s:.*)")]:
        cells = texts if len(left) == len(texts) else texts.take(left)
        found = pc.match_substring_regex(cells, f"(?i)^(?:{pattern})$").to_numpy(zero_copy_only=False)
        found = ~found if form == "text" else found
        if len(members := left[found]):
            profile.counts[form] += int(times[members].sum())
            profile.examples.setdefault(form, texts[members[0]].as_py())
            is_number[members] = form in _NUMBERS
        if not len(left := left[~found]):
            break
    return profile, is_number


def _find_sizes(texts: pa.Array, spelt: pa.Array, doubles: pa.Array, profile: Profile) -> pa.Array | None:
    """Notes in `profile` how large and how whole the numbers are. Returns them as int64, if they all fit."""
    numbers: Floats = np.abs(doubles.fill_null(0).to_numpy())
    largest = numbers.max()
    profile.fractions = bool((numbers != np.rint(numbers)).any())
    profile.largest = float(largest)
    if largest < 2**53:
        return None if profile.fractions else doubles.cast(INTEGER, safe=False)

    integers = None
    if largest <= 2**63 and not profile.fractions:
        try:
            integers = spelt.cast(INTEGER)
        except pa.ArrowInvalid:
            with contextlib.suppress(OverflowError):
                integers = pa.array(
                    [cell and int(decimal.Decimal(cell)) for cell in spelt.to_pylist()], INTEGER
                )
    if integers is None:
        beyond = spelt.filter(pa.array(numbers >= 2**63))
        profile.long = bool(len(beyond))
        # Nobody writes an id as 6e24, or as inf.
        profile.fractions |= bool(pc.any(pc.match_substring_regex(beyond, "(?i)[ei]")).as_py())
        infinite = pc.match_substring(spelt, "i", ignore_case=True).fill_null(False)
        huge = np.flatnonzero((numbers > LARGEST_FLOAT) & ~infinite.to_numpy(zero_copy_only=False))
        if len(huge):
            profile.examples[HUGE] = texts[huge[0]].as_py()
    return integers
