"""Kill a real `foveal train` with SIGKILL at random moments, and compare its end with an unbroken run's.

python benchmarks/faults.py [--kills 50] [--processes 1 2]

Each run is killed several times and restarted by the same command. Every third kill waits for a checkpoint
to be half written. Linux or macOS.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

from foveal.datasets.generated import write_class_folders

STEPS, KILLS_A_RUN = 60, 10
FLAGS = (
    f"--model resnet10t --no-pretrained --size 32 --steps {STEPS} --batch-size 8 --checkpoint-every 3 --val-every 7 "
    "--mixup 0.4 --cutmix 1 --randaugment 5 --ema 0.9 --schedule plateau --workers 1"
).split()


def start(data: Path, out: Path, processes: int) -> list[subprocess.Popen]:
    """The ranks, started as torchrun starts them, so that any one can be the victim."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        world = {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, "MASTER_PORT": probe.getsockname()[1]}
    world |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": 1}
    return [
        subprocess.Popen(
            [sys.executable, "-m", "foveal", "train", "classify", data, "--out", out, *FLAGS],
            env=os.environ | {key: str(value) for key, value in (world | {"RANK": rank, "LOCAL_RANK": rank}).items()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        for rank in range(processes)
    ]


def finish(ranks: list[subprocess.Popen]) -> None:
    if any([rank.wait() for rank in ranks]):  # noqa: C419 (waits for all)
        raise SystemExit("a run that was left alone failed")


def kill_once(ranks: list[subprocess.Popen], out: Path, delay: float, mid_write: bool, victim: int) -> bool | None:
    """Whether the kill left a half-written checkpoint; None if the run ended first."""

    def wait_until(condition) -> None:
        while ranks[0].poll() is None and not condition():
            time.sleep(0.001)

    def starts() -> int:
        return (out / "train.log").read_text().count("Training for") if (out / "train.log").exists() else 0

    def is_writing() -> bool:
        return any((out / "checkpoints").glob(".*.partial"))

    before = starts()
    wait_until(lambda: starts() > before)
    time.sleep(delay)
    if mid_write:
        wait_until(is_writing)
    if (out / "result.json").exists() or ranks[0].poll() is not None:
        finish(ranks)
        return None
    for rank in [ranks[victim], *ranks]:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)
    for rank in ranks:
        rank.wait()
    return is_writing()


def outcome(out: Path) -> tuple:
    records = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    weights = [(out / name).read_bytes() for name in ("last.safetensors", "model.safetensors")]
    return weights, [(record["step"], record["loss"]) for record in records]


def trial(data: Path, root: Path, processes: int, kills: int, chance: random.Random) -> bool:
    finish(start(data, root / "whole", processes))
    records = [json.loads(line) for line in (root / "whole/metrics.jsonl").read_text().splitlines()]
    span, same, struck = records[-1]["seconds"] - records[0]["seconds"], [], []
    while len(struck) < kills:
        out = root / f"broken-{len(same)}"
        while not (out / "result.json").exists():
            ranks = start(data, out, processes)
            if len(struck) == kills:
                finish(ranks)
                break
            delay = chance.uniform(0, 2 * span / KILLS_A_RUN)
            result = kill_once(ranks, out, delay, len(struck) % 3 == 0, chance.randrange(processes))
            struck += [] if result is None else [result]
        same.append(outcome(out) == outcome(root / "whole"))
    print(
        f"{processes} process(es): {kills} kills, {sum(struck)} of them in the middle of a checkpoint; "
        f"{sum(same)} of {len(same)} runs ended bit-identical",
        flush=True,
    )
    return all(same)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(machine.describe())
    with tempfile.TemporaryDirectory() as scratch:
        root, chance = Path(scratch), random.Random(arguments.seed)
        write_class_folders(root / "data", images=100, side=32)
        results = [trial(root / "data", root / str(n), n, arguments.kills, chance) for n in arguments.processes]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
