"""JSON Lines files as records."""

import gzip

import pytest

from tests.support.tables import read_data, rows_of
from tfx_balance import BalanceError
from tfx_balance.records import tfrecords

LINES = (
    '\ufeff{"label": "a", "n": 1, "at": {"day": "2024-01-05"}, "tags": []}\r\n\n'
    '{"n": 2.5, "label": "b", "at": {"day": "2024-01-06"}, "tags": ["x"]}'
)


@pytest.fixture(params=[1 << 20, 1], ids=["whole", "line by line"])
def read(request, tmp_path, monkeypatch):
    def read(text, name="data", **options):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        with monkeypatch.context() as patch:
            patch.setattr(tfrecords, "CHUNK_BYTES", request.param)
            found = read_data(tmp_path / name, tmp_path / "work", **options)
        return rows_of(found)

    return read


@pytest.mark.parametrize("name", ["data", "data.jsonl.gz"])
def test_each_line_is_a_record(read, name):
    assert repr(read(LINES, name)) == repr(
        [
            {"at.day": [b"2024-01-05"], "label": [b"a"], "n": [1.0], "tags": []},
            {"at.day": [b"2024-01-06"], "label": [b"b"], "n": [2.5], "tags": [b"x"]},
        ]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"label": "a"', "line 4 is not one whole JSON object"),
        ("[1]", "line 4 is not one whole JSON object"),
        ('{"n": "many"}', "one type"),
        ('{"n": 18446744073709551615}', "too long to be read exactly"),
    ],
)
def test_what_cannot_be_read_is_named(read, line, message):
    with pytest.raises(BalanceError, match=message):
        read(f"{LINES}\n{line}\n", id_key="n")


def test_a_faulty_first_line_is_named(read):
    with pytest.raises(BalanceError, match="line 1 is not one whole JSON object"):
        read(f"# exported today\n{LINES}", "data.jsonl")


@pytest.mark.parametrize("after", [0, 5])
@pytest.mark.parametrize("fault", ['{"label": "a"}}{"label": "b"}', '{"label": "a"}\0{"label": "b"}', "null"])
def test_a_stray_sign_far_down_loses_no_rows(read, fault, after):
    line = '{"label": "' + "a" * 1000 + '"}\n'
    with pytest.raises(BalanceError, match="line 31 is not one whole JSON object"):
        read(f"{line * 30}{fault}\n{line * after}")
