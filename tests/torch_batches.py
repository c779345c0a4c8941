"""A plain PyTorch loop over `balanced_batches`. `make test-torch` runs this in an environment without TensorFlow."""

import itertools
import types
from pathlib import Path

import pytest
import torch

from tfx_balance import ClassSummary, Equal, balanced_batches, eval_batches

# In this artifact a record's class follows from its id, and nine in ten records are of one class.
ARTIFACT = Path(__file__).parent / "fixtures" / "format-2" / "classes"


def inputs(features):
    """Which side of each border between the classes a record is on."""
    return (torch.from_numpy(features["id"]) >= torch.tensor([600, 660, 674])).float()


def run_fn(fn_args):
    """Trains up to `fn_args.train_steps`, going on from its checkpoint if there is one."""
    torch.manual_seed(0)
    model, done = torch.nn.Linear(3, ClassSummary.load(fn_args.train_files).num_outputs), 0
    checkpoint = Path(fn_args.model_run_dir) / "checkpoint.pt"
    if checkpoint.exists():
        state, done = torch.load(checkpoint)
        model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    train = balanced_batches(fn_args.train_files, Equal(10), feature_spec=["id"], start_step=done)
    for features, y in itertools.islice(train, fn_args.train_steps - done):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs(features)), torch.from_numpy(y)).backward()
        optimizer.step()
    torch.save((model.state_dict(), fn_args.train_steps), checkpoint)
    return model


def trained(folder, steps):
    folder.mkdir(exist_ok=True)
    return run_fn(
        types.SimpleNamespace(
            train_files=[f"{ARTIFACT}/Split-train/*"], model_run_dir=folder, train_steps=steps
        )
    )


@pytest.mark.filterwarnings("error")
def test_a_trainer_module_learns_every_class_and_resumes_exactly(tmp_path):
    model = trained(tmp_path / "whole", 100)
    batches = eval_batches(f"{ARTIFACT}/Split-eval/*", 64, feature_spec=["id"])
    right = [y[model(inputs(features)).argmax(1).numpy() == y] for features, y in batches]
    assert sum(map(len, right)) == sum(len(y) for _, y in batches) == 171
    assert set(itertools.chain(*right)) == {0, 1, 2, 3}
    trained(tmp_path / "stopped", 37)
    assert torch.equal(trained(tmp_path / "stopped", 100).weight, model.weight)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_loader_is_refused_endless_batches_with_the_way_out(num_workers):
    train = balanced_batches(f"{ARTIFACT}/Split-train/*", Equal(10), feature_spec=["id"])
    with pytest.raises(TypeError, match="loop over it without a DataLoader"):
        next(iter(torch.utils.data.DataLoader(train, num_workers=num_workers)))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_loader_s_workers_share_a_pass(context):
    batches = eval_batches(f"{ARTIFACT}/Split-eval/*", 20, feature_spec=["id"])
    loader = torch.utils.data.DataLoader(batches, None, num_workers=2, multiprocessing_context=context)
    assert [each["id"].tolist() for each, _ in loader] == [each["id"].tolist() for each, _ in batches]
