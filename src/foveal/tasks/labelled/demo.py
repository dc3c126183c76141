"""Generated data for three of the demos: scenes of several shapes, labelled as COCO."""

from pathlib import Path
from typing import Any

import numpy as np

from foveal.base.files import write_json
from foveal.datasets.generated import SHAPES, draw_scene
from foveal.labels import masks


def write_data(folder: Path, images: int = 400, side: int = 96) -> None:
    generator = np.random.default_rng(0)
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, start=1)]
    for split, count in (("train", images - images // 8 - 1), ("val", images // 8 + 1)):
        (folder / "images" / split).mkdir(parents=True, exist_ok=True)
        coco: dict[str, list[Any]] = {"images": [], "annotations": [], "categories": categories}
        for number in range(count):
            kinds = generator.integers(len(SHAPES), size=generator.integers(2, 5)).tolist()
            image, visible = draw_scene(generator, side, [SHAPES[kind] for kind in kinds], radii=(0.13, 0.24))
            image.save(folder / "images" / split / f"{split}-{number:04d}.png")
            coco["images"].append(
                {"id": number, "file_name": f"{split}-{number:04d}.png", "width": side, "height": side}
            )
            for kind, mask in zip(kinds, visible, strict=True):
                if mask.any():
                    place = {"id": len(coco["annotations"]) + 1, "image_id": number, "category_id": kind + 1}
                    coco["annotations"].append(place | masks.as_annotation(masks.encode(mask)))
        write_json(folder / "annotations" / f"instances_{split}.json", coco, indent=None)
