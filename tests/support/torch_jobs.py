"""Trains with the lines of the guides for PyTorch and Hugging Face, in processes that can be killed.

The processes are forked from one that has imported the frameworks, since importing takes longer than training.
"""

import json
import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import numpy as np
import tokenizers
import torch
import transformers
from transformers import BertForSequenceClassification, Trainer

from scripts.processes import free_ports
from tfx_balance import BalancedSampler, Equal

MANUAL = Path(__file__).parents[2] / "docs/guides/pytorch-and-jax.md"
LABELS = torch.repeat_interleave(torch.tensor([630, 70]))
DATASET = torch.utils.data.TensorDataset(
    torch.randn(700, 2, generator=torch.Generator().manual_seed(0)) + LABELS[:, None],
    LABELS,
    torch.arange(700),
)
TEXT_LABELS = np.repeat([0, 1, -1], [100, 20, 5])
EPOCHS = 3


def lines_under(heading):
    return re.search(rf"### {heading}\n.*?```py\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]


class Job:
    """One process of a run, which saves after step `save_at` and is killed before step `kill_at`."""

    def __init__(self, folder, rank, world_size, save_at, kill_at):
        self.folder, self.rank, self.world_size = folder, rank, world_size
        self.save_at, self.kill_at, self.steps = save_at, kill_at, 0
        self.checkpoint = folder / "checkpoint"
        torch.manual_seed(0)
        self.model = torch.nn.Linear(2, 2)

    def note(self, rows):
        """Begins a step on these rows."""
        if self.steps == self.kill_at:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
            # The job leads a process group of its own, which has the loader's workers too.
            os.killpg(os.getpid(), signal.SIGKILL)
        self.steps += 1
        with open(self.folder / f"rows-{self.rank}", "a") as log:
            print(rows.tolist(), file=log)

    def loss(self, model, batch):
        x, y, rows = batch
        self.note(rows)
        return torch.nn.functional.cross_entropy(model(x), y)

    def train_step(self, model, optimizer, batch):
        optimizer.zero_grad()
        self.loss(model, batch).backward()
        optimizer.step()

    def run(self, code, **names):
        names |= {"torch": torch, "BalancedSampler": BalancedSampler, "Equal": Equal, "epochs": EPOCHS}
        names |= {"labels": LABELS, "dataset": DATASET, "checkpoint": self.checkpoint}
        exec(code, {**names, "time_to_save": lambda: self.steps == self.save_at})
        (self.folder / f"weights-{self.rank}").write_text(json.dumps(self.model.weight.tolist()))


def own_loop(job, code):
    model = job.model
    if job.world_size > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job.run(
        code,
        model=model,
        rank=job.rank,
        world_size=job.world_size,
        train_step=lambda batch: job.train_step(model, optimizer, batch),
    )


def under_lightning(job, code):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = job.model

        def training_step(self, batch):
            return job.loss(self.linear, batch)

        def configure_optimizers(self):
            # A schedule of learning rates reads this. Lightning then asks for the loader before it restores its
            # counts, which only the guide's start_step makes up for.
            if "start_step" in code:
                assert self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), 0.1)

    class Saver(lightning.pytorch.callbacks.ModelCheckpoint):
        CHECKPOINT_NAME_LAST, FILE_EXTENSION = job.checkpoint.name, ""

    when = {"every_n_epochs": 1} if job.save_at == "epochs" else {"every_n_train_steps": job.save_at or 0}
    options = {
        "accelerator": "cpu",
        "devices": job.world_size,
        "strategy": "ddp" if job.world_size > 1 else "auto",
        "max_epochs": EPOCHS,
        "callbacks": [Saver(job.folder, save_last=True, enable_version_counter=False, **when)],
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    job.run(code, model=Model(), options=options)


def under_accelerate(job, code):
    accelerator, optimizer = accelerate.Accelerator(cpu=True), torch.optim.SGD(job.model.parameters(), 0.1)
    assert accelerator.num_processes == job.world_size
    job.run(code, accelerator=accelerator, model=job.model, optimizer=optimizer, train_step=job.train_step)


def under_trainer(job, code):
    """Each text begins with its row's number, which is also that word's token."""
    rows = len(TEXT_LABELS)
    vocabulary = {str(row): row for row in range(rows)} | {"pad": rows}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    texts = [" ".join([str(row)] * (1 + row % 3)) for row in range(rows)]
    config = transformers.BertConfig(
        vocab_size=rows + 1,
        pad_token_id=rows,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    model = BertForSequenceClassification(config)
    model.register_forward_pre_hook(
        lambda _, args, named: job.note(named["input_ids"][:, 0]) if model.training else None,
        with_kwargs=True,
    )

    class Saver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_save = state.global_step == job.save_at

    # On several processes without a GPU, the Trainer loads its optimizer to "cpu:0", which torch.load does not know.
    torch.serialization.register_package(
        11, lambda _: None, lambda stored, at: stored if at == "cpu:0" else None
    )
    transformers.trainer.DEFAULT_CALLBACKS.append(Saver)
    names = {
        "dataset": datasets.Dataset.from_dict({"text": texts, "label": TEXT_LABELS}),
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad"),
        "model": model,
        "arguments": transformers.TrainingArguments(
            str(job.checkpoint),
            num_train_epochs=EPOCHS,
            learning_rate=1e-3,
            save_strategy="no",
            use_cpu=True,
            dataloader_num_workers=2,
            disable_tqdm=True,
            report_to="none",
        ),
    }
    exec(code, names)
    assert isinstance(names["trainer"], Trainer) and names["arguments"].world_size == job.world_size
    train = [ids[0] for ids in names["train"]["input_ids"]]
    outcome = {"train": train, "probabilities": names["probabilities"].tolist()}
    (job.folder / f"outcome-{job.rank}").write_text(json.dumps(outcome))


def _process(framework, code, job, port):
    os.setpgid(0, 0)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if job[2] > 1:
        rank, size = str(job[1]), str(job[2])
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    multiprocessing.set_start_method("fork", force=True)
    try:
        framework(Job(*job), code)
    except Exception as error:
        (job[0] / "error").write_text(f"{type(error).__name__}: {error}")
        raise


def run(framework, code, folder, world_size, save_at=None, kill_at=None):
    """Returns the exit code of each process, and the rows of its batches."""
    folder.mkdir(exist_ok=True)
    (port,) = free_ports(1)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    logs = [folder / f"rows-{rank}" for rank in range(world_size)]
    processes = []
    for rank, log in enumerate(logs):
        log.write_text("")
        job = (folder, rank, world_size, save_at, kill_at)
        processes.append(context.Process(target=_process, args=(framework, code, job, port)))
        processes[-1].start()
    try:
        for process in processes:
            process.join(300)
    finally:
        for process in processes:
            process.kill()
    rows = [list(map(json.loads, log.read_text().splitlines())) for log in logs]
    return [process.exitcode for process in processes], rows
