"""foveal against Open3D's FPFH + RANSAC and KISS-Matcher, on the same val pairs, and its confidence.

python benchmarks/register.py DATA RUN [--pairs N] [--ablations]
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import launch
import machine
import numpy as np

import foveal
from foveal.clouds.geometry import compose
from foveal.tasks.register import scoring
from foveal.tasks.register.check import check_scenes
from foveal.tasks.register.data import Cases
from foveal.tasks.register.scenes import CELLS, ScanReader, find_scenes

Method = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]
"""From a source and a target to a transform and a confidence."""


def with_foveal(run: Path) -> Method:
    model = foveal.load(run)

    def align(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
        result = model.register(source, target)
        return np.array(result.transform), result.confidence

    return align


def with_open3d(voxel: float) -> Method:
    """The settings of its tutorial on global registration, and then point-to-plane ICP."""
    import open3d

    steps, within = open3d.pipelines.registration, open3d.geometry.KDTreeSearchParamHybrid

    def described(points: np.ndarray) -> tuple:
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points)).voxel_down_sample(voxel)
        cloud.estimate_normals(within(2 * voxel, 30))
        return cloud, steps.compute_fpfh_feature(cloud, within(5 * voxel, 100))

    def align(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
        (own, own_features), (other, other_features) = described(source), described(target)
        checks = [
            steps.CorrespondenceCheckerBasedOnEdgeLength(0.9),
            steps.CorrespondenceCheckerBasedOnDistance(1.5 * voxel),
        ]
        fit, criteria = (
            steps.TransformationEstimationPointToPoint(False),
            steps.RANSACConvergenceCriteria(100_000, 0.999),
        )
        rough = steps.registration_ransac_based_on_feature_matching(
            own, other, own_features, other_features, True, 1.5 * voxel, fit, 3, checks, criteria
        )
        fine = steps.registration_icp(
            own, other, voxel, rough.transformation, steps.TransformationEstimationPointToPlane()
        )
        return fine.transformation, 0.0

    open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
    return align


def with_kiss(voxel: float) -> Method:
    """It derives all its settings from the voxel size."""
    import kiss_matcher

    def align(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
        matcher = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(voxel))
        result = matcher.estimate(source.astype(np.float32), target.astype(np.float32))
        return compose(np.array(result.rotation), np.ravel(result.translation)), 0.0

    return align


def ablations(data: Path, run: Path) -> None:
    launch.header("`foveal eval` with", "high overlap", "low overlap", "`inlier_ratio`")
    for flags in ([], ["--rotate"], ["--sampling", "random"], ["--estimator", "ransac"]):
        scores = launch.last_line_of([sys.executable, "-m", "foveal", "eval", run, data, "--json", *flags])
        keys = "recall_high_overlap", "recall_low_overlap", "inlier_ratio"
        launch.row(f"`{' '.join(flags)}`" if flags else "no flag", *(f"{scores[key]:.3f}" for key in keys))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--pairs", type=int, help="a fixed sample of val")
    parser.add_argument("--ablations", action="store_true", help="foveal alone, with one part changed at a time")
    arguments = parser.parse_args()
    if arguments.ablations:
        return ablations(arguments.data, arguments.run)
    checked = check_scenes(find_scenes(arguments.data, True), ScanReader(arguments.data, CELLS, None), ("val",))
    chosen = Cases.of(checked.splits["val"], checked.reader, arguments.pairs)
    cases, unit = [chosen[at] for at in range(len(chosen))], chosen[0].unit
    clouds = [[scan.points + scan.centre for scan in (case.source, case.target)] for case in cases]
    print(f"{machine.describe()}\n{len(cases)} pairs")

    def scored(name: str, method: Method) -> list[scoring.Result]:
        start = time.monotonic()
        found = [method(*pair) for pair in clouds]
        seconds = (time.monotonic() - start) / len(cases)
        results = [
            scoring.judged(case, transform)._replace(confidence=confidence)
            for case, (transform, confidence) in zip(cases, found, strict=True)
        ]
        scores = scoring.score(results)
        recalls = f"high overlap {scores['recall_high_overlap']:.3f}  low overlap {scores['recall_low_overlap']:.3f}"
        print(f"{name:13} {recalls}  {seconds:.2f} s a pair", flush=True)
        return results

    results = scored("foveal", own := with_foveal(arguments.run))
    strangers = [(at, (at + 1) % len(cases)) for at in range(len(cases))]
    strangers = [(a, b) for a, b in strangers if cases[a].pair.source.parent != cases[b].pair.target.parent]
    fooled = sum(own(clouds[a][0], clouds[b][1])[1] > 0.5 for a, b in strangers)
    sure = [each.is_right for each in results if each.confidence > 0.5]
    precision, recall = sum(sure) / (len(sure) + fooled), sum(sure) / sum(each.is_right for each in results)
    print(f"  with {len(strangers)} pairs from different scenes mixed in, of which {fooled} score above 0.5:")
    print(f"  {precision:.3f} of those above 0.5 are right, and {recall:.3f} of the right are above it", flush=True)
    scored("KISS-Matcher", with_kiss(unit))
    scored("Open3D", with_open3d(unit))


if __name__ == "__main__":
    main()
