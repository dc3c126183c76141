"""GeoJSON polygons: a file for each image, as in SpaceNet and QuPath, or layers over many maps, as from QGIS."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from foveal.base.errors import UsageError
from foveal.base.images import UnreadableImage, opened, upright_size
from foveal.base.maps import Place, place_of
from foveal.datasets.dataset import LabelledSet
from foveal.datasets.formats.via import Attributes, class_attribute, names_class
from foveal.datasets.parsing import drawn, layout
from foveal.datasets.parsing.class_table import ClassTable, class_name, find_table
from foveal.datasets.parsing.documents import mentions
from foveal.datasets.parsing.drawn import Drawing, Shape
from foveal.datasets.parsing.features import Features, Properties, read_features
from foveal.datasets.parsing.layout import Role
from foveal.datasets.parsing.pairing import SHARED_STEM, pair_by_name, splits_of
from foveal.datasets.parsing.source import Source
from foveal.labels.labels import BACKGROUND
from foveal.labels.masks import Size

_SURE_WORDS = {"class", "classes", "classification", "category", "label", "labels"}
_ID_WORDS = {"id", "fid", "uid", "uuid"}
_BLANKS = ("", "none", "null", "nan")
"""What GIS tools write into a field that is empty."""
_SPECK = 0.01
"""No one draws only polygons of fewer square pixels, and hardly anyone one of more square degrees."""
_FEW_VALUES = 8
"""A property with more values than this is a class only if they recur."""


class _Photo(NamedTuple):
    path: Path
    size: Size
    place: Place | None


def find(source: Source) -> list[Path]:
    return [
        path
        for path in source.label_files({".geojson", ".json"})
        if path.suffix.lower() == ".geojson" or mentions(path, r'"type"\s*:\s*"Feature(Collection)?"')
        if not mentions(path, '"stac_version"')  # a catalogue's entry for an image
    ]


def read(source: Source, paths: list[Path]) -> LabelledSet:
    files = source.read_each(paths, read_features)
    if not any(len(each.polygons) for each in files.values()):
        raise UsageError(f"{paths[0]} has no polygons. Give points and lines an area, as QGIS's Buffer does.")
    labels, table = _labels(source, list(files.values()))
    pairs = []
    used: dict[Features, set[int]] = {each: set() for each in files.values()}
    paired = list(_files_of_photos(source, files))
    for photo, own, is_layer in paired:
        shapes = []
        for each in own:
            parts = each.within(None if each.is_qupath else photo.place, photo.size)
            used[each].update(parts)
            shapes += [_shape(labels[each][at], rings, each.properties[at]) for at, rings in parts.items()]
        if is_layer and not shapes and not any(each.surround(photo.place, photo.size) for each in own if photo.place):
            continue  # beyond what was labelled, so that it is not known to be background
        split = source.split(photo.path) or (source.split_of_labels if is_layer else source.split)(own[0].path)
        labelled = [shape for shape in shapes if shape.label]
        pairs.append((photo.path, Drawing(own[0].path, labelled, photo.size, split=split, erases=True)))
    _report_outside(source, paired, used)

    drawings = drawn.narrowed(source, [drawing for _, drawing in pairs])
    photos = [photo for photo, _ in pairs]
    ids = drawn.numbered([*(table.names if table else []), *drawn.labels_in(drawings)])
    return drawn.labelled_set(
        source, "geojson", zip(photos, drawings, strict=True), ids, splits=splits_of(source, photos)
    )


def _shape(label: str, rings: list[np.ndarray], properties: Properties) -> Shape:
    score = properties.get("score")
    return Shape(label, rings, score=score if isinstance(score, int | float) and 0 <= score <= 1 else None)


class _Paired(NamedTuple):
    photo: _Photo
    files: list[Features]
    are_layers: bool


def _files_of_photos(source: Source, files: dict[Path, Features]) -> Iterator[_Paired]:
    """Each image with the file of its name. If most files have no such image, each map with all of its split."""
    paths, images = list(files), source.images_of(Role.PHOTOS)
    trial = dataclasses.replace(source)  # its remarks are not kept
    is_named = len(pair_by_name(trial, images, paths, loosely=True)) > len(paths) / 2 or trial.subjects_of(SHARED_STEM)
    named = pair_by_name(source, images, paths, loosely=True) if is_named else {}
    for path in named if is_named else images:
        try:
            with opened(path) as image:
                size = upright_size(image)
        except UnreadableImage as error:
            source.warn(f"Images that cannot be read, as {error.cause}, are skipped", path)
            continue
        own = [files[named[path]]] if is_named else list(files.values())
        photo = _Photo(path, size, None if all(each.is_qupath for each in own) else place_of(path))
        if is_named or len(images) == 1:
            yield _Paired(photo, own, False)
        elif not photo.place:
            source.warn("Images that are no maps, and have no GeoJSON file of their name, are skipped", path)
        elif own := [each for each in own if len({source.split(path), source.split_of_labels(each.path)} - {None}) < 2]:
            yield _Paired(photo, own, True)


def _report_outside(source: Source, paired: list[_Paired], used: dict[Features, set[int]]) -> None:
    """Refuse labels that all miss their images, and name the files of which some do."""
    first = {each: photo for photo, own, _ in reversed(paired) for each in own if len(each.polygons)}
    for each, photo in first.items():
        # Degrees that are taken for pixels may well lie in the image, as specks.
        if not photo.place and not each.is_qupath and (each.crs or shapely.area(each.polygons).max() < _SPECK):
            raise UsageError(
                f"{each.path} has coordinates on the earth, but {photo.path} does not say where it lies. Export the "
                'images as GeoTIFF. If the coordinates are pixels, remove the file\'s "crs".'
            )
    if first and not any(used.values()):
        each = next(iter(first))
        photos = [photo for photo, own, _ in paired if each in own]
        raise UsageError(f"The polygons of {each.path} all lie outside the images. {_likely_cause(each, photos)}")
    for each in first:
        if lost := len(each.properties) - len(used[each]):
            source.warn("Polygons that lie outside the images are skipped", f"{lost:,} of {source.name(each.path)}")


def _likely_cause(file: Features, photos: list[_Photo]) -> str:
    def fits(other: Features, are_pixels: bool = False) -> bool:
        return any(other.within(None if are_pixels else each.place, each.size) for each in photos)

    system = file.crs or "longitude and latitude"
    x, y = shapely.get_coordinates(file.polygons[0])[0]
    if not (place := photos[0].place):
        return (
            f"{photos[0].path} does not say where on the earth it lies, so coordinates such as ({x:g}, {y:g}) are read "
            "as pixels from its top left. Export the images as GeoTIFF, or at the size at which they were labelled."
        )
    if fits(dataclasses.replace(file, crs=place.crs)):
        return (
            f"Its coordinates are in the images' system, and are read as {system}. Export it "
            f'as EPSG:4326, or give it "crs": {{"type": "name", "properties": {{"name": "{place.crs}"}}}}.'
        )
    if fits(dataclasses.replace(file, polygons=shapely.transform(file.polygons, np.fliplr))):
        return "Its coordinates are in the wrong order. Write longitude before latitude, or east before north."
    cause = "they could be pixels" if fits(file, are_pixels=True) else "they may be of another area"
    return (
        f"Its coordinates, such as ({x:g}, {y:g}), are read as {system}, and {cause}. "
        "Check in a GIS that they lie on the images, and export them from there."
    )


def _labels(source: Source, files: list[Features]) -> tuple[dict[Features, list[str]], ClassTable | None]:
    """The class of each feature, which is empty if it has none, and the list of classes."""
    filled_in = {each: [_attributes(fields, each.is_qupath) for fields in each.properties] for each in files}
    everything = [attributes for own in filled_in.values() for attributes in own]
    keys = {key for key in set().union(*everything) if _may_be_class(key, everything)}
    key = (
        class_attribute(source, [{key: each[key] for key in keys & each.keys()} for each in everything]) if keys else ""
    )
    values = {attributes[key] for attributes in everything if key in attributes}
    table = find_table(source, used=values)
    listed = table.names if table else []
    if not key:
        if {each.path.stem for each in files} <= set(listed):
            return {each: [each.path.stem] * len(each.properties) for each in files}, table
        names = list(filter(drawn.is_class, listed))
        name = names[0] if len(names) == 1 else "object"
        source.note(
            f'No property names a class, so the polygons are of one, "{name}". To have several, add the property '
            '"class", or name each file after its class and list those in classes.txt.'
        )
        return {each: [name] * len(each.properties) for each in files}, table

    renamed = dict(zip(map(str, table.values), listed, strict=True)) if table and table.values else {}
    if ignored := sorted(value for value in values if value.endswith("*") and key == "classification"):
        source.note(f"QuPath makes no objects of {source.findings.some(ignored)}, so that is read as background.")
        renamed |= dict.fromkeys(ignored, BACKGROUND)
    labels = {}
    for each, own in filled_in.items():
        labels[each] = [renamed.get(value := attributes.get(key, ""), value) for attributes in own]
        source.warn(f'Polygons with no "{key}" are skipped', *[each.path] * labels[each].count(""))
    return labels, table


def _attributes(properties: Properties, is_qupath: bool) -> Attributes:
    """The properties that are filled in, as text. Of QuPath's, only the classification can be a class."""
    fields: dict[str, Any] = {} if is_qupath else dict(properties)
    if isinstance(nested := properties.get("classification"), dict):
        nested = nested.get("name") or ": ".join(map(str, nested.get("names") or ()))
    fields["classification"] = nested
    return {
        key: class_name(int(value) if isinstance(value, float) and value.is_integer() else value)
        for key, value in fields.items()
        if isinstance(value, str | int | float) and str(value).strip("\0 \t\r\n\xa0").lower() not in _BLANKS
    }


def _may_be_class(key: str, features: list[Attributes]) -> bool:
    """A GIS gives its features many properties, most of which are ids, measures, dates or proper names."""
    words = set(layout.words(key))
    if words & _SURE_WORDS:
        return True
    values = [each[key] for each in features if key in each]
    kinds = set(values)
    if words & _ID_WORDS or len(values) <= len(features) / 2 or len(kinds) > max(_FEW_VALUES, len(values) / 2):
        return False
    return names_class(key) or (len(kinds) > 1 and not any(map(str.isdigit, "".join(kinds))))
