"""The HTTP routes, each a plain function that runs on a thread. docs/annotate-files.md lists them."""

import inspect
import itertools
import json
import sqlite3
import threading
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from foveal.annotate.assistant import Assistant
from foveal.annotate.image_folder import ImageFolder, NoSuchImage
from foveal.annotate.importing import Import
from foveal.annotate.schemas import (
    Export,
    GetImage,
    Handler,
    Json,
    OfImage,
    Outline,
    Place,
    PutClass,
    PutTask,
    ReadMany,
    RouteRow,
    Save,
    SaveMany,
    Schema,
    Since,
    Steer,
    parse,
)
from foveal.annotate.sources import folder_classes, read_source
from foveal.annotate.suspects import Reviewing, SuspectList
from foveal.base.errors import UsageError, some
from foveal.base.images import UnreadableImage
from foveal.datasets import FOLDERS, LabelOptions
from foveal.datasets.convert import export_store
from foveal.datasets.formats.annotated import IMPORTED_FORMAT
from foveal.datasets.parsing.drawn import IGNORE
from foveal.datasets.store import KINDS, PLACEHOLDER, Outdated, Store, StoredLabels
from foveal.datasets.stored_skeletons import StoredSkeleton
from foveal.labels.labels import JOINER, is_background
from foveal.labels.masks import Size
from foveal.predict.outline import fixed_vertices
from foveal.serve.messages import as_refusal, chunks_of, json_response, page_routes, refusal

_LARGEST_BODY = 16 << 20
_PAGE = Path(__file__).with_name("page")
_FORMATS = {
    "classify": {"csv": "CSV table", "folders": "Class folders"},
    "detect": {"coco": "COCO", "yolo": "YOLO", "voc": "Pascal VOC", "labelme": "LabelMe", "dota": "DOTA"},
    "keypoints": {"coco": "COCO keypoints", "yolo": "YOLO pose", "labelme": "LabelMe", "deeplabcut": "DeepLabCut"},
    "segment": {"masks": "PNG masks", "coco": "COCO", "labelme": "LabelMe"},
    "instances": {"coco": "COCO", "labelme": "LabelMe", "yolo": "YOLO-seg", "masks": "PNG masks", "voc": "VOC boxes"},
}
"""The formats that each task's labels are exported in, with the names that the page shows."""


@dataclass
class Routes:
    photos: ImageFolder
    store: Store
    assistant: Assistant
    suspects: SuspectList | None = None
    _exporting: threading.Lock = field(default_factory=threading.Lock)

    def application(self, *more: RouteRow) -> Starlette:
        """The page, these routes, and `more` from other modules."""
        table: list[RouteRow] = [
            ("GET", "/api/project", self.project),
            ("PUT", "/api/task", self.put_task),
            ("GET", "/api/images", self.images),
            ("GET", "/api/changes", self.changes),
            ("GET", "/api/image", self.image),
            ("GET", "/api/labels", self.labels),
            ("PUT", "/api/labels", self.save),
            ("POST", "/api/labels/read", self.read_many),
            ("PUT", "/api/labels/many", self.save_many),
            ("PUT", "/api/place", self.place),
            ("POST", "/api/classes", self.put_class),
            ("POST", "/api/outline", self.outline),
            ("GET", "/api/learning", self.learning),
            ("POST", "/api/learning", self.steer),
            ("POST", "/api/export", self.export),
            *Reviewing(self.store, self.suspects).routes(),
            *more,
        ]
        project = self.store.get("id")
        routes = [Route(url, partial(_answer, handler, project), methods=[method]) for method, url, handler in table]
        return Starlette(routes=routes + page_routes(_PAGE), exception_handlers={HTTPException: as_refusal})

    def project(self, _: Schema) -> Json:
        store = self.store
        formats = sorted(_FORMATS[store.task].items(), key=lambda each: each[0] != store.get(IMPORTED_FORMAT))
        return {
            "id": store.get("id"),
            "images": str(self.photos.root),
            "labels": str(store.path.parent),
            "task": store.task,
            "is_new": store.is_new,
            "folder_classes": folder_classes(self.photos) if store.is_new else [],
            "classes": self._classes(),
            "place": store.get("place"),
            "formats": [{"id": format, "name": name} for format, name in formats],
            "suspects": len(self.suspects.rows) if self.suspects else 0,
        }

    def _classes(self) -> list[Json]:
        """In a project of keypoints, each class has its `skeleton`."""
        classes: list[Json] = [dict(each) for each in self.store.classes()]
        if self.store.task == "keypoints":
            skeletons = self.store.skeletons()
            for each in classes:
                own = skeletons.get(each["id"], StoredSkeleton())
                points = [{"id": point, "name": name} for point, name in own.points.items()]
                each["skeleton"] = {"points": points, "edges": own.skeleton.edges, "revision": own.revision}
        return classes

    def put_task(self, request: PutTask) -> Json:
        if request.import_folders and not (request.task == "classify" and folder_classes(self.photos)):
            raise UsageError('"import_folders" is for the task classify, where the images lie in class folders.')
        options = LabelOptions(label_column=(FOLDERS,))
        found = read_source(self.photos.root, "classify", options) if request.import_folders else None
        with self.store.transaction():
            self.store.choose_task(request.task)
            if found:
                Import(found.labelled, self.photos, self.store, self.assistant.reporter).run()
            self.store.ensure_class()
        self.assistant.follow_task()
        return self.project(request)

    def images(self, _: Schema) -> Json:
        version = self.store.version  # read first, so that a save in between is told twice and not never
        marks = self.store.marks()
        return {"names": self.photos.names, "version": version, "marks": marks, "broken": dict(self.photos.broken)}

    def changes(self, request: Since) -> Json:
        version = self.store.version
        marks = self.store.marks(int(request.since))
        return {"version": version, "marks": marks, "classes": self._classes(), "task": self.store.task}

    def image(self, request: GetImage) -> Response:
        headers = {"etag": f'"{self.photos.tag(request.name, int(request.side))}"'}
        if request.if_none_match == headers["etag"]:
            return Response(status_code=304, headers=headers)
        return Response(self.photos.jpeg(request.name, int(request.side)), headers=headers, media_type="image/jpeg")

    def labels(self, request: OfImage) -> Json:
        return self._labels_of(request.name)

    def read_many(self, request: ReadMany) -> Json:
        labels, broken = {}, {}
        for name in request.names:
            try:
                labels[name] = self._labels_of(name)
            except (UnreadableImage, NoSuchImage) as error:
                broken[name] = self.photos.broken.get(name, str(error))
        return {"labels": labels, "broken": broken}

    def _labels_of(self, name: str) -> Json:
        width, height = self.photos.size(name)
        labels = self.store.labels(name)
        is_resized = labels.objects and labels.size != (width, height) and self.store.task != "classify"
        resized = {"labelled_at": labels.size} if is_resized else {}
        return self._as_json(name, labels) | {"width": width, "height": height} | resized

    def _as_json(self, name: str, labels: StoredLabels) -> Json:
        untouched = self.store.is_untouched(name)
        return {"revision": labels.revision, "done": labels.done, "objects": labels.objects, "untouched": untouched}

    def save(self, request: Save) -> Json | Response:
        result = self._save(request, self.photos.size(request.name))
        if "conflict" in result:
            return refusal(409, "These labels were changed elsewhere.", **result["conflict"])
        self.assistant.wake()
        return result

    def save_many(self, request: SaveMany) -> Json:
        if len({each.name for each in request.saves}) < len(request.saves):
            raise UsageError("Two saves are of the same image.")
        results: dict[str, Json] = {}
        with self.store.transaction():
            for each in request.saves:
                try:
                    results[each.name] = self._save(parse(Save, each.model_dump()), self.photos.size(each.name))
                except (UsageError, NoSuchImage) as error:
                    results[each.name] = {"error": str(error)}
        self.assistant.wake()
        return {"results": results}

    def _save(self, request: Save, size: Size) -> Json:
        with self.store.transaction():  # the task cannot change between the check and the save
            labels = request.labels(self.store, size)
            try:
                return {"revision": self.store.save(request.name, labels)}
            except Outdated as clash:
                return {"conflict": self._as_json(request.name, clash.current)}

    def place(self, request: Place) -> Json:
        self.photos.path(request.name)  # which refuses a name that is not listed
        self.store.set("place", request.name)
        self.assistant.look_at(request.name, request.next and [name for name in request.next if name in self.photos])
        threading.Thread(target=self.photos.prefetch, args=[request.name], daemon=True).start()
        return {}

    def put_class(self, request: PutClass) -> Json:
        if request.skeleton and self.store.task != "keypoints":
            raise UsageError(f"In a project of {KINDS[self.store.task].name}, a class has no skeleton.")
        with self.store.transaction():
            number = self._put_class(request)
            if request.skeleton:
                others = self.store.skeletons()
                old = others.pop(number, StoredSkeleton())
                self.store.put_skeleton(number, request.skeleton.applied_to(old, others.values()))
        return {"classes": self._classes(), "id": number}

    def _put_class(self, request: PutClass) -> int:
        if request.name and self.store.task == "classify" and JOINER in request.name:
            raise UsageError(f"{JOINER} joins the classes of an image in tables, so no name may have it.")
        if self.store.task != "classify" and (is_background(request.name) or request.name == IGNORE):
            raise UsageError(f"{request.name} means what is no object in label files, so it cannot be a class.")
        # A script may name the first class after it has added others, which have taken that one's place.
        replaced = [each for each in self.store.removed_classes() if each["name"] == PLACEHOLDER]
        old = next((each for each in self.store.classes() + replaced if each["id"] == request.id), None)
        if old and request.remove:
            self.store.remove_class(number := old["id"])
        elif old:
            number = self.store.put_class(old["id"], request.name or old["name"], request.colour or old["colour"])
        elif "id" in request.model_fields_set:
            raise UsageError(f"There is no class {request.id}.")
        elif request.name:
            number = self.store.add_class(request.name, request.colour)
        else:
            raise UsageError('Give the "name" of a new class, or the "id" of one to change.')
        return number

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
        if request.format not in (formats := _FORMATS[self.store.task]):
            raise UsageError(f'For {KINDS[self.store.task].name}, "format" is one of {some(formats)}.')
        with self._exporting:
            folders = (self.store.path.parent / f"exports/{request.format}-{number}" for number in itertools.count(1))
            out = next(folder for folder in folders if not folder.exists())
            findings = export_store(self.store, request.format, out, only_done=not request.unfinished)
        return {"folder": str(out), "images": findings.facts["images"], "notes": findings.notes + findings.warnings}


async def _answer(handler: Handler, project: str, request: Request) -> Response:
    """Call `handler` on a thread, with the request as the schema that its parameter names."""
    (parameter,) = inspect.signature(handler).parameters.values()
    try:
        fields = {"if_none_match": request.headers.get("if-none-match", ""), **request.query_params}
        fields |= await _body(request) if request.method in ("PUT", "POST") else {}
        if fields.get("project", project) != project:
            raise HTTPException(412, "The server now keeps other labels than this page was opened on.")
        result = await run_in_threadpool(lambda: handler(parse(parameter.annotation, fields)))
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
