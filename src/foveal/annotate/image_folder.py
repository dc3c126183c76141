"""The images being labelled. Only a listed name is ever opened, and only while it leads into the folder."""

import contextlib
import functools
import io
import os
import re
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from PIL import ExifTags, Image

from foveal.base import images
from foveal.base.checksums import short_digest
from foveal.base.contrast import PHOTOS, Contrast
from foveal.base.errors import Findings, UsageError
from foveal.base.folders import IMAGE_SUFFIXES, names_below
from foveal.base.images import UnreadableImage
from foveal.base.pictures import shown
from foveal.datasets import BandOptions
from foveal.datasets.bands import contrast_as_shown
from foveal.datasets.parsing.layout import Role, role_of

_LONGEST_SIDE = 16384
"""Browsers draw nothing larger."""
_MASK_NAME = re.compile(r"(?i)[\W_](mask|gt|label|seg)s?\.\w+$")
_THUMBNAIL_SIDE = 400
_CACHED_THUMBNAILS = 2000
"""At about 20 kB each, they take 40 MB."""


class NoSuchImage(LookupError):
    pass


class ImageFolder:
    def __init__(self, root: Path, without: Path, has_masks: bool = False, masks: Collection[str] = ()) -> None:
        """List `root` but for the folder `without` and the files `masks`. With `has_masks`, folders of masks go too."""
        self.are_frames = root.resolve().is_relative_to(without.resolve())
        """Whether the images were taken from videos, and so lie among the labels."""
        self.root, self._real_root = root, root.resolve()
        inside = f"{os.path.relpath(without.resolve(), self._real_root)}/" if without.drive == root.drive else "/"
        files = [name for name in names_below(root) if not name.startswith(inside.replace(os.sep, "/"))]
        names = [name for name in files if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES and name not in masks]
        role = functools.cache(lambda folder: role_of(folder.split("/")))
        unmasked = [name for name in names if role(name.rpartition("/")[0]) is Role.PHOTOS]
        self.may_hold_labels = len(unmasked) < len(files) or any(_MASK_NAME.search(name) for name in names)
        candidates = (unmasked if has_masks else names) or names
        self.names = [name for name in candidates if _is_unicode(name)]
        self.unnameable = len(candidates) - len(self.names)
        """How many files are left out because their names are not valid Unicode."""
        if not self.names:
            raise UsageError(f"There are no images in {root}.")
        self.broken: dict[str, str] = {}
        """The cause of the failure of each image that could not be opened."""
        self.contrast = PHOTOS
        """It is set before any image is decoded."""
        self._known = set(self.names)
        self._decoding = threading.Lock()
        self._decoded = functools.lru_cache(maxsize=3)(self._decode)
        self._thumbnail = functools.lru_cache(_CACHED_THUMBNAILS)(lambda name, side, _tag: self._encode(name, side))

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def path(self, name: str) -> Path:
        if name not in self._known:
            raise NoSuchImage(f"There is no image named {name!r}.")
        if not (path := self.root / name).resolve().is_relative_to(self._real_root):
            raise UnreadableImage(Path(name), "it is a link that leads out of the folder of images")
        return path

    def fit_contrast(self, options: BandOptions, earlier: Contrast | None) -> Findings:
        """Choose how the images are shown. That of an `earlier` model is kept if it suits them."""
        openers = [functools.partial(self._opened, name) for name in self.names]
        self.contrast = contrast_as_shown(openers, findings := Findings(), options, earlier)
        return findings

    def size(self, name: str) -> tuple[int, int]:
        with self._opened(name) as image:
            return images.upright_size(image)

    def pixels(self, name: str) -> Image.Image:
        """Decode the image as it is displayed. The last few are cached."""
        with self._decoding:
            return self._decoded(name)

    def prefetch(self, name: str) -> None:
        """Decode an image before its first box waits for that."""
        with contextlib.suppress(UnreadableImage):  # it is in `broken` now
            self.pixels(name)

    def _decode(self, name: str) -> Image.Image:
        with self._opened(name) as image:
            return shown(images.decode(image, None, self.contrast))

    def tag(self, name: str, side: int) -> str:
        """A digest that changes whenever `jpeg` may, and is had without reading the file."""
        try:
            status = self.path(name).stat()
        except OSError as error:
            self.broken[name] = cause = error.strerror or str(error)
            raise UnreadableImage(Path(name), cause) from error
        facts = str(self._real_root), name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, side, self.contrast
        return short_digest(ascii(facts).encode())

    def jpeg(self, name: str, side: int) -> bytes:
        """Encode the image so that a browser shows it as foveal reads it. A `side` above 0 bounds its long side."""
        is_thumbnail = 0 < side <= _THUMBNAIL_SIDE
        return self._thumbnail(name, side, self.tag(name, side)) if is_thumbnail else self._encode(name, side)

    def _encode(self, name: str, side: int) -> bytes:
        with self._opened(name) as stored:
            side = min(side or _LONGEST_SIDE, _LONGEST_SIDE)
            is_whole = max(stored.size) <= side
            short_side = max(1, side * min(stored.size) // max(stored.size))
            is_as_stored = is_whole and not self.contrast.bands and _is_plain_jpeg(stored)
            image = self.pixels(name) if is_whole else shown(images.decode(stored, short_side, self.contrast))
            if is_as_stored:
                return self.path(name).read_bytes()
        encoded = io.BytesIO()
        image.save(encoded, "JPEG", quality=95 if is_whole else 88, subsampling=0 if is_whole else 2)
        return encoded.getvalue()

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[images.Stored]:
        try:
            with images.opened(self.path(name)) as image:
                yield image
        except UnreadableImage as error:
            self.broken[name] = error.cause
            raise UnreadableImage(Path(name), error.cause) from error


def _is_plain_jpeg(stored: images.Stored) -> bool:
    if not isinstance(stored, Image.Image) or (stored.format, stored.mode) != ("JPEG", "RGB"):
        return False
    return "icc_profile" not in stored.info and stored.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _is_unicode(name: str) -> bool:
    return name.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in name)
