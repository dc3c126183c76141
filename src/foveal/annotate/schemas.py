"""What each request may hold. Nothing reaches the store that a reader could not take.

A field's description completes the refusal `"key" is ...`.
"""

from collections.abc import Collection
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from foveal.base.errors import UsageError, some
from foveal.datasets.convert import WRITERS
from foveal.datasets.formats.annotated import UNLABELLED
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.shapes import IGNORE
from foveal.datasets.store import StoredLabels
from foveal.labels import masks
from foveal.labels.labels import is_background
from foveal.predict.options import DETAIL

_MOST_OBJECTS = 5000


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("not printable")
    return text


def _class_name(text: str) -> str:
    name = _printable(class_name(text.replace("\0", " ")))
    if is_background(name) or name == IGNORE:
        raise UsageError(f"{name} means what is no object in label files, so it cannot be a class.")
    return name


_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Whole = Annotated[int, Field(gt=-(2**53), lt=2**53)]  # what JavaScript holds exactly
_IN_RANGE = Field(gt=-1_000_000, lt=1_000_000)
_Number = Annotated[int, _IN_RANGE] | Annotated[float, _IN_RANGE]  # so that a whole number is stored as one
_Point = Annotated[_List[_Number], Field(min_length=2, max_length=2)]
_Ring = Annotated[_List[_Point], Field(min_length=3)]
_Word = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_printable)]
_ClassName = Annotated[str, Field(max_length=100), AfterValidator(_class_name)]
_Flag = Annotated[bool, BeforeValidator(lambda value: value is True)]


class _Mask(BaseModel, strict=True, extra="forbid"):
    size: _List[_Number]
    counts: str


class _Object(BaseModel, strict=True, extra="forbid"):
    """A key that is left out stays out of the store, so the defaults only mark it as optional."""

    id: _Word = Field(description="text of up to 64 letters")
    class_id: _Whole = Field(alias="class", description="the id of a class")
    parts: _List[_Ring] = Field(min_length=1, description="a list of polygons, each of three or more [x, y]")
    accepted: bool = Field(description="true or false")
    crowd: bool = Field(False, description="true or false")
    box: _List[_Number] = Field([], min_length=4, max_length=4, description="[x, y, width, height]")
    first: _Ring = Field([], description="a polygon")
    fixed: _List[_Point] = Field([], description="a list of [x, y]")
    edits: _Whole = Field(0, ge=0, description="a count")
    batch: _Whole = Field(0, description="the revision that imported it")
    entries: _List[_Whole] = Field([], description="a list of positions in the imported file")
    score: _Number = Field(0, description="a number")
    source: _Word = Field("", description="text of up to 64 letters")
    mask: _Mask = Field(_Mask(size=[], counts=""), description="COCO's RLE")

    def fault(self, size: masks.Size, class_ids: Collection[int]) -> str | None:
        if self.class_id not in (*class_ids, UNLABELLED):
            return f"there is no class {self.class_id}"
        if "mask" not in self.model_fields_set:
            return None
        try:
            masks.from_runs(masks.runs(self.mask.model_dump()), size)
        except ValueError:
            return "its mask is damaged, or not of the image's size"
        return None if self.mask.size == list(size[::-1]) else "its mask is not of the image's size"


class Schema(BaseModel, strict=True):
    """A request's query, and over it the keys of its JSON body. Other keys are ignored."""


class OfImage(Schema):
    name: str = Field(description="the path of an image below the folder, as /api/images lists it")


class GetImage(OfImage):
    side: str = Field("0", pattern="^[0-9]{1,6}$", description="a whole number of pixels")


class Save(OfImage):
    revision: _Whole = Field(description="the whole number that was last read")
    done: bool = Field(description="true or false")
    objects: _List[_Object] = Field(max_length=_MOST_OBJECTS, description=f"a list of up to {_MOST_OBJECTS:,} objects")

    def labels(self, size: masks.Size, class_ids: Collection[int]) -> StoredLabels:
        """Check the objects against their image's size and the store's classes."""
        for position, item in enumerate(self.objects, 1):
            if fault := item.fault(size, class_ids):
                raise UsageError(f"Object {position}: {fault}.")
        if len({each.id for each in self.objects}) < len(self.objects):
            raise UsageError("Two objects have the same id.")
        objects = [each.model_dump(by_alias=True, exclude_unset=True) for each in self.objects]
        return StoredLabels(objects, self.done, size, self.revision)


class Outline(OfImage):
    """The predictor checks `box` and `fixed`, as it does for every caller."""

    box: object = None
    fixed: object = ()
    detail: float = Field(DETAIL, ge=0, le=1, description="a number from 0 to 1")


class PutClass(Schema):
    id: _Whole | None = Field(None, description="the id of a class")
    name: _ClassName = Field("", description="1 to 100 printable letters")
    colour: str = Field("", pattern="^#[0-9a-fA-F]{6}$", description="written as #rrggbb")
    remove: _Flag = False


class Steer(Schema):
    version: _Whole | None = Field(None, description="the number of a version")
    paused: bool | None = Field(None, description="true or false")


class Export(Schema):
    format: str = Field(pattern=f"^({'|'.join(WRITERS)})$", description=f"one of {some(WRITERS)}")
    unfinished: _Flag = False


def parse(schema: type[Schema], fields: dict[str, Any]) -> Schema:
    """A `UsageError` names the first key that is wrong, and says what it must be."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(refusal := first.get("ctx", {}).get("error"), UsageError):
            raise refusal from None
        match first["loc"]:
            case ("objects", int(position), key, *_):
                raise UsageError(f"Object {position + 1}: {_expected(_Object, key)}.") from error
            case location:
                raise UsageError(f"{_expected(schema, location[0])}.") from error


def _expected(model: type[BaseModel], key: str | int) -> str:
    descriptions = {field.alias or name: field.description for name, field in model.model_fields.items()}
    return f'"{key}" is {descriptions[key]}' if key in descriptions else f"there is no key {key!r}"
