"""Writing labelled data again in another format."""

import contextlib
import copy
import io
import itertools
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from PIL import ExifTags, Image, ImageOps

from foveal.base.errors import Findings, UsageError, counted, nearest, some
from foveal.base.folders import folded
from foveal.base.images import opened, page_named, verified_size
from foveal.datasets import LabelOptions, Need, box_diagnosis
from foveal.datasets.boxed import Boxed, as_boxes, screen
from foveal.datasets.dataset import LabelledImage, LabelledSet, UnknownValue
from foveal.datasets.export import Export, Item, Original
from foveal.datasets.formats import (
    annotated,
    class_writers,
    coco_writer,
    deeplabcut,
    dota,
    labelme_writer,
    masks,
    voc_xml,
    yolo_writer,
)
from foveal.datasets.formats.annotated import WithOriginal
from foveal.datasets.parsing.drawn import Drawing
from foveal.datasets.reader import read_labelled
from foveal.datasets.store import Store, store_in
from foveal.labels.labels import Labels, Objects

WRITERS = {
    "coco": coco_writer.write,
    "labelme": labelme_writer.write,
    "yolo": yolo_writer.write,
    "voc": voc_xml.write,
    "dota": dota.write,
    "deeplabcut": deeplabcut.write,
    "masks": masks.write,
    "folders": class_writers.write_folders,
    "csv": class_writers.write_tables,
}
_NEEDS = {
    "masks": Need.PIXELS,
    "voc": Need.BOXES,
    "dota": Need.BOXES,
    "deeplabcut": Need.KEYPOINTS,
    "folders": Need.CLASSES,
    "csv": Need.CLASSES,
}
"""What the formats that hold one kind of label need of the data. The others take all of it."""
_NO_OPTIONS = LabelOptions()
_TURNS = range(2, 9)
"""The EXIF orientations under which an image is displayed otherwise than it is stored."""
_FAITHFUL: dict[str | None, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "AVIF": {"quality": 95, "subsampling": "4:4:4"},
    "WEBP": {"lossless": True},
    "TIFF": {"compression": "tiff_adobe_deflate"},
}
"""How an image is saved again with no visible loss."""


def convert(data: Path, to: str, out: Path, options: LabelOptions = _NO_OPTIONS, keypoints: bool = False) -> Findings:
    """Copy the images of `data` into the new folder `out`, with their labels in the format `to`.

    With `keypoints`, or with `options.rotated`, the labels are those that such a run would learn from.
    """
    if to not in WRITERS:
        raise UsageError(f"--to {to} is not one of {some(WRITERS)}.{nearest(to, WRITERS)}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty folder. Nothing is overwritten: choose another --out.")
    asked = _asked_need(to, bool(options.rotated), keypoints)
    options = replace(options, rotated=True) if to == "dota" else options
    labelled = read_labelled(data, options, need=asked or _NEEDS.get(to))
    root = labelled.root if labelled.root.is_dir() else labelled.root.parent
    if out.resolve().is_relative_to(root.resolve()):
        raise UsageError(f"{out} is inside the data folder {root}, which is only read. Choose another --out.")
    if not asked and (path := store_in(data)):
        with contextlib.closing(Store(path)) as store:
            return export_store(store, to, out)
    if asked is Need.BOXES or (asked and to == "yolo"):  # a line of YOLO has a polygon or keypoints
        labelled = _without_masks(labelled)
    return write_as(replace(labelled, mask_values={}), to, out)


def _asked_need(to: str, rotated: bool, keypoints: bool) -> Need | None:
    if rotated and keypoints:
        raise UsageError("Objects with keypoints have upright boxes. Drop either --rotated or --keypoints.")
    need, flag = (Need.BOXES, "--rotated") if rotated else (Need.KEYPOINTS, "--keypoints")
    if (rotated or keypoints) and _NEEDS.get(to, need) is not need:
        fitting = [name for name in WRITERS if _NEEDS.get(name, need) is need]
        raise UsageError(f"--to {to} cannot hold what {flag} gives. Choose one of {', '.join(fitting)}.")
    return need if rotated or keypoints else None


def _without_masks(labelled: LabelledSet) -> LabelledSet:
    """A data set that was read as boxes, for the formats that would write an object's mask in place of its box."""
    if labelled.has_masks:
        instead = "smallest rectangles" if labelled.rotated else "boxes and keypoints"
        labelled.findings.warnings.append(f"Masks and polygons are not written, but their {instead}.")
    return replace(labelled, has_masks=False)


def export_store(store: Store, to: str, out: Path, only_done: bool = True) -> Findings:
    """Write the annotator's labels, with all that was kept of any that were imported from the format `to`."""
    need = _NEEDS.get(to, Need.BOXES if store.task == "classify" else None)  # every other format holds regions
    labelled = annotated.read(store, only_done, to, need)
    if need is Need.BOXES and store.task == "segment":
        labelled = as_boxes(annotated.read(store, only_done, "masks"), rotated=to == "dota")
    return write_as(labelled, to, out)


def write_as(labelled: LabelledSet, to: str, out: Path) -> Findings:
    """Write a data set into `out`. The findings say what the format `to` cannot hold."""
    findings = copy.deepcopy(labelled.findings)
    findings.facts |= {"format": labelled.format, "to": to, "classes": labelled.classes, "images": 0}
    # Written beside `out` and moved there when whole, so that a failure leaves nothing to clear away.
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            headers = dict.fromkeys(each.header for each in map(_original_of, labelled.images) if each)
            export = Export(labelled, _items(labelled, findings, to), Path(scratch), list(headers))
            WRITERS[to](export)
            target.mkdir(exist_ok=True)
            for path in export.out.iterdir():
                shutil.move(path, target)
    except OSError as error:
        raise UsageError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from error
    findings.warnings += [f"{loss} ({counted(count, 'image')})." for loss, count in export.losses.items()]
    return findings


def _original_of(image: LabelledImage) -> Original | None:
    return image.labels_for.original if isinstance(image.labels_for, Drawing | WithOriginal) else None


def _items(data: LabelledSet, findings: Findings, to: str) -> Iterator[Item]:
    """Yield each usable image, and name the others in `findings`. Those that `to` puts in one folder share no stem."""
    has_splits = any(image.split for image in data.images)
    splits = [image.split or "train" if has_splits else "" for image in data.images]
    folders = [_folder_of(image) for image in data.images]
    by_class = [f"{split}/{image.label}" for image, split in zip(data.images, splits, strict=True)]
    videos = folders if any(map(_original_of, data.images)) else splits
    places = {"voc": [""] * len(splits), "csv": folders, "folders": by_class, "deeplabcut": videos}.get(to, splits)
    stems = _unique_stems(data.images, list(map(folded, places)), findings)
    screenings = {}
    failures = {}
    turned = 0
    for image, split, stem, folder in zip(data.images, splits, stems, folders, strict=True):
        try:
            content = image.read_bytes()
            with opened(image.files[0], content) as stored:
                suffix = f".{stored.format}".lower() if image.extract else image.files[0].suffix
                suffix = ".tif" if page_named(image.files[0]) else suffix
                labels = _to_write(data, image.labels_for(verified_size(stored)))
            saved_again = upright(image.files[0], content)
        except UnknownValue:
            raise
        except UsageError as error:
            failures[image.name] = str(error)
            continue
        findings.facts["images"] += 1
        if isinstance(image.labels_for, Boxed):
            screenings[image] = screen(image.labels_for.as_written(labels.size).objects, labels.size, image.labels_for)
        elif not data.has_masks and not data.rotated:
            screenings[image] = screen(labels.objects, labels.size, image.labels_for)
        turned += saved_again is not None
        yield Item(stem, suffix, split, saved_again or content, labels, _original_of(image), folder)

    findings.warnings += [each.text for each in box_diagnosis.suspicions(screenings)]
    if any(isinstance(image.labels_for, Boxed) for image in screenings):  # only those have lost any box
        box_diagnosis.report_faults(screenings, data.classes, findings)
    if turned:
        findings.notes.append(f"Saved upright, for readers that ignore an EXIF turn: {counted(turned, 'image')}.")
    findings.facts["unreadable"] = [{"path": name, "cause": cause} for name, cause in failures.items()]
    if failures:
        example = next(iter(failures.values()))
        if not findings.facts["images"]:
            raise UsageError(f"{data.root} has no usable image. {example}")
        findings.warnings.append(f"Skipped {counted(len(failures), 'image')}: {some(failures)}. {example}")


def _to_write(data: LabelledSet, labels: Labels) -> Labels:
    """An image's labels with no more than its data set says that it has: masks, and the keypoints of each class."""
    objects = [
        replace(
            each,
            region=each.region if data.has_masks else None,
            keypoints=each.keypoints if each.class_id in data.skeletons else None,
        )
        for each in labels.objects
    ]
    return replace(labels, objects=Objects.of(objects)).without_empty_masks()


def _folder_of(image: LabelledImage) -> str:
    """The folder of an image below the data folder. One that lies elsewhere counts as in `images`."""
    folder = PurePosixPath(image.name).parent
    return "images" if folder.is_absolute() or ".." in folder.parts or ":" in str(folder) else "/".join(folder.parts)


def upright(path: Path, content: bytes) -> bytes | None:
    """An image's file with its EXIF turn applied, so that every reader sees what was labelled. None if it has none."""
    with opened(path, content) as stored:
        if not isinstance(stored, Image.Image) or stored.getexif().get(ExifTags.Base.Orientation) not in _TURNS:
            return None
        kind = "JPEG" if stored.format == "MPO" else stored.format  # phones add a second picture to their JPEGs
        image = ImageOps.exif_transpose(stored)
        saved = io.BytesIO()
        metadata = {key: image.info[key] for key in ("exif", "icc_profile", "dpi") if key in image.info}
        image.save(saved, kind, **metadata, **_FAITHFUL.get(kind, {}))
    return saved.getvalue()


def _unique_stems(images: list[LabelledImage], places: list[str], findings: Findings) -> list[str]:
    """The stem of each image. Where several of a place share one, their folders and extensions are added."""
    paths = [PurePosixPath(image.name) for image in images]
    taken = Counter((place, folded(path.stem)) for path, place in zip(paths, places, strict=True))
    stems, renamed = [], []
    for path, place in zip(paths, places, strict=True):
        stem = path.stem
        if taken[place, folded(stem)] > 1:
            longer = "_".join(filter(None, [path.parent.name.strip("."), stem, path.suffix[1:]]))
            numbered = itertools.chain([longer], (f"{longer}_{number}" for number in itertools.count(2)))
            stem = next(each for each in numbered if not taken[place, folded(each)])
            taken[place, folded(stem)] = 1
            renamed.append(f"{path} to {stem}")
        stems.append(stem)
    if renamed:
        findings.warnings.append(f"Images that share a name are renamed ({len(renamed):,}): {some(renamed)}.")
    return stems
