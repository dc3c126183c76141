"""Generated places to scan, and the settings of a tiny model for them."""

import numpy as np

from foveal.clouds import geometry

TINY = {"cells": 1200, "width": 12, "device": "cpu", "val_samples": 2}


def box(generator, sides, corner=(0, 0, 0), without=()):
    """Points on the faces, which are numbered -x, +x, -y, +y, floor, ceiling."""
    faces = []
    for face in sorted(set(range(6)) - set(without)):
        points = generator.random((int(150 * np.prod(sides) / sides[face // 2]), 3))
        points[:, face // 2] = face % 2
        faces.append(points * sides + corner)
    return np.vstack(faces)


def furnished(generator, sides, seed):
    places = np.random.default_rng(seed).random((4, 3)) * (sides[0] - 1, sides[1] - 1, 0)
    return np.vstack([box(generator, sides, without=[5]), *(box(generator, (1, 0.8, 1.1), at, [4]) for at in places)])


def turned(points, generator):
    return points @ geometry.random_rotation(generator) + generator.normal(size=3)
