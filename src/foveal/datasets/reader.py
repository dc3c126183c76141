"""Labels as people have them. Each format's module has `find`, which lists its label files, and `read`."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType

from foveal.base.errors import UsageError, counted
from foveal.base.folders import walk
from foveal.base.image_kinds import UNREAD_SUFFIXES, unread_files
from foveal.base.text import not_utf8
from foveal.datasets import BOXED, LabelOptions, Need
from foveal.datasets.boxed import as_boxes, as_keypoints
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.formats import (
    ade20k,
    annotated,
    box_table,
    cityscapes,
    class_folders,
    coco,
    cvat,
    deeplabcut,
    dota,
    geojson,
    label_studio,
    labelme,
    masks,
    via,
    voc,
    voc_xml,
    yolo,
)
from foveal.datasets.parsing import layout
from foveal.datasets.parsing.documents import mentions
from foveal.datasets.parsing.source import Source
from foveal.datasets.store import FILE as STORE
from foveal.datasets.store import is_store, store_in

# The more particular layouts come first: any of the first three would also pass for a folder of masks.
_PARTICULAR = (cityscapes, ade20k, voc)
_IN_ONE_FILE = (coco, labelme, cvat, via, dota, yolo, deeplabcut, label_studio)
# Two come after masks: Label Studio may only have sorted the images, and GeoJSON may only outline the area.
_FORMATS = (*_PARTICULAR, *_IN_ONE_FILE[:-1], masks, label_studio, geojson)
_DOCUMENTS = {".geojson", ".json", ".xml", ".yaml", ".yml"}
_UNREAD = {
    (".shp", ".gpkg", ".kml"): "Export its polygons as GeoJSON, from QGIS or with ogr2ogr.",
    ("_seg.npy",): "It is a pickle, which could run code. In Cellpose, save the masks as PNG or TIFF.",
}
"""The endings of label files that are not read, and what to do with them."""
_GIVE_KEYPOINTS = (
    "Label them with `foveal annotate --task keypoints`, or export them as COCO keypoints, YOLO pose, CVAT skeletons, "
    "LabelMe points or DeepLabCut's table."
)
_NO_OPTIONS = LabelOptions()


class NoLabels(UsageError):
    """A folder with nothing in it that looks like labels."""


def read_labelled(
    data: Path, options: LabelOptions = _NO_OPTIONS, images: Sequence[Path] = (), need: Need | None = None
) -> LabelledSet:
    """Find the format, classes and splits of a folder, or of one file of labels.

    The labels may also be of `images` that lie elsewhere. `need` says which of the labels a task will use: it picks
    among formats that lie side by side, and leaves out what the task cannot use. Without it, all is read.
    """
    data = Path(data)
    try:
        if store := store_in(data):
            labelled = annotated.read_file(store, need)
        elif need is Need.CLASSES:
            labelled = class_folders.read(data, options)
        else:
            labelled = _read_regions(data, options, images, need)
    except UsageError as error:
        if not isinstance(error.__cause__, OSError) and (unread := unread_files(_unread_paths(data))):
            raise UsageError(f"{error}\n{unread}") from error
        raise
    if unread := unread_files(_unread_paths(data), labelled.findings.some):
        labelled.findings.warnings.append(unread)
    if need is Need.KEYPOINTS:
        if not labelled.skeletons:
            raise _no_keypoints(data, labelled)
        return as_keypoints(labelled)
    return as_boxes(labelled, options.rotated) if need is Need.BOXES else labelled


def _no_keypoints(data: Path, labelled: LabelledSet) -> UsageError:
    summary = f"{data} has {labelled.format} labels with no keypoints."
    fix = f"{_GIVE_KEYPOINTS} To learn just the boxes, run `foveal train detect`."
    return UsageError("\n".join([summary, *labelled.findings.warnings, fix]))


def _unread_paths(data: Path) -> Iterable[Path]:
    return walk(data, UNREAD_SUFFIXES) if data.is_dir() else []


def _read_regions(data: Path, options: LabelOptions, images: Sequence[Path], need: Need | None) -> LabelledSet:
    """Read labels that mark parts of their images: masks, polygons, boxes or keypoints."""
    values = options.mask_values or ()
    if len(set(values)) < len(values):
        raise UsageError(f"--mask-values {','.join(map(str, values))} repeats a value. Give each class its own.")
    root, chosen = locate(data)
    try:
        files = list(dict.fromkeys([*walk(root), *images]))
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from error

    source = Source(root, files, options, chosen, need)
    found = _formats_in(source)
    # No format recognises its files in UTF-16, which shows by its zero bytes.
    undecodable = [not_utf8(path) for path in source.label_files(_DOCUMENTS) if mentions(path, r"\x00")]
    if not found:
        raise undecodable[0] if undecodable else _nothing_found(source)
    module, labelled = _read_best(source, found)
    findings = labelled.findings
    if others := [source.name(paths[0]) for other, paths in found.items() if other is not module]:
        findings.notes.append(
            f"The {labelled.format} labels are read, and not those in another format, such as {others[0]}. "
            "To use those, pass their file as the data, or move the other labels away."
        )
    if options.label_column and module is not box_table:
        findings.warnings.append(f"--label-column is not needed for {labelled.format} labels.")
    if (options.mask_values or options.ignore is not None) and module not in (masks, voc):
        findings.warnings.append(f"--mask-values and --ignore are not needed for {labelled.format} labels.")
    findings.warnings += [f"A file that may hold labels is skipped. {error}" for error in undecodable[:1]]
    return labelled


def _formats_in(source: Source) -> dict[ModuleType, list[Path]]:
    """The label files of each format that the folder holds, in the order of preference."""
    formats = (*_IN_ONE_FILE, geojson) if source.chosen else _FORMATS
    found = {module: paths for module in formats if (paths := module.find(source))}
    if found.keys() & _PARTICULAR:
        found.pop(masks, None)
    if dota in found:  # its lines start with numbers too
        found.pop(yolo, None)
    # Pascal VOC has boxes for many more images than it has masks for.
    if (source.need in BOXED or not found) and (paths := voc_xml.find(source)):
        return {voc_xml: paths, **found}
    # Tables lie beside labels of any kind, so one is looked into only if no format has drawn objects.
    lacks_boxes = source.need in BOXED and not found.keys() & _IN_ONE_FILE
    if (lacks_boxes or not found) and (paths := box_table.find(source)):
        return {box_table: paths, **found}
    return found


def _read_best(source: Source, found: dict[ModuleType, list[Path]]) -> tuple[ModuleType, LabelledSet]:
    """Read the first format that has what is needed: keypoints, objects for boxes, and otherwise masks."""
    lacking = []
    for module, paths in found.items():
        if module is geojson and masks in found:
            continue
        reading = dataclasses.replace(source)  # each format has findings of its own
        labelled: LabelledSet = module.read(reading, paths)
        has: dict[Need | None, object] = {Need.KEYPOINTS: labelled.skeletons, Need.BOXES: labelled.category_ids}
        if has.get(source.need, labelled.has_masks):
            return module, reading.require_images(labelled)
        lacking.append((module, reading, labelled))
    module, reading, labelled = lacking[0]
    if source.needs_masks:
        raise UsageError(
            f"{reading.box_file} has boxes and no masks. Segmentation learns from polygons or masks. To learn the "
            "boxes, run `foveal train detect`. To give each box a mask, run `foveal predict --boxes`, or export the "
            "labels again in a segmentation format."
        )
    return module, reading.require_images(labelled)


def locate(data: Path) -> tuple[Path, Path | None]:
    """The folder to look for images in, and the label file if one was named."""
    data = Path(os.path.abspath(data.expanduser()))  # noqa: PTH100, as resolve() would follow links
    if data.is_dir():
        return data, None
    if not data.exists():
        raise UsageError(f"{data} does not exist. Pass the folder that holds the images and their labels.")
    # A folder called just `annotations` or `labels` lies beside the images, not above them.
    folder = data.parent
    holds_labels = layout.role_in(folder.name) is layout.Role.MASKS and not layout.own_words(folder.name)
    return folder.parent if holds_labels else folder, data


def _nothing_found(source: Source) -> UsageError:
    kept = source.root.parent / f"{source.root.name}-labels" / STORE
    if empty := [path for path in source.label_files({".json", ".xml"}) if not mentions(path, r"\S")]:
        return UsageError(f"{empty[0]} is empty. Export the labels again.")
    if h5 := list(filter(deeplabcut.is_h5, source.label_files({".h5"}))):
        return NoLabels(f"{h5[0]} is not read. {deeplabcut.FROM_H5}")
    if source.need is Need.KEYPOINTS and not is_store(kept):
        return NoLabels(f"{source.chosen or source.root} has no keypoints in a known format. {_GIVE_KEYPOINTS}")
    if (tables := source.label_files(box_table.SUFFIXES)) and (source.chosen or source.need in BOXED):
        return NoLabels(
            f"{tables[0]} is not a table of boxes. Give it a header with `path` and `label`, and either "
            "`xmin,ymin,xmax,ymax` or `x,y,width,height`, where x and y are the top left corner."
        )
    if source.chosen:
        return UsageError(
            f"{source.chosen} is not a COCO, Label Studio, LabelMe, CVAT, VIA, GeoJSON or data.yaml file. "
            "Pass one of those, or the unpacked folder that holds the images and their labels."
        )
    for ending, fix in _UNREAD.items():
        if unread := [path for path in source.files if path.name.lower().endswith(ending)]:
            return NoLabels(f"{unread[0]} is not read. {fix}")
    if is_store(kept):
        return NoLabels(
            f"{source.root} has only images. The annotator's labels of them are in {kept.parent}: pass that."
        )
    other_way = (
        "List the boxes in a CSV file with the header `path,label,xmin,ymin,xmax,ymax`"
        if source.need in BOXED
        else "Put photos in `images` and masks of the same names in `masks` or `instances`"
    )
    return NoLabels(
        f"{source.root} has {counted(len(source.images), 'image')} and no labels in a known format. {other_way}, "
        "or export the labels as COCO, Pascal VOC, LabelMe, YOLO, DOTA, CVAT XML, Label Studio JSON, VIA JSON or "
        "GeoJSON."
    )
