"""The type of a CSV column: integers, floats or text. A column that could be read two ways is refused.

Each cell has a form, and the forms of all its cells decide a column's type.
"""

import collections
import contextlib
import dataclasses
import decimal
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfx_balance.arrays import Floats
from tfx_balance.inputs.tables.chunks import FLOAT, INTEGER, LARGEST_EXACT_FLOAT, LARGEST_FLOAT, TEXT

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

# Not forms, but faults of a cell in a column of numbers: one beyond float32, and a gap inside a list.
HUGE, GAP = "huge", "gap"

# With this share of numbers, the text in a column is more likely a slip than its nature.
_MOSTLY = 0.9

_SAMPLE = 16


@dataclasses.dataclass
class Profile:
    """What some cells of one column hold.

    Attributes:
        counts: Cells by form. Empty cells have none.
        examples: The first cell of each form, and of each fault.
        fractions: Some number is a measurement, and no count or id.
        wide: Some whole number is more than float32 holds exactly.
        long: Some whole number is more than int64 holds.
    """

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    examples: dict[str, str] = dataclasses.field(default_factory=dict)
    fractions: bool = False
    wide: bool = False
    long: bool = False

    def add(self, later: "Profile") -> None:
        self.counts.update(later.counts)
        self.examples = later.examples | self.examples
        self.fractions |= later.fractions
        self.wide |= later.wide
        self.long |= later.long

    def decide(self, preferred: pa.DataType | None = None) -> tuple[pa.DataType, set[str]]:
        """The column's type, which is `preferred` if its cells fit that, and the forms and faults in its way."""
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
        if stays_number:
            whole = preferred is INTEGER and not self.fractions
        else:
            whole = forms == {"integer"} or (self.wide and not self.fractions)
        return INTEGER if whole else FLOAT, (forms - plain) | ({HUGE, GAP} & set(self.examples))


def read(cells: pa.Array, delimiter: str, kind: pa.DataType | None = None) -> tuple[pa.Array, Profile]:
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
    profile = Profile(fractions=True)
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
    """The type in which `read` gives the values of a feature of this type."""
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
    profile.wide = bool(largest > LARGEST_EXACT_FLOAT)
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
