"""A black and white mask for each object or for each class. The reader of masks turns here when it finds such."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from foveal.base.errors import UsageError, some
from foveal.base.folders import natural_key
from foveal.base.reading import read_each
from foveal.datasets.dataset import LabelledImage, LabelledSet, UnknownValue
from foveal.datasets.parsing import layout, rasters
from foveal.datasets.parsing.class_table import ClassTable, is_void
from foveal.datasets.parsing.drawn import numbered
from foveal.datasets.parsing.mask_sets import MaskSets
from foveal.datasets.parsing.pairing import NO_IMAGE, splits_of
from foveal.datasets.parsing.source import Source
from foveal.datasets.splits import stable_rank
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, VOID, Labels, Object, Objects, Region, is_background
from foveal.labels.masks import Rle, Size

_SAMPLE = 16
"""This many masks, or the masks of this many images, show what kind they are."""
_SAME_REGION = 0.5
"""The IoU above which two masks may be two people's drawings of one thing."""


def _values(path: Path) -> np.ndarray:
    values, palette, _ = rasters.read_raster(path, rasters.BLACK_AND_WHITE)
    return values if palette is None else palette[values]


def _marks(values: np.ndarray, ground: int) -> set[int]:
    return set(rasters.distinct(values).tolist()) - {ground}


def _marked(path: Path, ground: int, size: Size) -> Rle:
    """The pixels of a mask that differ from its `ground`."""
    values = rasters.read_values(path, size, by_colour=True, levels=rasters.BLACK_AND_WHITE)
    if len(marks := _marks(values, ground)) > 1:
        raise UnknownValue(
            f"{path} is one of several masks of an image, so it marks one object or class, yet it has the values "
            f"{some(map(rasters.describe, sorted(marks)))}. Save it in black and white."
        )
    return masks.encode(values != ground)


def _read_labels(files: Sequence[tuple[Path, int]], ground: int, has_objects: bool, size: Size) -> Labels:
    """Read masks that are each given with their class."""
    marked = [(index, _marked(path, ground, size)) for path, index in files]
    objects = Objects.of(Object.of_rle(index, rle) for index, rle in marked if index > 0 and masks.area(rle))
    labels = Labels(size, objects=objects, void=tuple(Region.of_rle(rle) for index, rle in marked if index == VOID))
    return labels if has_objects else Labels(size, pixels=labels.class_map)


def read(
    source: Source, sets: MaskSets, photos: list[Path], paths: list[Path], table: ClassTable | None
) -> LabelledSet | None:
    """The data set, or None if the masks at `paths` are not of this kind."""
    members = [each for own in sets.members.values() for each in own]
    listed = {layout.own_words(name): name for name in (table.names if table else ())}
    names = {each.label: listed.get(layout.own_words(each.label), each.label) for each in members}
    ground = next(iter(source.options.mask_values), 0)
    if not _are_binary(source, sets, ground):
        return None
    are_listed = all(names) and set(names.values()) <= set(listed.values())
    rivals = [] if are_listed else _rivals(source, sets, ground)
    if rivals and sets.pair_singly:  # copies, which are named as labels with no image
        return None
    if rivals:
        raise UsageError(
            f"{rivals[0]} and {rivals[1]} mark much the same pixels of one image. If they are two versions of its "
            "labels, keep one for each image. If they are classes, give them the classes' names and list those in "
            "classes.txt."
        )
    known = list(listed.values())
    ground_name = known.pop(0) if "" in names and len(known) == 2 and sets.pair_singly else BACKGROUND
    if "" in names:
        names[""] = known[0] if len(known) == 1 else one_class(source, table)
    known += sorted(names.values(), key=natural_key)
    indices = numbered(name for name in known if not is_void(name))
    has_objects = any(each.number for each in members)

    example = max(sets.members.values(), key=len)
    source.note(
        f"Images have a mask for each {'object' if has_objects else 'class'}, as in "
        f"{some((source.name(each.path) for each in example), 2)}."
    )
    if source.options.ignore is not None:
        source.findings.warnings.append("--ignore is not used, as each mask marks one object or class.")
    owned = {each.path for each in members}
    source.warn(NO_IMAGE, *(path for path in paths if path not in owned))
    images = []
    for photo, split in splits_of(source, [photo for photo in photos if photo in sets.members]).items():
        own = [(each.path, names[each.label]) for each in sets.members[photo]]
        files = [(path, VOID if is_void(name) else indices.get(name, 0)) for path, name in own]
        reader = functools.partial(_read_labels, files, ground, has_objects)
        images.append(LabelledImage(source.name(photo), split, (photo, *dict(files)), reader))
    classes = [BACKGROUND if is_background(ground_name) else ground_name, *indices]
    things = {index: index for index in indices.values() if has_objects}
    return source.finish("masks", classes, things, images, photos)


def _sample(source: Source, paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: stable_rank(source.name(path)))[:_SAMPLE]


def _are_binary(source: Source, sets: MaskSets, ground: int) -> bool:
    """Whether each mask has one value. If masks could be read singly, other values in other masks are classes."""
    sample = _sample(source, (each.path for own in sets.members.values() for each in own))
    sample += _sample(source, (each.path for own in sets.members.values() for each in own[1:]))
    found = [each for each in read_each(lambda path: _marks(_values(path), ground), sample) if isinstance(each, set)]
    if sets.pair_singly:
        return len(set().union(*found)) == 1
    return sum(len(marks) < 2 for marks in found) > len(sample) / 2


def _rivals(source: Source, sets: MaskSets, ground: int) -> list[Path]:
    """Two masks of one image that mark the same region, if most images with several masks have such."""

    def alike(photo: Path) -> list[Path]:
        marked = {each.path: masks.encode(_values(each.path) != ground) for each in sets.members[photo][:_SAMPLE]}
        pairs = itertools.combinations(marked, 2)
        return next(([a, b] for a, b in pairs if masks.iou([marked[a]], marked[b])[0] > _SAME_REGION), [])

    sample = _sample(source, (photo for photo, own in sets.members.items() if len(own) > 1))
    found = [each for each in read_each(alike, sample) if isinstance(each, list) and each]
    return found[0] if len(found) > len(sample) / 2 else []


def one_class(source: Source, table: ClassTable | None) -> str:
    """The class of objects whose masks name none."""
    if not table:
        source.note('No classes.txt was found, so the objects are of one class, "object".')
        return "object"
    names = [name for name in table.names if not is_background(name)]
    if len(names) != 1:
        raise UsageError(
            f"{table.path} lists {some(table.names)}, but instance masks do not say which class an object is. Add a "
            "`masks` folder with the class of each pixel, give each class a folder of masks, or list just one class."
        )
    return names[0]
