"""Generated data for `foveal demo`: one shape on a cluttered ground."""

from pathlib import Path

import numpy as np

from foveal.datasets.generated import SHAPES, draw_scene

SETTINGS = {"pretrained": False, "minutes": 0.9, "size": 48, "crop": 0.8}


def write_data(folder: Path, images: int = 2400, side: int = 48) -> None:
    generator = np.random.default_rng(0)
    for number in range(images):
        shape = SHAPES[number % len(SHAPES)]
        image, _ = draw_scene(generator, side, [shape], radii=(0.28, 0.42))
        path = folder / ("val" if number // len(SHAPES) % 5 == 0 else "train") / shape / f"{number:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
