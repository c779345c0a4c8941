"""Times as text: what can mean only one thing is read, and the rest is refused."""

import numpy as np
import pyarrow as pa
import pytest

from tfx_balance import BalanceError, split_table
from tfx_balance.writing import times

SPELLINGS = {
    "2031-01-10 08:00:00 UTC": "2031-01-10T08:00",
    "2031-01-10 15:00:00.000 -0800": "2031-01-10T23:00",
    "2031-01-10T08:00:00.123456789+01:00": "2031-01-10T07:00:00.123456",
    "2031/01/10": "2031-01-10",
    "2032-09": "2032-09-01",
    "3 Jan 2024": "2024-01-03",
    "March 4, 2024 1:05 PM": "2024-03-04T13:05",
    "Wed, 03 Jan 2024 08:00:00 GMT": "2024-01-03T08:00",
    "9999-12-31": "9999-12-31",
}


def parse(*texts):
    return times.read_times(pa.array(texts, pa.large_binary()), "t")["date"].view("datetime64[us]").tolist()


def test_a_time_is_the_same_alone_and_among_other_spellings():
    expected = np.array(list(SPELLINGS.values()), "datetime64[us]").tolist()
    assert parse(*SPELLINGS) == [parse(text)[0] for text in SPELLINGS] == expected


@pytest.mark.parametrize(
    "text",
    [
        "13.13.2024",
        "01/02/24",
        "3 Jan 24",
        "Jan 3",
        "12:00",
        "2024-13-01",
        "2024-01-03 08:00 CST",
        "2024-01-03 08:00 UTC+3",
        "2024-01-01/2024-01-07",
        "2024-01-01 2024-01-07",
        "soon",
        b"\xff",
        "9" * 500,
    ],
)
def test_what_is_doubtful_is_refused(text):
    with pytest.raises(BalanceError, match=r"time_key='t' holds '.*ISO 8601"):
        parse("2024-01-01", text)


def eval_of(*tables):
    data = [pa.table({"t": each, "label": [i % 2 for i in range(len(each))]}) for each in tables]
    parts = split_table(data, "label", time_key="t", split_ratios={"train": 3, "eval": 1}, balance_splits=[])
    return parts["eval"]["t"].to_pylist()


@pytest.mark.parametrize(
    ("first", "second", "latest"),
    [
        (["03/01/2024", "01/02/2024"], ["01/13/2024", "01/04/2024"], "03/01/2024"),
        (["03.01.2024", "01.02.2024"], ["13.01.2024", "01.04.2024 08:00"], "01.04.2024 08:00"),
        (["20240301", "20240101"], ["2024-02-01", "2024-01-05"], "20240301"),
        (["2024-03-01", "2024-01-01"], ["12/25/2023", "2/1/2024"], "2024-03-01"),
    ],
)
def test_the_whole_input_settles_how_its_times_are_read(first, second, latest):
    assert eval_of(first, second) == eval_of(second + first) == [latest]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            ["03/01/2024", "01/02/2024"],
            ["01/03/2024", "01/04/2024"],
            "none shows whether the day or the month",
        ),
        (
            ["13/01/2024", "01/02/2024"],
            ["01/13/2024", "01/04/2024"],
            "both with the day and with the month first",
        ),
        (["17", "18"], ["2024-02-01", "2024-01-05"], "both dates and numbers"),
    ],
)
def test_times_that_the_whole_input_does_not_settle_are_refused(first, second, message):
    with pytest.raises(BalanceError, match=message):
        eval_of(first, second)
