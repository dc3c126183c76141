"""The peers of `register` and `align`: KISS-Matcher, and Open3D for pairs and for many scans."""

import itertools
import time
from collections.abc import Callable

import numpy as np

from foveal.clouds.geometry import compose

Method = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]
"""From a source and a target to a transform and a confidence."""


def with_kiss(voxel: float) -> Method:
    """It derives all its settings from the voxel size."""
    import kiss_matcher

    def align(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
        matcher = kiss_matcher.KISSMatcher(kiss_matcher.KISSMatcherConfig(voxel))
        result = matcher.estimate(source.astype(np.float32), target.astype(np.float32))
        return compose(np.array(result.rotation), np.ravel(result.translation)), 0.0

    return align


class Open3D:
    """The settings of its tutorials on global and on multiway registration."""

    def __init__(self, voxel: float) -> None:
        import open3d

        open3d.utility.set_verbosity_level(open3d.utility.VerbosityLevel.Error)
        self.open3d, self.steps, self.voxel = open3d, open3d.pipelines.registration, voxel

    def described(self, points: np.ndarray) -> tuple:
        open3d, within = self.open3d, self.open3d.geometry.KDTreeSearchParamHybrid
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points)).voxel_down_sample(self.voxel)
        cloud.estimate_normals(within(2 * self.voxel, 30))
        return cloud, self.steps.compute_fpfh_feature(cloud, within(5 * self.voxel, 100))

    def aligned(self, source: tuple, target: tuple) -> np.ndarray:
        """RANSAC on FPFH features, and then point-to-plane ICP."""
        steps, reach = self.steps, 1.5 * self.voxel
        (own, own_features), (other, other_features) = source, target
        checks = [steps.CorrespondenceCheckerBasedOnEdgeLength(0.9), steps.CorrespondenceCheckerBasedOnDistance(reach)]
        fit = steps.TransformationEstimationPointToPoint(False)
        criteria = steps.RANSACConvergenceCriteria(100_000, 0.999)
        rough = steps.registration_ransac_based_on_feature_matching(
            own, other, own_features, other_features, True, reach, fit, 3, checks, criteria
        )
        to_plane = steps.TransformationEstimationPointToPlane()
        return steps.registration_icp(own, other, self.voxel, rough.transformation, to_plane).transformation

    def __call__(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, float]:
        return self.aligned(self.described(source), self.described(target)), 0.0

    def multiway(self, clouds: list[np.ndarray], seconds: float) -> list[list[np.ndarray]]:
        """Poses from a graph that trusts consecutive scans, as in the tutorial, and from one that trusts no pair.

        The tutorial starts ICP from the identity, which cannot work for turned scans. So pairs are registered as in
        Open3D's reconstruction system, and kept at an overlap of 30%. Those nearest in the order come first.
        """
        steps, reach, end = self.steps, 1.5 * self.voxel, time.monotonic() + seconds
        scans = [self.described(each) for each in clouds]
        edges = {}
        for source, target in sorted(itertools.combinations(range(len(scans)), 2), key=lambda pair: pair[1] - pair[0]):
            if target - source > 1 and time.monotonic() > end:
                break
            own, other = scans[source][0], scans[target][0]
            transform = self.aligned(scans[source], scans[target])
            information = steps.get_information_matrix_from_point_clouds(own, other, reach, transform)
            if target - source == 1 or information[5, 5] > 0.3 * min(len(own.points), len(other.points)):
                edges[source, target] = transform, information
        return [self._optimised(edges, len(scans), trusts_order) for trusts_order in (True, False)]

    def _optimised(self, edges: dict, count: int, trusts_order: bool) -> list[np.ndarray]:
        steps = self.steps
        graph, pose = steps.PoseGraph(), np.eye(4)
        for at in range(count):
            pose = pose @ np.linalg.inv(edges[at - 1, at][0]) if at else pose
            graph.nodes.append(steps.PoseGraphNode(pose))
        for (source, target), measured in edges.items():
            is_certain = trusts_order and target - source == 1
            graph.edges.append(steps.PoseGraphEdge(source, target, *measured, uncertain=not is_certain))
        option = steps.GlobalOptimizationOption(1.5 * self.voxel, edge_prune_threshold=0.25, reference_node=0)
        method, criteria = steps.GlobalOptimizationLevenbergMarquardt(), steps.GlobalOptimizationConvergenceCriteria()
        steps.global_optimization(graph, method, criteria, option)
        return [np.array(node.pose) for node in graph.nodes]
