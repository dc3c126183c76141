"""HRNet against two ResNet-18 networks, all from random weights and with the same minutes and threads.

python benchmarks/hrnet.py DATA --out DIR --minutes 30 --seeds 0 1 2 --threads 1

    hrnet      foveal train segment --no-pretrained
    resnet18   the same with --model resnet18, which tells what is due to the network and what to the recipe
    fpn        segmentation-models-pytorch's FPN on ResNet-18

One run goes at a time, and those that DIR has results for are passed over. So commands with different --contenders
or --seeds may share DIR, each on cores of its own. The table has all that DIR holds for these minutes and threads.
"""

import argparse
import json
import os
import statistics
from pathlib import Path

import launch
import machine
import torch

from foveal.base.files import write_json

FLAGS = {"hrnet": [], "resnet18": ["--model", "resnet18"]}
CONTENDERS = [*FLAGS, "fpn"]


def measured(contender: str, data: Path, run: Path, minutes: float, seed: int, threads: int) -> dict:
    if contender == "fpn":
        return launch.peer("segment_peers.py", "FPN from random weights", data, minutes, seed)
    flags = ["--no-pretrained", "--seed", str(seed), "--threads", str(threads), *FLAGS[contender]]
    result = launch.foveal("segment", data, run, minutes, *flags)
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    # The log of a run that was resumed also counts the seconds of the earlier commands.
    return result | {"steps": last["step"], "seconds": max(result["seconds"], last["seconds"])}


def show(folder: Path) -> None:
    launch.header("from random weights", "mean `miou`", "by seed", "steps", "seconds")
    for contender in CONTENDERS:
        if results := [json.loads(file.read_text()) for file in sorted(folder.glob(f"{contender}-*.json"))]:
            miou, steps, seconds = (
                statistics.mean(each[key] for each in results) for key in ("miou", "steps", "seconds")
            )
            by_seed = ", ".join(f"{each['seed']}: {each['miou']:.3f}" for each in results)
            launch.row(contender, f"{miou:.3f}", by_seed, f"{steps:,.0f}", f"{seconds:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS, help="none prints the table")
    arguments = parser.parse_args()
    data, minutes, threads = arguments.data, arguments.minutes, arguments.threads
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)  # for the peer, and for `foveal eval`

    folder = arguments.out / f"{data.resolve().name}-{minutes:g}-minutes-{threads}-threads"
    for seed in arguments.seeds:
        for contender in arguments.contenders:
            run, file = folder / f"{contender}-{seed}", folder / f"{contender}-{seed}.json"
            if not file.exists():
                write_json(file, measured(contender, data, run, minutes, seed, threads) | {"seed": seed})
    print(f"{data.resolve().name}, {minutes:g} minutes. {machine.describe()}\n")
    show(folder)


if __name__ == "__main__":
    main()
