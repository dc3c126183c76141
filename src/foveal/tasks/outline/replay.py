"""The sample of its training crops that a run keeps, so that adapting it does not wipe out what it knew."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.base.errors import UsageError
from foveal.engine.checkpoints import Damaged, read_sealed
from foveal.predict.crops import Example

FILE = "replay.crops"


def packed(examples: Iterable[Example]) -> dict[str, Any]:
    return {"examples": [_packed(example) for example in examples]}


def read_replay(run: Path) -> list[Example]:
    """The crops that a run keeps, which may be none."""
    try:
        return [_unpacked(each) for each in read_sealed(run / FILE)["examples"]] if (run / FILE).exists() else []
    except Damaged as damage:
        raise UsageError(f"{damage} Restore it from a copy, or delete it to adapt without replay.") from damage


def _packed(example: Example) -> dict[str, Any]:
    image, mask = io.BytesIO(), io.BytesIO()
    Image.fromarray(example.pixels[..., :3]).save(image, "JPEG", quality=95)
    Image.fromarray(example.pixels[..., 3]).save(mask, "PNG")
    places = {name: getattr(example, name).tolist() for name in ("polygon", "reach", "extent")}
    return {"side": example.side, "image": image.getvalue(), "mask": mask.getvalue(), **places}


def _unpacked(stored: dict[str, Any]) -> Example:
    pixels = np.dstack([np.asarray(Image.open(io.BytesIO(stored[name]))) for name in ("image", "mask")])
    return Example(stored["side"], pixels, *(np.array(stored[name]) for name in ("polygon", "reach", "extent")))
