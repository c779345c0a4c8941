"""The installed command, in processes of its own."""

import contextlib
import os
import signal
import subprocess
import sys
from importlib import metadata

import pytest
from pyarrow import parquet

from tests.support.command import COMMAND, balanced, command
from tests.support.imports import FRAMEWORKS, ROOT
from tests.support.records import sorted_records, write_files, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import Balanced, BalanceError, balance

SHUTTLE = ROOT / "pipelines" / "shuttle" / "data" / "shuttle.csv"
OUTPUTS = ["anomalies", "balanced_examples", "class_report", "class_statistics"]

SHUTTLE_TABLE = """\
Class       train   share  written    eval   share  margin
Rad.Flow   36,469   78.6%   36,469   9,117   78.6%    ±1.0
High        7,122   15.3%   36,469   1,781   15.4%    ±2.4
Bypass      2,614    5.6%   36,469     653    5.6%    ±3.9
Fpv.Open      137   0.30%   36,469      34   0.29%     ±18
Fpv.Close      40  0.086%   36,469      10  0.086%     ±31
Bpv.Open       10  0.022%   36,469       3  0.026%     ±46
Bpv.Close       8  0.017%   36,469       2  0.017%     ±49
(total)    46,400          255,283  11,600
The margin is how many points a recall could be off, at 95% confidence.
"""

WAIT = """
import sys

def derive(rows):
    print("waiting", flush=True)
    sys.stdin.read()
    return {"same": rows["x"]}
"""


def write_csv(path, header, rows):
    path.write_text("".join(f"{','.join(map(str, row))}\n" for row in [header.split(), *rows]))


def test_shuttle(tmp_path):
    write_files(tmp_path, {"out/mine.txt": b"mine"})
    line = f"run '{SHUTTLE}' --label Class --output out"
    done = command(tmp_path, line)
    assert (done.returncode, done.stdout[: len(SHUTTLE_TABLE)]) == (0, SHUTTLE_TABLE), done.stderr
    assert done.stdout.endswith("out/class_report/report.html\n")
    assert "\nNote: " in done.stdout
    assert "Counting the classes." in done.stderr
    assert sorted(os.listdir(tmp_path / "out")) == [*OUTPUTS, "mine.txt"]
    assert len(examples_in(tmp_path / "out/balanced_examples").records()) == 255_283
    for artifact in ("out", "out/balanced_examples", "out/class_report"):
        assert command(tmp_path, f"show {artifact}").stdout == done.stdout.partition("Examples:")[0]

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
    assert "20 of the 30 records were placed by an earlier run" in printed


def test_split_writes_parquet_files_that_hold_on_the_next_day(tmp_path):
    for name, rows in (("monday", 20), ("tuesday", 30)):
        write_csv(tmp_path / f"{name}.csv", "id amount y", [(f"{i:03}", i + 0.1, i % 2) for i in range(rows)])
    done = command(tmp_path, "split monday.csv --label y --id-key id --output 1")
    assert done.stdout.endswith(
        "train:  1/train.parquet\neval:   1/eval.parquet\nReport: 1/class_report/report.html\n"
    ), done.stderr
    assert command(tmp_path, "show 1").stdout == done.stdout.partition("train:  ")[0]
    rows = parquet.read_table([str(tmp_path / f"1/{name}.parquet") for name in ("train", "eval")]).to_pylist()
    assert sorted((row["id"], row["amount"]) for row in rows) == [(f"{i:03}", i + 0.1) for i in range(20)]

    printed = command(tmp_path, "split tuesday.csv --label y --id-key id --output 2 --previous 1").stdout
    assert "20 of the 30 ids were placed by an earlier run" in printed
    checked = command(tmp_path, "check 2")
    assert (checked.returncode, "have no checksums" in checked.stderr) == (1, True)


def test_tfrecords_with_options(tmp_path):
    records = sorted_records({"a": 40, "b\x1b[31m": 8, "skip": 4})
    write_tfrecords(tmp_path / "data/plain.tfrecord", records[:20], "")
    write_tfrecords(tmp_path / "data/packed.gz", records[20:])
    flags = "--per-class 10 --split-ratios train=2,eval=1,test=1 --seed 4 --ignore-labels skip"
    done = command(tmp_path, f"run data --output out {flags}")
    assert "\nb\\x1b[31m " in done.stdout
    result = examples_in(tmp_path / "out/balanced_examples")
    assert result.counts() == {"a": 10, "b\x1b[31m": 10}
    assert result.counts("eval") == result.counts("test") == {"a": 10, "b\x1b[31m": 2, "skip": 1}


def test_a_derived_label_cut_at_given_times(tmp_path):
    rows = [(f"2024-{month:02}-{day:02}", day, 10) for month in (4, 5, 6) for day in range(1, 11)]
    write_csv(tmp_path / "trips.csv", "start tips fare", rows)
    (tmp_path / "tips.py").write_text(
        "def derive(rows):\n    return {'label': rows['tips'] > 0.75 * rows['fare']}\n"
    )
    times = "--time-key start --split-times train=..2024-05-01 eval=2024-06-01.."
    result = balanced(tmp_path, f"trips.csv --derive-fn tips.derive {times}")
    assert (result.counts(), result.counts("eval")) == ({0: 7, 1: 7}, {0: 7, 1: 3})


def test_a_thinned_class_has_weights(tmp_path):
    write_csv(tmp_path / "data.csv", "id label stands_for", [(i, int(i < 10), 3) for i in range(510)])
    flags = (
        "--keep train 0 0.1 --keep eval 0 1/4 --per-class none --weight-key stands_for --sample-weight-key w"
    )
    result = balanced(tmp_path, f"data.csv {flags}")
    assert (result.counts(), result.counts("eval")) == ({0: 40, 1: 8}, {0: 25, 1: 2})
    assert sum(result.values("w", "eval")) == pytest.approx(102 * 3)


def test_changed_records_need_an_id_or_a_promise(tmp_path):
    for day in (0, 1):
        write_csv(
            tmp_path / f"{day}.csv", "id x label", [(i, i + 100 * day * (i < 10), i % 2) for i in range(40)]
        )
    assert not command(tmp_path, "run 0.csv --output plain").returncode
    refused = command(tmp_path, "run 1.csv --output refused --previous plain")
    assert "--id-key" in refused.stderr
    assert "--records-never-change" in refused.stderr
    assert not command(
        tmp_path, "run 1.csv --output promised --previous plain --records-never-change"
    ).returncode

    assert not command(tmp_path, "run 0.csv --output first --id-key id").returncode
    second = balanced(tmp_path, "1.csv --id-key id --previous first --seed 1")
    first = examples_in(tmp_path / "first/balanced_examples")
    assert sorted(second.values("id", "eval")) == sorted(first.values("id", "eval"))


def test_a_group_of_two_parts_and_a_label_of_two_columns(tmp_path):
    rows = [f"{i % 2}~{i % 5}~{i}~secret~{int(i % 3 == 0)}~{int(i % 4 == 0)}\n" for i in range(60)]
    (tmp_path / "data.csv").write_text("".join(["Columns a and b\n", "site~user~x~name~a~b\n", *rows]))
    flags = "--skip-rows 1 --delimiter '~' --exclude-columns name --multi-label --label a --label b"
    result = balanced(tmp_path, f"data.csv {flags} --group-key site --group-key user")
    train, held_out = ({x % 10 for x in result.values("x", split)} for split in ("train", "eval"))
    assert (len(train), len(held_out), train & held_out) == (8, 2, set())
    assert Balanced.load(tmp_path / "out").report["classes"] == ["a", "b"]
    assert b"secret" not in b"".join(result.records())


@pytest.mark.parametrize("form", ["{c}/{split}{i}.png", "{split}/{c}/{i}.png"])
def test_folders(tmp_path, form):
    counts = {("train", "a"): 8, ("train", "b"): 4, ("eval", "a"): 2, ("eval", "b"): 1}
    paths = [form.format(split=split, c=c, i=i) for (split, c), n in counts.items() for i in range(n)]
    write_files(tmp_path / "data", {path: path.encode() for path in paths})
    result = balanced(tmp_path, "data")
    assert (result.counts(), result.counts("eval")) == ({"a": 8, "b": 8}, {"a": 2, "b": 1})


def test_what_is_skipped_is_printed(tmp_path):
    paths = ["a/1.png", "a/2.png", "a/1.xml", "b/1.png", "b/2.png", "c/.keep", "seed"]
    write_files(tmp_path / "data", {path: path.encode() for path in paths})
    done = command(tmp_path, "run data --output out")
    assert "give no class: 'data/c'." in done.stdout
    assert "skipped: 'data/seed', 'data/a/1.xml'." in done.stdout
    failed = command(tmp_path, "run data --output other --ignore-labels b")
    assert "give no class: 'data/c'." in failed.stderr


def test_files_for_each_split_and_a_check_of_the_output(tmp_path):
    rows = {"a-1.txt": "é;x|y\nf;x.\n", "a-2.txt": "g;y\n", "b.txt": "h;x|y\n"}
    write_files(tmp_path, {name: text.encode("cp1252") for name, text in rows.items()})
    flags = "--split train=a-*.txt --split test=b.txt --columns text,tags --label tags --encoding cp1252"
    flags += " --multi-label --list-separator | --rename-label x. x"
    result = balanced(tmp_path, flags)
    assert (sorted(result.values("text")), result.values("text", "test")) == (["f", "g", "é"], ["h"])
    assert Balanced.load(tmp_path / "out").report["classes"] == ["x", "y"]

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
def under_way(folder):
    """A run that has begun its work, and waits until its standard input is closed. It writes to `out`."""
    write_csv(folder / "data.csv", "x label", [(i, i % 2) for i in range(10)])
    (folder / "wait.py").write_text(WAIT)
    line = [COMMAND, "run", "data.csv", "--output", "out", "--derive-fn", "wait.derive", "--verbose"]
    with subprocess.Popen(
        line, cwd=folder, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert "waiting\n" in process.stderr
            yield process
        finally:
            process.kill()


def test_a_stopped_run_leaves_nothing(tmp_path):
    with under_way(tmp_path) as process:
        process.send_signal(signal.SIGTERM)
        process.stdin.close()
        assert process.wait() == 130
    assert not (tmp_path / "out").exists()


def test_the_next_run_clears_what_a_killed_one_left_but_not_a_living_one(tmp_path):
    data, output = tmp_path / "data.csv", tmp_path / "out"
    with under_way(tmp_path), pytest.raises(BalanceError, match="Another run is writing"):
        balance(data, output, "label")
    assert os.listdir(output)
    balance(data, output, "label")
    assert sorted(os.listdir(output)) == OUTPUTS


def test_version(tmp_path):
    assert command(tmp_path, "--version").stdout == f"{metadata.version('tfx-balance')}\n"


@pytest.mark.parametrize(
    ("line", "needless"),
    [
        ("run --help", {"numpy", "importlib.metadata"}),
        ("run data.csv --output out --verbose", {"scipy.stats", "scipy.optimize", "tqdm", "obstore"}),
        ("split data.csv --output out --verbose", {"scipy.stats", "scipy.optimize", "tqdm", "obstore"}),
    ],
)
def test_a_command_loads_only_what_it_needs(tmp_path, line, needless):
    write_csv(tmp_path / "data.csv", "x label", [(i, i % 2) for i in range(10)])
    python = [sys.executable, "-X", "importtime", COMMAND]
    done = subprocess.run([*python, *line.split()], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "tfx_balance.cli.main" in done.stderr
    assert not (needless | FRAMEWORKS) & set(done.stderr.split())
