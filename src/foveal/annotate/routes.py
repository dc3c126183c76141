"""The HTTP routes, and what a request to each may hold. docs/annotate.md lists them.

Each is a plain function that runs on a thread. Nothing reaches the store that a reader could not take.
"""

import inspect
import itertools
import json
import sqlite3
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foveal.annotate.assistant import Assistant
from foveal.annotate.image_folder import ImageFolder, NoSuchImage
from foveal.base.errors import UsageError, some
from foveal.base.images import UnreadableImage
from foveal.datasets.convert import WRITERS, write_as
from foveal.datasets.formats import annotated
from foveal.datasets.formats.annotated import UNLABELLED
from foveal.datasets.parsing.class_table import class_name
from foveal.datasets.parsing.drawn import IGNORE
from foveal.datasets.store import Outdated, Store, StoredLabels
from foveal.labels import masks
from foveal.labels.labels import is_background
from foveal.predict.options import DETAIL
from foveal.predict.outline import fixed_vertices
from foveal.serve.messages import as_refusal, chunks_of, json_response, page_routes, refusal

_MOST_OBJECTS = 5000
_LARGEST_BODY = 16 << 20
_PAGE = Path(__file__).with_name("page")

Json = dict[str, Any]
_Handler = Callable[[Any], Json | Response]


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
    """A request's query, and over it the keys of its JSON body. Other keys are ignored.

    A field's description completes the refusal `"key" is ...`.
    """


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


def _parse(schema: type[Schema], fields: Json) -> Schema:
    """A `UsageError` names the first key that is wrong, and says what it must be."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(own := first.get("ctx", {}).get("error"), UsageError):
            raise own from None
        match first["loc"]:
            case ("objects", int(position), key, *_):
                raise UsageError(f"Object {position + 1}: {_expected(_Object, key)}.") from error
            case location:
                raise UsageError(f"{_expected(schema, location[0])}.") from error


def _expected(model: type[BaseModel], key: str | int) -> str:
    descriptions = {field.alias or name: field.description for name, field in model.model_fields.items()}
    return f'"{key}" is {descriptions[key]}' if key in descriptions else f"there is no key {key!r}"


@dataclass
class Routes:
    photos: ImageFolder
    store: Store
    assistant: Assistant
    _exporting: threading.Lock = field(default_factory=threading.Lock)

    def application(self) -> Starlette:
        table: list[tuple[str, str, _Handler]] = [
            ("GET", "/api/project", self.project),
            ("GET", "/api/images", self.images),
            ("GET", "/api/image", self.image),
            ("GET", "/api/labels", self.labels),
            ("PUT", "/api/labels", self.save),
            ("PUT", "/api/place", self.place),
            ("POST", "/api/classes", self.put_class),
            ("POST", "/api/outline", self.outline),
            ("GET", "/api/learning", self.learning),
            ("POST", "/api/learning", self.steer),
            ("POST", "/api/export", self.export),
        ]
        project = self.store.get("id")
        routes = [Route(url, partial(_answer, handler, project), methods=[method]) for method, url, handler in table]
        return Starlette(routes=routes + page_routes(_PAGE), exception_handlers={HTTPException: as_refusal})

    def project(self, _: Schema) -> Json:
        places = {"images": str(self.photos.root), "labels": str(self.store.path.parent)}
        return {"id": self.store.get("id"), **places, "classes": self.store.classes(), "place": self.store.get("place")}

    def images(self, _: Schema) -> Json:
        return {"names": self.photos.names, "marks": self.store.marks(), "broken": dict(self.photos.broken)}

    def image(self, request: GetImage) -> Response:
        return Response(self.photos.jpeg(request.name, int(request.side)), media_type="image/jpeg")

    def labels(self, request: OfImage) -> Json:
        width, height = self.photos.size(request.name)
        labels = self.store.labels(request.name)
        self.assistant.look_at(request.name)
        resized = {"labelled_at": labels.size} if labels.objects and labels.size != (width, height) else {}
        return _labels_json(labels) | {"width": width, "height": height} | resized

    def save(self, request: Save) -> Json:
        labels = request.labels(self.photos.size(request.name), self.store.class_ids())
        revision = self.store.save(request.name, labels)
        self.assistant.wake()
        return {"revision": revision}

    def place(self, request: OfImage) -> Json:
        self.photos.path(request.name)  # which refuses a name that is not listed
        self.store.set("place", request.name)
        threading.Thread(target=self.photos.prefetch, args=[request.name], daemon=True).start()
        return {}

    def put_class(self, request: PutClass) -> Json:
        old = next((each for each in self.store.classes() if each["id"] == request.id), None)
        if old and request.remove:
            self.store.remove_class(number := old["id"])
        elif old:
            number = self.store.put_class(old["id"], request.name or old["name"], request.colour or old["colour"])
        elif "id" in request.model_fields_set:
            raise UsageError(f"There is no class {request.id}.")
        elif request.name:
            number = self.store.put_class(None, request.name, request.colour)
        else:
            raise UsageError('Give the "name" of a new class, or the "id" of one to change.')
        return {"classes": self.store.classes(), "id": number}

    def outline(self, request: Outline) -> Json:
        ring, source = self.assistant.outline(request.name, request.box, fixed_vertices(request.fixed), request.detail)
        return {"polygon": ring.tolist(), "source": source}

    def learning(self, _: Schema) -> Json:
        return self.assistant.status()

    def steer(self, request: Steer) -> Json:
        if "version" in request.model_fields_set:
            self.assistant.go_back(request.version)
        elif request.paused is not None:
            self.assistant.pause(request.paused)
        else:
            raise UsageError('Give "paused" as true or false, or the "version" to go back to.')
        return self.assistant.status()

    def export(self, request: Export) -> Json:
        with self._exporting:
            folders = (self.store.path.parent / f"exports/{request.format}-{number}" for number in itertools.count(1))
            out = next(folder for folder in folders if not folder.exists())
            labelled = annotated.read(self.store, only_done=not request.unfinished, to=request.format)
            findings = write_as(labelled, request.format, out)
        return {"folder": str(out), "images": findings.facts["images"], "notes": findings.notes + findings.warnings}


def _labels_json(labels: StoredLabels) -> Json:
    return {"revision": labels.revision, "done": labels.done, "objects": labels.objects}


async def _answer(handler: _Handler, project: str, request: Request) -> Response:
    """Call `handler` on a thread, with the request as the schema that its parameter names."""
    (parameter,) = inspect.signature(handler).parameters.values()
    try:
        fields = dict(request.query_params) | (await _body(request) if request.method in ("PUT", "POST") else {})
        if fields.get("project", project) != project:
            raise HTTPException(412, "The server now keeps other labels than this page was opened on.")
        result = await run_in_threadpool(lambda: handler(_parse(parameter.annotation, fields)))
    except Outdated as clash:
        return refusal(409, "These labels were changed elsewhere.", **_labels_json(clash.current))
    except (NoSuchImage, UsageError) as error:
        status = 404 if isinstance(error, NoSuchImage) else 422 if isinstance(error, UnreadableImage) else 400
        return refusal(status, str(error))
    except (sqlite3.OperationalError, OSError) as error:
        return refusal(503, f"The disk cannot be read or written: {error}.")
    return result if isinstance(result, Response) else json_response(result)


async def _body(request: Request) -> Json:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the Content-Type application/json.")
    chunks = chunks_of(request, _LARGEST_BODY, f"A request may have up to {_LARGEST_BODY >> 20} MB.")
    try:
        body = json.loads(b"".join([chunk async for chunk in chunks]))
    except (ValueError, RecursionError) as error:
        raise HTTPException(400, "The body is not valid JSON.") from error
    if not isinstance(body, dict):
        raise HTTPException(400, "The body is not a JSON object.")
    return body
