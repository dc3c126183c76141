"""Steady training against the same model's bare forward, backward and optimiser step on the same batches, in memory.

python benchmarks/step_speed.py DATA [NAME...] [--device D]       DATA holds the data sets of docs/benchmarks.md
"""

import argparse
import contextlib
import copy
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import launch
import machine
import torch

import foveal
from foveal.engine.hardware import Hardware
from foveal.engine.task import named, total_of
from foveal.tasks import TASKS

TURNS, SETTLING = 4, 3
"""foveal and the bare loop take turns, since a machine's speed drifts. The first turn only warms up."""
# A sample of each data set, since frozen features take minutes and do not change what a step costs.
RUNS = {
    "classify, DINOv2 tuned": ("classify", "eurosat", 7, {"max_images": 400, "tune_layers": 4, "size": 98}),
    "classify, ResNet-18": ("classify", "trashnet", 9, {"max_images": 400, "model": "resnet18", "size": 128}),
    "classify, head alone": ("classify", "eurosat", 200, {"max_images": 400, "size": 98}),
    "segment": ("segment", "camvid", 20, {"max_images": 16, "views": 4}),
    "instances": ("instances", "pennfudan", 20, {"max_images": 16, "views": 4}),
    "outline": ("outline", "coco-mini", 20, {"max_images": 16}),
    "register": ("register", "indoor-scans", 20, {}),
}


class Bare:
    """Stands in for a task's loss. It keeps the batches, and after each turn trains a copy of the model on them."""

    def __init__(self, loss: Callable, hardware: Hardware, turn: int) -> None:
        self.loss, self.hardware, self.turn = loss, hardware, turn
        self.step, self.batches, self.model, self.seconds = 0, {}, None, {}

    def __call__(self, model: torch.nn.Module, batch: object) -> object:
        self.step += 1
        if self.step % self.turn > SETTLING:
            self.batches[self.step] = batch
        elif self.batches:
            self.model = self.model or copy.deepcopy(model)
            with torch.autocast(self.hardware.device.type, enabled=False):
                self.take_turn()
        return self.loss(model, batch)

    def take_turn(self) -> None:
        optimiser = torch.optim.AdamW(
            [each for each in self.model.parameters() if each.requires_grad], 1e-6, fused=True
        )

        def train(batches: list) -> float:
            self.hardware.wait()
            start = time.monotonic()
            for batch in batches:
                optimiser.zero_grad()
                with self.hardware.autocast():
                    total = total_of(named(self.loss(self.model, batch)))
                total.backward()
                optimiser.step()
                torch.clear_autocast_cache()  # as leaving the outermost autocast would
            self.hardware.wait()
            return (time.monotonic() - start) / len(batches)

        batches, self.batches = self.batches, {}
        train(list(batches.values())[:2])
        seconds = train(list(batches.values()))
        self.seconds |= dict.fromkeys(batches if self.step > self.turn else (), seconds)


def seconds_a_step(name: str, data: Path, device: str, seed: int) -> tuple[float, float]:
    """In foveal, and bare."""
    kind, folder, turn, settings = RUNS[name]
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        steady = {"steps": TURNS * turn, "val_samples": 2, "val_every": 10**6, "checkpoint_seconds": 10**6}
        config = TASKS[kind].config(out=out, device=device, seed=seed, compile=False, **settings, **steady)
        task = TASKS[kind].task_on(data / folder)
        task.loss = bare = Bare(task.loss, Hardware.set_up(config), turn)
        foveal.Trainer(task, config).fit()
        ends = {each["step"]: each["seconds"] for each in map(json.loads, (Path(out) / "metrics.jsonl").open())}
    return statistics.mean(ends[step] - ends[step - 1] for step in bare.seconds), statistics.mean(bare.seconds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", help="only the runs whose names start so")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    launch.header("run", "ms a step", "bare", "speed, of the bare loop's")
    for name in (name for name in RUNS if name.startswith(tuple(arguments.names or [""]))):
        trials = [seconds_a_step(name, arguments.data, arguments.device, seed) for seed in range(arguments.seeds)]
        own, bare = sorted(trials, key=lambda trial: trial[1] / trial[0])[len(trials) // 2]
        launch.row(name, f"{1000 * own:.1f}", f"{1000 * bare:.1f}", f"{bare / own:.0%}")


if __name__ == "__main__":
    main()
