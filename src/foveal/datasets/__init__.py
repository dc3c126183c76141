"""Labelled images on disk: reading, splitting, checking and converting them.

The registry and the settings name the types here, and `--help` must not wait for NumPy and Pillow.
"""

from dataclasses import dataclass
from enum import Enum, auto

from foveal.base.settings import Settings, setting

FOLDERS = "folders"
"""The value of --label-column that takes the classes from the folders' names, whatever table lies beside them."""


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
    """What masks and tables cannot say about themselves."""

    mask_values: tuple[int, ...] = ()
    """The pixel values of class 0, 1, ... in a mask."""
    ignore: int | None = None
    """The pixel value that means "unlabelled". By default 255, except in masks of just 0 and 255."""
    label_column: tuple[str, ...] = ()
    """The heading of a table's column of labels, or of each class's column of 0 and 1."""


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """The flags of `check`, `train` and `eval` for the tasks whose labels may be a table."""

    label_column: tuple[str, ...] = setting(
        (), "classify, detect: the table's column of labels, or each class's column of 0 and 1.", reads_labels=True
    )


@dataclass(frozen=True)
class BandOptions:
    """What to read of images that are more than photos."""

    bands: tuple[int, ...] = ()
    """The bands to use, counted from 1. By default all."""
    window: tuple[float, ...] = ()
    """The values that become black and white in every band. By default they are fitted for each."""
    as_shown: bool = False
    """Whether to read no more than people are shown: three bands of a file's first page."""
