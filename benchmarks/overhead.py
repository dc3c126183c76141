"""What a tiny model's training step costs in a bare loop, foveal, Accelerate and Lightning.

python benchmarks/overhead.py

All four read the same data set, use fused AdamW and clip at norm 1. foveal has its defaults: it also
keeps every sample's draws repeatable, guards against non-finite steps, and logs every step. The peers log nothing.
"""

import contextlib
import io
import itertools
import logging
import statistics
import tempfile
import time
import warnings

import accelerate
import lightning
import machine
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import foveal

STEPS, WARM_UP, ROUNDS, BATCH_SIZE = 1500, 100, 5, 32
DATA = TensorDataset(torch.randn(STEPS * BATCH_SIZE, 32), torch.randint(10, (STEPS * BATCH_SIZE,)))
ticks: list[float] = []


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))


def loss_of(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    """Every contender calls it once a step, so the time between calls is all that a step costs."""
    ticks.append(time.perf_counter())
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


def bare() -> None:
    optimiser = adamw(model := build_model())
    for batch in DataLoader(DATA, BATCH_SIZE, shuffle=True):
        optimiser.zero_grad()
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()


def with_accelerate() -> None:
    accelerator, model = accelerate.Accelerator(cpu=True), build_model()
    model, optimiser, loader = accelerator.prepare(model, adamw(model), DataLoader(DATA, BATCH_SIZE, shuffle=True))
    for batch in loader:
        optimiser.zero_grad()
        accelerator.backward(loss_of(model, batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()


def with_lightning() -> None:
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_model()

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return adamw(self.model)

    trainer = lightning.Trainer(max_epochs=1, gradient_clip_val=1.0, accelerator="cpu", barebones=True)
    trainer.fit(Module(), DataLoader(DATA, BATCH_SIZE, shuffle=True))


def with_foveal() -> None:
    class Task(foveal.Task):
        def build_model(self):
            return build_model()

        def train_data(self):
            return DATA

        def loss(self, model, batch):
            return loss_of(model, batch)

    with tempfile.TemporaryDirectory() as out:
        config = foveal.TrainConfig(out=out, epochs=1, batch_size=BATCH_SIZE, device="cpu", precision="fp32")
        foveal.Trainer(Task(), config).fit()


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    contenders = {"bare loop": bare, "foveal": with_foveal, "Accelerate": with_accelerate, "Lightning": with_lightning}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, train) in itertools.product(range(ROUNDS), contenders.items()):
        ticks.clear()
        with contextlib.redirect_stderr(io.StringIO()):
            train()
        times[name].append((ticks[-1] - ticks[WARM_UP]) / (len(ticks) - 1 - WARM_UP) * 1e6)
    print(machine.describe())
    for name, each in times.items():
        print(f"{name:11} {statistics.median(each):5.0f} µs a step  ({min(each):.0f} to {max(each):.0f})")


if __name__ == "__main__":
    main()
