"""The JSON that the server gives. The OpenAPI description is made from these classes and their docstrings."""

from abc import abstractmethod
from typing import Any, Literal, Self

import pydantic

from foveal.datasets.formats.coco_writer import annotation_of
from foveal.labels import masks
from foveal.labels.labels import Labels, Object
from foveal.predict.predictor import Description
from foveal.predict.writers import label_of, ranked_classes

_Box = tuple[float, float, float, float]


class Body(pydantic.BaseModel, use_attribute_docstrings=True, extra="forbid", defer_build=True):
    pass


class Refusal(Body):
    error: str
    """The cause, and what to do about it."""


class Health(Body):
    status: Literal["ok"]
    task: str
    classes: list[str]
    waiting: int
    """The number of requests in the queue."""


class Rle(Body):
    """A mask in COCO's compressed run-length encoding, as `pycocotools.mask.decode` takes it."""

    size: tuple[int, int]
    """The height and the width."""
    counts: str


class Answer(Body):
    warnings: list[str] = []
    """What had to be assumed about the image. It is left out if nothing was."""
    overlay: str = ""
    """Only with `draw=true`: the image with the result drawn on it, as a JPEG in base64."""

    @classmethod
    @abstractmethod
    def of(cls, labels: Labels, description: Description[Any]) -> Self: ...


class Classification(Answer):
    label: str
    """The likeliest class. A multi-label model joins all that it gives with a vertical bar, and may give none."""
    labels: list[str]
    """The classes of `label`, one by one."""
    confidence: float
    """The probability that `label` is right."""
    unfamiliar: bool
    """Whether the image is unlike the training images. Its confidence is then low."""
    probabilities: dict[str, float]
    """The probability of every class, likeliest first."""

    @classmethod
    def of(cls, labels: Labels, description: Description[Any]) -> Self:
        return cls(
            label=label_of(labels, description.classes),
            labels=[description.classes[at] for at in labels.predicted_classes],
            confidence=labels.confidence,
            unfamiliar=labels.is_unfamiliar,
            probabilities=dict(ranked_classes(labels, description.classes)),
        )


class _Located(Answer):
    width: int
    """The width of the image as displayed, after its EXIF orientation. All positions are in those pixels."""
    height: int


class Segmentation(_Located):
    areas: dict[str, int]
    """The number of pixels of every class."""
    masks: dict[str, Rle]
    """The mask of each class that has a pixel. Together they cover the image once."""
    legend: dict[str, str] = {}
    """Only with `draw=true`: the colour, as #rrggbb, of each class that the overlay tints."""

    @classmethod
    def of(cls, labels: Labels, description: Description[Any]) -> Self:
        rles = {description.classes[index]: rle for index, rle in masks.from_ids(labels.class_map).items()}
        areas = {name: masks.area(rles[name]) if name in rles else 0 for name in description.classes}
        return cls.model_validate({"areas": areas, "masks": rles} | _size_of(labels))


class Detection(Body):
    label: str
    category_id: int
    """The id that the training data gave its class."""
    score: float
    xyxy: _Box
    """The left, top, right and bottom of its box."""
    bbox: _Box
    """The same box as COCO has it: left, top, width and height."""
    area: float
    """The number of pixels of its mask, or the area of its box if it has no mask."""
    corners: list[float] = []
    """Only for a rotated box: the x and y of its four corners, clockwise. `xyxy` is the upright box around them."""


class Pose(Detection):
    keypoint_names: list[str]
    keypoints: list[float]
    """As in COCO, each point's x and y, and then 2 if it scores 0.5 or more, and otherwise 1."""
    num_keypoints: int
    keypoint_scores: list[float]
    """How sure the model is that each point shows, and at that place."""


class Instance(Detection):
    segmentation: Rle


class Detections(_Located):
    objects: list[Detection]
    """The objects, best first."""

    @classmethod
    def of(cls, labels: Labels, description: Description[Any]) -> Self:
        ids = dict(description.category_ids)
        objects = [_fields_of(each, description, ids[each.class_id]) for each in labels.objects]
        return cls.model_validate({"objects": objects} | _size_of(labels))


class Poses(Detections):
    objects: list[Pose]  # type: ignore[assignment]
    """The objects, best first."""


class Instances(Detections):
    objects: list[Instance]  # type: ignore[assignment]
    """The objects, best first."""


class Outline(Body):
    vertices: list[tuple[float, float]]
    """The x, y of a polygon that does not cross itself."""
    degenerate: bool
    """Whether the model found no object, so that the polygon is the box."""


class Outlines(_Located):
    objects: list[Outline]
    """A polygon for each box, in the order of the boxes."""

    @classmethod
    def of(cls, labels: Labels, description: Description[Any]) -> Self:
        objects = [Outline(vertices=each.polygons[0].tolist(), degenerate=not each.score) for each in labels.objects]
        return cls(objects=objects, width=labels.size[0], height=labels.size[1])


ANSWERS: dict[str, type[Answer]] = {
    "classify": Classification,
    "detect": Detections,
    "keypoints": Poses,
    "segment": Segmentation,
    "instances": Instances,
    "outline": Outlines,
}
"""The tasks that can be served."""


def _size_of(labels: Labels) -> dict[str, Any]:
    return {"width": labels.size[0], "height": labels.size[1]}


def _fields_of(item: Object, description: Description[Any], category_id: int) -> dict[str, Any]:
    """The object as `foveal predict` writes it into `annotations.json`, with its class's name and its corners."""
    skeleton = None if item.keypoints is None else description.architecture.skeletons[item.class_id]
    annotation = annotation_of(item, category_id, skeleton) | ({"keypoint_names": skeleton.names} if skeleton else {})
    del annotation["iscrowd"]
    return annotation | {"label": description.classes[item.class_id], "xyxy": item.xyxy.tolist()}
