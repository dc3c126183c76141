"""What every writer is given, and the steps that they share.

An `Original` keeps imported labels as their file had them, so that an export in that format changes only the edits.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foveal.base.files import write_bytes
from foveal.datasets.dataset import LabelledSet
from foveal.labels import masks
from foveal.labels.labels import VOID, Labels, Object, Objects, Skeleton, is_background
from foveal.labels.masks import Size
from foveal.labels.skeletons import mirror_order

Entry = dict[str, Any]
"""A JSON object of a label file, with every key that it had."""
_SAME_PLACE = 1e-4
"""A box or a point that differs by fewer pixels or degrees than this was only rounded, not moved."""


@dataclass(frozen=True, eq=False)
class Header:
    """What a label file says of all its images."""

    format: str
    fields: Entry = field(default_factory=dict)
    """What its format's writer needs. For COCO it is every key, with only the ids of `images` and `annotations`."""
    classes: dict[str, int] = field(default_factory=dict)
    """The annotator's class for each category id of a COCO file, and for each class name of any other."""
    points: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the annotator's class, the file's name for each of its keypoints, by that point's id and in their order."""
    points_now: dict[str, dict[str, str]] = field(default_factory=dict)
    """The same, as the annotator has them by now."""

    @property
    def has_its_points(self) -> bool:
        """Whether no skeleton has gained, lost, renamed or reordered a point since the import."""
        before, now = ({at: [*own.items()] for at, own in each.items()} for each in (self.points, self.points_now))
        return before == now

    def renamed_points(self, number: int) -> dict[str, str]:
        """By a point's name in the file, its present one in the class `number`."""
        now = self.points_now.get(str(number), {})
        before = [*self.points.values(), self.points.get(str(number), {})]  # an object may have been relabelled
        return {name: now[point] for own in before for point, name in own.items() if point in now}


@dataclass(frozen=True)
class Original:
    """What a label file says of one image."""

    header: Header
    image: Entry
    entries: list[Entry]
    """Its annotations, shapes, lines or rows. An object names those that it was made of by their positions."""
    editable: list[int] = field(default_factory=list)
    """The positions that became objects. The other entries, such as plain boxes, are only carried along."""
    boxes: list[list[float]] = field(default_factory=list)
    """In a project of boxes, the x, y, width, height and any angle that each editable entry was imported as."""
    digest: str = ""
    """In a project of class masks, the digest of those that the entries became. A writer sees it only if it holds."""

    @property
    def carried(self) -> dict[int, Entry]:
        editable = set(self.editable)
        return {at: entry for at, entry in enumerate(self.entries) if at not in editable}


@dataclass(frozen=True)
class Item:
    """One image to write. No other of its split has its stem, in any letter case."""

    stem: str
    suffix: str
    split: str
    """The split is empty if the data has none, so that it can be joined to a path either way."""
    content: bytes
    """The image file, whose pixels are stored upright."""
    labels: Labels
    original: Original | None = None
    """What the labels were imported from, if that was in the format being written."""
    folder: str = ""
    """Where it lay below the data folder."""

    @property
    def size(self) -> Size:
        return self.labels.size

    def write_image(self, folder: Path) -> Path:
        path = folder / f"{self.stem}{self.suffix}"
        write_bytes(path, self.content)
        return path

    def entries_of(self, objects: Sequence[Object]) -> list[dict[int, Entry]]:
        """The original entries of each object, by position. Of two versions of one object, the first has them."""
        free = {at: self.original.entries[at] for at in self.original.editable} if self.original else {}
        return [{at: free.pop(at) for at in each.entries if at in free} for each in objects]

    def has_its_box(self, item: Object, position: int) -> bool:
        """Whether an object of a project of boxes is still where the entry at `position` put it."""
        assert self.original
        imported = self.original.boxes[self.original.editable.index(position)]
        upright = [*item.xyxy[:2], *(item.xyxy[2:] - item.xyxy[:2])]
        now = upright if item.corners is None else unturned(item.corners)
        return len(now) == len(imported) and same_place(now, imported)

    def in_original_order(self, objects: Sequence[Object]) -> list[tuple[Object | None, Entry | None, bool]]:
        """For a format with one entry for each box: every object or carried entry, and whether it has not moved.

        Those that were imported come in their old order, and then the new ones.
        """
        carried = self.original.carried if self.original else {}
        old: dict[int, tuple[Object | None, Entry | None, bool]] = {at: (None, it, True) for at, it in carried.items()}
        new = []
        for each, entries in zip(objects, self.entries_of(objects), strict=True):
            old |= {at: (each, entry, self.has_its_box(each, at)) for at, entry in entries.items()}
            new += [] if entries else [(each, None, False)]
        return [*(old[at] for at in sorted(old)), *new]


@dataclass
class Export:
    data: LabelledSet
    items: Iterable[Item]
    """The images are read one at a time, so this can be gone through only once."""
    out: Path
    headers: Sequence[Header] = ()
    """Those of the items' originals."""
    losses: Counter[str] = field(default_factory=Counter)
    """What the target cannot hold, and the number of images that had it."""

    def lose(self, what: str, happened: object = True) -> None:
        """Count one more image that loses `what`."""
        if happened:
            self.losses[what] += 1

    def without_crowds(self, objects: Sequence[Object]) -> list[Object]:
        """The objects that are no crowds, for a format that holds neither crowds nor scores."""
        self.lose("Crowds are not written as objects", any(each.crowd for each in objects))
        self.lose("Scores are not written", any(each.score is not None for each in objects))
        return [each for each in objects if not each.crowd]

    def lose_keypoints(self, objects: Sequence[Object]) -> None:
        self.lose("Keypoints are not written", any(each.keypoints is not None for each in objects))

    def lose_edges(self, objects: Sequence[Object]) -> None:
        self.lose("The edges of skeletons are not written", any(each.edges for each in self._skeletons_of(objects)))

    def lose_mirroring(self, objects: Sequence[Object]) -> None:
        """Count the loss of the pairs that a mirror swaps, unless the names of the points give the same."""
        skeletons = self._skeletons_of(objects)
        is_lost = any(mirror_order(each) != mirror_order(Skeleton(each.names)) for each in skeletons)
        self.lose("The pairs of keypoints that a mirror swaps are not written", is_lost)

    def lose_all_but_boxes(self, item: Item) -> None:
        """Count the losses of a format that has boxes and a list of classes."""
        ids, objects = self.data.object_ids, item.labels.objects
        self.lose(
            "Masks become the boxes around them", any(each.region and not self.is_rotated_box(each) for each in objects)
        )
        self.lose("Scores are not written", objects.score is not None)
        self.lose("Void becomes background", item.labels.void)
        self.lose("Category ids become the order of classes.txt", list(ids.values()) != list(range(1, len(ids) + 1)))

    def _skeletons_of(self, objects: Sequence[Object]) -> set[Skeleton]:
        return {skeleton for each in objects if (skeleton := self.data.skeletons.get(each.class_id))}

    def is_rotated_box(self, item: Object) -> bool:
        """Whether an object has corners, and no region other than theirs."""
        if item.corners is None or not self.data.rotated:
            return False
        if [len(each) for each in item.polygons] == [4]:
            return same_place(item.polygons[0], item.corners)
        return not item.region

    def objects(self, item: Item) -> list[Object]:
        """The labels of an image for a format that holds nothing but objects. They have layers only if those show."""
        semantic = item.labels.class_map
        if not self.data.category_ids:
            self.lose("The source does not tell objects apart, so all of a class in an image is one object")
            wanted = self.data.object_ids
            return [Object.of_rle(index, rle) for index, rle in masks.from_ids(semantic).items() if index in wanted]
        objects = list(item.labels.objects)
        labelled = np.array([not is_background(name) for name in self.data.classes])[semantic] & (semantic != VOID)
        stuff = labelled & ~covered(objects, item.size)
        self.lose("Pixels that have a class but no object, such as sky or road, become background", stuff.any())
        flat = [replace(each, layer=0) for each in objects]
        return flat if item.labels.objects.layer is None or look_alike(objects, flat, item.size) else objects


def unturned(corners: np.ndarray) -> list[float]:
    """A rectangle [4, 2] as x, y, width, height, and the degrees by which that is turned clockwise about its centre.

    Its first side is the box's top, so an export begins at the same corner.
    """
    along, across = corners[1] - corners[0], corners[3] - corners[0]
    sides = np.linalg.norm([along, across], axis=1)
    return np.array([*(corners.mean(axis=0) - sides / 2), *sides, np.degrees(np.arctan2(*along[::-1]))]).tolist()


def same_place(some: ArrayLike, others: ArrayLike) -> bool:
    return np.allclose(some, others, rtol=0, atol=_SAME_PLACE)


def same_keypoint(one: Sequence[float], other: Sequence[float]) -> bool:
    """Whether two of x, y and visibility say the same. Where a point that is not labelled lies does not count."""
    return not (one[2] or other[2]) or same_place(one, other)


def look_alike(some: Sequence[Object], others: Sequence[Object], size: Size) -> bool:
    """Whether two lists of objects give each pixel the same class."""
    first, second = (Labels(size, objects=Objects.of(each)).class_map for each in (some, others))
    return np.array_equal(first, second)


def same_polygons(some: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> bool:
    return [ring.tolist() for ring in some] == [ring.tolist() for ring in others]


def covered(objects: Sequence[Object], size: Size) -> np.ndarray:
    """The pixels [H, W] that lie in the region of any of `objects`."""
    rles = [each.rle for each in objects if each.region]
    return masks.paint(rles, [1] * len(rles), size) > 0
