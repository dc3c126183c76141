"""The user's COCO file of boxes, which `predict` gives back with a polygon for each."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from foveal.base.errors import UsageError, counted, some
from foveal.base.files import as_json, encoded
from foveal.base.folders import FileFinder
from foveal.datasets.formats.coco import image_key
from foveal.datasets.parsing.documents import expecting, read_json, stated_size, whole
from foveal.labels.masks import Size
from foveal.predict.output_folder import Rows


@dataclass(frozen=True)
class Boxed:
    """An image of the file, with those of its annotations that are no crowds."""

    name: str
    size: Size | None
    annotations: dict[int, dict[str, Any]]
    """By their places in the file's list."""


@dataclass(frozen=True)
class BoxFile:
    path: Path
    content: dict[str, Any]
    """As it was read."""
    images: list[Boxed]
    orphans: list[dict[str, Any]]
    """Annotations of an image that the file does not list."""

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_json(path)
        if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
            raise UsageError(
                f'--boxes {path} is not a COCO data set, which is an object with "images" and "annotations".'
            )
        by_image = defaultdict[str, dict[int, Any]](dict)
        with expecting(path, "the list of annotations"):
            for place, annotation in enumerate(content["annotations"]):
                if not whole(annotation.get("iscrowd") or 0):
                    by_image[image_key(annotation["image_id"])][place] = annotation
        with expecting(path, "the list of images"):
            entries = {image_key(entry["id"]): entry for entry in content["images"]}
            if len(entries) < len(content["images"]):
                raise ValueError("several images have the same id")
            images = [
                Boxed(
                    entry["file_name"].strip(), stated_size(entry.get("width"), entry.get("height")), by_image.pop(key)
                )
                for key, entry in entries.items()
                if key in by_image
            ]
        return cls(path, content, images, [each for left in by_image.values() for each in left.values()])

    def write(self, file: BinaryIO, rows: Rows) -> None:
        """Write the file with more fields for its annotations. A row has pairs of a place and the fields for it."""
        added = dict(itertools.chain.from_iterable(rows()))
        annotations = [each | added.get(place, {}) for place, each in enumerate(self.content["annotations"])]
        file.write(encoded(as_json(self.content | {"annotations": annotations}) + "\n"))

    def paired(self, paths: list[Path], warn: Callable[[str], None]) -> list[tuple[Path, Boxed]]:
        """Each image with the one of `paths` that has its name, and the most of its folders."""
        finder = FileFinder(paths)
        pairs = []
        unpaired = defaultdict(list)
        for image in self.images:
            if len(best := finder.find(image.name)) == 1:
                pairs.append((best[0], image))
            else:
                unpaired["matches several inputs" if best else "is not among the inputs"].append(image.name)
        if self.images and not pairs:
            cause, names = next(iter(unpaired.items()))
            raise UsageError(
                f"No image of {self.path} can be outlined: {names[0]} {cause}. Pass the folder of its images."
            )
        for cause, names in unpaired.items():
            warn(
                f"The boxes of {counted(len(names), 'image')} are left as they are, since each {cause}: {some(names)}."
            )
        if self.orphans:
            ids = some(each.get("id") for each in self.orphans)
            warn(f'Annotations of an image that is not in "images" are left as they are: {ids}.')
        return pairs
