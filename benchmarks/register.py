"""foveal against KISS-Matcher and Open3D on the same val pairs, with each source turned at random.

python benchmarks/register.py DATA RUN... [--outdoors] [--kiss VOXEL...] [--open3d VOXEL...] [--pairs N]
python benchmarks/register.py DATA RUN... --sampling       low overlap only, with few points drawn in either way
"""

import argparse
import itertools
import time
from pathlib import Path

import launch
import machine
import numpy as np
from register_peers import Method, Open3D, with_kiss

import foveal
from foveal.tasks.register import scoring
from foveal.tasks.register.check import check_scenes
from foveal.tasks.register.data import Case, Cases
from foveal.tasks.register.scenes import CELLS, ScanReader, find_scenes

METRES, DEGREES = 2, 5
"""The usual bounds of a success outdoors."""


def with_foveal(run: Path, **options: object) -> Method:
    model = foveal.load(run)
    for name, value in options.items():
        setattr(model, name, value)

    def align(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
        result = model.register(source, target)
        return np.array(result.transform), result.confidence

    return align


def is_right(case: Case, transform: np.ndarray, outdoors: bool) -> bool:
    if not np.isfinite(transform).all():
        return False
    result = scoring.judged(case, transform)
    return result.shift < METRES and result.degrees < DEGREES if outdoors else result.is_right


def clouds_of(source: Case, target: Case) -> list[np.ndarray]:
    return [scan.points + scan.centre for scan in (source.source, target.target)]


def tried(method: Method, cases: list[Case], outdoors: bool) -> tuple[np.ndarray, np.ndarray, float]:
    """Whether each result is right, whether the method trusts it, and the seconds for a pair."""
    start = time.monotonic()
    found = [method(*clouds_of(case, case)) for case in cases]
    seconds = (time.monotonic() - start) / len(cases)
    right = [is_right(case, transform, outdoors) for case, (transform, _) in zip(cases, found, strict=True)]
    return np.array(right), np.array([confidence > 0.5 for _, confidence in found]), seconds


def compare(methods: dict[str, Method], own: int, cases: list[Case], outdoors: bool) -> None:
    """The first `own` methods are foveal's, which have a confidence."""
    is_high = np.array([case.pair.overlap >= scoring.HIGH_OVERLAP for case in cases])
    following = itertools.pairwise(cases)
    strangers = [clouds_of(a, b) for a, b in following if a.pair.source.parent != b.pair.target.parent]
    launch.header("", "high overlap", "low overlap", "failures", "seconds a pair", "confidence above 0.5")
    for at, (name, method) in enumerate(methods.items()):
        right, trusted, seconds = tried(method, cases, outdoors)
        said = f"{(trusted & right).sum()} of {right.sum()} right, {(trusted & ~right).sum()} of {(~right).sum()} wrong"
        if at == 0 and strangers:
            said += f", {sum(method(*pair)[1] > 0.5 for pair in strangers)} of {len(strangers)} from two scenes"
        recalls = f"{right[is_high].mean():.3f}", f"{right[~is_high].mean():.3f}"
        launch.row(name, *recalls, f"{(~right).sum()} of {len(cases)}", f"{seconds:.2f}", said if at < own else "")


def compare_sampling(runs: list[Path], points: list[int], cases: list[Case], outdoors: bool) -> None:
    cases = [case for case in cases if case.pair.overlap < scoring.HIGH_OVERLAP]
    launch.header("`--points`", "`--sampling`", "low overlap", "each run", "seconds a pair")
    for count in points:
        for sampling in ("scores", "random"):
            results = [tried(with_foveal(run, points=count, sampling=sampling), cases, outdoors) for run in runs]
            recalls, seconds = [each[0].mean() for each in results], np.mean([each[2] for each in results])
            each_run = ", ".join(f"{recall:.3f}" for recall in recalls)
            launch.row(count, sampling, f"{np.mean(recalls):.3f}", each_run, f"{seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="*")
    parser.add_argument("--pairs", type=int, help="a fixed sample of val")
    parser.add_argument("--outdoors", action="store_true", help=f"a success is within {METRES} m and {DEGREES}°")
    parser.add_argument("--kiss", type=float, nargs="*", default=[], metavar="VOXEL")
    parser.add_argument("--open3d", type=float, nargs="*", default=[], metavar="VOXEL")
    parser.add_argument("--sampling", type=int, nargs="*", metavar="POINTS", help="250 points by default")
    arguments = parser.parse_args()
    checked = check_scenes(find_scenes(arguments.data, True), ScanReader(arguments.data, CELLS, None), ("val",))
    chosen = Cases.of(checked.splits["val"], checked.reader, arguments.pairs, rotates=True)
    cases = [chosen[at] for at in range(len(chosen))]
    print(machine.describe(), end="\n\n")
    if arguments.sampling is not None:
        return compare_sampling(arguments.runs, arguments.sampling or [250], cases, arguments.outdoors)
    methods = {f"foveal, {run.name}": with_foveal(run) for run in arguments.runs}
    methods |= {f"KISS-Matcher, voxels of {voxel}": with_kiss(voxel) for voxel in arguments.kiss}
    methods |= {f"Open3D, voxels of {voxel}": Open3D(voxel) for voxel in arguments.open3d}
    compare(methods, len(arguments.runs), cases, arguments.outdoors)


if __name__ == "__main__":
    main()
