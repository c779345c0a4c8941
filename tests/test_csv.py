"""A CSV as people save it gives the records of a clean one, or a message that names the cause."""

import pytest

from tests.support import record, value
from tfx_balance import BalanceError
from tfx_balance.cli import csv_examples

CLEAN = "size,weight,zip,label\n1,2.5,01234,café\n-3,4,99999,dog\n,,00001,dog\n"
EXPECTED = [
    record(size=1, weight=2.5, zip="01234", label="café"),
    record(size=-3, weight=4.0, zip="99999", label="dog"),
]


def read(tmp_path, text, text_columns=()):
    path = tmp_path / "data.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [serialized for chunk in csv_examples.read(path, "label", text_columns) for serialized in chunk]


def test_a_clean_file(tmp_path):
    records = read(tmp_path, CLEAN)
    assert records[:2] == EXPECTED
    assert value(records[2], "size") is value(records[2], "weight") is None


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("2.5", "2.500"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("2.5", "2,5"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        "Animals, by label\n\n" + CLEAN,
        "label,,,\n,,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("dog", '"dog"').replace("2.5", '"2.5"'),
        CLEAN.replace("\n,,0", "\nNA,#N/A,0"),
        CLEAN.replace("\n-3", "\nsize,weight,zip,label\n-3"),
    ],
)
def test_as_spreadsheets_save_it(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "Save it as 'CSV UTF-8'"),
        (CLEAN.encode("cp1252"), "Save it as 'CSV UTF-8'"),
        ("", "is empty"),
        ("size,label\n", "a header but no rows"),
        (
            CLEAN.replace("label", "Label"),
            "no column 'label'. Set --label to one of 'size', 'weight', 'zip', 'Label'",
        ),
        (CLEAN.replace("zip", "size"), "line 1: the header has 'size' twice"),
        (CLEAN + "Source: the zoo\n", "line 5 has 1 cells, and the header has 4"),
        (CLEAN.replace("2.5", "2,5"), "line 2 has a value in a column without a name"),
        (CLEAN + '1,1,1,"dog\n', "line 5: unexpected end of data"),
        (CLEAN.replace("2.5", '"1,250"'), "line 2: column 'weight' holds numbers, but '1,250'"),
        (CLEAN.replace(",", ";").replace("2.5", "1,250"), "'1,250' is not plainly one"),
        (CLEAN.replace(",", ";").replace("2.5", "1.250"), "'1.250' is not plainly one"),
        (CLEAN.replace("2.5", "$2.50"), r"'\$2.50' is not plainly one"),
        (
            CLEAN + "1,1,1,dog\n" * 20 + "1O,1,1,dog\n",
            "line 25: column 'size' holds numbers, but '1O'.* --text",
        ),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(BalanceError, match=message):
        read(tmp_path, text)


def test_a_column_can_be_kept_as_text(tmp_path):
    assert read(tmp_path, "price,label\n$2,1\n", ["price"]) == [record(price="$2", label=1)]
    with pytest.raises(BalanceError, match="--text names 'cost'"):
        read(tmp_path, CLEAN, ["cost"])
