"""A small task with a switch for each hazard, and ways to run it in real processes.

As a program it fits each job of a JSON list: `{"task": {...}, "config": {...}}`.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

import foveal
from foveal.base.process import set_up_own_process

PROCESS_GROUPS = weakref.WeakSet()


@dataclass
class Points(torch.utils.data.Dataset):
    count: int
    noise: float = 0.0
    poisoned: tuple = ()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        x = torch.randn(6, generator=torch.Generator().manual_seed(index))
        y = x[:3].sum() - x[3]
        x = x + self.noise * (torch.randn(6) + random.random() + np.random.rand()) if self.noise else x
        return {"x": x * torch.nan if index in self.poisoned else x, "y": y, "index": index}

    def name_of(self, index):
        return f"point-{index}"


@dataclass
class Toy(foveal.Task):
    samples: int = 50
    val_samples: int = 11
    hazards: bool = False
    """Batch norm, dropout, augmentation, two stages, and state that validation changes."""
    masked: bool = False
    """The loss averages over some samples only, as one over valid pixels does."""
    poisoned: tuple = ()
    fits: int = 10**9
    """A larger batch runs out of memory."""
    signal_at: tuple = ()
    """A step, a signal, a rank, and a file whose existence disarms it."""

    def __post_init__(self):
        self.weight, self.calls, self.seen = 1.0, 0, []

    def build_model(self):
        if torch.distributed.is_initialized():
            PROCESS_GROUPS.add(torch.distributed.group.WORLD)
        middle = [nn.BatchNorm1d(16), nn.Dropout(0.2)] if self.hazards else []
        return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 1))

    def train_data(self):
        return Points(self.samples, 0.1 * self.hazards, self.poisoned)

    def val_data(self):
        return Points(self.val_samples)

    def stages(self, model):
        whole = foveal.Stage("whole", [foveal.Objective(self.loss)], share=3)
        head = foveal.Stage("head", [foveal.Objective(self.loss, model[-1].parameters())])
        return [head, whole] if self.hazards else [whole]

    def units(self, batch):
        return {"loss": (batch["y"] > 0.8).sum()} if self.masked else {}

    def loss(self, model, batch):
        errors = (model(batch["x"])[:, 0].float() - batch["y"]).square()
        errors = errors[batch["y"] > 0.8] if self.masked else errors
        if not torch.is_grad_enabled():
            return errors.sum() / max(1, len(errors))
        if len(batch["y"]) > self.fits:
            raise torch.OutOfMemoryError
        self.seen.append(batch["index"].tolist())
        self.calls += 1
        if self.signal_at:
            self._signal(*self.signal_at)
        return self.weight * errors.sum() / max(1, len(errors))

    def _signal(self, step, number, rank, marker):
        if self.calls == step and os.environ.get("RANK", "0") == str(rank) and not Path(marker).exists():
            Path(marker).touch()
            # As a terminal or a scheduler does, tell the data workers too.
            for worker in torch.multiprocessing.active_children() if number != signal.SIGKILL else []:
                os.kill(worker.pid, number)
            os.kill(os.getpid(), number)

    def validated(self, metrics):
        self.weight = 1 + metrics["loss"] / 10 if self.hazards else 1.0

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


class Crash(BaseException):
    pass


@dataclass
class Crashing(Toy):
    """Dies in the middle of a step, with no chance to save."""

    crash_at: int = 0

    @property
    def name(self):
        return "Toy"

    def loss(self, model, batch):
        if torch.is_grad_enabled() and self.calls + 1 == self.crash_at:
            raise Crash
        return super().loss(model, batch)


def fit(out, task=None, **settings):
    return foveal.Trainer(
        task or Toy(), foveal.TrainConfig(out=out, **{"device": "cpu", "precision": "fp32", **settings})
    ).fit()


def command(*jobs):
    return [__file__, json.dumps(jobs, default=str)]


def job(out, task=None, **settings):
    return {"task": task or {}, "config": {"out": out, "threads": 1, **settings}}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes, *flags, port=None):
    address = ["--master-addr=127.0.0.1", f"--master-port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *address, *flags]


def launch(arguments, expect=0, start=subprocess.Popen):
    """Run a program to its end, in a process that `start` makes."""
    with start(list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            out, said = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == expect, said
    return subprocess.CompletedProcess(arguments, process.returncode, out, said)


def last_bytes(run):
    return (Path(run) / "last.safetensors").read_bytes()


def records(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    set_up_own_process()
    for each in json.loads(sys.argv[1]):
        try:
            fit(task=Toy(**each["task"]), **each["config"])
        except KeyboardInterrupt as stop:
            sys.exit(stop.exit_code)
    assert not PROCESS_GROUPS, "A process group is still alive, and its threads may abort Python's exit."
