"""Runs the code of docs/guides/hugging-face.md under a real Trainer. `make test-torch` runs this."""

import functools
import json
import re
import signal

import numpy as np
import pytest
from PIL import Image

from tests.support import torch_jobs
from tests.support.torch_jobs import EPOCHS, MANUAL, TEXT_LABELS
from tfx_balance import BalancedSampler, Equal

*BLOCKS, IMAGES = re.findall(r"```py\n(.*?)```", MANUAL.with_name("hugging-face.md").read_text(), re.DOTALL)
CODE = "\n".join(BLOCKS)
# 80 of the 100 rows of the large class are in train, and a batch takes 8.
BATCHES_AN_EPOCH = 10


def run(folder, processes, code=CODE, **arguments):
    return torch_jobs.run(torch_jobs.under_trainer, code, folder, processes, **arguments)


def outcome(folder):
    return json.loads((folder / "outcome-0").read_text())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.cache
    def batches_and_outcome(processes):
        folder = tmp_path_factory.mktemp("unbroken")
        codes, batches = run(folder, processes)
        assert codes == [0] * processes
        return batches, outcome(folder)

    return batches_and_outcome


@pytest.mark.parametrize("processes", [1, 2])
def test_the_trainer_gets_exact_batches(processes, unbroken):
    batches, found = unbroken(processes)
    train = np.array(found["train"])
    assert np.bincount(TEXT_LABELS[train]).tolist() == [80, 16]
    assert np.shape(batches) == (processes, EPOCHS * BATCHES_AN_EPOCH // processes, 16)
    assert (TEXT_LABELS[np.array(batches)].sum(axis=2) == 8).all()
    for worker, own in enumerate(batches):
        sampler = BalancedSampler(TEXT_LABELS[train], Equal(16), worker=worker, workers=processes)
        assert own == [train[rows].tolist() for _ in range(EPOCHS) for rows in sampler]


def test_a_model_that_has_learnt_nothing_gives_the_natural_shares(unbroken):
    assert np.mean(unbroken(1)[1]["probabilities"], axis=0) == pytest.approx([5 / 6, 1 / 6], abs=0.02)


@pytest.mark.parametrize(
    "code", [CODE, CODE.replace("[SetEpoch]", "[]")], ids=["as documented", "no callback"]
)
@pytest.mark.parametrize("before_the_end", [2, 0])
@pytest.mark.parametrize("processes", [1, 2])
def test_killed_training_goes_on_with_the_next_batch(processes, before_the_end, code, unbroken, tmp_path):
    whole, expected = unbroken(processes)
    saved = 2 * BATCHES_AN_EPOCH // processes - before_the_end
    killed = run(tmp_path, processes, code, save_at=saved, kill_at=saved + 3)
    assert killed == ([-signal.SIGKILL] * processes, [batches[: saved + 3] for batches in whole])
    assert run(tmp_path, processes, code) == ([0] * processes, [batches[saved:] for batches in whole])
    assert np.allclose(outcome(tmp_path)["probabilities"], expected["probabilities"], rtol=0, atol=1e-6)


def test_an_image_folder_gives_exact_batches(tmp_path):
    for name, count in (("cat", 24), ("lynx", 3)):
        (tmp_path / name).mkdir()
        for i in range(count):
            Image.new("RGB", (4, 4)).save(tmp_path / name / f"{i}.png")
    exec(IMAGES, names := {"folder": tmp_path})
    assert [y.bincount().tolist() for _, y in names["loader"]] == [[8, 8]] * 3
