"""The type of a CSV column: integers, floats or text. A column that could be read two ways is refused."""

import collections
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfx_balance.errors import BalanceError

# The first form that matches a cell is its form.
_FORMS = re.compile(
    r"(?P<empty>)"
    r"|(?P<missing>#?n/?a|nan|null|none|[?-])"
    r"|(?P<code>0\d+|\d{19,})"
    r"|(?P<integer>[+-]?\d{1,18})"
    r"|(?P<point_or_thousands>[+-]?[1-9]\d{0,2}\.\d{3})"
    r"|(?P<float>[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|inf))"
    r"|(?P<comma_or_thousands>[+-]?[1-9]\d{0,2},\d{3})"
    r"|(?P<comma>[+-]?\d+,\d+(?:e[+-]?\d+)?)"
    r"|(?P<formatted>[(+\u2212$€£' -]*(?:\d{1,3}(?:[.,'\u2019 \u00a0\u202f]\d{3})+|\d+)(?:[.,]\d+)?[ \u00a0]?[%$€£)-]?)"
    r"|(?P<text>.*)",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)

# With this share of numbers, the text in a column is more likely a slip than its nature.
_MOSTLY = 0.9


class Column:
    def __init__(self, name: str, path: Path, delimiter: str) -> None:
        self.name, self._path, self._delimiter = name, path, delimiter
        self._counts: collections.Counter[str] = collections.Counter()
        self._first: dict[str, tuple[int, str]] = {}

    def see(self, cell: str, line: int) -> None:
        form = _form(cell)
        self._counts[form] += 1
        self._first.setdefault(form, (line, cell))

    def writer(self, as_text: bool) -> Callable[[Any, str], None]:
        """A function that puts a cell into a tf.train.Feature. A missing value leaves the feature empty."""
        kind = "text" if as_text else self._kind()

        def write(feature: Any, cell: str) -> None:
            if kind == "text":
                feature.bytes_list.value.extend([cell.encode()] if cell else [])
            elif kind == "integer":
                feature.int64_list.value.extend([int(cell)] if _form(cell) == "integer" else [])
            else:
                is_missing = _form(cell) in ("empty", "missing")
                feature.float_list.value.extend([] if is_missing else [float(cell.replace(",", "."))])

        return write

    def _kind(self) -> str:
        counts = self._counts
        forms = set(counts) - {"empty", "missing"}
        values = sum(counts[form] for form in forms)
        if (
            not forms
            or counts["text"] > (1 - _MOSTLY) * values
            or ("code" in forms and forms <= {"code", "integer", "text"})
        ):
            return "text"
        if forms == {"integer"}:
            return "integer"
        plain = {"integer", "code", "float"}
        # Where commas may be decimal, 1.234 may be over a thousand, unless another cell shows otherwise.
        if "float" in forms or self._delimiter != ";":
            plain.add("point_or_thousands")
        if forms <= plain:
            return "float"
        if (
            self._delimiter != ","
            and "comma" in forms
            and forms <= {"integer", "comma", "comma_or_thousands"}
        ):
            return "float"
        line, cell = min(self._first[form] for form in forms - plain)
        raise BalanceError(
            f"{self._path}, line {line}: column {self.name!r} holds numbers, but {cell[:60]!r} is not plainly one. "
            "Write numbers like -1234.5, or name the column in --text to keep it as text."
        )


def _form(cell: str) -> str:
    match = _FORMS.fullmatch(cell)
    return str(match and match.lastgroup)
