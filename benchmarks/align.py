"""`foveal align` on whole scenes whose scans are each turned at random, against Open3D, and as surveys grow.

python benchmarks/align.py scenes DATA --out DIR [--outdoors] [--strangers N] [--shuffle] [--only foveal|open3d]
python benchmarks/align.py growth SCENE --out DIR --run RUN

A pair of `gt.log` is right as in `benchmarks/register.py`. A scan is right if half of its pairs with placed scans are,
and right pairs connect it with the largest such group. A scan that `gt.log` does not name cannot be judged.
"""

import argparse
import sys
import time
from pathlib import Path

import launch
import machine
import numpy as np
from register import is_right
from register_peers import Open3D
from scipy.sparse.csgraph import connected_components

from foveal.clouds import geometry
from foveal.clouds.files import read_cloud, write_ply
from foveal.clouds.poses import read_log
from foveal.tasks.register.data import Case
from foveal.tasks.register.scenes import CELLS, Pair, Scan

VOXELS = {False: 0.05, True: 0.5}
"""Open3D's voxels indoors and outdoors."""
CUTS = 4


def scans_of(scene: Path) -> list[np.ndarray]:
    return [read_cloud(scene / f"cloud_bin_{at}.ply").points for at in range(len(list(scene.glob("*.ply"))))]


def written(clouds: list[np.ndarray], folder: Path) -> list[Path]:
    paths = [folder / f"{at:03d}.ply" for at in range(len(clouds))]
    for path, points in zip(paths, clouds, strict=True):
        write_ply(path, points)
    return paths


def aligned(paths: list[Path], out: Path, *flags: object) -> tuple[list[dict], float]:
    """The poses, and the seconds of the whole command."""
    start = time.monotonic()
    command = [sys.executable, "-m", "foveal", "align", *paths, "--out", out, "--json", *map(str, flags)]
    return launch.last_line_of(command)["poses"], time.monotonic() - start


def right_scans(poses: list[np.ndarray | None], scans: list[Scan], truth: dict, outdoors: bool) -> np.ndarray:
    """Whether each scan is right. `poses` are for the scans as the data set has them."""
    right, listed = np.zeros((2, len(poses), len(poses)), bool)
    for (i, j), transform in truth.items():
        if poses[i] is not None and poses[j] is not None:
            case = Case(0, Pair(Path(), Path(), transform, 1.0), scans[j], scans[i], transform)
            right[i, j] = right[j, i] = is_right(case, np.linalg.inv(poses[i]) @ poses[j], outdoors)
            listed[i, j] = listed[j, i] = True
    fits = right.any(axis=1) & (2 * right.sum(axis=1) >= listed.sum(axis=1))
    groups = connected_components(right & fits & fits[:, None], directed=False)[1]
    return fits & (groups == np.bincount(groups).argmax())


def score_scene(scene: Path, others: list[Path], arguments: argparse.Namespace) -> None:
    generator = np.random.default_rng(arguments.seed)
    own, truth = scans_of(scene), read_log(scene / "gt.log", 4)
    strangers = [scans_of(others[at % len(others)])[at + 10] for at in range(arguments.strangers)]
    order = list(generator.permutation(len(own)) if arguments.shuffle else range(len(own)))
    for at in range(len(strangers)):
        order.insert(generator.integers(len(order)), len(own) + at)
    turns = [geometry.compose(geometry.random_rotation(generator), np.zeros(3)) for _ in order]
    clouds = [geometry.moved((own + strangers)[at], turn) for at, turn in zip(order, turns, strict=True)]
    scans, places = [Scan.of(points, CELLS, None) for points in own], np.argsort(order)
    named = sorted({at for pair in truth for at in pair})

    def judged(found: list) -> tuple[int, list[int]]:
        """The number of right scans, and where the wrong ones are among those given."""
        poses = [None if found[at] is None else np.array(found[at]) @ turns[at] for at in places]
        right = right_scans(poses[: len(own)], scans, truth, arguments.outdoors)
        wrong = [at for at in named if not right[at]] + list(range(len(own), len(order)))
        return right.sum(), [places[at] for at in wrong if poses[at] is not None]

    name = f"{scene.name}, {len(named)} scans and {len(strangers)} of other scenes"
    if arguments.only != "open3d":
        folder = arguments.out / f"{scene.name}-{len(strangers)}-{arguments.shuffle}-{arguments.seed}"
        flags = ["--minutes", arguments.minutes, "--seed", arguments.seed]
        flags += ["--run", arguments.run] if arguments.run else []
        poses, seconds = aligned(written(clouds, folder / "scans"), folder / "survey", *flags)
        right, wrong = judged([each["transform"] for each in poses])
        launch.row(name, "foveal", right, len(wrong), f"{seconds:.0f}")
    if arguments.only != "foveal":
        start = time.monotonic()
        graphs = Open3D(VOXELS[arguments.outdoors]).multiway(clouds, 60 * arguments.minutes)
        seconds = time.monotonic() - start
        right, wrong = max(map(judged, graphs))
        launch.row(name, "Open3D", right, len(wrong), f"{seconds:.0f}")


def score_scenes(arguments: argparse.Namespace) -> None:
    launch.header("scene", "", "placed right", "placed wrong", "seconds")
    scenes = sorted(arguments.data.glob("*/*/gt.log"), reverse=True)
    for scene in (log.parent for log in scenes if log.match(f"{arguments.scenes}/gt.log")):
        score_scene(scene, [log.parent for log in scenes if log.parent != scene], arguments)


def time_growth(arguments: argparse.Namespace) -> None:
    """Each real scan gives four: it loses a fifth on some side and a tenth at random, and is turned."""
    generator = np.random.default_rng(arguments.seed)
    cuts = []
    for points in scans_of(arguments.data):
        for _ in range(CUTS):
            turned = points @ geometry.random_rotation(generator)
            cuts.append(turned[(turned[:, 0] < np.quantile(turned[:, 0], 0.8)) & (generator.random(len(points)) < 0.9)])
    launch.header("scans", "placed", "seconds", "seconds a scan")
    for count in arguments.counts:
        folder = arguments.out / f"growth-{count}"
        poses, seconds = aligned(written(cuts[:count], folder / "scans"), folder / "survey", "--run", arguments.run)
        placed = sum(each["transform"] is not None for each in poses)
        launch.row(len(poses), placed, f"{seconds:.0f}", f"{seconds / len(poses):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["scenes", "growth"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder: a finished survey is not timed again")
    parser.add_argument("--run", type=Path)
    parser.add_argument("--scenes", default="val/*", help="a pattern for the scenes' folders")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--outdoors", action="store_true")
    parser.add_argument("--strangers", type=int, default=1, help="scans of other scenes that are mixed in")
    parser.add_argument("--shuffle", action="store_true")
    parser.add_argument("--only", choices=["foveal", "open3d"])
    parser.add_argument("--counts", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    (score_scenes if arguments.what == "scenes" else time_growth)(arguments)


if __name__ == "__main__":
    main()
