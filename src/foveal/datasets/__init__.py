"""Labelled images on disk: reading, splitting, checking and converting them.

The registry and the settings name the types here, and `--help` must not wait for NumPy and Pillow.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

from foveal.base.errors import UsageError
from foveal.base.settings import Settings, setting

FOLDERS = "folders"
"""The value of --label-column that takes the classes from the folders' names, whatever table lies beside them."""
SPACE = "space"
"""The value of --label-separator for labels that have spaces between them."""


class Need(Enum):
    """What a task needs of the labels."""

    CLASSES = auto()
    """Classes of the whole image: one, or any number."""
    PIXELS = auto()
    """A class for each pixel."""
    MASKS = auto()
    """Objects, each with a mask."""
    BOXES = auto()
    """Objects, each with a box."""
    KEYPOINTS = auto()
    """Objects, each with a box and the keypoints of its class."""


BOXED = (Need.BOXES, Need.KEYPOINTS)
"""The needs under which every object counts by its box, and no mask is filled."""


@dataclass(frozen=True)
class LabelOptions:
    """What masks and tables cannot say about themselves."""

    mask_values: tuple[int, ...] = ()
    """The pixel values of class 0, 1, ... in a mask."""
    ignore: int | None = None
    """The pixel value that means "unlabelled". By default 255, except in masks of just 0 and 255."""
    label_column: tuple[str, ...] = ()
    """The heading of a table's column of labels, or of each class's column of 0 and 1."""
    multi_label: bool | None = None
    """Whether an image may have any number of classes. By default the table shows it."""
    label_separator: str | None = None
    """What joins the labels in a cell, as a bar always does. By default the table shows it."""
    rotated: bool | None = None
    """Whether every box is a rotated one, or none is. By default all are if the labels have any that is turned."""


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """The flags of `check`, `train` and `eval` for the tasks whose labels may be a table."""

    label_column: tuple[str, ...] = setting(
        (), "classify, detect: the table's column of labels, or each class's column of 0 and 1.", reads_labels=True
    )

    def applied_to(self, options: LabelOptions) -> LabelOptions:
        """`options`, with the flags that were given in place of its own."""
        return replace(options, label_column=self.label_column or options.label_column)


@dataclass(frozen=True, kw_only=True)
class ClassTableSettings(TableSettings):
    """The flags of `check`, `train` and `eval` for a table of images and their classes."""

    multi_label: bool | None = setting(
        None, "classify: an image has any number of classes [as the table shows].", reads_labels=True
    )
    label_separator: str | None = setting(
        None, "classify: what joins labels in a cell, such as ';' or space [as the table shows].", reads_labels=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_separator and self.multi_label is False:
            raise UsageError("--label-separator gives an image several labels, and --no-multi-label one. Drop either.")

    def applied_to(self, options: LabelOptions) -> LabelOptions:
        options = super().applied_to(options)
        if self.label_separator:
            return replace(options, multi_label=True, label_separator=self.label_separator.strip() or SPACE)
        return options if self.multi_label is None else replace(options, multi_label=self.multi_label)


@dataclass(frozen=True)
class BandOptions:
    """What to read of images that are more than photos."""

    bands: tuple[int, ...] = ()
    """The bands to use, counted from 1. By default all."""
    window: tuple[float, ...] = ()
    """The values that become black and white in every band. By default they are fitted for each."""
    as_shown: bool = False
    """Whether to read no more than people are shown: three bands of a file's first page."""
