"""A CSV as people save it gives the records of a clean one, or a message that names the cause."""

import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import rows_of
from tfx_balance import BalanceError
from tfx_balance.inputs.tables import table_chunks
from tfx_balance.inputs.tables.csv_files import CsvReader
from tfx_balance.inputs.tables.table_options import TableOptions

CLEAN = "size,weight,zip,label\n1,2.5,01234,café\n-3,4,99999,dog\n,,00001,dog\n"
EXPECTED = [
    {"label": ["café".encode()], "size": [1], "weight": [2.5], "zip": [b"01234"]},
    {"label": [b"dog"], "size": [-3], "weight": [4.0], "zip": [b"99999"]},
    {"label": [b"dog"], "size": None, "weight": None, "zip": [b"00001"]},
]


def reader(folder, passage_size):
    def read(*texts, notes=None, name="data{}.csv", **options):
        paths = [folder / name.format(i or "") for i in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        csv_reader = CsvReader(
            TableOptions("label", **options), f"{folder}/work", [] if notes is None else notes
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(table_chunks, "chunk_bytes", lambda columns: passage_size)
            parts = csv_reader.parts(list(map(str, paths)))
        return rows_of(part for each in parts.values() for part in each)

    return read


@pytest.fixture(params=[1 << 20, 1], ids=["whole", "row by row"])
def read(request, tmp_path):
    """Where a file is cut into passages must make no difference."""
    return reader(tmp_path, request.param)


def column(read, *cells, delimiter=",", **options):
    """As text, because 1 == 1.0."""
    text = "".join(
        f"{cell}{delimiter}{label}\n"
        for cell, label in zip(["x", *cells], ["label"] + ["a"] * 99, strict=False)
    )
    return repr([row["x"] for row in read(text, **options)])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("2.5", "2.500"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("2.5", "2,5"),
        CLEAN.replace("\n", "\n\n,,,\n  \n"),
        "Animals, by label\n\n" + CLEAN,
        "label,,,\n,,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("dog\n", "dog,\n"),
        CLEAN.replace("label\n", "label,\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "\u00a0,"),
        CLEAN.replace("dog", '"dog"').replace("2.5", '"2.5"'),
        CLEAN.replace("dog", ' "dog" '),
        CLEAN.replace("\n,,0", "\nNA,#N/A,0"),
        CLEAN.replace("\n-3", "\nsize,weight,zip,label\n-3"),
        CLEAN.replace("\n-3", '\n\ufeff"size",weight,zip,label\n-3'),
        "".join(f"{index},{line}\n" for index, line in zip(["", 0, 7, 2], CLEAN.splitlines(), strict=True)),
    ],
)
def test_as_spreadsheets_save_it(read, text):
    assert repr(read(text)) == repr(EXPECTED)


def test_encodings_names_and_gzip(read):
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == EXPECTED
    assert read(CLEAN.encode("cp1252"), encoding="cp1252") == EXPECTED
    assert read(gzip.compress(CLEAN.encode()), name="data.csv.gz") == EXPECTED
    assert read(gzip.compress(CLEAN.encode()), name="DATA.CSV.GZ") == EXPECTED
    header, rows = CLEAN.split("\n", 1)
    for text in (rows, "\ufeff" + rows.replace(",", "\t"), CLEAN):
        assert read(text, column_names=header.split(",")) == EXPECTED


def test_a_title_above_rows_without_a_header_is_skipped(read):
    header, rows = CLEAN.split("\n", 1)
    assert (
        read("|1x3 Cross validator\n\n" + rows, notes=(notes := []), column_names=header.split(","))
        == EXPECTED
    )
    assert "up to line 1, was skipped as a title" in notes[0]
    assert read("Animals,,,\n,,,\n1,2.5,01234,café\n", column_names=header.split(",")) == EXPECTED[:1]
    for first, other in (("7", "8"), ("Bob", "Eve")):
        assert len(read(f"{first},,\n{other},1,a\n", column_names=["id", "x", "label"])) == 2
    for text, names in (("1,2\n" + rows, header.split(",")), ("no label\nfine,good\n", ["text", "label"])):
        with pytest.raises(BalanceError, match=f"line 1 has . of the {len(names)} cells"):
            read(text, column_names=names)


def test_what_is_skipped_is_noted(read):
    read("Animals\n\n,size,label\n0,1,a\n", notes=(notes := []))
    assert "up to line 1, was skipped as a title" in notes[0]
    assert "skipped as row numbers" in notes[1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+1", "-0", "NA"], [[1], [0], None]),
        (["1.0", "2"], [[1.0], [2.0]]),
        (["31550020100.0", "", "31550020200.0", "3"], [[31550020100], None, [31550020200], [3]]),
        (["1e10", "+16777217"], [[10**10], [16777217]]),
        (["9007199254740993.0", "1"], [[2**53 + 1], [1]]),
        (["9223372036854775807", "-9223372036854775808"], [[2**63 - 1], [-(2**63)]]),
        (["9223372036854775808", "1"], [[b"9223372036854775808"], [b"1"]]),
        (["-12345678901234567890.0", "1.0"], [[b"-12345678901234567890.0"], [b"1.0"]]),
        (["1", "7" * 20_000], [[b"1"], [b"7" * 20_000]]),
        (["7", "-007", "NA"], [[b"7"], [b"-007"], [b"NA"]]),
        (["0x10", "0x11"], [[b"0x10"], [b"0x11"]]),
        (["007", "0.5"], [[7.0], [0.5]]),
        (["16777216", ".5", "+2.", "-0.0", "nan", "?"], [[16777216.0], [0.5], [2.0], [0.0], None, None]),
        (["1.5", "-inf", "25e-2"], [[1.5], [float("-inf")], [0.25]]),
        (["1", "1.8446744073709552e19"], [[1.0], [2.0**64]]),
        (["1", "1.50", "many"], [[b"1"], [b"1.50"], [b"many"]]),
        (["2024-01-05", "01.02.2024"], [[b"2024-01-05"], [b"01.02.2024"]]),
        (["NA", ""], [[b"NA"], None]),
        (["", ""], [None, None]),
    ],
)
def test_what_a_column_becomes(read, cells, expected):
    assert column(read, *cells) == repr(expected)


def test_one_plain_cell_settles_what_points_and_commas_mean(read):
    assert column(read, "1,250", "0,5", delimiter=";") == repr([[1.25], [0.5]])
    assert column(read, "1.250", "0.5", delimiter=";") == repr([[1.25], [0.5]])


def test_files_agree_on_each_type(read):
    rows = read("x,y,label\n1,1,a\n", "label;y;x\nb;01;0.5\n")
    assert repr([(row["x"], row["y"]) for row in rows]) == repr([([1.0], [b"1"]), ([0.5], [b"01"])])
    with pytest.raises(BalanceError, match=r"data1\.csv has the column 'z', which .*data\.csv lacks"):
        read("x,label\n1,a\n", "x,z,label\n1,1,a\n")


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["4,27", "3", "", "[1, 2]", "[]"], None, [[4, 27], [3], [], [1, 2], []]),
        (["1|2|", "0.5"], "|", [[1.0, 2.0], [0.5]]),
        (["[ 1  2]", "3"], " ", [[1, 2], [3]]),
        (["['a, b', 'c']", '["d"]', "['e' 'f']", "1"], None, [[b"a, b", b"c"], [b"d"], [b"e", b"f"], [b"1"]]),
    ],
)
def test_lists_in_cells(read, cells, separator, expected):
    assert column(read, *cells, delimiter="\t", list_columns=["x"], list_separator=separator) == repr(
        expected
    )


def test_lists_that_would_be_misread_are_refused(read):
    with pytest.raises(BalanceError, match=r"no cell of it has two items.*list_separator"):
        column(read, "a|b", "c", list_columns=["x"])
    for gap in ("", "NA"):
        with pytest.raises(BalanceError, match=f"line 3: .*'{gap}' leaves a gap in a list"):
            column(read, "1|2", f"1|{gap}|3", list_columns=["x"], list_separator="|")


def test_labels_can_be_renamed(read):
    rows = read("x,label\nlow.,low.\nb,low\n", rename_labels={"low.": "low"})
    assert [(row["x"], row["label"]) for row in rows] == [([b"low."], [b"low"]), ([b"b"], [b"low"])]
    for text in ("label\n3\n1\n", "label\n3.0\n1.0\n"):
        assert [row["label"] for row in read(text, rename_labels={3: 2})] == [[2], [1]]


REMARKS = [f"remark {i}" for i in range(8)]
STRAY = [*REMARKS[:2], '"never closed', *REMARKS[2:], 'the shelf is 15"', "last"]


def remarks(texts, delimiter):
    return f"text{delimiter}label\n" + "".join(f"{text}{delimiter}good\n" for text in texts)


@pytest.mark.parametrize("texts", [STRAY, STRAY[:5], [*REMARKS, '"Fine" is what I would say']])
def test_stray_quotes_lose_no_row(read, texts):
    typed = [[text.encode()] for text in texts]
    line = 2 + next(i for i, text in enumerate(texts) if '"' in text)
    assert [row["text"] for row in read(remarks(texts, "\t"))] == typed
    assert [row["text"] for row in read(remarks(texts, ","), quoting=False)] == typed
    for text in (remarks(texts, ","), remarks([*texts, '"so ""this"" is quoted"'], "\t")):
        with pytest.raises(BalanceError, match=f"line {line}: .*quote.*quoting=False"):
            read(text)


def test_a_cell_may_run_over_lines(read):
    text = 'text,label\n"Dear Bob,\nthanks",a\n"I paid 1,000\r\nfor it",b\n'
    assert [row["text"] for row in read(text.replace("Bob,", "Bob, hi"))] == [
        [b"Dear Bob, hi\nthanks"],
        [b"I paid 1,000\r\nfor it"],
    ]
    assert read(text)[0]["text"] == [b"Dear Bob,\nthanks"]
    assert len(read(remarks(STRAY, ","), quoting=True)) == 4


@given(
    st.lists(st.lists(st.text('xy ,;\t"\n\ré', max_size=6), min_size=2, max_size=2), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "  \r\n"]),
    st.sampled_from([1, 9, 1000]),
)
def test_whatever_a_csv_writer_wrote_comes_back(
    tmp_path_factory, rows, delimiter, quoting, end, passage_size
):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [["label", "a", "b"], *(["k", *r] for r in rows)]
    )
    found = reader(tmp_path_factory.mktemp("csv"), passage_size)(text.getvalue() + end, quoting=True)
    assert [[row["a"], row["b"]] for row in found] == [
        [[cell.strip().encode()] if cell.strip() else None for cell in row] for row in rows
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "Save it as 'CSV UTF-8'.*encoding="),
        (CLEAN.encode("utf-16-le").replace(b"\xe9", b"e"), "Save it as 'CSV UTF-8'"),
        (CLEAN.encode("cp1252"), "Save it as 'CSV UTF-8'"),
        (CLEAN.replace("-3", "-\x003"), "line 3 holds a zero byte"),
        (gzip.compress(CLEAN.encode(), mtime=0), "If it is compressed, unpack it"),
        ("", "is empty"),
        ("size,label\n", "a header but no rows"),
        (
            CLEAN.replace("label", "Label"),
            "no column 'label'. Set label_key to one of 'size', 'weight', 'zip', 'Label'",
        ),
        (CLEAN.partition("\n")[2], "header seems to be missing: line 1 holds values. Name its 4 columns"),
        ("fine, thanks\tgood\nbad day\tbad\nso so\tgood\n", "header seems to be missing.* 2 columns"),
        ("1,a\n2,b\nx,label\n3,c\n", "line 1 looks like a row of data"),
        (CLEAN.replace("zip", "size"), "line 1: the header has 'size' twice"),
        (CLEAN + "Source: the zoo\n", "line 5 has 1 of the 4 cells"),
        ('{"x": 1, "label": "a"}\n{"x": 2, "label": "b"}\n', "holds JSON.*read_json"),
        ('[\n  {\n    "label": "a"\n  }\n]', "holds JSON"),
        (CLEAN.replace("2.5", "2,5"), "line 2 has a value in a column without a name"),
        (",x,label\n0,1,a\nBob,2,b\n", "line 3 has a value in a column without a name"),
        (CLEAN + '1,1,1,"dog\n', "line 5: a cell begins with a quote, but does not end with one"),
        (CLEAN.replace("2.5", '"1,250"'), "line 2: column 'weight' holds numbers, but '1,250'"),
        (CLEAN.replace(",", ";").replace("2.5", "1,250"), "'1,250' is not plainly one"),
        (CLEAN.replace(",", ";").replace("2.5", "1.250"), "'1.250' is not plainly one"),
        (CLEAN.replace("2.5", "$2.50"), r"'\$2.50' is not plainly one"),
        (
            CLEAN.replace(",4,", ",1e39,"),
            "line 3: column 'weight' holds numbers, but '1e39' is beyond float32",
        ),
        (CLEAN.replace("-3", "-1e400"), "line 3: .*'-1e400' is beyond float32"),
        (
            CLEAN + '1,1,1,"big\r\ndog"\r\n\n' + "1,1,1,dog\n" * 20 + "1O,1,1,dog\n",
            "line 28: column 'size' holds numbers, but '1O'.* text_columns",
        ),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(BalanceError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text_columns": ["cost"]}, "text_columns names 'cost'"),
        ({"text_columns": "zip"}, "text_columns must be a list"),
        ({"column_names": ["a", "label"]}, "has 2 names, but .* line 1 has 4 cells"),
        ({"column_names": list("abcd")}, "column_names lacks 'label'"),
        ({"encoding": "ansi-ish"}, "is unknown"),
    ],
)
def test_wrong_options_are_named(read, options, message):
    with pytest.raises(BalanceError, match=message):
        read(CLEAN, **options)


def test_a_column_can_be_kept_as_text(read):
    assert read("price,label\n$2,1\n", text_columns=["price"]) == [{"label": [1], "price": [b"$2"]}]
