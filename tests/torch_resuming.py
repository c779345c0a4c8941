"""Kills and resumes training with the lines of docs/guides/pytorch-and-jax.md. `make test-torch` runs this."""

import functools
import itertools
import json
import signal

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.support import torch_jobs
from tests.support.torch_jobs import DATASET, EPOCHS, LABELS, lines_under
from tfx_balance import BalancedSampler, Equal

FRAMEWORKS = {
    "A loop of your own": torch_jobs.own_loop,
    "Lightning": torch_jobs.under_lightning,
    "Accelerate": torch_jobs.under_accelerate,
}


def run(name, folder, processes, code=None, **arguments):
    return torch_jobs.run(FRAMEWORKS[name], code or lines_under(name), folder, processes, **arguments)


def edited(name, *replacements):
    code = lines_under(name)
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    return code


def stream(processes):
    """By process, the batches of all epochs."""
    samplers = (BalancedSampler(LABELS, Equal(64), worker=i, workers=processes) for i in range(processes))
    return [[batch for _ in range(EPOCHS) for batch in sampler] for sampler in samplers]


@pytest.fixture(scope="module")
def unbroken_weights(tmp_path_factory):
    @functools.cache
    def weights(name, processes):
        folder = tmp_path_factory.mktemp("unbroken")
        assert run(name, folder, processes) == ([0] * processes, stream(processes))
        return json.loads((folder / "weights-0").read_text())

    return weights


@pytest.mark.parametrize("before_the_end", [4, 1, 0])
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_killed_training_goes_on_with_the_next_batch(
    name, processes, before_the_end, unbroken_weights, tmp_path
):
    """The checkpoint is saved some steps before the end of the second epoch."""
    whole = stream(processes)
    saved = 2 * len(whole[0]) // EPOCHS - before_the_end
    killed = run(name, tmp_path, processes, save_at=saved, kill_at=saved + 3)
    assert killed == ([-signal.SIGKILL] * processes, [batches[: saved + 3] for batches in whole])
    assert run(name, tmp_path, processes) == ([0] * processes, [batches[saved:] for batches in whole])
    assert json.loads((tmp_path / "weights-0").read_text()) == unbroken_weights(name, processes)


NO_START_STEP = ("start_step=self.steps_done(),", "")
NO_WORKERS = ("num_workers=2", "num_workers=0")
STATEFUL = (
    "return torch.utils.data.DataLoader(",
    "from torchdata.stateful_dataloader import StatefulDataLoader; return StatefulDataLoader(",
)


@pytest.mark.parametrize(
    ("changes", "save_at", "saved"),
    [
        ([], "epochs", 40),
        ([NO_START_STEP, NO_WORKERS], "epochs", 40),
        ([NO_START_STEP, NO_WORKERS, STATEFUL], "epochs", 40),
        ([NO_START_STEP, STATEFUL], 35, 35),
        ([], 7, 42),
        ([STATEFUL], 35, 35),
    ],
    ids=[
        "as documented",
        "by set_epoch",
        "stateful, between epochs",
        "stateful, within an epoch",
        "saved often",
        "stateful, as documented",
    ],
)
def test_lightning_resumes_from_its_other_checkpoints_and_loaders(changes, save_at, saved, tmp_path):
    code = edited("Lightning", *changes)
    run("Lightning", tmp_path, 1, code, save_at=save_at, kill_at=45)
    assert run("Lightning", tmp_path, 1, code) == ([0], [stream(1)[0][saved:]])


def test_lightning_does_not_replay_what_loader_workers_took_before_set_epoch(tmp_path):
    code = edited("Lightning", NO_START_STEP)
    run("Lightning", tmp_path, 1, code, save_at="epochs", kill_at=45)
    assert run("Lightning", tmp_path, 1, code) == ([1], [[]])
    assert "state_dict of your LightningDataModule" in (tmp_path / "error").read_text()


@pytest.mark.parametrize(
    ("name", "change", "way_out"),
    [
        ("Lightning", ("use_distributed_sampler=False, ", ""), "use_distributed_sampler=False"),
        ("Accelerate", ("step = 0\n", "accelerator.prepare(loader)\n"), "out of accelerator.prepare"),
    ],
)
def test_a_share_is_not_shared_out_again(name, change, way_out, tmp_path):
    assert run(name, tmp_path, 2, edited(name, change)) == ([1, 1], [[], []])
    error = (tmp_path / "error").read_text()
    assert error.startswith("BalanceError") and way_out in error


PREPARED = """
sampler = BalancedSampler(labels, Equal(64))
loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(2, epochs):
    loader.set_epoch(epoch)
    for batch in loader:
        train_step(model, optimizer, batch)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_a_prepared_loader_begins_at_the_epoch_that_is_set(processes, tmp_path):
    last_epoch = stream(1)[0][40:]
    shares = [last_epoch[rank::processes] for rank in range(processes)]
    assert run("Accelerate", tmp_path, processes, PREPARED) == ([0] * processes, shares)


SKIPPING = """
from accelerate import skip_first_batches

sampler = BalancedSampler(labels, Equal(64))
loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(1, epochs):
    rest = skip_first_batches(loader, 3) if epoch == 1 else loader
    rest.set_epoch(epoch)
    sampler.set_epoch(epoch)
    for batch in rest:
        train_step(model, optimizer, batch)
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_a_prepared_loader_skips_within_the_epoch_that_is_set(processes, tmp_path):
    shares = [stream(1)[0][20:][rank::processes][3:] for rank in range(processes)]
    assert run("Accelerate", tmp_path, processes, SKIPPING) == ([0] * processes, shares)


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("calls_set_epoch", [False, True])
def test_a_stateful_loader_that_is_saved_between_epochs_goes_on_with_the_next(num_workers, calls_set_epoch):
    def epoch_of(loader, epoch):
        if calls_set_epoch:
            loader.batch_sampler.set_epoch(epoch)
        return [rows.tolist() for _, _, rows in loader]

    seen, state = [], None
    for epoch in range(EPOCHS):
        sampler = BalancedSampler(LABELS, Equal(64))
        loader = StatefulDataLoader(DATASET, batch_sampler=sampler, num_workers=num_workers)
        if state:
            loader.load_state_dict(state)
        seen.append(epoch_of(loader, epoch))
        state = loader.state_dict()
    assert [list(itertools.chain(*seen))] == stream(1)
