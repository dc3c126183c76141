"""What the parsers of drawn labels share, such as COCO's, YOLO's and LabelMe's.

A parser gives a `Drawing` for each image, since it knows neither the classes nor the image's size yet. `narrowed`
leaves of the drawings what the task needs, and `labelled_set` numbers their classes. No `Shape` leaves the formats.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from foveal.base.errors import UsageError, some
from foveal.base.folders import natural_key
from foveal.datasets import BOXED
from foveal.datasets.conventions import PIXEL_CORNERS, Convention
from foveal.datasets.dataset import LabelledImage, LabelledSet, require_size
from foveal.datasets.export import Original
from foveal.datasets.parsing.documents import MALFORMED, cause_of, expecting
from foveal.datasets.parsing.keypoints import FARTHEST, box_around
from foveal.datasets.parsing.pairing import ImageFinder
from foveal.datasets.parsing.source import Source
from foveal.labels import masks
from foveal.labels.labels import BACKGROUND, Labels, Object, Objects, Region, Skeleton, is_background
from foveal.labels.masks import Rle, Size
from foveal.labels.polygons import are_turned, extent, rectangle, turned

IGNORE = "__ignore__"
"""LabelMe's name for a region that is left unlabelled."""
MALFORMED_BOXES = "Boxes and keypoints that are malformed are skipped"


@dataclass(slots=True)
class Shape:
    """A builder that a parser fills in for one `Object`. Its region is the union of `polygons`, `patches` and `rle`."""

    label: str = ""
    polygons: list[np.ndarray] = field(default_factory=list)
    patches: list[tuple[Rle, int, int]] = field(default_factory=list)
    """Masks of parts of the image, each with its left and top."""
    rle: Rle | None = None
    """A mask of the whole image."""
    is_rectangle: bool = False
    """Whether `polygons` was drawn as a box, which is filled for a task that needs masks."""
    box: np.ndarray | None = None
    """The top left and bottom right corners [2, 2], where the file states them."""
    corners: np.ndarray | None = None
    keypoints: np.ndarray | None = None
    crowd: bool = False
    score: float | None = None
    entries: tuple[int, ...] = ()
    """The positions that it was read from, among the entries that the label file has for its image."""
    where: str = ""
    """How a warning names a shape that has no region."""
    layer: int = 0
    """It covers the shapes of lower layers, and the larger ones of its own."""
    pieces: Sequence["Shape"] = ()
    """The shapes that it was joined from, if there were several. Its layer is the highest of theirs."""
    group: str | None = None
    """The id that ties it to other shapes of its image, and to points."""

    @property
    def has_region(self) -> bool:
        return bool(self.polygons or self.patches or self.rle)

    @property
    def has_place(self) -> bool:
        """Whether it has a region, a box or a labelled keypoint."""
        is_marked = self.keypoints is not None and self.keypoints[:, 2].any()
        return self.has_region or self.box is not None or bool(is_marked)

    def place_box(self, box: np.ndarray, degrees: float = 0) -> None:
        """Take a box [2, 2] as CVAT gives it in all its exports: as it is before it is turned about its centre."""
        if degrees:
            centre = box.mean(axis=0)
            self.corners = points(turned(rectangle(*box) - centre, np.radians(degrees)) + centre)
        self.box = box if self.corners is None else extent(self.corners)


def is_class(label: str) -> bool:
    """Whether the shapes with this label are objects, and not unlabelled regions or background."""
    return label != IGNORE and not is_background(label)


@contextlib.contextmanager
def reading_box(source: Source, where: str, concern: str = MALFORMED_BOXES) -> Iterator[None]:
    """Inside this block, a malformed value costs one shape its box or keypoints, and does not refuse the file."""
    try:
        yield
    except UsageError:
        raise
    except MALFORMED as error:
        if not source.needs_masks:  # otherwise `narrowed` names every box as skipped
            source.warn(concern, f"{where} ({cause_of(error)})")


def reading_shape(source: Source, path: Path, part: str) -> contextlib.AbstractContextManager[None]:
    """A block in which a malformed value refuses the file, or where only boxes are needed, costs just its shape."""
    return reading_box(source, f"{source.name(path)}: {part}") if source.need in BOXED else expecting(path, part)


def points(coordinates: Any) -> np.ndarray:
    """Points [N, 2] from a flat list of x, y, x, y, ... or from pairs."""
    values = np.array(coordinates, float)
    if values.ndim not in (1, 2) or values.size % 2 or values.shape[1:] not in ((), (2,)):
        raise ValueError("its coordinates are not pairs of x and y")
    if not (np.abs(values) < FARTHEST).all():
        raise ValueError("a coordinate is missing or far outside any image")
    return values.reshape(-1, 2)


def closed(source: Source, outlines: Iterable[np.ndarray], where: Path | str) -> list[np.ndarray]:
    """Those of `outlines` that can be filled. pycocotools would take two points for a box."""
    polygons = []
    for outline in outlines:
        if len(outline) >= 3:
            polygons.append(outline)
        else:
            source.warn("Polygons of fewer than three points are skipped", where)
    return polygons


def merge_groups(shapes: Iterable[tuple[Shape, object]]) -> list[Shape]:
    """Join the shapes that have the same label and group into one object. A group of None is no group.

    A shape with no label stands for a malformed one, and stays to be counted.
    """
    groups: dict[object, list[Shape]] = {}
    for position, (shape, group) in enumerate(shapes):
        shape.entries = (position,)
        shape.group = None if group is None else str(group)
        groups.setdefault(position if group is None else (shape.label, shape.group), []).append(shape)
    merged = [_joined(pieces) if pieces[1:] else pieces[0] for pieces in groups.values()]
    return [shape for shape in merged if shape.has_region or not shape.label]


def _joined(pieces: list[Shape]) -> Shape:
    return Shape(
        pieces[0].label,
        [polygon for each in pieces for polygon in each.polygons],
        [patch for each in pieces for patch in each.patches],
        is_rectangle=all(each.is_rectangle for each in pieces),
        crowd=any(each.crowd for each in pieces),
        entries=tuple(at for each in pieces for at in each.entries),
        layer=max(each.layer for each in pieces),
        pieces=pieces,
        group=pieces[0].group,
    )


@dataclass(frozen=True)
class Drawing:
    """The shapes of one image. Called with the image's size, it gives its labels."""

    path: Path
    shapes: Sequence[Shape]
    size: Size | None = None
    """The size of the image according to the label file."""
    image_name: str = ""
    """The image's path as the label file gives it."""
    split: str | None = None
    """The image's split according to the label file."""
    key: str = ""
    """The image's id, in a label file of many images."""
    extract: Callable[[Path], bytes] | None = None
    """It takes the image out of a label file that embeds it."""
    class_ids: Mapping[str, int] = field(default_factory=dict)
    """The index of each label among the data set's classes."""
    keypoint_count: int = 0
    """The length of the data set's longest skeleton."""
    relative: bool = False
    """Whether coordinates go from 0 to 1."""
    convention: Convention = PIXEL_CORNERS
    """How the label file writes a box."""
    erases: bool = False
    """Whether a background shape cuts a hole in those that it covers."""
    fills: bool = False
    """Whether polygons are filled at once, so that each box is that of a mask and empty masks are left out."""
    original: Original | None = None
    """What the shapes were imported from, for an export in the same format."""

    def __call__(self, size: Size) -> Labels:
        if self.size and (not self.relative or self.size == size[::-1]):  # fractions fit a resized image too
            require_size(self.path, self.size, size)
        objects: list[Object] = []
        void = []
        shapes = [_scaled(shape, size) if self.relative else shape for shape in self.shapes]
        regions = [self._region(shape, size) for shape in shapes]
        cut = self._cut(shapes, size) if self.erases else {}
        for at, (shape, region) in enumerate(zip(shapes, regions, strict=True)):
            if is_class(shape.label):
                item = self._object(shape, region, size)
                objects.append(replace(item, region=cut[at], xyxy=cut[at].xyxy) if at in cut else item)
            elif region and shape.label == IGNORE:
                void.append(cut.get(at, region))
        labels = Labels(size, objects=Objects.of(objects), void=tuple(void))
        return labels.without_empty_masks() if self.fills else labels

    def _region(self, shape: Shape, size: Size) -> Region | None:
        parts = [masks.from_patch(masks.decode(rle), left, top, size) for rle, left, top in shape.patches]
        if shape.rle:
            require_size(self.path, tuple(shape.rle["size"][::-1]), size)
            parts.append(shape.rle)
        if not parts:
            return Region(size, tuple(shape.polygons)) if shape.polygons else None
        if shape.polygons:
            parts.append(masks.from_polygons(shape.polygons, size))
        return Region.of_rle(masks.union(parts))

    def _cut(self, shapes: list[Shape], size: Size) -> dict[int, Region]:
        """By position, what is left of each shape that loses pixels which the order of painting would leave to it.

        Background is not painted, unlabelled regions are painted last, and a group is painted in its highest layer.
        """
        if all(is_class(shape.label) and not shape.pieces for shape in shapes):
            return {}
        pieces = [
            _Piece(at, piece.label, piece.layer, region.rle)
            for at, shape in enumerate(shapes)
            for piece in shape.pieces or [shape]
            if shape.has_region and (region := self._region(piece, size))
        ]
        holes = [piece for piece in pieces if is_background(piece.label)]
        left: dict[int, list[Rle]] = {}
        changed = set()
        for piece in pieces:
            top = math.inf if piece.label == IGNORE else shapes[piece.owner].layer
            covers = [hole for hole in holes if hole.depth > piece.depth]
            if piece.layer < top:
                covers += [each for each in pieces if piece.layer < each.layer <= top and each.label != piece.label]
            rle = piece.rle
            if covers and masks.iou([rle], cover := masks.union([each.rle for each in covers])).any():
                rle = masks.encode(masks.decode(rle) & ~masks.decode(cover))
                changed.add(piece.owner)
            left.setdefault(piece.owner, []).append(rle)
        return {at: Region.of_rle(masks.union(left[at])) for at in changed}

    def _object(self, shape: Shape, region: Region | None, size: Size) -> Object:
        if region and (self.fills or (shape.box is None and region.given_rle)):
            xyxy = region.xyxy
        elif shape.box is not None:
            xyxy = shape.box.ravel()
        elif region:
            xyxy = extent(np.concatenate(region.polygons)).clip(0, size).ravel()
        else:
            assert shape.keypoints is not None, "a shape with no place is left out"
            xyxy = box_around(shape.keypoints, size)
        keypoints = shape.keypoints
        if keypoints is not None:
            keypoints = np.pad(keypoints, [(0, self.keypoint_count - len(keypoints)), (0, 0)])
        class_id = self.class_ids[shape.label]
        return Object(
            class_id, xyxy, shape.corners, region, keypoints, shape.score, shape.crowd, None, shape.entries, shape.layer
        )


class _Piece(NamedTuple):
    """A shape as it was drawn, before any grouping."""

    owner: int
    label: str
    layer: int
    rle: Rle

    @property
    def depth(self) -> tuple[int, int]:
        """It rises from back to front."""
        return self.layer, -masks.area(self.rle)


def _scaled(shape: Shape, size: Size) -> Shape:
    return replace(
        shape,
        polygons=[polygon * size for polygon in shape.polygons],
        box=None if shape.box is None else shape.box * size,
        corners=None if shape.corners is None else shape.corners * size,
        keypoints=None if shape.keypoints is None else shape.keypoints * (*size, 1),
    )


def narrowed(source: Source, drawings: list[Drawing]) -> list[Drawing]:
    """What the need of `source` leaves of all the drawings of a data set. Every drawn format passes through here."""
    if not source.needs_masks:
        drawings = _without_malformed(source, drawings)
    shapes = [shape for drawing in drawings for shape in drawing.shapes]
    outlined = [shape for shape in shapes if shape.has_region or shape.keypoints is None]
    has_only_rectangles = bool(outlined) and all(shape.is_rectangle for shape in outlined)
    if has_only_rectangles and source.needs_masks:
        source.findings.warnings.append(
            "The labels have boxes and no masks: every shape is a rectangle, and is filled as one."
        )
    elif has_only_rectangles and all(is_class(shape.label) for shape in shapes):
        for shape in outlined:
            shape.box = extent(np.concatenate(shape.polygons))
            shape.polygons = []
    masked = _files_with_masks(drawings)
    box_files = dict.fromkeys(each.path for each in drawings if each.shapes and each.path not in masked)
    if not masked:
        source.box_file = next(iter(box_files), None)
    if not source.needs_masks:
        return drawings

    hidden = [f"{shape.label} in {each.image_name or each.path.name}" for each in drawings for shape in _hidden(each)]
    source.warn("Shapes that lie wholly under a later or higher one are not learned; bring them to the front", *hidden)
    boxes = [shape.where for shape in shapes if not shape.has_region]
    source.warn("Boxes are not masks, so objects with only a box are skipped", *boxes)
    source.warn("Files with boxes and no masks are skipped", *box_files)  # their images are no background
    drawings = [each for each in drawings if each.path not in box_files]
    return [replace(each, shapes=[shape for shape in each.shapes if shape.has_region]) for each in drawings]


def _hidden(drawing: Drawing) -> list[Shape]:
    """The polygons that one in a higher layer covers."""
    shapes = [shape for shape in drawing.shapes if len(shape.polygons) == 1 and is_class(shape.label)]
    if len({shape.layer for shape in shapes}) < 2:
        return []
    outlines = [shapely.Polygon(shape.polygons[0]) for shape in shapes]
    valid = np.array([outline if outline.is_valid else None for outline in outlines])
    pairs = shapely.STRtree(valid).query(valid, "covers").T
    return [shapes[under] for over, under in pairs if shapes[over].layer > shapes[under].layer]


def _without_malformed(source: Source, drawings: list[Drawing]) -> list[Drawing]:
    """Drop the shapes that could not be read, and the images that have no others, which are no background."""
    kept = [[shape for shape in each.shapes if shape.has_place] for each in drawings]
    total = sum(len(each.shapes) for each in drawings)
    if (lost := total - sum(map(len, kept))) > total / 2 and (causes := source.subjects_of(MALFORMED_BOXES)):
        raise UsageError(
            f"Most labels in {source.chosen or source.root} cannot be read ({lost:,} of {total:,}): "
            f"{some(causes, 3)}. Mend them, or export the labels again."
        )
    sound = []
    for each, shapes in zip(drawings, kept, strict=True):
        if shapes or not each.shapes:
            sound.append(replace(each, shapes=shapes))
        else:
            source.warn("Images whose labels are all malformed are skipped", each.image_name or each.path)
    return sound


def _files_with_masks(drawings: Iterable[Drawing]) -> set[Path]:
    return {each.path for each in drawings if any(shape.has_region for shape in each.shapes)}


def labels_in(drawings: Iterable[Drawing]) -> list[str]:
    """The labels that are in use, in natural order."""
    return sorted({shape.label for drawing in drawings for shape in drawing.shapes}, key=natural_key)


def numbered(names: Iterable[str]) -> dict[str, int]:
    """Ids from 1 for those of `names` that are classes, in the order given. 0 is left for the background."""
    return {name: number for number, name in enumerate(filter(is_class, dict.fromkeys(names)), 1)}


def pair_with_images(source: Source, drawings: list[Drawing]) -> list[tuple[Path, Drawing]]:
    """The image of each drawing, where each label file names many images."""
    finder = ImageFinder(source)
    pairs = [(photo, each) for each in drawings if (photo := finder.find(each.image_name, each.path, each.split))]
    # A file of boxes often lies beside a file of masks for the same images, which says more.
    masked = _files_with_masks(drawings)
    has_masks = {photo for photo, drawing in pairs if drawing.path in masked}
    boxed = {each.path for each in drawings if each.shapes} - masked
    return [(photo, drawing) for photo, drawing in pairs if drawing.path not in boxed or photo not in has_masks]


def labelled_set(
    source: Source,
    format: str,
    pairs: Iterable[tuple[Path, Drawing]],
    ids: Mapping[str, int],
    skeletons: Mapping[str, Skeleton] | None = None,
    splits: Mapping[Path, str | None] | None = None,
) -> LabelledSet:
    """The data set of these images and drawings. `ids` has the user's id of each class, in the order of the classes.

    An image has the split of its drawing, or else that in `splits`, or else that of its folder.
    """
    class_ids = numbered(ids)
    by_class = {class_ids[name]: each for name, each in (skeletons or {}).items() if name in class_ids}
    keypoint_count = max((len(each.names) for each in by_class.values()), default=0)
    images = []
    corners = []
    for photo, drawing in pairs:
        corners += [shape.corners for shape in drawing.shapes if shape.corners is not None]
        split = drawing.split or (splits or {}).get(photo) or source.split(photo)
        labels_for = replace(drawing, class_ids=class_ids, keypoint_count=keypoint_count, fills=source.needs_masks)
        files, extract = ((photo,), drawing.extract) if photo == drawing.path else ((photo, drawing.path), None)
        images.append(LabelledImage(source.name(photo), split, files, labels_for, extract))
    category_ids = {index: ids[name] for name, index in class_ids.items()}
    labelled = source.finish(format, [BACKGROUND, *class_ids], category_ids, images, skeletons=by_class)
    return replace(labelled, rotated=not source.needs_masks and bool(are_turned(np.reshape(corners, (-1, 4, 2))).any()))
