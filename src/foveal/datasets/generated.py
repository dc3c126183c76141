"""Generated scenes of plain shapes, for demos and tests that download nothing."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ("circle", "triangle", "square", "star")
# The distance of each corner from the centre, at even angles.
_CORNERS = {"circle": [0.85] * 32, "triangle": [1.1] * 3, "square": [1.0] * 4, "star": [1.1, 0.5] * 5}


def draw_scene(
    generator: np.random.Generator, side: int, shapes: Sequence[str], radii: tuple[float, float]
) -> tuple[Image.Image, list[np.ndarray]]:
    """An image, and the visible mask [side, side] of each shape. `radii` are shares of the side."""
    blotches = Image.fromarray(generator.integers(0, 110, (4, 4, 3), dtype=np.uint8))
    image, owners = blotches.resize((side, side), Image.Resampling.BICUBIC), Image.new("L", (side, side))
    for number, shape in enumerate(shapes, start=1):
        radius = generator.uniform(*radii) * side
        centre = generator.uniform(radius, side - radius, 2)
        reaches = np.array(_CORNERS[shape]) * radius
        angles = np.linspace(0, 2 * np.pi, len(reaches), endpoint=False) + generator.uniform(0, 2 * np.pi)
        corners = (centre + reaches[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)).ravel().tolist()
        ImageDraw.Draw(image).polygon(corners, fill=tuple(generator.integers(110, 256, 3).tolist()))
        ImageDraw.Draw(owners).polygon(corners, fill=number)
    noisy = np.asarray(image) + generator.normal(0, 6, (side, side, 3))
    masks = [np.asarray(owners) == number for number in range(1, len(shapes) + 1)]
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), masks
