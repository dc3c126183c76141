"""Labelled images on disk: reading, splitting, checking and converting them.

`Need` is here because the task registry names it, and `--help` must not wait for NumPy and Pillow.
"""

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
