"""Generated scenes of plain shapes, for demos and tests that download nothing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from foveal.base.files import replacing
from foveal.datasets.formats.coco_writer import annotation_of, write_coco
from foveal.labels import masks
from foveal.labels.labels import Object

SHAPES = ("circle", "triangle", "square", "star")
# The distance of each corner from the centre, at even angles.
_CORNERS = {"circle": [0.85] * 32, "triangle": [1.1] * 3, "square": [1.0] * 4, "star": [1.1, 0.5] * 5}


def draw_scene(
    generator: np.random.Generator, side: int, shapes: Sequence[str], radii: tuple[float, float]
) -> tuple[Image.Image, list[np.ndarray]]:
    """An image, and the visible mask [side, side] of each shape. `radii` are shares of the side."""
    blotches = Image.fromarray(generator.integers(0, 110, (4, 4, 3), dtype=np.uint8))
    image = blotches.resize((side, side), Image.Resampling.BICUBIC)
    owners = Image.new("L", (side, side))
    for number, shape in enumerate(shapes, start=1):
        radius = generator.uniform(*radii) * side
        centre = generator.uniform(radius, side - radius, 2)
        reaches = np.array(_CORNERS[shape]) * radius
        angles = np.linspace(0, 2 * np.pi, len(reaches), endpoint=False) + generator.uniform(0, 2 * np.pi)
        corners = (centre + reaches[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)).ravel().tolist()
        ImageDraw.Draw(image).polygon(corners, fill=tuple(generator.integers(110, 256, 3).tolist()))
        ImageDraw.Draw(owners).polygon(corners, fill=number)
    noisy = np.asarray(image) + generator.normal(0, 6, (side, side, 3))
    visible = [np.asarray(owners) == number for number in range(1, len(shapes) + 1)]
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), visible


def write_scenes(folder: Path, images: int = 400, side: int = 96) -> None:
    """Write scenes of two to four shapes with COCO labels. About an eighth of them are the val split."""
    generator = np.random.default_rng(0)
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, start=1)]
    held_out = images // 8 + 1
    for split, count in (("train", images - held_out), ("val", held_out)):
        (folder / "images" / split).mkdir(parents=True, exist_ok=True)
        scenes = []
        for number in range(count):
            kinds = generator.integers(len(SHAPES), size=generator.integers(2, 5)).tolist()
            image, visible = draw_scene(generator, side, [SHAPES[kind] for kind in kinds], radii=(0.13, 0.24))
            name = f"{split}-{number:04d}.png"
            image.save(folder / "images" / split / name)
            shown = [Object.of_rle(kind, masks.encode(mask)) for kind, mask in zip(kinds, visible, strict=True)]
            annotations = [annotation_of(each, each.class_id + 1) for each in shown if masks.area(each.rle)]
            scenes.append(({"id": number, "file_name": name, "width": side, "height": side}, annotations))
        with replacing(folder / "annotations" / f"instances_{split}.json") as file:
            write_coco(file, categories, scenes)


def write_class_folders(folder: Path, images: int = 2400, side: int = 48) -> None:
    """Write images of one shape each, in a folder for each split and class."""
    generator = np.random.default_rng(0)
    for number in range(images):
        shape = SHAPES[number % len(SHAPES)]
        image, _ = draw_scene(generator, side, [shape], radii=(0.28, 0.42))
        path = folder / ("val" if number // len(SHAPES) % 5 == 0 else "train") / shape / f"{number:04d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
