"""`foveal demo register`: partial scans of generated rooms, with their poses."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from foveal.base.files import write_text
from foveal.clouds import geometry
from foveal.clouds.files import write_ply


def write_data(folder: Path, rooms: int = 8, scans: int = 5, points: int = 5000) -> None:
    generator = np.random.default_rng(0)
    for number in range(rooms):
        split = "val" if number >= rooms - max(1, rooms // 4) else "train"
        scene = folder / split / f"room-{number}"
        room = _room(generator, 2 * points)
        start = generator.uniform(0, 2 * np.pi)
        rows = []
        for at in range(scans):
            angle = start + 0.35 * at
            seen = room[room[:, :2] @ (np.cos(angle), np.sin(angle)) > -0.3]
            seen = seen[generator.random(len(seen)) < 0.8]
            pose = geometry.compose(geometry.random_rotation(generator), generator.normal(size=3))
            noisy = seen + generator.normal(0, 0.004, seen.shape)
            write_ply(scene / f"scan-{at}.ply", geometry.moved(noisy, np.linalg.inv(pose)))
            rows.append(" ".join(map(str, pose[:3].ravel())) + "\n")
        write_text(scene / "poses.txt", "".join(rows))


def _room(generator: np.random.Generator, count: int) -> np.ndarray:
    """An uneven floor of 4 by 4 with tilted boxes and balls on it."""
    parts = [np.column_stack([generator.uniform(-2, 2, (count // 3, 2)), np.zeros(count // 3)])]
    for _ in range(12):
        directions = generator.normal(size=(count // 14, 3))
        sides = generator.uniform(0.15, 0.55, 3)
        norm = generator.choice([2, np.inf, np.inf])  # a ball or a box
        surface = directions / np.linalg.norm(directions, ord=norm, axis=1, keepdims=True)
        tilted = Rotation.from_rotvec(generator.normal(0, (0.25, 0.25, 2))).apply(surface * sides)
        parts.append(tilted + np.array([*generator.uniform(-1.7, 1.7, 2), 0.7 * sides[2]]))
    room = np.concatenate(parts)
    room = room[room[:, 2] >= 0]
    room[:, 2] += 0.07 * np.sin(room[:, :2] @ generator.normal(0, 2.5, (2, 8)) + generator.uniform(0, 7, 8)).sum(axis=1)
    return room
