"""The labels that `--boxes` names, as COCO, with each of their images paired with one of the inputs."""

import io
import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from foveal.base.errors import UsageError, counted, some
from foveal.base.folders import FileFinder, find_images
from foveal.datasets import Need
from foveal.datasets.export import Entry
from foveal.datasets.formats.coco import image_key, images_by_key
from foveal.datasets.formats.coco_writer import annotation_of, categories_of, write_coco
from foveal.datasets.parsing.documents import expecting, mentions, read_json, stated_size, whole
from foveal.datasets.parsing.layout import Role, role_of, split_in, split_of
from foveal.datasets.reader import read_labelled
from foveal.labels.masks import Size
from foveal.report.reporter import Reporter


@dataclass(frozen=True)
class ImageBoxes:
    """An image of the labels, with those of its annotations that are no crowds. A background image has none."""

    key: str
    name: str
    size: Size | None
    annotations: dict[int, Entry]
    """The annotations by their places in the file's list."""


@dataclass(frozen=True)
class BoxSet:
    content: Entry
    """The labels as COCO, with every field of a COCO file of the user's own."""
    pairs: list[tuple[Path, ImageBoxes]]
    """The images that are among the inputs."""
    splits: dict[str, str | None]
    """The split of each of those images, by its key."""
    class_names: dict[str, str]
    """The name of each category, by its key."""


def read_boxes(path: Path, inputs: list[Path], reporter: Reporter) -> BoxSet:
    """Read a file or a folder of labels in any format."""
    content = read_json(path) if path.is_file() and mentions(path, r"^\W*\{") else {}
    splits: dict[str, str | None] = {}
    if not (is_coco := isinstance(content, dict) and {"images", "annotations"} <= content.keys()):
        content, splits = _as_coco(path, inputs, reporter)
    pairs = _paired(path, _images_of(path, content, reporter.warn), inputs, reporter.warn)
    if is_coco:
        splits = {image.key: split_in(path.stem) or _split_by_folders(photo, path) for photo, image in pairs}
    with expecting(path, "the list of categories"):
        names = {image_key(each["id"]): str(each.get("name", "")) for each in content.get("categories") or []}
    return BoxSet(content, pairs, splits, names)


def _split_by_folders(photo: Path, label_file: Path) -> str | None:
    """Folders above the labels' own say nothing of a split, whatever they are called."""
    folder = label_file.resolve().parent
    return split_of([folder.name]) or split_of(Path(os.path.relpath(photo.parent.resolve(), folder)).parts)


def _as_coco(path: Path, inputs: list[Path], reporter: Reporter) -> tuple[Entry, dict[str, str | None]]:
    """The boxes of labels in another format, and their images' splits. `area` is left for the polygons to give."""
    absolute = dict.fromkeys(Path(os.path.abspath(each)) for each in inputs)  # noqa: PTH100, as the reader has them
    own = find_images(path) if path.is_dir() else []
    has_photos = any(role_of(each.relative_to(path).parts[:-1]) is Role.PHOTOS for each in own)
    labelled = read_labelled(path, images=[] if has_photos else list(absolute), need=Need.BOXES)
    reporter.tell(labelled.findings)
    ids = labelled.category_ids
    if not ids:
        raise UsageError(f"--boxes {path} gives the class of each pixel, and has no objects. Pass labels with boxes.")
    images: list[tuple[Entry, list[Entry]]] = []
    splits = {}
    # If the inputs are copies of the labels' own images, they are paired by name.
    for image in [each for each in labelled.images if each.files[0] in absolute] or labelled.images:
        try:
            labels = image.read_labels()
        except UsageError as error:
            reporter.warn(f"The boxes of {image.name} are left out. {error}")
            continue
        annotations = []
        for each in labels.objects:
            box = each if each.crowd else replace(each, region=None)
            annotations.append(annotation_of(box, ids[each.class_id], labelled.skeletons.get(each.class_id)))
            if not each.crowd:
                del annotations[-1]["area"]
        width, height = labels.size
        entry = {"id": len(images) + 1, "file_name": image.files[0].as_posix(), "width": width, "height": height}
        images.append((entry, annotations))
        splits[image_key(entry["id"])] = image.split
    write_coco(content := io.BytesIO(), categories_of(labelled), images)
    return json.loads(content.getvalue()), splits


def _images_of(path: Path, content: Entry, warn: Callable[[str], None]) -> list[ImageBoxes]:
    by_image = defaultdict[str, dict[int, Entry]](dict)
    with expecting(path, "the list of annotations"):
        for place, annotation in enumerate(content["annotations"]):
            if not whole(annotation.get("iscrowd") or 0):
                by_image[image_key(annotation["image_id"])][place] = annotation
    images = []
    with expecting(path, "the list of images"):
        for key, entry in images_by_key(path, content).items():
            size = stated_size(entry.get("width"), entry.get("height"))
            images.append(ImageBoxes(key, entry["file_name"].strip(), size, by_image.pop(key, {})))
    if orphans := [each.get("id") for left in by_image.values() for each in left.values()]:
        warn(f'Annotations of an image that is not in "images" are left as they are: {some(orphans)}.')
    return images


def _paired(
    boxes: Path, images: list[ImageBoxes], paths: list[Path], warn: Callable[[str], None]
) -> list[tuple[Path, ImageBoxes]]:
    """Pair each image with the one of `paths` that has its name, and the most of its folders."""
    finder = FileFinder(paths)
    pairs = []
    unpaired = defaultdict(list)
    for image in images:
        if len(best := finder.find(image.name)) == 1:
            pairs.append((best[0], image))
        elif image.annotations:
            unpaired["matches several inputs" if best else "is not among the inputs"].append(image.name)
    for cause, names in unpaired.items():
        if not any(image.annotations for _, image in pairs):
            raise UsageError(f"No image of {boxes} can be outlined: {names[0]} {cause}. Pass the folder of its images.")
        warn(f"The boxes of {counted(len(names), 'image')} are left as they are, since each {cause}: {some(names)}.")
    return pairs
