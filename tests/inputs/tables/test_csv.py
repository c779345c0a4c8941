"""A CSV as people save it gives the records of a clean one, or a message that names the cause."""

import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tables import exact_of, own_rows, read_data, rows_of
from tfx_balance import BalanceError
from tfx_balance.errors import spelt
from tfx_balance.inputs.tables import chunks

CLEAN = "size,weight,zip,label\n1,2.5,01234,café\n-3,4,99999,dog\n,,00001,dog\n"
EXPECTED = [
    {"label": ["café".encode()], "size": [1], "weight": [2.5], "zip": [b"01234"]},
    {"label": [b"dog"], "size": [-3], "weight": [4.0], "zip": [b"99999"]},
    {"label": [b"dog"], "size": None, "weight": None, "zip": [b"00001"]},
]


def reader(folder, block_size):
    def read(*texts, notes=None, name="data{}.csv", show=rows_of, **options):
        paths = [folder / name.format(i or "") for i in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(chunks, "chunk_bytes", lambda columns: block_size)
            found = read_data(paths, folder / "work", **options)
        if notes is not None:
            notes += map(spelt, found.notes)
        return show(found)

    return read


@pytest.fixture(params=[1 << 20, 1], ids=["whole", "row by row"])
def read(request, tmp_path):
    """Where a file is cut into blocks must make no difference."""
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
        "Animals,,,\n,,,\n" + CLEAN,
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
        "".join(
            f"{index},{line}\n"
            for index, line in zip(["", 0, "Bob", "2024-01-05"], CLEAN.splitlines(), strict=True)
        ),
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
    assert "skipped as a title" in notes[0]
    assert read("Animals,,,\n,,,\n" + rows, column_names=header.split(","), skip_rows=1) == EXPECTED
    for first, other in (("7", "8"), ("Bob", "Eve")):
        assert len(read(f"{first},,\n{other},1,a\n", column_names=["id", "x", "label"])) == 2
    for text, names in (("1,2\n" + rows, header.split(",")), ("no label\nfine,good\n", ["text", "label"])):
        with pytest.raises(BalanceError, match=f"line 1 has . of the {len(names)} cells"):
            read(text, column_names=names)


def test_what_is_skipped_is_noted(read):
    read("Animals\n\n,size,label\n0,1,a\n", notes=(notes := []))
    assert "skipped as a title" in notes[0]
    assert "no features: 'Unnamed: 0'" in notes[1]


def test_the_header_is_the_first_row_that_names_the_label(read):
    assert len(read(",x,label\n0,1,a\n1,2,label\n2,3,a\n")) == 3
    assert read("label,,,\n" + CLEAN) == EXPECTED
    for title in ("label,a\n", "1,2,3,4\n"):
        with pytest.raises(BalanceError, match=r"line 1 looks like a row.*skip_rows=1|line 2 has 4 cells"):
            read(title + CLEAN)
        assert read(title + CLEAN, skip_rows=1) == EXPECTED
    for delimiter in ":^ ]":
        assert read(CLEAN.replace(",,", 'NA,"",').replace(",", delimiter), delimiter=delimiter) == EXPECTED


def test_a_header_above_given_names_is_no_row(read):
    expected = [{"extra": None, "label": [b"a"], "text": [b"b"]}]
    assert read("Label,Text,\na,b,\n", column_names=["label", "text", "extra"]) == expected
    with pytest.raises(BalanceError, match=r"line 1 has some of the names.*skip_rows=1.*skip_rows=0"):
        read("label,v2\na,b\n", column_names=["label", "text"])
    for skipped in (0, 1):
        assert len(read("label,v2\na,b\n", column_names=["label", "text"], skip_rows=skipped)) == 2 - skipped


def test_columns_without_names_are_no_features_unless_named(read):
    text = ",x,label,,\nk1,1,a,,\nk2,2,b,remark,\n"
    assert read(text) == [{"label": [b"a"], "x": [1]}, {"label": [b"b"], "x": [2]}]
    assert read(text, show=own_rows)[1] == {"Unnamed: 0": "k2", "x": 2, "label": "b", "Unnamed: 3": "remark"}
    assert read(text, id_key="Unnamed: 0")[0]["Unnamed: 0"] == [b"k1"]
    with pytest.raises(BalanceError, match="line 2 has 4 cells, but there are 3 columns"):
        read("x,label,\n1,5,a,\n")


@pytest.mark.parametrize("quoted", ["", '"a,b"', 'a"b'])
@pytest.mark.parametrize(("rows", "extra"), [(0, 1_000_000), (16_382, 40)])
def test_a_row_with_too_many_cells_is_refused(tmp_path, rows, extra, quoted):
    text = "x,label\n" + "1,a\n" * rows + f"1,{quoted}" + ",1" * extra + f"\n1,{quoted}\n"
    with pytest.raises(BalanceError, match=f"line {rows + 2} has {extra + 2:,} cells"):
        reader(tmp_path, 1 << 22)(text)


def test_small_files_share_a_block_and_keep_their_names(tmp_path):
    read, texts = (
        reader(tmp_path, 1 << 20),
        ["x,label\n1,a\n2,a", "x,label\r3,b\r", "x,label\n", "x,label\n4,b\n"],
    )
    assert [row["x"] for row in read(*texts)] == [[1], [2], [3], [4]]
    assert read(*texts, show=lambda found: len(found.splits["all"])) == 1
    with pytest.raises(BalanceError, match=r"data4\.csv, line 3 has 1 of the 2 cells"):
        read(*texts, "x,label\n5,a\n6\n")
    with pytest.raises(BalanceError, match=r"data\.csv, line 2: a cell begins with a quote"):
        read('x,label\n"1,a\n', 'x,label\n2",b\n', quoting=True)


@pytest.mark.parametrize("key", ["id_key", "group_key", "time_key"])
@pytest.mark.parametrize(
    "cells", [["007", "7.0", "12.5"], ["1700000000.25", "9007199254740993"], ["1", "$2"]]
)
def test_a_key_arrives_as_it_is_written(read, key, cells):
    text = "x,label\n,a\n" + "".join(f"{cell},a\n" for cell in cells)
    assert read(text, show=lambda found: exact_of(found, "x"), **{key: "x"}) == [
        None,
        *map(str.encode, cells),
    ]


def test_an_id_is_never_a_float(read):
    assert column(read, "7.0", "8", id_key="x", held_types={"x": "float32"}) == "[[7], [8]]"
    assert column(read, "7.0", "8.5", id_key="x") == "[[b'7.0'], [b'8.5']]"


def test_a_table_need_not_have_a_label_that_is_derived(read):
    expected = [{"kind": [b"label"], "x": [1]}, {"kind": [b"a,b"], "x": [2]}]
    rows = '1;label\n2;"a,b"\n'
    assert read(f"x;kind\n{rows}", derive_fn=print) == expected
    assert read(f"Trips\nx;kind\n{rows}", derive_fn=print, skip_rows=1) == expected
    assert read(rows, derive_fn=print, column_names=["x", "kind"]) == expected
    assert read("Animals\n" + CLEAN, derive_fn=print) == EXPECTED


def test_derive_fn_gets_excluded_columns(read):
    options = {"derive_fn": print, "exclude_columns": ["tip", "note"], "show": lambda found: found}
    found = read("x,tip,note\n1,2,$1\n2,,3\n", **options)
    assert rows_of(found) == [{"x": [1]}, {"x": [2]}] and own_rows(found) == [{"x": 1}, {"x": 2}]
    assert repr((exact_of(found, "tip"), exact_of(found, "note"))) == repr(([2, None], [b"$1", b"3"]))


def test_derive_fn_gets_floats_unrounded(read):
    found = read("x,n,label\n0.1,1,a\n,2,b\n3,3,b\n", derive_fn=print, group_key="derived", show=lambda x: x)
    assert exact_of(found, "x") == [0.1, None, 3.0]


@pytest.mark.parametrize(
    ("held", "cells", "expected"),
    [
        ("string", ["1", "2.50", "$3"], [[b"1"], [b"2.50"], [b"$3"]]),
        ("float32", ["1", "501", "16777218"], [[1.0], [501.0], [16777218.0]]),
        ("int64", ["1", "501", "2.0", "NA"], [[1], [501], [2], None]),
        ("int64", ["NA"], [None]),
        ("int64", ["1", "12.5"], [[1.0], [12.5]]),
        ("int64", ["1", "many"], [[b"1"], [b"many"]]),
    ],
)
def test_an_earlier_type_stays_where_the_values_fit(read, held, cells, expected):
    assert column(read, *cells, held_types={"x": held}) == repr(expected)


def test_rows_come_back_with_their_own_values(read):
    text = "id,g,n,x,junk,label\n1,007,1,0.1,$1,a.\n2,7.5,,3,2,b\n"
    options = {"id_key": "id", "group_key": "g", "exclude_columns": ["junk"], "rename_labels": {"a.": "a"}}
    assert repr(read(text, show=own_rows, **options)) == repr(
        [
            {"id": 1, "g": 7.0, "n": 1, "x": 0.1, "label": "a."},
            {"id": 2, "g": 7.5, "n": None, "x": 3.0, "label": "b"},
        ]
    )


def test_columns_of_zeros_and_ones_are_one_label(read):
    options = {"label_key": ["late", "lost"], "multi_label": True}
    rows = read("lost,x,late\n1,1,True\n0.0,2,False\n1,3,False\n", **options)
    assert rows == [
        {"labels": each, "x": [x]} for x, each in enumerate([[b"late", b"lost"], [], [b"lost"]], 1)
    ]
    for cell, shown in (("2", "2"), ("", "no single value"), ("yes", "'yes'")):
        with pytest.raises(BalanceError, match=f"'lost' of label_key must hold 0 or 1.*has {shown}"):
            read(f"late,lost\n1,{cell}\n", **options)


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
    read("label\nlow.\n", rename_labels={"low.": "low", "hihg.": "high"}, notes=(notes := []))
    assert notes == ["rename_labels names 'hihg.', which no record has."]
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


@pytest.mark.parametrize("shift", range(11))
def test_a_quoted_line_end_stays_whole_wherever_it_lies(tmp_path, monkeypatch, shift):
    monkeypatch.setattr("tfx_balance.inputs.tables.csv_cells._PARSED_BYTES", 64)
    text = f"text,label\r\n{'x' * (1 + shift)},k\r\n" + '"a\r\nb",k\r\n' * 12
    assert [row["text"] for row in reader(tmp_path, 1 << 20)(text)][1:] == [[b"a\r\nb"]] * 12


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
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, rows, delimiter, quoting, end, block_size):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [["label", "a", "b"], *(["k", *r] for r in rows)]
    )
    found = reader(tmp_path_factory.mktemp("csv"), block_size)(text.getvalue() + end, quoting=True)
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
        (CLEAN.partition("\n")[2], "one of '1', '2.5'.*give those with column_names"),
        ("fine, thanks\tgood\nbad day\tbad\nso so\tgood\n", "one of 'fine, thanks', 'good'"),
        ("1,a\n2,b\nx,label\n3,c\n", "line 1 looks like a row of data"),
        (CLEAN.replace("zip", "label"), "header of .* has 'label' twice.*column_names.*skip_rows=1"),
        ("label\n1\nNone\n2\n", "line 3: .*'None' may be a class or a missing label.*text_columns"),
        ("label;text\n0;'a; b'\n", 'single quotes, pass quoting="\'"'),
        pytest.param(",".join(map(str, range(25_000))) + ",label\n", "20,000 different feature", id="wide"),
        (CLEAN + "Source: the zoo\n", "line 5 has 1 of the 4 cells"),
        ('[\n  {\n    "label": "a"\n  }\n]', "line 1 is not one whole JSON object.*read_json"),
        (CLEAN.replace("2.5", "2,5"), "line 2 has 5 cells, but there are 4 columns"),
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
        ({"exclude_columns": ["cost"]}, "exclude_columns names 'cost'"),
        ({"exclude_columns": ["zip"], "id_key": "zip"}, "'zip', which another argument needs"),
        ({"label_key": ["size", "cost"], "multi_label": True}, "label_key names 'cost'"),
        ({"label_key": ["size", "weight"]}, "pass multi_label=True"),
        ({"delimiter": "::"}, "delimiter must be"),
        ({"skip_rows": -1}, "skip_rows must be"),
        ({"encoding": "ansi-ish"}, "is unknown"),
    ],
)
def test_wrong_options_are_named(read, options, message):
    with pytest.raises(BalanceError, match=message):
        read(CLEAN, **options)


def test_a_column_can_be_kept_as_text(read):
    assert read("price,label\n$2,1\n", text_columns=["price"]) == [{"label": [1], "price": [b"$2"]}]
