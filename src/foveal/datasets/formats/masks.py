"""A mask file for each image: of classes, of object ids, or one of each."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from foveal.base.errors import counted
from foveal.base.files import replacing, write_text
from foveal.base.grouping import grouped
from foveal.base.images import pages_of
from foveal.datasets import BOXED
from foveal.datasets.dataset import LabelledImage, LabelledSet
from foveal.datasets.export import Export, Item
from foveal.datasets.formats import split_masks
from foveal.datasets.parsing import layout, rasters
from foveal.datasets.parsing.class_table import ClassTable, as_lines, find_table
from foveal.datasets.parsing.layout import Role
from foveal.datasets.parsing.legend import Legend, infer_legend
from foveal.datasets.parsing.mask_sets import find_sets
from foveal.datasets.parsing.object_ids import hold_ids
from foveal.datasets.parsing.pairing import pair_by_name, splits_of
from foveal.datasets.parsing.rasters import WHITES, survey
from foveal.datasets.parsing.source import Source
from foveal.datasets.splits import stable_rank
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, VOID, Labels, Object, Objects, back_to_front, is_background
from foveal.labels.masks import Rle, Size

_ROLES = (Role.PHOTOS, Role.MASKS, Role.INSTANCES)
_UNLABELLED = "unlabelled"


@dataclass(frozen=True)
class MaskFiles:
    photos: list[Path]
    semantic: list[Path]
    instances: list[Path]


def _read_labels(
    semantic: Path | None,
    instances: Path | None,
    legend: Legend | None,
    void_ids: frozenset[int],
    paints: bool,
    size: Size,
) -> Labels:
    regions = masks.from_ids(rasters.read_values(instances, size)) if instances else {}
    # White is no void in an image of 255 objects, nor among higher numbers.
    highest = max((value for value in regions if value not in void_ids and not rasters.is_colour(value)), default=0)
    void = {value for value in void_ids if value not in WHITES or highest < value - 1}
    outlines = [rle for value, rle in regions.items() if value != 0 and value not in void]
    if semantic and legend:
        return _classify(outlines, legend.read(semantic, size), legend.classes)
    values = [VOID if value in void else int(value != 0) for value in regions]
    pixels = masks.paint(list(regions.values()), values, size).astype(np.int16) if paints else None
    return Labels(size, objects=Objects.of(Object.of_rle(1, rle) for rle in outlines), pixels=pixels)


def _classify(outlines: list[Rle], semantic: np.ndarray, classes: list[str]) -> Labels:
    """Give each object the class that most of its pixels have."""
    size = semantic.shape[1], semantic.shape[0]
    if not outlines:
        return Labels(size, pixels=semantic)
    by_column = semantic.ravel(order="F")
    is_thing = np.array([not is_background(name) for name in classes])
    objects = []
    for rle in outlines:
        under = by_column[masks.pixels(rle)]
        votes = np.bincount(under[under != VOID], minlength=len(classes)) * is_thing
        if votes.any():
            objects.append(Object.of_rle(int(votes.argmax()), rle))
    return Labels(size, objects=Objects.of(objects), pixels=semantic, empty_objects=len(outlines) - len(objects))


def find(source: Source) -> list[Path]:
    files = _sort_files(source)
    return files.semantic + files.instances


def read(source: Source, _: list[Path]) -> LabelledSet:
    files, table = _sort_files(source), find_table(source)
    paths = files.semantic + files.instances
    sets = None if files.semantic and files.instances else find_sets(source, files.photos, paths)
    split = sets and split_masks.read(source, sets, files.photos, paths, table)
    return split or read_files(source, "masks", files, table)


def _sort_files(source: Source) -> MaskFiles:
    """Tell photos from masks, by the names of their folders or else by a word at one end of their own."""
    files = MaskFiles(*map(source.images_of, _ROLES))
    # `masks/image_7/1.png` is a mask of `image_7.png`, whatever the name of its folder says.
    stems = {path.stem for path in files.photos}
    nested = {
        path
        for path in files.photos
        if path.parent.name in stems and layout.role_in("".join(source.folders(path)[-2:-1])) is Role.MASKS
    }
    files = MaskFiles(
        [path for path in files.photos if path not in nested], files.semantic + sorted(nested), files.instances
    )
    if files.semantic or files.instances:
        return files
    by_role = grouped(files.photos, _role_in_name)
    named = MaskFiles(*(by_role.get(role, []) for role in _ROLES))
    # A few photos with "label" or "target" in their names are not a folder of masks.
    few = len(named.semantic + named.instances) < len(named.photos) / 10
    return files if few or not named.photos else named


def _role_in_name(path: Path) -> Role:
    words = layout.words(path.stem)
    return layout.role_in(" ".join(words[:1] + words[-2:])) or Role.PHOTOS


def read_files(source: Source, format: str, files: MaskFiles, table: ClassTable | None) -> LabelledSet:
    """Pair photos with their masks, and work out what the values in those mean."""
    semantic = pair_by_name(source, files.photos, files.semantic)
    instances = pair_by_name(source, files.photos, files.instances)
    if 0 < len(instances) < len(semantic) / 2:
        source.warn("Instance masks are not read, as most images have none", *instances.values())
        instances = {}
    photos = [photo for photo in semantic or instances if not instances or photo in instances]
    if semantic and instances:
        lacking = [photo for photo in files.photos if (photo in semantic) != (photo in instances)]
        source.warn("Images with only one of a class mask and an instance mask are skipped", *lacking)
    unpaired = [photo for photo in files.photos if photo not in semantic and photo not in instances]
    splits = splits_of(source, photos)
    splits = {page: splits[photo] for photo in photos for page in _paired_pages(source, photo, semantic, instances)}
    if not (photos := list(splits)):
        return source.finish(format, [], {}, [], unpaired)

    # Nothing may be learned from the test split, not even which classes there are.
    sample = [photo for photo in photos if splits[photo] != "test"] or photos
    sample = sorted(sample, key=lambda photo: stable_rank(source.name(photo)))
    if format == "masks" and not instances and hold_ids(source, [semantic[photo] for photo in sample], table):
        semantic, instances = {}, semantic
    legend = infer_legend(source, [semantic[photo] for photo in sample], table) if semantic else None
    void_ids = _void_ids(source, [instances[photo] for photo in sample], legend) if instances else frozenset()
    classes = legend.classes if legend else [BACKGROUND, split_masks.one_class(source, table)]
    things = {index: index for index, name in enumerate(classes) if instances and not is_background(name)}

    images = []
    for photo in photos:
        own = semantic.get(photo), instances.get(photo)
        reader = functools.partial(_read_labels, *own, legend, void_ids, source.need not in BOXED)
        images.append(LabelledImage(source.name(photo), splits[photo], (photo, *filter(None, own)), reader))
    labelled = source.finish(format, classes, things, images, unpaired)
    return replace(labelled, mask_values=legend.values if legend else {})


def _paired_pages(source: Source, photo: Path, *pairings: dict[Path, Path]) -> list[Path]:
    """The photo, or its pages if its masks are stacks. Each page is then added to the `pairings`, with its mask's."""
    stacks = [(pairs, pages_of(pairs[photo])) for pairs in pairings if photo in pairs]
    if all(len(own) == 1 for _, own in stacks):
        return [photo]
    pages = pages_of(photo)
    for pairs, own in stacks:
        if len(own) != len(pages):
            counts = f"{source.name(pairs[photo])} has {counted(len(own), 'page')} and its image {len(pages)}"
            source.warn("Stacks whose masks have another number of pages are skipped", counts)
            return []
        pairs.update(zip(pages, own, strict=True))
    return pages


def _void_ids(source: Source, paths: Sequence[Path], legend: Legend | None) -> frozenset[int]:
    """The values of instance masks that are neither an object nor the background."""
    ignore = source.options.ignore
    # With class masks, --ignore speaks of those: here its value is just another object's number.
    if ignore is not None and not legend:
        return frozenset({ignore})
    seen = survey(paths, lambda sample: len(sample.values) > 1).values
    if 1 not in seen:  # objects are not numbered from 1, so white is one more grey level
        if seen & set(WHITES):
            source.note("Each grey level of an instance mask, white included, is read as one object.")
        return frozenset({rasters.VOC_OUTLINE})
    if seen & set(WHITES):
        source.note('White in an instance mask is read as "unlabelled", not as an object.')
    return frozenset({*WHITES, rasters.VOC_OUTLINE})


def write(export: Export) -> None:
    """Write labels that were read with `Need.PIXELS`, which has left out and named any boxes."""
    values = _values(export)
    is_painted = any(map(rasters.is_colour, values))
    pixels = np.array(list(map(rasters.channels, values)) if is_painted else values)
    pixels = pixels.astype(np.uint8 if pixels.max() <= 255 else np.uint16)
    has_void = False
    for item in export.items:
        item.write_image(export.out / "images" / item.split)
        has_void |= item.labels.class_map.min() == VOID
        _write_png(export.out / "masks" / item.split / f"{item.stem}.png", pixels[item.labels.class_map])
        if export.data.category_ids:
            _write_png(export.out / "instances" / item.split / f"{item.stem}.png", _object_ids(export, item))
            renumbered = any(index != number for index, number in export.data.category_ids.items())
            export.lose("Category ids become the line numbers of classes.txt", renumbered)
    names = export.data.classes + [_UNLABELLED] * int(has_void and values[VOID] not in WHITES)
    write_text(export.out / "classes.txt", _listing(dict(zip(names, values, strict=False)), is_painted))


def _values(export: Export) -> list[int]:
    """The value to write for each class, and last for `VOID`: the data's own if a PNG and a list can hold them."""
    classes, own = export.data.classes, export.data.mask_values
    values = [own.get(at, at) for at in range(len(classes))]
    fit = all(0 <= value <= max(WHITES) or rasters.is_colour(value) for value in values)
    if not fit or not all(re.search(r"[^\W\d_]", name) for name in classes):  # a name of digits would read as a value
        export.lose("Mask values become the line numbers of classes.txt", values != list(range(len(classes))))
        values, own = list(range(len(classes))), {}
    is_deep = len(values) > 255 or any(value > 255 and not rasters.is_colour(value) for value in values)
    voids = (own.get(VOID, -1), *range(WHITES[is_deep], WHITES[is_deep] - len(values) - 1, -1))
    return [*values, next(value for value in voids if value >= 0 and value not in values)]


def _listing(values: dict[str, int], is_painted: bool) -> str:
    """The text of `classes.txt`, which gives the value or colour of each class unless that is its line number."""
    if is_painted:
        return "".join(f"{name} {' '.join(map(str, rasters.channels(value)))}\n" for name, value in values.items())
    if list(values.values()) == list(range(len(values))):
        return as_lines(list(values))
    return "".join(f"{value} {name}\n" for name, value in values.items())


def _object_ids(export: Export, item: Item) -> np.ndarray:
    objects = export.without_crowds(list(item.labels.objects))
    numbers = {each: at + (at >= 255) for at, each in enumerate(objects, 1)}  # 255 would read as void
    ordered = back_to_front(objects)
    ids = masks.paint([each.rle for each in ordered], [numbers[each] for each in ordered], item.size)
    ids[item.labels.class_map == VOID] = 0
    hidden = np.count_nonzero(ids) < sum(masks.area(each.rle) for each in objects)
    export.lose("A pixel holds one object, so objects lose what smaller ones or void regions cover", hidden)
    return ids.astype(np.uint8 if len(objects) < 255 else np.uint16)


def _write_png(path: Path, values: np.ndarray) -> None:
    with replacing(path) as file:
        Image.fromarray(values).save(file, "PNG")
