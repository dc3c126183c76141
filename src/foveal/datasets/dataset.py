"""A data set of labelled images, whichever format it came in."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from foveal.base import images
from foveal.base.checksums import short_digest
from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import Findings, UsageError
from foveal.base.pictures import Picture, picture_of
from foveal.base.reading import ArrayCache
from foveal.datasets import LabelOptions
from foveal.datasets.splits import interleave
from foveal.labels.labels import JOINER, Labels, Skeleton, is_background, joined
from foveal.labels.masks import Size

_LEAST_DECODED_SIDE = 256
"""Images are decoded before the model's size is planned. This side serves all the usual sizes."""


class SizeMismatch(UsageError):
    """Labels that were made for an image of another size."""


class UnknownValue(UsageError):
    """A mask value that is no class. It casts doubt on the list of classes, not just on one file."""


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """An image and its labels, neither read yet. It pickles, so that data workers can be sent it."""

    name: str
    """Its path below the data folder, with forward slashes. No other image has the same."""
    split: str | None
    files: tuple[Path, ...]
    """The image file, or the label file that embeds the image, and then the other label files."""
    labels_for: Callable[[Size], Labels]
    """Reads the labels, given the (width, height) of the image as displayed."""
    extract: Callable[[Path], bytes] | None = None
    """Takes an embedded image out of `files[0]`."""
    class_names: tuple[str, ...] | None = None
    """The classes of the whole image, if its labels are such. They are known before the image is read."""
    is_leaked: bool = False
    """Whether the check found that it is scored, though it or a near copy of it is trained on."""
    contrast: Contrast = PHOTOS
    """How its numbers are read. The check chooses it."""

    @property
    def label(self) -> str | None:
        """The name of the whole image's class. Several are joined, and none is an empty text."""
        return None if self.class_names is None else joined(self.class_names)

    def read_bytes(self) -> bytes:
        """The image as it is stored."""
        return self.extract(self.files[0]) if self.extract else images.read_file(self.files[0])

    def digest(self) -> str | None:
        """The digest of the stored image, or None if that cannot be read. The check names such an image."""
        try:
            return short_digest(self.read_bytes())
        except UsageError:
            return None

    def opened(self) -> AbstractContextManager[images.Stored]:
        return images.opened(self.files[0], self.extract(self.files[0]) if self.extract else None)

    def read_image(self, short_side: int | None = None) -> Picture:
        """The image as displayed. One that is larger than `short_side` is shrunk to it."""
        with self.opened() as image:
            return images.decode(image, short_side, self.contrast)

    def read_labels(self) -> Labels:
        """Labels that line up with `read_image()`."""
        with self.opened() as image:
            size = images.upright_size(image)
        return self.labels_for(size)

    def read(self) -> tuple[Picture, Labels]:
        """The image and its labels, opening the image only once."""
        image = self.read_image()
        return image, self.labels_for(image.size)

    def pages(self, contrast: Contrast) -> list["LabelledImage"]:
        """Each page of a stack with the labels of the whole, unless its pages are the bands of `contrast`."""
        folder = self.name[: self.name.rfind("/") + 1]
        pages = images.pages_of(self.files[0], contrast)
        own = [replace(self, name=folder + page.name, files=(page, *self.files[1:])) for page in pages]
        return own if len(pages) > 1 else [self]


def shuffled(images: list[LabelledImage]) -> list[LabelledImage]:
    """The images in a stable order in which every prefix is a fair sample."""
    return [images[at] for at in interleave([image.name for image in images])]


class ImageCache:
    """Images shrunk to a short side and kept as far as there is room, so that those the check read are decoded once."""

    def __init__(self, short_side: int, megabytes: int = 0) -> None:
        self.short_side = short_side
        self._megabytes = megabytes
        self.clear()

    def clear(self) -> None:
        self._arrays = ArrayCache[np.ndarray](self._megabytes)

    def put(self, image: LabelledImage, pixels: np.ndarray) -> None:
        self._arrays.put(image.files[0], pixels)

    def read(self, image: LabelledImage) -> Picture:
        if (pixels := self._arrays.get(image.files[0])) is None:
            self.put(image, pixels := np.asarray(image.read_image(self.short_side)))
        return picture_of(pixels)


def decoded_side(size: int | None) -> int:
    """The short side that a classifier of `size` pixels has its images decoded to, in training and prediction alike."""
    return max(_LEAST_DECODED_SIDE, size or 0)


@dataclass
class LabelledSet:
    """The images of a data set, in all its splits, and their classes."""

    root: Path
    format: str
    classes: list[str]
    """The names of the classes in all splits. Where labels are objects on an unlabelled ground, 0 is "background"."""
    category_ids: dict[int, int]
    """The user's own id for the index of each class that has objects. Empty if the format has none."""
    images: list[LabelledImage]
    findings: Findings
    """What reading assumed and skipped."""
    has_masks: bool = True
    """False if all objects are only boxes or keypoints."""
    skeletons: dict[int, Skeleton] = field(default_factory=dict)
    """The keypoints of each class that has any, by its index."""
    tables: tuple[Path, ...] = ()
    """The tables that the classes of whole images were looked for in."""
    mask_values: dict[int, int] = field(default_factory=dict)
    """Where the labels are class masks, the value in them of each class by its index, and of any `VOID`."""
    multi_label: bool = False
    """Whether an image has any number of classes, even none, and not just one."""
    separator: str = JOINER
    """What joined the labels in the cells of a multi-label table."""
    rotated: bool = False
    """Whether the boxes are rotated ones. Read for `Need.BOXES`, every object then has `corners`, and else none."""

    @property
    def object_ids(self) -> dict[int, int]:
        """`category_ids`; where the format has no objects, each class but the background under its index."""
        return self.category_ids or {at: at for at, name in enumerate(self.classes) if not is_background(name)}

    def settled(self, options: LabelOptions) -> LabelOptions:
        """The `options` that the set was read with, and what its labels showed, so that other data is read alike."""
        options = replace(options, rotated=True) if self.rotated else options
        return replace(options, multi_label=True, label_separator=self.separator) if self.multi_label else options

    def by_page(self, contrast: Contrast = PHOTOS) -> "LabelledSet":
        """The set with each stack as its `LabelledImage.pages`."""
        return replace(self, images=[page for image in self.images for page in image.pages(contrast)])


def require_size(path: Path, labelled: Size, displayed: Size) -> None:
    """Refuse the labels in `path` unless they were made at the size of their image."""
    if labelled == displayed:
        return
    fix = (
        "The image is read as displayed, after any EXIF turn: turn the labels to match, or clear that tag."
        if labelled == displayed[::-1]
        else "Export the labels and the image at one size."
    )
    raise SizeMismatch(
        f"{path} has labels of {labelled[0]}×{labelled[1]} pixels for an image of {displayed[0]}×{displayed[1]}. {fix}"
    )
