"""The HTTP routes. Each is a plain function that runs on a thread, and docs/annotate.md lists them."""

import inspect
import itertools
import json
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from foveal.annotate import schemas
from foveal.annotate.assistant import Assistant
from foveal.annotate.image_folder import ImageFolder, NoSuchImage
from foveal.base.errors import UsageError
from foveal.base.files import as_json
from foveal.base.images import UnreadableImage
from foveal.datasets.convert import write_as
from foveal.datasets.formats import annotated
from foveal.datasets.store import Outdated, Store, StoredLabels
from foveal.predict.outline import fixed_vertices

_LARGEST_BODY = 16 << 20
_PAGE = Path(__file__).with_name("page")
_MEDIA = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}

Json = dict[str, Any]


@dataclass
class Routes:
    photos: ImageFolder
    store: Store
    assistant: Assistant
    _exporting: threading.Lock = field(default_factory=threading.Lock)

    def application(self) -> Starlette:
        table: dict[str, Callable[[Any], Json | Response]] = {
            "GET /api/project": self.project,
            "GET /api/images": self.images,
            "GET /api/image": self.image,
            "GET /api/labels": self.labels,
            "PUT /api/labels": self.save,
            "PUT /api/place": self.place,
            "POST /api/classes": self.put_class,
            "POST /api/outline": self.outline,
            "GET /api/learning": self.learning,
            "POST /api/learning": self.steer,
            "POST /api/export": self.export,
        }
        routes = []
        for line, handler in table.items():
            method, url = line.split()
            routes.append(Route(url, partial(_answer, handler, self.store.get("id")), methods=[method]))
        files = {"/": _PAGE / "index.html"} | {f"/page/{path.name}": path for path in _PAGE.iterdir()}
        routes += [Route(url, partial(_page_file, path)) for url, path in files.items() if path.suffix in _MEDIA]
        return Starlette(routes=routes, exception_handlers={HTTPException: _as_error})

    def project(self, _: schemas.Schema) -> Json:
        places = {"images": str(self.photos.root), "labels": str(self.store.path.parent)}
        return {"id": self.store.get("id"), **places, "classes": self.store.classes(), "place": self.store.get("place")}

    def images(self, _: schemas.Schema) -> Json:
        return {"names": self.photos.names, "marks": self.store.marks(), "broken": dict(self.photos.broken)}

    def image(self, request: schemas.GetImage) -> Response:
        return Response(self.photos.jpeg(request.name, int(request.side)), media_type="image/jpeg")

    def labels(self, request: schemas.OfImage) -> Json:
        width, height = self.photos.size(request.name)
        labels = self.store.labels(request.name)
        self.assistant.look_at(request.name)
        resized = {"labelled_at": labels.size} if labels.objects and labels.size != (width, height) else {}
        return _labels_json(labels) | {"width": width, "height": height} | resized

    def save(self, request: schemas.Save) -> Json:
        labels = request.labels(self.photos.size(request.name), self.store.class_ids())
        revision = self.store.save(request.name, labels)
        self.assistant.trainer.wake()
        return {"revision": revision}

    def place(self, request: schemas.OfImage) -> Json:
        self.photos.path(request.name)  # which refuses a name that is not listed
        self.store.set("place", request.name)
        threading.Thread(target=self.photos.prefetch, args=[request.name], daemon=True).start()
        return {}

    def put_class(self, request: schemas.PutClass) -> Json:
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

    def outline(self, request: schemas.Outline) -> Json:
        ring, source = self.assistant.outline(request.name, request.box, fixed_vertices(request.fixed), request.detail)
        return {"polygon": ring.tolist(), "source": source}

    def learning(self, _: schemas.Schema) -> Json:
        return self.assistant.status()

    def steer(self, request: schemas.Steer) -> Json:
        if "version" in request.model_fields_set:
            self.assistant.go_back(request.version)
        elif request.paused is not None:
            self.assistant.pause(request.paused)
        else:
            raise UsageError('Give "paused" as true or false, or the "version" to go back to.')
        return self.assistant.status()

    def export(self, request: schemas.Export) -> Json:
        with self._exporting:
            folders = (self.store.path.parent / f"exports/{request.format}-{number}" for number in itertools.count(1))
            out = next(folder for folder in folders if not folder.exists())
            labelled = annotated.read(self.store, only_done=not request.unfinished, to=request.format)
            findings = write_as(labelled, request.format, out)
        return {"folder": str(out), "images": findings.facts["images"], "notes": findings.notes + findings.warnings}


def _page_file(path: Path, _: Request) -> Response:
    return FileResponse(path, media_type=_MEDIA[path.suffix])  # Windows's own table may call a script plain text


def _labels_json(labels: StoredLabels) -> Json:
    return {"revision": labels.revision, "done": labels.done, "objects": labels.objects}


async def _answer(handler: Callable[[Any], Json | Response], project: str, request: Request) -> Response:
    """Call `handler` on a thread, with the request as the schema that its parameter names."""
    (parameter,) = inspect.signature(handler).parameters.values()
    try:
        fields = dict(request.query_params) | (await _body(request) if request.method in ("PUT", "POST") else {})
        if fields.get("project", project) != project:
            raise HTTPException(412, "The server now keeps other labels than this page was opened on.")
        result = await run_in_threadpool(lambda: handler(schemas.parse(parameter.annotation, fields)))
    except Outdated as clash:
        return _json({"error": "These labels were changed elsewhere.", **_labels_json(clash.current)}, 409)
    except (NoSuchImage, UsageError) as error:
        status = 404 if isinstance(error, NoSuchImage) else 422 if isinstance(error, UnreadableImage) else 400
        return _json({"error": str(error)}, status)
    except (sqlite3.OperationalError, OSError) as error:
        return _json({"error": f"The disk cannot be read or written: {error}."}, 503)
    return result if isinstance(result, Response) else _json(result)


async def _body(request: Request) -> Json:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send JSON, with the Content-Type application/json.")
    too_large = HTTPException(413, f"A request may have up to {_LARGEST_BODY >> 20} MB.")
    if int(request.headers.get("content-length", "0")) > _LARGEST_BODY:
        raise too_large
    content = bytearray()
    try:
        async for chunk in request.stream():
            content += chunk
            if len(content) > _LARGEST_BODY:
                raise too_large
        body = json.loads(content)
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise HTTPException(400, "The body is not valid JSON.") from error
    if not isinstance(body, dict):
        raise HTTPException(400, "The body is not a JSON object.")
    return body


def _json(value: Any, status: int = 200) -> Response:
    return Response(as_json(value, ascii_only=True), status, media_type="application/json")


def _as_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json({"error": error.detail}, error.status_code)
