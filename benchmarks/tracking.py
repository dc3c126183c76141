"""IDF1, HOTA and MOTA of `foveal predict --track` with its defaults, as trackeval scores the files that it writes.

python benchmarks/tracking.py RUN CLIPS --out DIR       leaves each clip's overlay in DIR, to watch

CLIPS has a folder for each clip, with `video.mp4` and MOTChallenge's `gt.txt`. trackeval asks for a second OpenCV,
which would overwrite foveal's, so install it with: pip install matplotlib tabulate && pip install --no-deps trackeval
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import launch
import machine
import numpy as np
import trackeval

from foveal.base.video import Video


def scores(clip: Path, tracks: Path, frames: int) -> list[float]:
    quiet = {"PRINT_CONFIG": False}
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "foveal/data")).mkdir(parents=True)
        shutil.copy(tracks, data / f"{clip.name}.txt")
        places = {"GT_FOLDER": clip.parent, "GT_LOC_FORMAT": "{gt_folder}/{seq}/gt.txt", "TRACKERS_FOLDER": scratch}
        layout = {"BENCHMARK": "MOT15", "SKIP_SPLIT_FOL": True, "SEQ_INFO": {clip.name: frames}}
        dataset = trackeval.datasets.MotChallenge2DBox(quiet | places | layout)
        sequence = dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("foveal", clip.name), "pedestrian")
    metrics = {"IDF1": trackeval.metrics.Identity, "HOTA": trackeval.metrics.HOTA, "MOTA": trackeval.metrics.CLEAR}
    return [np.mean(metric(dict(quiet)).eval_sequence(sequence)[name]) for name, metric in metrics.items()]


def people_in(path: Path) -> int:
    return len({line.split(",")[1] for line in path.read_text().splitlines()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("clips", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    print(machine.describe())
    launch.header("clip", "IDF1", "HOTA", "MOTA", "counted", "true count", "seconds")
    for clip in sorted(path.parent for path in arguments.clips.glob("*/gt.txt")):
        out, start = arguments.out / clip.name, time.monotonic()
        command = [sys.executable, "-m", "foveal", "predict", arguments.run, clip / "video.mp4", "--out", out]
        subprocess.run([*command, "--track", "--draw"], check=True, stdout=sys.stderr)
        seconds = time.monotonic() - start
        with Video(clip / "video.mp4") as video:
            frames = sum(1 for _ in video)
        tracks = out / "video.tracks.txt"
        cells = (f"{each:.3f}" for each in scores(clip, tracks, frames))
        launch.row(clip.name, *cells, people_in(tracks), people_in(clip / "gt.txt"), f"{seconds:.0f}")


if __name__ == "__main__":
    main()
