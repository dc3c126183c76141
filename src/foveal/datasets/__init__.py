"""Labelled images on disk: reading, splitting, checking and converting them.

The registry and the settings name the two types here, and `--help` must not wait for NumPy and Pillow.
"""

from dataclasses import dataclass
from enum import Enum, auto


class Need(Enum):
    """What a task needs of the labels."""

    CLASSES = auto()
    """A class for each image."""
    PIXELS = auto()
    """A class for each pixel."""
    MASKS = auto()
    """Objects, each with a mask."""
    BOXES = auto()
    """Objects, each with a box."""


@dataclass(frozen=True)
class LabelOptions:
    """What mask files cannot say about themselves."""

    mask_values: tuple[int, ...] = ()
    """The pixel values of class 0, 1, ... in a mask."""
    ignore: int | None = None
    """The pixel value that means "unlabelled". By default 255, except in masks of just 0 and 255."""
