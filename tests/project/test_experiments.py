"""The experiments' commands, on small made-up data in the formats of the real ones."""

import contextlib
import gzip
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from experiments import abalone, adult, after_training, display, goemotions, negatives, runs
from experiments.long_tail import __main__ as long_tail
from tfx_balance import ClassSummary


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs an experiment on the files in `tmp_path`, and returns the scores of its first seed by row."""
    # The real one takes over the output of the whole process.
    monkeypatch.setattr("pipelines.quiet.log_to", lambda path: contextlib.nullcontext())

    def run(experiment, *arguments):
        given = ["--data", tmp_path, "--output", tmp_path / "output", "--seeds", 0, *arguments]
        monkeypatch.setattr(sys, "argv", ["experiment", *map(str, given)])
        experiment.main()
        return results_in(tmp_path / "output")

    return run


def results_in(output):
    (root,) = output.iterdir()
    (plot,) = root.glob("*.png")
    assert plot.stat().st_size
    return {row: by_seed[0] for row, by_seed in json.loads((root / "results.json").read_text()).items()}


def write_abalone(folder):
    """The measurements say nothing, so the best guess is the mean of the batches."""
    rng = np.random.default_rng(0)
    rings = rng.permutation(np.repeat([8, 14, 22], [320, 60, 20]))
    lines = [f"{'MFI'[i % 3]},{f'{i % 2},' * 7}{count}\n" for i, count in enumerate(rings)]
    (folder / "abalone.data").write_text("".join(lines))


def test_abalone_and_resuming_it(command, tmp_path, capsys):
    write_abalone(tmp_path)
    results = command(abalone, "--steps", 150)
    assert results["natural"]["error over records"] < results["equal"]["error over records"] - 2
    assert results["equal"]["error over bins"] < results["natural"]["error over bins"] - 1
    assert results["equal, natural weights"]["bias"] == pytest.approx(results["natural"]["bias"], abs=0.5)
    table = re.findall(r"^\|.*", capsys.readouterr().out, re.M)
    assert len(table) == 2 + len(results)

    (root,) = (tmp_path / "output").iterdir()
    (root / "runs/equal-seed-0.json").unlink()
    command(abalone, "--steps", 150, "--resume", root)
    printed = capsys.readouterr().out
    assert re.findall(r"^\[.*", printed, re.M) == ["[3/4] equal, seed 0"]
    assert re.findall(r"^\|.*", printed, re.M) == table

    with pytest.raises(SystemExit, match=r'was run with .*"steps": 150'):
        command(abalone, "--steps", 151, "--resume", root)
    with pytest.raises(SystemExit, match="is not the folder of a run"):
        command(abalone, "--resume", tmp_path)


def write_adult(folder):
    """Age predicts the income weakly, and 5% of the women and 30% of the men have a high one."""
    rng = np.random.default_rng(0)
    for name, start, end in (("adult.data", "", ""), ("adult.test", "|1x3 Cross validator\n", ".")):
        male = np.arange(4000) % 2
        high = rng.random(4000) < np.where(male, 0.3, 0.05)
        rows = zip(rng.normal(40 + 10 * high, 10).round(), male, high, strict=True)
        lines = [
            f"{age}, ?, 1, a, 9, b, c, d, e, {'Male' if m else 'Female'}, 0, 0, 40, f, {'>' if h else '<='}50K{end}\n"
            for age, m, h in rows
        ]
        (folder / name).write_text(start + "".join(lines) + "\n")
    return high


def test_adult(command, tmp_path):
    high = write_adult(tmp_path)
    results = command(adult, "--steps", 300)
    worst = {row: scores["worst group"] for row, scores in results.items()}
    assert worst["natural"] < 10 < worst["by class"] < 55 < worst["by class and sex"]
    assert worst["natural, shifted"] > 55
    assert results["by class and sex"]["mean probability"] > 40
    for row in ("by class, corrected", "by class and sex, corrected"):
        assert results[row]["mean probability"] == pytest.approx(100 * high.mean(), abs=2)


def test_negatives(command, tmp_path):
    write_adult(tmp_path)
    results = command(negatives, "--positives", 200, "--bands", 4)
    kept = [scores["negatives"] for scores in results.values()]
    assert kept[:4] == [200, 200, 200, 800]
    # Chance gives 200 / 3,500. Bands that were not undone would turn the ranking flat.
    assert all(min(scores["by model"]) > 0.12 for scores in results.values())
    assert results["bands, with offsets"]["linear"] == pytest.approx(results["all"]["linear"], abs=0.02)


def test_goemotions(command, tmp_path):
    words = ["joy", "pride", "grief", "calm"]
    (tmp_path / "emotions.txt").write_text("\n".join(words))
    rng = np.random.default_rng(0)
    for name in ("train.tsv", "test.tsv"):
        sets = [np.flatnonzero(rng.random(4) < [0.2, 0.1, 0.02, 0.6]).tolist() or [3] for _ in range(500)]
        lines = [
            f'"So {" ".join(words[label] for label in labels)}\t{",".join(map(str, labels))}\tid{i}\n'
            for i, labels in enumerate(sets)
        ]
        (tmp_path / name).write_text("".join(lines))
    train = goemotions.read_splits(tmp_path)["train"]
    assert (len(train), goemotions.label_counts(train).index.tolist()) == (500, [3, 0, 1, 2])
    results = command(goemotions, "--steps", 60)
    assert len(results) == 3
    assert all(min(scores["by label"]) > 0.9 for scores in results.values())


def test_the_quarters_are_those_of_the_commonest_and_the_rarest_labels():
    y = np.eye(4)
    scores = goemotions.score(y * [1, 1, 1, -1], y)
    assert (scores["commonest quarter"], scores["rarest quarter"]) == (1, 0.25)


def test_long_tail_as_a_user_runs_it(tmp_path):
    # A tail so steep that a few natural steps cannot learn it.
    for part, counts in (("train", [3000, *[5] * 7, 110, 110]), ("t10k", [5] * 10)):
        labels = np.repeat(np.arange(10, dtype=np.uint8), counts)
        images = (np.arange(784) // 79 == labels[:, None]).astype(np.uint8) * 255
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(bytes(8) + labels.tobytes())
    assert np.bincount(long_tail.read_splits(tmp_path)["train"]["label"]).tolist() == [
        3000,
        *[5] * 7,
        100,
        60,
    ]

    arguments = ["--data", tmp_path, "--output", tmp_path / "output", "--epochs", "0.05", "--seeds", "0"]
    done = subprocess.run(
        [sys.executable, "-m", "experiments.long_tail", *arguments], capture_output=True, text=True
    )
    assert done.stderr == ""
    natural, balanced = map(float, re.findall(r"\d+\.\d+", done.stdout.splitlines()[-1]))
    assert (done.returncode, balanced > natural + 10) == (0, True), done.stdout
    results = results_in(tmp_path / "output")
    assert results.pop("2-wide, natural, published steps")["steps"] == 6
    assert {scores["steps"] for scores in results.values()} == {24}
    assert max(scores["accuracy"] for scores in results.values()) > 50


def test_deferred_and_progressive_balancing_end_with_equal_shares():
    summary = ClassSummary.from_labels([0] * 90 + [1] * 10)
    methods = {method.row: method for method in long_tail.methods(epochs=8)}

    def rare_shares(row, *steps):
        return [summary.shares(methods[row].batches, step=step)[1] for step in steps]

    assert methods["deferred"].steps == 3752
    assert rare_shares("deferred", 0, 3000, 3001) == pytest.approx([0.1, 0.1, 0.5])
    assert rare_shares("progressive", 0, 1876, 3751) == pytest.approx([0.1, 0.3, 0.5], abs=0.001)


@pytest.mark.parametrize("experiment", [abalone, adult, goemotions, long_tail, negatives])
def test_a_folder_without_the_data_says_where_to_get_it(command, tmp_path, experiment):
    with pytest.raises(SystemExit, match=r"has no .*(Get|Install) .* --data"):
        command(experiment)
    assert not (tmp_path / "output").exists()


def test_the_table_has_means_over_the_seeds(tmp_path):
    trainings = {"a": lambda seed: {"a": {"error": seed, "by class": np.array([seed, 10])}}}
    results = runs.collect(tmp_path, trainings, [4, 1, 4])
    assert display.table(results, {"error": ".1f", "by class": ".1f"}, by_seed="error").splitlines() == [
        "| Training | Error | By seed | By class |",
        "|---|---|---|---|",
        "| a | 2.5 | 1.0, 4.0 | 2.5 10.0 |",
    ]


@pytest.mark.parametrize("kind", ["plain", "thinned", "in_bands", "in_groups"])
def test_every_kind_of_made_up_scores_has_the_figures_that_are_taken_for_true(kind):
    sample = getattr(after_training, kind)(np.random.default_rng(0), 400_000)
    y, flags = sample["y"], sample["scores"] >= 2
    weights = sample.get("weights", np.ones(len(y)))
    found = {
        "precision": np.average(y[flags], weights=weights[flags]),
        "recall": flags[y].mean(),
        "flagged": np.average(flags, weights=weights),
    }
    assert found == pytest.approx(after_training.truth(2), rel=0.04)


def test_a_class_loses_half_its_recall():
    y, scores = np.arange(600) % 3, np.random.default_rng(0).normal(size=(600, 3))
    new, old = after_training.judge(y, after_training.with_half_the_recall(scores, y, 1), scores)
    assert new["recall/1"] == pytest.approx(old["recall/1"] / 2, abs=0.005)
    assert new["regressions"] == 1
