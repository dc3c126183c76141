"""What `Model.predict` returns for one image or one frame. Results are equal if they say the same, of any image."""

import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from PIL import Image

from foveal.base.errors import UsageError, import_extra, some
from foveal.labels import masks, polygons
from foveal.labels.labels import HIDDEN, JOINER, UNLABELLED, VISIBLE, Labels, Object, Objects, Skeleton, is_background
from foveal.labels.masks import Size
from foveal.predict.object_table import CORNER_COLUMNS, HEADER, KEYPOINT_HEADER
from foveal.predict.origin import Origin
from foveal.predict.writers import ObjectWriter, areas_in, with_class
from foveal.report import drawing

_NOTEBOOK_SIDE = 720


class Result(ABC):
    """What all results have. Where one came from is none of its fields, so it is not compared or copied."""

    _origin = Origin()

    def of(self, origin: Origin) -> Self:
        object.__setattr__(self, "_origin", origin)
        return self

    @property
    def path(self) -> Path | str | None:
        """The image's or the video's file, or the name of a camera or a URL. None for an image in memory."""
        return self._origin.path

    @property
    def frame(self) -> int | None:
        """Its frame's number in a video, from 1."""
        return self._origin.frame

    @property
    def seconds(self) -> float | None:
        """Its frame's time in a video."""
        return self._origin.seconds

    def plot(self, image: Any = None, bgr: bool = False) -> Image.Image:
        """The result drawn over its own image, or over `image`, as `foveal predict --draw` does."""
        return self._drawn(self._origin.picture(image, bgr))

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each object or class."""
        columns, rows = self._table()
        place = None if self.path is None else str(self.path), self.frame
        pandas = import_extra("pandas", "pandas", "to_pandas")
        return pandas.DataFrame([(*place, *row) for row in rows], columns=["path", "frame", *columns])

    def to_supervision(self) -> Any:
        """The `Detections` of the library supervision, or its `Classifications` or `KeyPoints`."""
        return self._as_supervision(import_extra("supervision", "supervision", "to_supervision"))

    def __repr__(self) -> str:
        place = [Path(self.path).name if isinstance(self.path, Path) else self.path] if self.path else []
        frame = [f"frame {self.frame}"] if self.frame else []
        return f"<{type(self).__name__}{' of ' * bool(place + frame)}{', '.join(place + frame)}: {self._summary()}>"

    def _repr_png_(self) -> bytes | None:
        """The picture that a notebook shows."""
        try:
            picture = self.plot()
        except UsageError:  # the image is gone, and the notebook shows the text instead
            return None
        picture.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        picture.save(png := io.BytesIO(), "PNG")
        return png.getvalue()

    def _classes_for(self, labels: list[str]) -> list[str]:
        """The model's classes. A result that no model gave has just its own."""
        return self._origin.classes or sorted(set(labels))

    @abstractmethod
    def _summary(self) -> str: ...

    @abstractmethod
    def _drawn(self, image: Image.Image) -> Image.Image: ...

    @abstractmethod
    def _table(self) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
        """The names of the columns after `path` and `frame`, and the rows."""

    @abstractmethod
    def _as_supervision(self, sv: Any) -> Any: ...


@dataclass(frozen=True, repr=False)
class Classification(Result):
    label: str
    """The likeliest class. A multi-label model joins all that it gives with a vertical bar, and may give none."""
    confidence: float
    """The probability that `label` is right."""
    probabilities: dict[str, float]
    """The probability of every class, likeliest first."""
    unfamiliar: bool = False
    """Whether the image is unlike the training images. Its confidence is then low."""
    multi_label: bool = False

    @property
    def labels(self) -> list[str]:
        """The classes of `label`, one by one."""
        return [name for name in self.label.split(JOINER) if name] if self.multi_label else [self.label]

    def _summary(self) -> str:
        return f"{self.label or 'no label'} {self.confidence:.2f}{', unfamiliar' * self.unfamiliar}"

    def _drawn(self, image: Image.Image) -> Image.Image:
        return with_class(image, self.label, self.confidence, self.unfamiliar)

    def _table(self) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
        return ("label", "confidence", "unfamiliar"), [(*pair, self.unfamiliar) for pair in self.probabilities.items()]

    def _as_supervision(self, sv: Any) -> Any:
        confidence = np.array([self.probabilities[name] for name in self._classes_for([*self.probabilities])])
        return sv.Classifications(np.arange(len(confidence)), confidence)


@dataclass(frozen=True, eq=False, repr=False)
class Segmentation(Result):
    mask: np.ndarray
    """[H, W] at the image's own size: each pixel's index into `classes`."""
    classes: list[str]
    probabilities: np.ndarray | None = None
    """[classes, H, W] of float32, if the model's option of that name is on."""

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Segmentation) and self.classes == other.classes and np.array_equal(self.mask, other.mask)
        )

    @property
    def _areas(self) -> list[tuple[str, int]]:
        return list(zip(self.classes, areas_in(self.mask, len(self.classes)).tolist(), strict=True))

    def _summary(self) -> str:
        largest = sorted(self._areas, key=lambda pair: -pair[1])
        return some((f"{name} {area / self.mask.size:.0%}" for name, area in largest if area), 3)

    def _drawn(self, image: Image.Image) -> Image.Image:
        return drawing.overlay(image, self.mask, self.classes)

    def _table(self) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
        return ("label", "pixels"), [*self._areas]

    def _as_supervision(self, sv: Any) -> Any:
        """A mask for each class that is there, but the background."""
        class_id = np.flatnonzero([area and not is_background(name) for name, area in self._areas])
        mask = self.mask == class_id[:, None, None]
        names = np.array(self.classes)[class_id]
        return sv.Detections(sv.mask_to_xyxy(mask), mask, class_id=class_id, data={"class_name": names})


@dataclass(frozen=True)
class Instance:
    label: str
    category_id: int
    """The id that the training data gave its class."""
    score: float
    rle: masks.Rle = field(repr=False)
    """The mask, as COCO's run-length encoding."""
    track_id: int | None = None

    @property
    def mask(self) -> np.ndarray:
        """[H, W] of bool, at the image's own size."""
        return masks.decode(self.rle)

    @property
    def box_xywh(self) -> tuple[int, int, int, int]:
        return masks.box_xywh(self.rle)

    @property
    def xyxy(self) -> tuple[int, int, int, int]:
        """Its left, top, right and bottom, in pixels of the image."""
        left, top, width, height = self.box_xywh
        return left, top, left + width, top + height

    @property
    def area(self) -> int:
        return masks.area(self.rle)

    def as_object(self, class_id: int) -> Object:
        return Object.of_rle(class_id, self.rle, score=self.score, track_id=self.track_id)


@dataclass(frozen=True)
class Detection:
    label: str
    category_id: int
    """The id that the training data gave its class."""
    score: float
    xyxy: tuple[float, float, float, float]
    """Its left, top, right and bottom, in pixels of the image."""
    track_id: int | None = None
    corners: tuple[tuple[float, float], ...] | None = None
    """The x, y of a rotated box's four corners, clockwise. `xyxy` is then the upright box around them."""

    @classmethod
    def of_object(cls, found: Object, label: str, category_id: int, **others: Any) -> Self:
        corners: Any = None if found.corners is None else tuple(map(tuple, found.corners.tolist()))
        return cls(label, category_id, found.score or 0, tuple(found.xyxy.tolist()), found.track_id, corners, **others)

    def as_object(self, class_id: int) -> Object:
        corners = None if self.corners is None else np.array(self.corners)
        return Object(class_id, np.array(self.xyxy), corners, score=self.score, track_id=self.track_id)

    @property
    def box_xywh(self) -> tuple[float, float, float, float]:
        left, top, right, bottom = self.xyxy
        return left, top, round(right - left, 2), round(bottom - top, 2)

    @property
    def area(self) -> float:
        _, _, width, height = self.box_xywh
        return round(abs(polygons.signed_area(np.array(self.corners))) if self.corners else width * height, 4)


class Keypoint(NamedTuple):
    x: float
    y: float
    score: float
    """How sure the model is that the point shows, and at this place."""
    visible: bool
    """Whether the score is 0.5 or more. The place of any other point is a guess."""


@dataclass(frozen=True, kw_only=True)
class Pose(Detection):
    keypoints: dict[str, Keypoint]
    """The points of its class by their names, in the order of the training data."""
    skeleton: Skeleton = field(repr=False)

    def as_object(self, class_id: int, count: int = 0) -> Object:
        """Its keypoints are padded to `count`."""
        rows = [(each.x, each.y, VISIBLE if each.visible else HIDDEN) for each in self.keypoints.values()]
        rows += [(0, 0, UNLABELLED)] * (count - len(rows))
        return replace(super().as_object(class_id), keypoints=np.reshape(rows, (-1, 3)))


def _row_of(found: Instance | Detection) -> tuple[Any, ...]:
    """Its cells in `objects.csv`, after the path and the frame."""
    return found.track_id, found.label, found.score, *found.box_xywh, found.area


Found = TypeVar("Found", bound=Instance | Detection)


@dataclass(frozen=True, repr=False)
class _ObjectResult(Result, Generic[Found]):
    objects: list[Found]
    """The objects, best first."""
    size: Size
    """The image's width and height."""

    def __len__(self) -> int:
        return len(self.objects)

    def __iter__(self) -> Iterator[Found]:
        return iter(self.objects)

    @property
    def xyxy(self) -> np.ndarray:
        """[N, 4] of each object's left, top, right and bottom."""
        return np.array([each.xyxy for each in self.objects], float).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        return np.array([each.score for each in self.objects], float)

    @property
    def labels(self) -> list[str]:
        return [each.label for each in self.objects]

    def _columns(self) -> Objects:
        index = {name: at for at, name in enumerate(self._classes_for(self.labels))}
        return Objects.of(each.as_object(index[each.label]) for each in self.objects)

    def _summary(self) -> str:
        return some((f"{count} {name}" for name, count in Counter(self.labels).most_common()), 3) or "no objects"

    def _drawn(self, image: Image.Image) -> Image.Image:
        writer = ObjectWriter(self._classes_for(self.labels), {})
        return writer.overlay(image, Labels(self.size, objects=self._columns()))

    def _table(self) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
        return HEADER[2:], list(map(_row_of, self.objects))

    def _as_supervision(self, sv: Any) -> Any:
        objects: Objects = self._columns()
        mask = np.stack([*map(masks.decode, objects.rles)]) if objects.regions else None
        # supervision's annotators of tracks want the ids of a frame without objects too.
        track_id = objects.track_id if len(objects) else np.zeros(0, int)
        data = {"class_name": np.array(self.labels, str)}
        data |= {} if objects.corners is None else {"xyxyxyxy": objects.corners}
        return sv.Detections(objects.xyxy, mask, self.scores, objects.class_id, track_id, data)


class Instances(_ObjectResult[Instance]):
    """The objects of an image, each with its mask."""


class Detections(_ObjectResult[Detection]):
    """The objects of an image, each with its box."""

    @classmethod
    def of_labels(cls, labels: Labels, classes: list[str], ids: Mapping[int, int]) -> Self:
        found = [Detection.of_object(each, classes[each.class_id], ids[each.class_id]) for each in labels.objects]
        return cls(found, labels.size)

    @property
    def corners(self) -> np.ndarray:
        """[N, 4, 2] of the corners of each box, be it rotated or upright."""
        boxes = [each.corners or polygons.rectangle(*np.reshape(each.xyxy, (2, 2))) for each in self.objects]
        return np.array(boxes, float).reshape(-1, 4, 2)

    def _table(self) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
        columns, rows = super()._table()
        if not any(each.corners for each in self.objects):
            return columns, rows
        return (*columns, *CORNER_COLUMNS), [(*row, *own.ravel()) for row, own in zip(rows, self.corners, strict=True)]


class Poses(_ObjectResult[Pose]):
    """The objects of an image, each with its box and its keypoints."""

    @classmethod
    def of_labels(
        cls, labels: Labels, classes: list[str], ids: Mapping[int, int], skeletons: Mapping[int, Skeleton]
    ) -> Self:
        def pose(found: Object) -> Pose:
            assert found.keypoints is not None and found.keypoint_score is not None
            skeleton = skeletons[found.class_id]
            rows = zip(skeleton.names, found.keypoints.tolist(), found.keypoint_score.tolist(), strict=False)
            points = {name: Keypoint(x, y, score, seen == VISIBLE) for name, (x, y, seen), score in rows}
            label, own_id = classes[found.class_id], ids[found.class_id]
            return Pose.of_object(found, label, own_id, keypoints=points, skeleton=skeleton)

        return cls(list(map(pose, labels.objects)), labels.size)

    @property
    def keypoints(self) -> np.ndarray:
        """[N, K, 3] of each point's x, y and score. An object with a shorter skeleton than another ends in zeros."""
        table = np.zeros((len(self), max((len(each.keypoints) for each in self), default=0), 3))
        for rows, each in zip(table, self, strict=True):
            rows[: len(each.keypoints)] = np.reshape([point[:3] for point in each.keypoints.values()], (-1, 3))
        return table

    def _columns(self) -> Objects:
        classes, count = self._classes_for(self.labels), self.keypoints.shape[1]
        return Objects.of(each.as_object(classes.index(each.label), count) for each in self.objects)

    def _drawn(self, image: Image.Image) -> Image.Image:
        classes = self._classes_for(self.labels)
        writer = ObjectWriter(classes, {}, skeletons={classes.index(each.label): each.skeleton for each in self})
        return writer.overlay(image, Labels(self.size, objects=self._columns()))

    def _table(self) -> tuple[tuple[str, ...], list[tuple[Any, ...]]]:
        """The rows of `keypoints.csv`."""
        rows = [
            (each.track_id, number, each.label, name, *point)
            for number, each in enumerate(self, start=1)
            for name, point in each.keypoints.items()
        ]
        return KEYPOINT_HEADER[2:], [*rows]

    def _as_supervision(self, sv: Any) -> Any:
        if not self.objects:
            return sv.KeyPoints.empty()
        points = self.keypoints.astype(np.float32)
        return sv.KeyPoints(points[..., :2], self._columns().class_id, points[..., 2])
