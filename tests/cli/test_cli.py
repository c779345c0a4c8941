"""The installed command, in processes of its own."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from tests.support.components import write_examples
from tests.support.records import sorted_records, write_files, write_tfrecords
from tests.support.runs import examples_in
from tfx_balance import BalanceError, balance
from tfx_balance.cli import arguments, spelling

ROOT = Path(__file__).parent.parent.parent
SHUTTLE = ROOT / "pipelines" / "shuttle" / "data" / "shuttle.csv"
COMMAND = Path(sys.executable).with_name("tfx-balance")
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


def command(folder, *arguments, program=COMMAND, **environment):
    """Runs in `folder`, and checks that standard error stays short and no temporary file is left."""
    (folder / "tmp").mkdir(exist_ok=True)
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), **environment}
    done = subprocess.run([program, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert len(done.stderr.splitlines()) <= 25
    assert "Traceback" not in done.stderr
    assert not os.listdir(folder / "tmp")
    return done


def test_a_run_says_how_much_previous_held(tmp_path):
    for name, rows in (("monday", 20), ("tuesday", 30)):
        (tmp_path / f"{name}.csv").write_text("id,y\n" + "".join(f"{i},{i % 2}\n" for i in range(rows)))
    run = ("run", "--label", "y", "--no-statistics")
    assert "earlier run" not in command(tmp_path, *run, "monday.csv", "--output", "1").stdout
    printed = command(tmp_path, *run, "tuesday.csv", "--output", "2", "--previous", "1").stdout
    assert "20 of the 30 units were placed by an earlier run" in printed


def test_shuttle_from_a_wheel_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "-t", site, wheel],
        check=True,
    )
    assert not list(site.rglob("*.csv"))
    write_files(tmp_path, {"out/mine.txt": b"mine"})
    installed = {"program": site / "bin" / "tfx-balance", "PYTHONPATH": str(site)}
    where = command(
        tmp_path,
        "-c",
        "import tfx_balance; print(tfx_balance.__file__)",
        **{**installed, "program": sys.executable},
    )
    assert where.stdout.startswith(str(site))

    done = command(tmp_path, "run", SHUTTLE, "--label", "Class", "--output", "out", **installed)
    assert (done.returncode, done.stdout[: len(SHUTTLE_TABLE)]) == (0, SHUTTLE_TABLE), done.stderr
    assert done.stdout.endswith("out/class_report/report.html\n")
    assert "Counting the classes." in done.stderr
    assert sorted(os.listdir(tmp_path / "out")) == [*OUTPUTS, "mine.txt"]
    assert len(examples_in(tmp_path / "out/balanced_examples").records()) == 255_283
    for artifact in ("out", "out/balanced_examples", "out/class_report"):
        assert command(tmp_path, "show", artifact, **installed).stdout == SHUTTLE_TABLE

    again = command(tmp_path, "run", SHUTTLE, "--label", "Class", "--output", "out", **installed)
    assert (again.returncode, again.stderr.count("\n")) == (1, 1)
    assert "already exists" in again.stderr


def test_tfrecords_with_options(tmp_path):
    records = sorted_records({"a": 40, "b\x1b[31m": 8, "skip": 4})
    write_tfrecords(tmp_path / "data/plain.tfrecord", records[:20], "")
    write_tfrecords(tmp_path / "data/packed.gz", records[20:])
    options = [
        "--per-class",
        "10",
        "--split-ratios",
        "train=2,eval=1,test=1",
        "--seed",
        "4",
        "--ignore-labels",
        "skip",
    ]
    options += [
        "--no-statistics",
        "--beam-arg=--direct_running_mode=multi_processing",
        "--beam-arg=--direct_num_workers=2",
    ]
    done = command(tmp_path, "run", "data", "--output", "out", *options)
    assert [line.split() for line in done.stdout.splitlines()[1:4]] == [
        ["a", "20", "10", "10", "10"],
        ["b\\x1b[31m", "4", "10", "2", "2"],
        ["(unlabelled)", "2", "0", "1", "1"],
    ], done.stderr
    assert sorted(os.listdir(tmp_path / "data")) == ["packed.gz", "plain.tfrecord"]


@pytest.mark.parametrize("layout", ["classes", "splits", "examples"])
def test_folders(tmp_path, layout):
    counts = {"train": {"a": 8, "b": 4}, "eval": {"a": 2, "b": 1}}
    if layout == "examples":
        write_examples(tmp_path / "data", {split: sorted_records(each) for split, each in counts.items()})
    else:
        form = "{c}/{split}{i}.png" if layout == "classes" else "{split}/{c}/{i}.png"
        paths = [
            form.format(split=s, c=c, i=i)
            for s, each in counts.items()
            for c, n in each.items()
            for i in range(n)
        ]
        write_files(tmp_path / "data", {path: path.encode() for path in paths})
    done = command(tmp_path, "run", "data", "--output", "out", "--no-statistics")
    assert done.returncode == 0, done.stderr
    balanced = examples_in(tmp_path / "out/balanced_examples")
    assert (balanced.counts(), balanced.counts("eval")) == ({"a": 8, "b": 8}, {"a": 2, "b": 1})


def test_what_is_skipped_is_printed(tmp_path):
    paths = ["a/1.png", "a/2.png", "a/1.xml", "b/1.png", "b/2.png", "c/.keep", "seed"]
    write_files(tmp_path / "data", {path: path.encode() for path in paths})
    done = command(tmp_path, "run", "data", "--output", "out", "--no-statistics")
    assert "give no class: 'data/c'." in done.stdout
    assert "skipped: 'data/seed', 'data/a/1.xml'." in done.stdout
    failed = command(tmp_path, "run", "data", "--output", "other", "--ignore-labels", "b")
    assert "give no class: 'data/c'." in failed.stderr


def test_files_for_each_split_and_a_check_of_the_output(tmp_path):
    rows = {"a-1.txt": "é;x|y\nf;x.\n", "a-2.txt": "g;y\n", "b.txt": "h;x|y\n"}
    write_files(tmp_path, {name: text.encode("cp1252") for name, text in rows.items()})
    flags = "--split train=a-*.txt --split test=b.txt --columns text,tags --label tags --encoding cp1252"
    flags += " --multi-label --list-separator | --rename-label x. x --no-statistics --output out"
    done = command(tmp_path, "run", *flags.split())
    assert [line.split() for line in done.stdout.splitlines()[:3]] == [
        ["tags", "train", "test"],
        ["x", "2", "1"],
        ["y", "2", "1"],
    ], done.stderr

    assert command(tmp_path, "check", "out").returncode == 0
    (shard,) = (tmp_path / "out/balanced_examples/Split-test").iterdir()
    shard.write_bytes(shard.read_bytes()[::-1])
    done = command(tmp_path, "check", "out/balanced_examples")
    assert done.returncode == 1
    assert f"Split-test/{shard.name}" in done.stderr


def test_only_a_list_that_was_left_uncut_gets_a_note():
    line = "run a,b.csv --output o --columns x,label --classes a,b c --ignore-labels u,v"
    (note,) = arguments.notes_on(arguments.parse(line.split()))
    assert note.startswith("--ignore-labels got the single item 'u,v'")


def test_every_argument_of_balance_has_a_flag():
    parameters = set(inspect.signature(balance).parameters)
    assert parameters ^ set(arguments.flags()) == {"data", "schema", "progress", "split", "verbose"}
    line = "run x --output o --fold 1 5 --bins=-1,0,2.5 --previous p q --no-quoting --separate-duplicates"
    assert arguments.parse(line.split()) == {
        "command": "run",
        "data": ["x"],
        "output": "o",
        "label_key": "label",
        "fold": [1, 5],
        "bins": [-1, 0, 2.5],
        "previous": ["p", "q"],
        "quoting": False,
        "separate_duplicates": True,
    }


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("Check label_key, ignore_labels and the input.", "Check --label, --ignore-labels and the input."),
        ("pass ignore_labels=[-1, 9] or one_hot=True.", "pass --ignore-labels -1 9 or --one-hot."),
        ("list all classes in classes=[...].", "list all classes in --classes ...."),
        ("classes=['a, b', 'c'] has 2 classes.", "--classes 'a, b' 'c' has 2 classes."),
        ("split_ratios and fold both cut.", "--split-ratios and --fold both cut."),
        (
            "bins needs one. Use fewer bins. Leave out bins.",
            "--bins needs one. Use fewer bins. Leave out --bins.",
        ),
        ("pass per_class=None or fold=(i, k).", "pass --per-class none or --fold i k."),
        ("pass quoting=False, feature_statistics=False", "pass --no-quoting, --no-statistics"),
        ("Transform's 'a per_class b' is per_class", "Transform's 'a per_class b' is --per-class"),
        ("per_class.csv and per_class/x and x/per_class", "per_class.csv and per_class/x and x/per_class"),
    ],
)
def test_messages_use_the_flags(python, shell):
    assert spelling.as_flags(python) == shell


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "gone.csv", "--output", "new/out"], "gone.csv does not exist"),
        (["run", "data", "--output", "data/out"], "lies inside the data"),
        (["run", "data", "--output", "new/out", "--per-class", "most"], "--per-class must be"),
        (["run", "data", "--output", "new/out", "--split-ratios", "8:2"], "train=8,eval=2"),
        (["run", "data", "--output", "new/out"], "data/cut.gz is truncated"),
        (["run", "--output", "new/out"], "either DATA or --split"),
        (
            ["run", "gone.csv", "--output", "out", "--attributes", "s,a"],
            "item 's,a'. Separate several with spaces",
        ),
        (["run", "--attributes", "sex", "data", "--output", "out"], "DATA goes before"),
        (["show", "data"], "holds no class report"),
    ],
)
def test_an_error_is_short_and_leaves_nothing(tmp_path, arguments, message):
    write_tfrecords(tmp_path / "data/cut.gz", sorted_records({"a": 50, "b": 50}))
    os.truncate(tmp_path / "data/cut.gz", 300)
    done = command(tmp_path, *arguments)
    assert done.returncode
    assert message in "\n".join(done.stderr.splitlines()[-2:])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cut.gz", "data", "tmp"]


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
    table, output = pa.table({"label": [0, 1] * 5, "x": range(10)}), tmp_path / "out"
    with under_way(output) as process:
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(BalanceError, match="Another run is writing"):
                balance(table, output, "label")
        finally:
            process.kill()
    assert list(output.rglob("*.arrow"))
    balance(table, output, "label", feature_statistics=False)
    assert sorted(os.listdir(output)) == OUTPUTS


def test_help_loads_no_framework(tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", COMMAND, "run", "--help"], capture_output=True, text=True
    )
    assert "--per-class" in done.stdout
    assert not {"tensorflow", "tfx", "apache_beam", "numpy"} & set(done.stderr.split())
