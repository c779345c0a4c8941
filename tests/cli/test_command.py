"""The installed command, in processes of its own."""

import contextlib
import os
import signal
import subprocess
import sys
from importlib import metadata

import pyarrow as pa
import pytest

from tests.support.command import COMMAND, command, table
from tests.support.imports import FRAMEWORKS, ROOT
from tests.support.records import sorted_records, write_files, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import BalanceError, balance

SHUTTLE = ROOT / "pipelines" / "shuttle" / "data" / "shuttle.csv"
OUTPUTS = ["anomalies", "balanced_examples", "class_report", "class_statistics"]

SHUTTLE_TABLE = """\
Class      train before  train after    eval
Rad.Flow         36,469       36,469   9,117
High              7,122       36,469   1,781
Bypass            2,614       36,469     653
Fpv.Open            137       36,469      34
Fpv.Close            40       36,469      10
Bpv.Open             10       36,469       3
Bpv.Close             8       36,469       2
(total)          46,400      255,283  11,600
"""


def write_csv(path, header, rows):
    path.write_text("".join(f"{','.join(map(str, row))}\n" for row in [header.split(), *rows]))


def test_shuttle(tmp_path):
    write_files(tmp_path, {"out/mine.txt": b"mine"})
    line = f"run '{SHUTTLE}' --label Class --output out"
    done = command(tmp_path, line)
    assert (done.returncode, done.stdout[: len(SHUTTLE_TABLE)]) == (0, SHUTTLE_TABLE), done.stderr
    assert done.stdout.endswith("out/class_report/report.html\n")
    assert "Counting the classes." in done.stderr
    assert sorted(os.listdir(tmp_path / "out")) == [*OUTPUTS, "mine.txt"]
    assert len(examples_in(tmp_path / "out/balanced_examples").records()) == 255_283
    for artifact in ("out", "out/balanced_examples", "out/class_report"):
        assert command(tmp_path, f"show {artifact}").stdout == SHUTTLE_TABLE

    again = command(tmp_path, line)
    assert (again.returncode, again.stderr.count("\n")) == (1, 1)
    assert "already exists" in again.stderr


def test_a_run_says_how_much_previous_held(tmp_path):
    for name, rows in (("monday", 20), ("tuesday", 30)):
        write_csv(tmp_path / f"{name}.csv", "id y", [(i, i % 2) for i in range(rows)])
    assert (
        "earlier run" not in command(tmp_path, "run monday.csv --label y --output 1 --no-statistics").stdout
    )
    printed = command(tmp_path, "run tuesday.csv --label y --output 2 --previous 1").stdout
    assert "20 of the 30 units were placed by an earlier run" in printed


def test_tfrecords_with_options(tmp_path):
    records = sorted_records({"a": 40, "b\x1b[31m": 8, "skip": 4})
    write_tfrecords(tmp_path / "data/plain.tfrecord", records[:20], "")
    write_tfrecords(tmp_path / "data/packed.gz", records[20:])
    flags = "--per-class 10 --split-ratios train=2,eval=1,test=1 --seed 4 --ignore-labels skip"
    assert table(command(tmp_path, f"run data --output out {flags}"))[1:4] == [
        ["a", "20", "10", "10", "10"],
        ["b\\x1b[31m", "4", "10", "2", "2"],
        ["(unlabelled)", "2", "0", "1", "1"],
    ]


@pytest.mark.parametrize("form", ["{c}/{split}{i}.png", "{split}/{c}/{i}.png"])
def test_folders(tmp_path, form):
    counts = {("train", "a"): 8, ("train", "b"): 4, ("eval", "a"): 2, ("eval", "b"): 1}
    paths = [form.format(split=split, c=c, i=i) for (split, c), n in counts.items() for i in range(n)]
    write_files(tmp_path / "data", {path: path.encode() for path in paths})
    assert table(command(tmp_path, "run data --output out"))[1:3] == [
        ["a", "8", "8", "2"],
        ["b", "4", "8", "1"],
    ]


def test_what_is_skipped_is_printed(tmp_path):
    paths = ["a/1.png", "a/2.png", "a/1.xml", "b/1.png", "b/2.png", "c/.keep", "seed"]
    write_files(tmp_path / "data", {path: path.encode() for path in paths})
    done = command(tmp_path, "run data --output out --ignore-labels z")
    assert "give no class: 'data/c'." in done.stdout
    assert "skipped: 'data/seed', 'data/a/1.xml'." in done.stdout
    assert "Note: --ignore-labels names 'z'" in done.stdout
    failed = command(tmp_path, "run data --output other --ignore-labels b")
    assert "give no class: 'data/c'." in failed.stderr


def test_files_for_each_split_and_a_check_of_the_output(tmp_path):
    rows = {"a-1.txt": "é;x|y\nf;x.\n", "a-2.txt": "g;y\n", "b.txt": "h;x|y\n"}
    write_files(tmp_path, {name: text.encode("cp1252") for name, text in rows.items()})
    flags = "--split train=a-*.txt --split test=b.txt --columns text,tags --label tags --encoding cp1252"
    flags += " --multi-label --list-separator | --rename-label x. x --output out"
    assert table(command(tmp_path, f"run {flags}"))[:3] == [
        ["tags", "train", "test"],
        ["x", "2", "1"],
        ["y", "2", "1"],
    ]

    assert command(tmp_path, "check out").returncode == 0
    (shard,) = (tmp_path / "out/balanced_examples/Split-test").iterdir()
    shard.write_bytes(shard.read_bytes()[::-1])
    done = command(tmp_path, "check out/balanced_examples")
    assert done.returncode == 1
    assert f"Split-test/{shard.name}" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run gone.csv --output new/out", "gone.csv does not exist"),
        ("run data --output data/out", "lies inside the data"),
        ("run data --output new/out --per-class most", "--per-class must be"),
        ("run data --output new/out --fold 0 5 --time-key t", "Give --split-ratios train=8,eval=2 or"),
        ("run data --output new/out", "data/cut.gz is truncated"),
        ("run gone.csv --output out --attributes s,a", "item 's,a'. Separate several with spaces"),
        ("run --attributes sex data --output out", "DATA goes before"),
        ("show data", "holds no class report"),
    ],
)
def test_an_error_is_short_and_leaves_nothing(tmp_path, line, message):
    write_tfrecords(tmp_path / "data/cut.gz", sorted_records({"a": 50, "b": 50}))
    os.truncate(tmp_path / "data/cut.gz", 300)
    done = command(tmp_path, line)
    assert done.returncode
    assert message in "\n".join(done.stderr.splitlines()[-2:])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cut.gz", "data", "tmp"]


@pytest.mark.parametrize("line", ["--help", "run data.csv --output out", "show earlier"])
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_stops_early_is_no_error(tmp_path, line, unbuffered):
    write_csv(tmp_path / "data.csv", "x label", [(i, i % 2) for i in range(10)])
    balance(tmp_path / "data.csv", tmp_path / "earlier", "label")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as closed:
        environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
        done = subprocess.run(
            [COMMAND, *line.split()], cwd=tmp_path, env=environment, stdout=closed, stderr=subprocess.PIPE
        )
    assert (done.returncode, b"pipe" in done.stderr) == (0, False)


@contextlib.contextmanager
def under_way(output):
    line = [COMMAND, "run", SHUTTLE, "--label", "Class", "--output", output]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert any("Counting" in line for line in process.stderr)
        yield process


def test_a_stopped_run_leaves_nothing(tmp_path):
    with under_way(tmp_path / "out") as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130
    assert not os.listdir(tmp_path)


def test_the_next_run_clears_what_a_killed_one_left_but_not_a_living_one(tmp_path):
    rows, output = pa.table({"label": [0, 1] * 5, "x": range(10)}), tmp_path / "out"
    with under_way(output) as process:
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(BalanceError, match="Another run is writing"):
                balance(rows, output, "label")
        finally:
            process.kill()
    assert list(output.rglob("*.arrow"))
    balance(rows, output, "label")
    assert sorted(os.listdir(output)) == OUTPUTS


def test_version(tmp_path):
    assert command(tmp_path, "--version").stdout == f"{metadata.version('tfx-balance')}\n"


@pytest.mark.parametrize(
    ("line", "needless"),
    [
        ("run --help", {"numpy", "importlib.metadata"}),
        ("run data.csv --output out --verbose", {"scipy", "pandas", "tqdm", "obstore"}),
    ],
)
def test_a_command_loads_only_what_it_needs(tmp_path, line, needless):
    write_csv(tmp_path / "data.csv", "x label", [(i, i % 2) for i in range(10)])
    python = [sys.executable, "-X", "importtime", COMMAND]
    done = subprocess.run([*python, *line.split()], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "tfx_balance.cli.main" in done.stderr
    assert not (needless | FRAMEWORKS) & set(done.stderr.split())
