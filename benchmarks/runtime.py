"""The runtime in a fresh environment: its size, its time from start to one answer, and its results against the run's.

python benchmarks/runtime.py --case RUN FILE.onnx IMAGES [--case ...] [--extras openvino]

FILE is RUN's export, and IMAGES a folder. With OpenVINO, both engines are checked and timed.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launch
import machine
import numpy as np
from PIL import Image

import foveal
from foveal.base.folders import IMAGE_SUFFIXES
from foveal.labels import masks

PROJECT = Path(__file__).parents[1]
TIMING = """
import sys, foveal
from foveal.base.process import set_up_own_process
set_up_own_process()
from foveal.predict.speed import milliseconds
print(milliseconds(foveal.load(sys.argv[1], sys.argv[2]).predictor, sys.argv[3:]))
"""


class Environment:
    def __init__(self, folder: Path, extras: str) -> None:
        """Install the runtime as a user would. A `folder` that has it already gets the source anew."""
        self.folder = folder
        if not folder.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.python("-m", "pip", "install", "-q", f"{PROJECT / 'runtime'}{f'[{extras}]' if extras else ''}")

    def python(self, *arguments: object) -> str:
        """`-I` keeps the working folder and `PYTHONPATH` out."""
        command = [self.folder / "bin/python", "-I", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def megabytes(self) -> float:
        """What its files take on the disk, with pip and the compiled modules."""
        return sum(512 * path.lstat().st_blocks for path in self.folder.rglob("*")) / 1e6

    def packages(self) -> set[str]:
        return {each["name"] for each in json.loads(self.python("-m", "pip", "list", "--format", "json"))}

    def predict(self, file: Path, images: list[Path], out: Path, device: str = "auto") -> float:
        """The seconds that the whole command takes."""
        shutil.rmtree(out, ignore_errors=True)
        start = time.perf_counter()
        self.python("-m", "foveal", "predict", file, *images, "--out", out, "--device", device)
        return time.perf_counter() - start


def agreement(own: Path, wanted: Path) -> str:
    """How two folders of predictions differ, in words."""

    def both(name: str) -> list:
        return [json.loads((folder / name).read_text()) for folder in (own, wanted)]

    if (wanted / "masks").is_dir():
        differing = [
            np.not_equal(Image.open(own / "masks" / each.name), Image.open(each)) for each in wanted.glob("masks/*.png")
        ]
        return f"{sum(each.sum() for each in differing)} of {sum(each.size for each in differing):,} pixels"
    is_classified = (wanted / "predictions.json").exists()
    ones, others = both("predictions.json") if is_classified else (x["annotations"] for x in both("annotations.json"))
    label, score = ("label", "confidence") if is_classified else ("category_id", "score")
    if [each[label] for each in ones] != [each[label] for each in others]:
        return f"OTHER LABELS: {len(ones)} against {len(others)}"
    pairs = list(zip(ones, others, strict=True))
    gaps = {
        key: max((np.abs(np.subtract(one[key], other[key])).max() for one, other in pairs), default=0)
        for key in ([score] if is_classified else [score, "bbox"])
    }
    if pairs and "segmentation" in ones[0]:
        decoded = ([masks.decode(each["segmentation"]) for each in pair] for pair in pairs)
        gaps["pixels of a mask"] = max(np.not_equal(*pair).sum() for pair in decoded)
    return f"none of {len(pairs)} labels; " + ", ".join(f"{key} {gap:.1g}" for key, gap in gaps.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=3, type=Path, action="append", required=True, metavar=("RUN", "FILE", "IMAGES"))
    parser.add_argument("--extras", default="", help="the runtime's extras, with commas between them")
    parser.add_argument("--environment", type=Path, help="keep the environment in this folder, and use it again")
    parser.add_argument("--images", type=int, default=8, help="how many images are compared")
    parser.add_argument("--starts", type=int, default=5, help="how often the command is timed")
    given = parser.parse_args()
    print(machine.describe(), end="\n\n")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        environment = Environment(given.environment or scratch / "environment", given.extras)
        packages = environment.packages()
        has_torch = "HAS" if "torch" in packages else "no"
        print(
            f"The environment has {environment.megabytes():.0f} MB, {len(packages)} packages and {has_torch} torch.\n"
        )
        launch.header("file", "MB", "seconds to one answer", "engine", "ms an image", "differences from the run")
        for number, (run, file, folder) in enumerate(given.case):
            images = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
            images = images[:: max(1, len(images) // given.images)][: given.images]
            foveal.load(run, "cpu").write_predictions(images, wanted := scratch / f"run-{number}")
            starts = [environment.predict(file, images[:1], scratch / "one") for _ in range(given.starts)]
            for engine in sorted(packages & {"onnxruntime", "openvino"}):
                environment.predict(file, images, scratch / "own", engine)
                launch.row(
                    file.name,
                    f"{file.stat().st_size / 1e6:.0f}",
                    f"{statistics.median(starts):.2f}" if engine == "onnxruntime" else "",
                    engine,
                    f"{float(environment.python('-c', TIMING, file, engine, *images)):.1f}",
                    agreement(scratch / "own", wanted),
                )


if __name__ == "__main__":
    main()
