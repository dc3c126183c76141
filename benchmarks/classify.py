"""foveal against three peers on the same cores: how many errors it makes, and how soon it passes the best of them.

python benchmarks/classify.py DATA... --minutes 5 --budgets 0.5 1      each DATA holds train/CLASS and val/CLASS
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import launch
import machine

PEERS = ("probe", "timm", "fastai")


def median_run(data: Path, minutes: float, seeds: int, keep: Path | None) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        runs = {seed: Path(scratch) / str(seed) for seed in range(seeds)}
        results = {seed: launch.foveal("classify", data, runs[seed], minutes, "--seed", str(seed)) for seed in runs}
        ranked = sorted(results, key=lambda seed: results[seed]["top1"])
        if keep:
            shutil.copytree(runs[ranked[seeds // 2]], keep / data.name, dirs_exist_ok=True)
    spread = f"the median of {seeds} seeds, {results[ranked[0]]['top1']:.3f} to {results[ranked[-1]]['top1']:.3f}"
    return results[ranked[seeds // 2]] | {"how": spread}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=2, help="for each peer")
    parser.add_argument("--budgets", type=float, nargs="+", default=[2], help="minutes for foveal")
    parser.add_argument("--seeds", type=int, default=3, help="for foveal")
    parser.add_argument("--keep", type=Path, help="a folder to keep foveal's last median runs in")
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    launch.header("data", "trainer", "top-1", "seconds", "errors, of the best peer's", "how")
    for data in arguments.data:
        results = {name: launch.peer("classify_peers.py", name, data, arguments.minutes) for name in PEERS}
        fewest = 1 - max(result["top1"] for result in results.values())
        for minutes in arguments.budgets:
            results[f"foveal, {minutes:g} min"] = median_run(data, minutes, arguments.seeds, arguments.keep)
        for name, each in results.items():
            errors = f"{(1 - each['top1']) / fewest:.2f}"
            launch.row(data.name, name, f"{each['top1']:.4f}", round(each["seconds"]), errors, each["how"])


if __name__ == "__main__":
    main()
