"""`BalancedSampler` as PyTorch's `batch_sampler`. `make test-torch` runs this in an environment of its own."""

import importlib.util
import itertools
import json
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tfx_balance import BalancedSampler, Equal, Tempered

SIZES = [1900, 100]


def data():
    """Two overlapping clouds, sorted by class, and each row's number."""
    y = torch.repeat_interleave(torch.tensor(SIZES))
    x = torch.randn(len(y), 2, generator=torch.Generator().manual_seed(0)) + 1.2 * y[:, None]
    return TensorDataset(x, y, torch.arange(len(y)))


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(2, 2)


def train(model, loader, epochs):
    """Returns the rows of each batch."""
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(epochs):
        for x, y, rows in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            seen.append(rows.tolist())
    return seen


def test_this_environment_has_no_tensorflow():
    assert importlib.util.find_spec("tensorflow") is None


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 4},
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_a_loader_gives_one_epoch_after_another(options):
    dataset = data()
    loader = DataLoader(dataset, batch_sampler=BalancedSampler(dataset.tensors[1], Equal(64)), **options)
    alone = BalancedSampler(dataset.tensors[1].numpy(), Equal(64))
    assert len(loader) == 60
    assert train(new_model(), loader, 3) == [*alone, *alone, *alone]


def test_balanced_batches_teach_the_rare_class():
    dataset, recall = data(), {}
    x, y, _ = dataset.tensors
    for recipe in (Equal(64), Tempered(64, 1)):
        model = new_model()
        train(model, DataLoader(dataset, batch_sampler=BalancedSampler(y, recipe)), 5)
        recall[type(recipe)] = model(x[y == 1]).argmax(1).float().mean().item()
    assert recall[Equal] > 0.7 and recall[Tempered] < 0.3


def test_setting_the_step_undoes_what_a_loader_fetched_ahead():
    dataset = data()
    sampler = BalancedSampler(list(dataset.tensors[1]), Equal(64))
    loader, seen = DataLoader(dataset, batch_sampler=sampler, num_workers=2), []
    for _ in range(2):
        seen += [rows.tolist() for _, _, rows in itertools.islice(loader, 10)]
        assert sampler.step > len(seen)
        sampler.step = len(seen)
    assert seen == list(BalancedSampler(dataset.tensors[1], Equal(64)))[:20]


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2
    )
    dataset, model = data(), torch.nn.parallel.DistributedDataParallel(new_model())
    sampler = BalancedSampler(dataset.tensors[1], Equal(64), worker=rank, workers=2)
    seen = train(model, DataLoader(dataset, batch_sampler=sampler), 2)
    (folder / f"{rank}.json").write_text(json.dumps([seen, model.module.weight.tolist()]))
    torch.distributed.destroy_process_group()


def test_two_processes_share_one_stream_and_one_goes_on_from_them(tmp_path):
    torch.multiprocessing.start_processes(worker, (tmp_path,), nprocs=2, start_method="spawn")
    (first, weights), (second, others) = (json.loads((tmp_path / f"{r}.json").read_text()) for r in range(2))
    assert weights == others != new_model().weight.tolist()
    steps = np.hstack([first, second])
    assert steps.shape == (60, 128)
    assert all(len(set(step)) == 128 for step in steps)
    assert ((steps >= SIZES[0]).sum(axis=1) == 64).all()
    assert len(np.unique(steps[:30])) == sum(SIZES)

    rest = list(BalancedSampler(data().tensors[1], Equal(64), start_step=2 * 60))
    times = np.bincount(np.append(steps, rest))
    assert np.ptp(times[: SIZES[0]]) <= 1 and np.ptp(times[SIZES[0] :]) <= 1
