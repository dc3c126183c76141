"""The labels of one image. Readers, predictors, metrics and writers all take or give this one value."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from foveal.labels import masks
from foveal.labels.masks import Size
from foveal.labels.objects import NO_OBJECTS, Objects, Region, largest_first

VOID = -1
"""The class of a pixel that no one labelled."""
BACKGROUND = "background"


@dataclass(frozen=True, eq=False)
class Labels:
    """The truth or a prediction. A task reads the fields that it needs."""

    size: Size
    """The width and height of the image as displayed."""
    classes: np.ndarray | None = None
    """[C] for the whole image: one-hot, or a prediction's probabilities."""
    objects: Objects = NO_OBJECTS
    pixels: np.ndarray | None = None
    """[H, W] of each pixel's class or `VOID`, where that was given and does not follow from the objects."""
    void: tuple[Region, ...] = ()
    """Where there are no `pixels`, the parts of the image that no one labelled."""
    logits: np.ndarray | None = None
    """[C, h, w] over the whole image: the coarse scores that a prediction's pixels follow from."""
    empty_objects: int = 0
    """How many objects of the label file were left out because they cover no pixel of any class."""

    @functools.cached_property
    def class_map(self) -> np.ndarray:
        """[H, W] of each pixel's class: `pixels`, or else the objects' regions on class 0, with crowds as `VOID`."""
        if self.pixels is not None:
            return self.pixels
        ordered = largest_first(each for each in self.objects if each.region)
        rles = [each.rle for each in ordered] + [each.rle for each in self.void]
        values = [VOID if each.crowd else each.class_id for each in ordered] + [VOID] * len(self.void)
        return masks.paint(rles, values, self.size).astype(np.int16)

    def without_empty_masks(self) -> Self:
        """These labels without the objects whose regions cover no pixel. It fills every polygon."""
        kept = Objects.of(each for each in self.objects if not each.region or masks.area(each.rle))
        return replace(self, objects=kept, empty_objects=self.empty_objects + len(self.objects) - len(kept))


def is_background(name: str) -> bool:
    return re.sub(r"[\W_]", "", name).casefold() in (BACKGROUND, "bg")
