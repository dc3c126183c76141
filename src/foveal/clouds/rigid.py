"""Rigid transforms [..., 4, 4], which act on points [..., N, 3] as p ↦ R p + t."""

import numpy as np
from scipy.spatial.transform import Rotation


def compose(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    transform = np.zeros((*rotation.shape[:-2], 4, 4))
    transform[..., :3, :3], transform[..., :3, 3], transform[..., 3, 3] = rotation, translation, 1
    return transform


def moved(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    return points @ transform[..., :3, :3].mT + transform[..., None, :3, 3]


def fit_rigid(source: np.ndarray, target: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The least-squares transforms that map `source` [..., N, 3] onto `target`, with `weights` [..., N]."""
    shares = (weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-12))[..., None, :]
    centre, target_centre = shares @ source, shares @ target
    u, _, vt = np.linalg.svd(((target - target_centre).mT * shares) @ (source - centre))
    # A flat cloud fits its mirror image equally well; keep the proper rotation.
    u[..., 2] *= np.sign(np.linalg.det(u @ vt))[..., None]
    rotation = u @ vt
    return compose(rotation, (target_centre - centre @ rotation.mT)[..., 0, :])


def random_rotation(generator: np.random.Generator) -> np.ndarray:
    """A matrix [3, 3] that is drawn uniformly from all rotations."""
    return Rotation.from_quat(generator.normal(size=4)).as_matrix()


def degrees_between(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.degrees(Rotation.from_matrix(a[:3, :3].T @ b[:3, :3]).magnitude()))
