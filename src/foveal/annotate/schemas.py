"""What a request to each route may hold. Nothing reaches the store that a reader could not take."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from starlette.responses import Response

from foveal.base.errors import UsageError, some
from foveal.datasets.formats.annotated import UNLABELLED
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.store import KINDS, Store, StoredLabels
from foveal.datasets.stored_skeletons import StoredSkeleton
from foveal.labels import masks
from foveal.labels.labels import HIDDEN, VISIBLE
from foveal.predict.options import DETAIL

_MOST_OBJECTS = 5000
_MOST_IMAGES = 5000
_MOST_POINTS = 1000
"""A dense mesh of a face has about half as many, and three edges for each."""
_MOST_EDGES = 5 * _MOST_POINTS
_SHAPE_KEYS = {
    "classify": set(),
    "detect": {"box", "angle"},
    "keypoints": {"keypoints", "box"},
    "segment": {"mask"},
    "instances": {"parts", "box", "mask"},  # a polygon keeps its box and any imported mask
}

Json = dict[str, Any]
Handler = Callable[[Any], Json | Response]
"""A plain function that runs on a thread. The annotation of its one parameter is the `Schema` of its requests."""
RouteRow = tuple[str, str, Handler]
"""A method, a path and what answers them."""


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("not printable")
    return text


def _class_name(text: str) -> str:
    return _printable(class_name(text.replace("\0", " ")))


def _keypoint(numbers: list[float]) -> list[float]:
    if len(numbers) != 3 or numbers[2] not in (HIDDEN, VISIBLE):
        raise ValueError("not a keypoint")
    return numbers


_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Whole = Annotated[int, Field(gt=-(2**53), lt=2**53)]  # what JavaScript holds exactly
_IN_RANGE = Field(gt=-1_000_000, lt=1_000_000)
_Number = Annotated[int, _IN_RANGE] | Annotated[float, _IN_RANGE]  # so that a whole number is stored as one
_Point = Annotated[_List[_Number], Field(min_length=2, max_length=2)]
_Ring = Annotated[_List[_Point], Field(min_length=3)]
_Keypoint = Annotated[_List[_Number], AfterValidator(_keypoint)]
_Word = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_printable)]
_ClassName = Annotated[str, Field(max_length=100), AfterValidator(_class_name)]
_Flag = Annotated[bool, BeforeValidator(lambda value: value is True)]


class _Mask(BaseModel, strict=True, extra="forbid"):
    size: _List[_Number]
    counts: str

    def fault(self, size: masks.Size) -> str | None:
        try:
            masks.from_runs(masks.runs(self.model_dump()), size)
        except ValueError:
            return "its mask is damaged, or not of the image's size"
        return None if self.size == list(size[::-1]) else "its mask is not of the image's size"


class _Object(BaseModel, strict=True, extra="forbid"):
    """A key that is left out stays out of the store, so the defaults only mark it as optional."""

    id: _Word = Field(description="text of up to 64 letters")
    class_id: _Whole = Field(alias="class", description="the id of a class")
    parts: _List[_Ring] = Field([], min_length=1, description="a list of polygons, each of three or more [x, y]")
    accepted: bool = Field(description="true or false")
    crowd: bool = Field(False, description="true or false")
    box: _List[_Number] = Field([], min_length=4, max_length=4, description="[x, y, width, height]")
    angle: _Number = Field(0, description="the degrees by which the box is turned clockwise about its centre")
    keypoints: dict[_Word, _Keypoint] = Field(
        {}, description="an [x, y, visibility] for the id of each labelled point, with 1 for hidden and 2 for visible"
    )
    first: _Ring = Field([], description="a polygon")
    fixed: _List[_Point] = Field([], description="a list of [x, y]")
    edits: _Whole = Field(0, ge=0, description="a count")
    batch: _Whole = Field(0, description="the revision that imported it")
    entries: _List[_Whole] = Field([], description="a list of positions in the imported file")
    score: _Number = Field(0, description="a number")
    source: _Word = Field("", description="text of up to 64 letters")
    mask: _Mask = Field(_Mask(size=[], counts=""), description="COCO's RLE")

    def fault(self, task: str, size: masks.Size, class_ids: Collection[int], point_ids: set[str]) -> str | None:
        kind = KINDS[task]
        given = self.model_fields_set & set().union(*_SHAPE_KEYS.values())
        if self.class_id not in class_ids and (self.class_id != UNLABELLED or task == "classify"):
            return f"there is no class {self.class_id}"
        if kind.key and kind.key not in given:
            return f"in a project of {kind.name}, {_expected(_Object, kind.key)}"
        if others := given - _SHAPE_KEYS[task]:
            return f'in a project of {kind.name}, an object has no "{min(others)}"'
        if task != "instances" and self.box and min(self.box[2:]) <= 0:
            return "its box has no area"
        if task == "keypoints" and not (self.keypoints or self.box):
            return "it has neither a keypoint nor a box"
        if unknown := self.keypoints.keys() - point_ids:
            return f"no skeleton has a point with the id {min(unknown)!r}"
        return self.mask.fault(size) if "mask" in given else None


class Schema(BaseModel, strict=True):
    """A request's query, and over it the keys of its JSON body. Other keys are ignored.

    A field's description completes the refusal `"key" is ...`.
    """


_Request = TypeVar("_Request", bound=Schema)


class OfImage(Schema):
    name: str = Field(description="the path of an image below the folder, as /api/images lists it")


class GetImage(OfImage):
    side: str = Field("0", pattern="^[0-9]{1,6}$", description="a whole number of pixels")
    if_none_match: str = Field("", description="the header If-None-Match")


class Place(OfImage):
    next: _List[str] | None = Field(None, max_length=_MOST_IMAGES, description="a list of the names that come next")


class ReadMany(Schema):
    names: _List[str] = Field(max_length=_MOST_IMAGES, description=f"a list of up to {_MOST_IMAGES:,} names")


class Since(Schema):
    since: str = Field("0", pattern="^[0-9]{1,15}$", description="the version that was last read")


class Save(OfImage):
    revision: _Whole = Field(description="the whole number that was last read")
    done: bool = Field(description="true or false")
    objects: _List[_Object] = Field(max_length=_MOST_OBJECTS, description=f"a list of up to {_MOST_OBJECTS:,} objects")

    def labels(self, store: Store, size: masks.Size) -> StoredLabels:
        """Check the objects against their image's size, and the store's task, classes and skeletons."""
        task, class_ids = store.task, store.class_ids()
        point_ids = {point for each in store.skeletons().values() for point in each.ids}
        for position, item in enumerate(self.objects, 1):
            if fault := item.fault(task, size, class_ids, point_ids):
                raise UsageError(f"Object {position}: {fault}.")
        if len({each.id for each in self.objects}) < len(self.objects):
            raise UsageError("Two objects have the same id.")
        objects = [each.model_dump(by_alias=True, exclude_unset=True) for each in self.objects]
        return StoredLabels(objects, self.done, size, self.revision)


class _Unchecked(OfImage, extra="allow"):
    """A `Save` that is checked by itself, so that one at fault does not hold up the others."""


class SaveMany(Schema):
    saves: _List[_Unchecked] = Field(
        max_length=_MOST_IMAGES, description=f"a list of up to {_MOST_IMAGES:,} saves, each with a name"
    )


class PutTask(Schema):
    task: str = Field(pattern=f"^({'|'.join(KINDS)})$", description=f"one of {some(KINDS)}")
    import_folders: _Flag = False


class Review(OfImage):
    row: _Whole | None = Field(None, description="a position in the list of suspects")
    reviewed: bool = Field(description="true or false")


class Outline(OfImage):
    """The predictor checks `box` and `fixed`, as it does for every caller."""

    box: object = None
    fixed: object = ()
    detail: float = Field(DETAIL, ge=0, le=1, description="a number from 0 to 1")


class _SkeletonPoint(BaseModel, strict=True, extra="forbid"):
    id: _Word | None = None
    name: _ClassName


class PutSkeleton(BaseModel, strict=True, extra="forbid"):
    points: _List[_SkeletonPoint] = Field(max_length=_MOST_POINTS)
    edges: _List[Annotated[_List[_Whole], Field(min_length=2, max_length=2)]] = Field([], max_length=_MOST_EDGES)
    revision: _Whole | None = None

    def applied_to(self, old: StoredSkeleton, others: Collection[StoredSkeleton]) -> StoredSkeleton:
        if self.revision not in (None, old.revision):
            raise UsageError("This skeleton was changed elsewhere. Open it again, and repeat your changes.")
        for texts in [each.name for each in self.points], [each.id for each in self.points if each.id]:
            if repeated := [text for text, count in Counter(texts).items() if count > 1]:
                raise UsageError(f"Two points are both {repeated[0]}. Give each its own name.")
        if unknown := {each.id for each in self.points if each.id} - old.ids:
            raise UsageError(f"This class has no point with the id {min(unknown)!r}. Leave out the id of a new one.")
        if any(
            one == other or not 0 <= min(one, other) <= max(one, other) < len(self.points) for one, other in self.edges
        ):
            raise UsageError("An edge is the positions of two different points, counted from 0.")
        return old.edited([(each.id, each.name) for each in self.points], self.edges, others)


class PutClass(Schema):
    id: _Whole | None = Field(None, description="the id of a class")
    name: _ClassName = Field("", description="1 to 100 printable letters")
    colour: str = Field("", pattern="^#[0-9a-fA-F]{6}$", description="written as #rrggbb")
    remove: _Flag = False
    skeleton: PutSkeleton | None = Field(
        None,
        description=f"up to {_MOST_POINTS:,} points, each with a name of 1 to 100 printable letters and any id, "
        "and edges as pairs of their positions",
    )


class Steer(Schema):
    version: _Whole | None = Field(None, description="the number of a version")
    paused: bool | None = Field(None, description="true or false")


class Export(Schema):
    format: str = Field(description="one of the formats that /api/project lists")
    unfinished: _Flag = False


def parse(schema: type[_Request], fields: Json) -> _Request:
    """A `UsageError` names the first key that is wrong, and says what it must be."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        match first["loc"]:
            case ("objects", int(position), key, *_):
                raise UsageError(f"Object {position + 1}: {_expected(_Object, key)}.") from error
            case location:
                raise UsageError(f"{_expected(schema, location[0])}.") from error


def _expected(model: type[BaseModel], key: str | int) -> str:
    descriptions = {field.alias or name: field.description for name, field in model.model_fields.items()}
    return f'"{key}" is {descriptions[key]}' if key in descriptions else f"there is no key {key!r}"
