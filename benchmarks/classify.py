"""foveal against three peers, with the same minutes and cores.

python benchmarks/classify.py DATA... [--minutes 2]      each DATA holds train/CLASS and val/CLASS
"""

import argparse
import tempfile
from pathlib import Path

import launch
import machine

PEERS = ("probe", "timm", "fastai")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--minutes", type=float, default=2)
    arguments = parser.parse_args()
    print(machine.describe())
    for data in arguments.data:
        with tempfile.TemporaryDirectory() as scratch:
            results = {"foveal": launch.foveal("classify", data, Path(scratch) / "run", arguments.minutes)}
        results |= {name: launch.peer("classify_peers.py", name, data, arguments.minutes) for name in PEERS}
        for name, result in results.items():
            how = result.get("how", "")
            print(f"{data.name:10} {name:7} top1 {result['top1']:.4f}  {result['seconds']:4.0f} s  {how}")
        ratio = (1 - results["foveal"]["top1"]) / (1 - max(results[name]["top1"] for name in PEERS))
        print(f"{data.name:10} foveal makes {ratio:.2f} of the best peer's errors", flush=True)


if __name__ == "__main__":
    main()
